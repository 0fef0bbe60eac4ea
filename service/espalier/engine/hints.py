"""What an empty page can say of its filter: that the catalog spells a value in another way."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from espalier.catalog import bits
from espalier.catalog.filters import tree
from espalier.catalog.matches import MOST_UNINDEXED, Matches, Unindexed
from espalier.catalog.schema import VARIANT_ID, Kind
from espalier.catalog.words import MOST_QUERY_CHARACTERS, terms_of, words_of
from espalier.engine.request import Request
from espalier.engine.snapshot import Snapshot

# These bound the work, so a hint may be missed: a filter's values, bytes of matching rows, and their values.
_MOST_VALUES, _SAMPLE, _MOST_SPELLINGS = 3, 512, 32


def spelling_hints(snapshot: Snapshot, request: Request) -> list[str]:
    """A notice for each value that items have with other case, accents or punctuation."""
    hints, sought = [], _values(request.filter.root) if request.filter else iter(())
    for name, value in dict.fromkeys(islice(sought, _MOST_VALUES)):
        find = _id_spelling if name in ("id", VARIANT_ID) else _spelling
        if spelling := find(snapshot, request, name, value):
            text = "'" + spelling.replace("'", "''") + "'"
            attribute = name if re.fullmatch(r"[^\W\d]\w*", name) else f"`{name.replace('`', '``')}`"
            attribute = "variant_id" if name == VARIANT_ID else attribute
            is_list = snapshot.catalog.schema.get(name) is Kind.LIST
            hints.append(
                f"did_you_mean: {text} IN {attribute}" if is_list else f"did_you_mean: {attribute} = {text}"
            )
    return hints


def _values(root: tree.Node) -> Iterator[tuple[str, str]]:
    """The text that the filter asks attributes to have."""
    for leaf in tree.leaves(root):
        match leaf:
            case tree.Compare(name, "=", str(value)) | tree.Contains(name, value, False):
                yield name, value
            case tree.OneOf(name, values, False) if isinstance(values[0], str):
                yield from ((name, str(value)) for value in values)


def _id_spelling(snapshot: Snapshot, request: Request, name: str, value: str) -> str | None:
    """IDs have no index of words, so only their usual cases are looked up."""
    catalog, bare = snapshot.catalog, value.strip()
    rows = snapshot.visible_rows([value, bare, bare.lower(), bare.upper(), bare.title()], request.key_filter)
    rows = rows[rows >= 0]
    found = catalog.ids(rows[~catalog.deleted[rows] & (catalog.is_product(rows) == (name == "id"))])
    return found[0] if found and found[0] != value else None


def _spelling(snapshot: Snapshot, request: Request, name: str, value: str) -> str | None:
    """The commonest other spelling among the items that the key may see. None if one has `value` itself."""
    catalog = snapshot.catalog
    column = catalog.text_columns([name]).get(name)
    if column is None or len(value) > MOST_QUERY_CHARACTERS or not (terms := terms_of(value, False)[:4]):
        return None
    try:
        matches = Matches(catalog, terms, [name], None if request.most_unindexed is None else MOST_UNINDEXED)
    except Unindexed:
        return None
    rows = bits.members(matches.rows, _SAMPLE)
    rows = rows[~catalog.deleted[rows] & snapshot.masks.passes(request.key_filter, rows)]
    cells, counts = np.unique(column.at(rows), return_counts=True)
    found = column.to_json(cells[np.argsort(-counts, kind="stable")[:_MOST_SPELLINGS]])
    spellings = dict.fromkeys(text for each in found for text in (each if isinstance(each, list) else [each]))
    if value in spellings:
        return None
    words = words_of(value)
    return next(
        (text for text in spellings if len(text) <= 2 * len(value) + 8 and words_of(text) == words), None
    )
