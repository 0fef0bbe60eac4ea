"""Whether an item file names its items as the events, or a model, name them."""

import shlex
from pathlib import Path
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from espalier.catalog.schema import shown
from espalier.errors import InvalidInput
from espalier.files.cells import as_text
from espalier.files.ids import id_role
from espalier.files.options import FileOptions
from espalier.files.sheet import SheetColumn
from espalier.files.sources import read_sheet

Ids: TypeAlias = pa.Array | pa.ChunkedArray

HARDLY_ANY = 0.1  # So small a share of matches is what two unrelated numberings give.
_CLEAR_LEAD = 0.1


def share_listed(ids: Ids, listed: Ids) -> float:
    found = pc.is_in(ids.cast(pa.large_string()), listed.cast(pa.large_string()))
    return float(pc.mean(found).as_py() or 0)


def matching_id_column(path: Path, options: FileOptions, ids: Ids) -> str | None:
    """The header of the column that holds clearly more of `ids` than the item file's ID column does."""
    if not path.is_file():  # A pipe cannot be read again.
        return None
    key = id_role(options)
    sheet = read_sheet(path, options, [key])
    current = share_listed(ids, as_text(sheet.required(key)))
    shares = {header: share_listed(ids, _as_keys(sheet.column(header))) for header in sheet.headers}
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] > min(2 * current, current + _CLEAR_LEAD) else None


def check_items_match(
    path: Path, options: FileOptions, listed: Ids, named: Ids, *, partial: bool = False
) -> None:
    """Refuse an item file whose IDs, `listed`, are not those that events have `named`.

    A `partial` file may list only items that have no events yet.
    """
    share = share_listed(named, listed)
    if share >= 1 - _CLEAR_LEAD:
        return
    problem = f"{path}: its IDs, such as {shown(listed[0].as_py())}, match {share:.0%} of the events"
    overruled = options.id_column is not None and share >= HARDLY_ANY
    if not overruled and (header := matching_id_column(path, options, named)) is not None:
        raise InvalidInput(
            f"{problem}, and column {shown(header)} matches more; pass --id-column {shlex.quote(header)}, "
            "here and wherever you serve or push this file"
        )
    if share < HARDLY_ANY and not partial:
        unlisted = named.filter(pc.invert(pc.is_in(named, listed)))
        raise InvalidInput(
            f"{problem}, which name the likes of {shown(unlisted[0].as_py())}; name the columns that agree "
            "with --id-column and --item-column, or leave out --items"
        )


def check_model_matches(path: Path, options: FileOptions, listed: Ids, known: Ids) -> None:
    """Refuse an item file in which another column has the IDs that a model knows.

    The model would take every item for a new one, and place it by its content alone.
    """
    if options.id_column is not None or share_listed(known, listed) >= 1 - _CLEAR_LEAD:
        return
    if (header := matching_id_column(path, options, known)) is not None:
        flag = f"--id-column {shlex.quote(header)}"
        raise InvalidInput(f"{path}: the model knows the items by column {shown(header)}; pass {flag}")


def _as_keys(column: SheetColumn) -> pa.ChunkedArray:
    """A column's cells if they could be IDs. One that mostly repeats itself matches only by chance."""
    type = column.cells.type
    if not (pa.types.is_nested(type) or pa.types.is_binary(type) or pa.types.is_large_binary(type)):
        text = as_text(column)
        text = text.filter(pc.not_equal(text, ""))
        if 2 * pc.count_distinct(text).as_py() > len(text):
            return text
    return pa.chunked_array([], pa.string())
