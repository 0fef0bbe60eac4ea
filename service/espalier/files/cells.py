"""Turns a column of cells into values of one kind, or names the first cell that is not one."""

import ast
import json
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from espalier.catalog.schema import Kind
from espalier.catalog.stock import IN_STOCK, NO, OUT_OF_STOCK, UNREADABLE, YES
from espalier.files.numbers import looks_like_number, parse_numbers, refuse_rounded
from espalier.files.sheet import Origin, SheetColumn, counted, flags, matches
from espalier.files.sources import as_cell
from espalier.files.times import parse_times, within_calendar

# What spreadsheets and databases write for "no value". In text, all but errors are words like any other.
MISSING = r"n/?a|nan|nat|null|none|\\N|-|[-+]?inf(?:inity)?|#[a-z/0]+[!?]?|0000-00-00(?: 00:00:00)?"
# What a formula that failed leaves, in English, German and French. Nobody means these as text.
ERROR = (
    r"#(?:n/a|nv|name\?|nom\?|(?:value|ref|div/0|num|null|spill|calc|error|wert|bezug|zahl|valeur|nombre)!)"
)
NULL = ("NULL", "null", "\\N")  # In a file of changes, these clear a value of any kind.
NO_BREAK = "\N{NO-BREAK SPACE}"
BRACKETED = r"(?s)\[.*\]"


def as_kind(column: SheetColumn, kind: Kind) -> pa.ChunkedArray:
    if stored_kind(column.cells.type) is kind and kind is not Kind.TEXT:
        return _from_stored(column, kind)
    if kind is Kind.TEXT:
        return _parse_text(column)
    if kind is Kind.LIST:
        return _parse_lists(column)
    parse = {Kind.NUMBER: parse_numbers, Kind.BOOLEAN: _parse_booleans, Kind.TIME: parse_times}[kind]
    return parse(_without_missing(trimmed(column)))


def stored_kind(type: pa.DataType) -> Kind | None:
    """The kind of a Parquet column, if its type says."""
    if pa.types.is_decimal(type):
        return Kind.NUMBER
    if pa.types.is_date(type):
        return Kind.TIME
    return None if pa.types.is_dictionary(type) else Kind.of(type)


def as_text(column: SheetColumn) -> pa.ChunkedArray:
    """The cells as text, byte for byte if they are text already."""
    cells = column.cells
    if _holds_vectors(cells.type):  # Embeddings are too many numbers to pass through Python.
        numbers = pc.binary_join(cells.cast(pa.list_(pa.string())), ", ")
        return pc.binary_join_element_wise("[", numbers, "]", "")
    if pa.types.is_floating(cells.type):
        with suppress(pa.ArrowInvalid):  # A data frame stores whole numbers as floats once one is blank.
            cells = _finite(cells).cast(pa.int64())
    if pa.types.is_nested(cells.type) or pa.types.is_floating(cells.type) or cells.type == pa.uuid():
        values = cells.to_pylist()
        spell = (lambda value: value and str(value)) if cells.type == pa.uuid() else as_cell
        return pa.chunked_array([map(spell, values)], pa.string())
    try:
        return cells.cast(pa.string())
    except pa.ArrowException:
        raise column.sheet.error(f"column {column.header!r} holds {cells.type}, which is not text") from None


def trimmed(column: SheetColumn) -> SheetColumn:
    """The cells as text with no space around it, and blanks as null."""
    return column.holding(_empty_as_null(pc.utf8_trim_whitespace(as_text(column))))


def unwrapped(text: pa.ChunkedArray, otherwise: pa.ChunkedArray) -> pa.ChunkedArray:
    """What is inside each cell such as `="007"`, which is how a spreadsheet is told to leave text alone."""
    wrapped = flags(pc.starts_with(text, '="'))
    if not wrapped.any():
        return otherwise
    inside = pc.replace_substring(pc.utf8_slice_codeunits(text, 2, -1), '""', '"')
    return pc.if_else(matches(text, r'(?s)="(?:[^"]|"")*"'), inside, otherwise)


def split_list(cell: str) -> list[str]:
    """`a|b`, or a list as JSON or Python writes it."""
    if cell.startswith("[") and (elements := bracketed_list(cell)) is not None:
        return elements
    return [element.strip() for element in cell.split("|") if element.strip()]


