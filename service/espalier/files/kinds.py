"""Decides a column's kind: the one that the user gave, the catalog's, the file's own, or else a guess."""

import re
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from espalier.catalog.schema import Kind, shown
from espalier.catalog.stock import QUANTITY_NAMES
from espalier.errors import InvalidInput
from espalier.files.cells import (
    BRACKETED,
    MISSING,
    as_kind,
    as_text,
    bracketed_list,
    stored_kind,
    trimmed,
)
from espalier.files.numbers import looks_like_code, looks_like_measure, looks_like_number
from espalier.files.sheet import Origin, SheetColumn, flags, letters, matches
from espalier.files.times import looks_like_count_of_time, looks_like_time

# Names decide only where the cells cannot: a column of 0 and 1, of day numbers, or of nothing.
TIME_NAME = re.compile(r"(.*_)?(date|time|timestamp|added|created|updated|released)(_.*)?|.*_(at|on)")
_BOOLEAN_NAME = re.compile(r"(is|has|on|in)_.*")
_NUMBER_NAME = re.compile(r"(.*_)?(price|cost|qty|quantity|stock|weight|length|width|height)(_.{1,3})?")
PROSE_NAME = re.compile(r"(.*_)?(title|name|description|summary|text|body|html|note|notes)(_.*)?")
_VECTOR = r"\[?[-+e\d.,|\s]*\.\d{4}[-+e\d.,|\s]*\]?"
_LIST_SHARE = 0.05  # Of cells with a `|`. Below it, they are more likely slips in a text column.


def typed(column: SheetColumn, name: str, known: Mapping[str, Kind]) -> pa.ChunkedArray:
    """The values of the attribute `name`. A catalog that has it already gives its kind in `known`."""
    given = {letters(key): kind for key, kind in column.sheet.options.types.items()}
    if (kind := given.get(letters(name))) is not None:
        if kind not in list(Kind):
            raise InvalidInput(f"--types gives {name} the type {shown(kind)}; use {', '.join(Kind)}")
        return as_kind(column, Kind(kind))
    try:
        return as_kind(column, known.get(name) or _guess(column, name))
    except InvalidInput as error:
        if name in known:
            retype = f"; --replace with --types {name}=text changes that" * (known[name] is not Kind.TEXT)
            raise InvalidInput(f"{error} (the catalog has {name} as {known[name]}{retype})") from None
        raise InvalidInput(f"{error} (or keep it as text with --types {name}=text)") from None


def _guess(column: SheetColumn, name: str) -> Kind:
    stored = stored_kind(column.cells.type)
    if stored is not None and column.sheet.origin is Origin.EXPORTED:
        return stored
    if pa.types.is_decimal(column.cells.type):
        return Kind.TEXT if looks_like_code(as_text(column)).any() else Kind.NUMBER
    if stored is not None and stored is not Kind.TEXT and not pa.types.is_integer(column.cells.type):
        return stored
    column = trimmed(column)
    counts_stock = name in QUANTITY_NAMES
    text = column.cells.filter(~matches(column.cells, MISSING)).drop_null()
    if not len(text) and counts_stock:
        return Kind.NUMBER
    if not len(text):
        hints = {Kind.BOOLEAN: _BOOLEAN_NAME, Kind.TIME: TIME_NAME, Kind.NUMBER: _NUMBER_NAME}
        return next((kind for kind, hint in hints.items() if hint.fullmatch(name)), Kind.TEXT)
    yes_or_no = (bool(_BOOLEAN_NAME.fullmatch(name)) and not counts_stock) or column.header.endswith("?")
    if matches(text, "true|false|yes|no|y|n|in.?stock|out.?of.?stock" + "|0|1" * yes_or_no).all():
        return Kind.BOOLEAN
    if TIME_NAME.fullmatch(name) and looks_like_count_of_time(text).all():
        return Kind.TIME
    if _is_list(column, name, text):
        return Kind.LIST
    return _number_or_time(column, name, text)


def _is_list(column: SheetColumn, name: str, text: pa.ChunkedArray) -> bool:
    if matches(text[:1000], _VECTOR).all():
        return False  # An embedding stays one text, which only training takes apart.
    bracketed = text.filter(matches(text, BRACKETED))
    arrays = len(bracketed) * all(bracketed_list(cell) is not None for cell in bracketed[:100].to_pylist())
    if arrays == len(text):
        return True
    several = arrays + flags(pc.match_substring(text, "|")).sum()
    if not several or PROSE_NAME.fullmatch(name):
        return False
    if name.endswith("s") or several >= _LIST_SHARE * len(text):
        return True
    column.notice(f"read as text, though a few cells look like lists; --types {name}=list splits them")
    return False


def _number_or_time(column: SheetColumn, name: str, text: pa.ChunkedArray) -> Kind:
    """Text, unless every cell is a number or every cell a time. A near miss is pointed out."""
    if looks_like_code(text).any():
        return Kind.TEXT
    if not TIME_NAME.fullmatch(name) and matches(text, r"\d\d?[-.]\d\d?[-.]\d\d").all():
        return Kind.TEXT  # As likely a version or a size as a date.
    for kind, looks_right in ((Kind.NUMBER, looks_like_number), (Kind.TIME, looks_like_time)):
        if not looks_right(text[:1000]).any():
            continue
        if (share := looks_right(text).mean()) == 1:
            return kind
        if share >= 0.5:
            odd = (
                flags(column.cells.is_valid()) & ~looks_right(column.cells) & ~matches(column.cells, MISSING)
            )
            column.point_out(odd, f"is not a {kind}, so the whole column is read as text")
            return Kind.TEXT
    if looks_like_measure(text[:1000]).all():
        column.notice(f"read as text because of its units; --types {name}=number drops them")
    return Kind.TEXT