def bracketed_list(cell: str) -> list[str] | None:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(elements := parse(cell), list):
                texts = [text for text in map(as_cell, elements) if text is not None]
                "".join(texts).encode()  # An escape can spell half a surrogate pair, which is not text.
                return texts
    return None


def is_textual(cells: pa.ChunkedArray) -> bool:
    """Whether each cell is one value that can be spelled, and not a list, a struct or bytes."""
    return not (pa.types.is_nested(cells.type) or cells.type in (pa.binary(), pa.large_binary()))


def _holds_vectors(type: pa.DataType) -> bool:
    is_list = isinstance(type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and bool(pa.types.is_floating(type.value_type))


def _from_stored(column: SheetColumn, kind: Kind) -> pa.ChunkedArray:
    cells = column.cells
    if kind is Kind.NUMBER:
        exact = pa.types.is_float64(cells.type) or pa.types.is_integer(cells.type)
        # Through text, a float32 price of 19.99 stays 19.99.
        numbers = _finite((cells if exact else cells.cast(pa.string())).cast(pa.float64(), safe=False))
        if not pa.types.is_floating(cells.type):
            refuse_rounded(column, cells, numbers)
        return numbers
    if kind is Kind.TIME:
        micros = cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return within_calendar(column.holding(micros), micros)
    if kind is Kind.LIST and pc.list_flatten(cells).null_count:
        return _parse_lists(column)
    return cells.cast(kind.arrow)


def _parse_text(column: SheetColumn) -> pa.ChunkedArray:
    if column.sheet.origin is Origin.EXPORTED:
        return as_text(column)
    if is_structured(column):
        return _empty_as_null(as_text(column))
    text = _without_missing(trimmed(column), ERROR).cells
    return unwrapped(text, _as_typed(text))


def _as_typed(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Accents and spaces as a keyboard gives them, so that a filter matches what looks the same."""
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    return pc.replace_substring(pc.utf8_normalize(text, "NFC"), NO_BREAK, " ")


def _parse_booleans(column: SheetColumn) -> pa.ChunkedArray:
    """Words, or a quantity: more than none is true."""
    text = column.cells
    yes = matches(text, f"{YES}|{IN_STOCK}")
    words = yes | matches(text, f"{NO}|{OUT_OF_STOCK}")
    quantities = pc.if_else(words, None, text)
    column.refuse(flags(quantities.is_valid()) & ~looks_like_number(quantities), UNREADABLE)
    return pc.if_else(
        words, yes, pc.match_substring_regex(quantities, "(?i)^[^-\N{MINUS SIGN}(e]*[1-9](?:.*[^-])?$")
    )


def _parse_lists(column: SheetColumn) -> pa.ChunkedArray:
    """A blank cell is the empty list. The word `null`, an error, or a null among real arrays is null."""
    text = trimmed(column).cells
    if not is_structured(column):
        failed = _without_missing(column.holding(text), ERROR).cells.is_null()
        text = pc.if_else(pc.and_(failed, text.is_valid()), "null", text)
        text = pc.if_else(matches(text, BRACKETED), text, _as_typed(text))
    if (matches(text, BRACKETED) != flags(text.is_valid())).any() or not is_structured(column):
        text = pc.fill_null(text, "")
    distinct = text.unique().drop_null()
    lists = [None if cell == "null" else split_list(cell) for cell in distinct.to_pylist()]
    return pa.array(lists, Kind.LIST.arrow).take(pc.index_in(text, distinct))


def is_structured(column: SheetColumn) -> bool:
    return column.sheet.origin in (Origin.STRUCTURED, Origin.EXPORTED)


def _without_missing(column: SheetColumn, pattern: str = MISSING) -> SheetColumn:
    missing = matches(column.cells, pattern)
    if not missing.any():
        return column
    example = column.cells[int(missing.argmax())].as_py()
    column.notice(f"no value in {counted(column.sheet.rows[missing], f'with the likes of {example!r}')}")
    return column.holding(pc.if_else(missing, None, column.cells))


def _empty_as_null(text: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.equal(text, ""), None, text)


def _finite(numbers: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.is_finite(numbers), numbers, None)
