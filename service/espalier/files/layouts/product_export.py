"""What a layout makes of a product export, and the steps that layouts share."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools, Ints
from espalier.catalog.schema import Kind, Schema
from espalier.catalog.values import DAY, now_micros
from espalier.errors import InvalidInput
from espalier.files.availability import NO_COLUMN, in_stock, is_attribute_too, is_unpublished
from espalier.files.cells import as_kind, trimmed
from espalier.files.sheet import Role, Sheet, SheetColumn, blank, flags, snake_case, taken

_MAX_OPTIONS = 1000  # As many attributes as the feed can give a catalog.
_MAX_DEPTH = 32  # Of a category. Each level repeats those above it.


@dataclass(frozen=True)
class Stock:
    in_stock: pa.ChunkedArray  # Null where the file is silent. It is not read for a product with variants.
    quantity: SheetColumn | None = None
    uncounted: Bools | None = None  # The rows that can be sold whatever their quantity.
    status: SheetColumn | None = None  # It becomes `available`, and no attribute.


@dataclass(frozen=True)
class ProductExport:
    """One row for each item. The sheet's columns become attributes, but for those in `spent`."""

    key: SheetColumn  # The items' IDs.
    parents: pa.ChunkedArray
    stock: Stock
    status: Sequence[SheetColumn]  # The columns that say whether an item is published.
    hidden: Mapping[str, Bools]  # The rows that are unavailable whatever their stock, by the reason.
    common: Mapping[str, pa.ChunkedArray]  # title, price, brand, categories and tags.
    options: Mapping[str, pa.ChunkedArray] = field(default_factory=dict)
    spent: Iterable[SheetColumn | None] = ()


def text_of(column: SheetColumn | None, sheet: Sheet) -> pa.ChunkedArray:
    """Trimmed text, with null for a blank and for a column that the file lacks."""
    if column is None:
        return pa.chunked_array([pa.nulls(len(sheet.rows), pa.string())])
    return trimmed(column.holding(as_kind(column, Kind.TEXT))).cells


def values_of(column: SheetColumn | None, sheet: Sheet, kind: Kind) -> pa.ChunkedArray:
    return text_of(None, sheet).cast(kind.arrow) if column is None else as_kind(column, kind)


def is_yes(column: SheetColumn | None, sheet: Sheet) -> Bools:
    return flags(values_of(column, sheet, Kind.BOOLEAN))


def named_stock(sheet: Sheet) -> Stock | None:
    """The stock as --available-column gives it, which takes the place of the layout's own rule."""
    given = sheet.options.available_column
    if given is None:
        return None
    if given == NO_COLUMN and given not in sheet.headers:
        return Stock(values_of(None, sheet, Kind.BOOLEAN))
    column = sheet.required(Role("--available-column", given, ()))
    if is_attribute_too(column, Schema()):
        return Stock(in_stock(column), quantity=column)
    return Stock(in_stock(column), status=column)


def no_stock(sheet: Sheet, lacking: str) -> InvalidInput:
    return sheet.error(
        f"its stock cannot be read, since {lacking}; name the column that gives it with --available-column, "
        f"or pass --available-column {NO_COLUMN} to take every item as in stock"
    )


def status_columns(sheet: Sheet, *usual: Sequence[str]) -> list[SheetColumn]:
    """The user's choice, or those of the layout's columns that the file has. Each has several names."""
    given = sheet.options.status_column
    if given is not None:
        absent = given == NO_COLUMN and given not in sheet.headers
        return [] if absent else [sheet.required(Role("--status-column", given, ()))]
    columns = [column for names in usual if (column := sheet.named(*names)) is not None]
    if usual and not columns:
        raise sheet.error(
            f"nothing says which items are published, since no column is named {usual[0][0]}; name one with "
            f"--status-column, or pass --status-column {NO_COLUMN} to take every item as published"
        )
    return columns


def unpublished(sheet: Sheet, status: Sequence[SheetColumn], is_product: Bools) -> Bools:
    """A product must give its status, and a variant may."""
    hidden, silent = np.zeros(len(sheet.rows), np.bool_), is_product
    for column in status:
        hidden |= is_unpublished(column)
        silent = silent & blank(trimmed(column).cells)
    if status:
        status[0].refuse(silent, "does not say whether the item is published (see --status-column)")
    return hidden


def price_paid(
    sheet: Sheet,
    regular: SheetColumn | None,
    sale: SheetColumn | None,
    starts: SheetColumn | None,
    ends: SheetColumn | None,
) -> pa.ChunkedArray:
    """The sale price where it is lower and its period includes now. An end with no time is a whole day."""
    full, reduced = (values_of(column, sheet, Kind.NUMBER) for column in (regular, sale))
    on_sale, now = flags(reduced.is_valid()) & ~flags(pc.greater_equal(reduced, full)), now_micros()
    if on_sale.any():
        first, last = (values_of(column, sheet, Kind.TIME).cast(pa.int64()) for column in (starts, ends))
        last = pc.if_else(last.fill_null(0).to_numpy() % DAY == 0, pc.add(last, DAY), last)
        on_sale &= ~flags(pc.greater(first, now)) & ~flags(pc.less(last, now))
    return pc.if_else(on_sale, reduced, full)


def split_commas(cell: str) -> list[str]:
    r"""`a, b\, c` is `a` and `b, c`."""
    parts = (part.replace("\\,", ",").strip() for part in re.split(r"(?<!\\),", cell))
    return list(dict.fromkeys(filter(None, parts)))


def with_ancestors(paths: Iterable[str], separator: str = " > ") -> list[str]:
    """`A > B` gives `A`, `A > B` and `B`, so that a filter can name a category by its path or its name."""
    categories = []
    for path in paths:
        parts = re.split(rf"(?<!\\){separator.strip()}", path, maxsplit=_MAX_DEPTH)
        names = [name for part in parts if (name := part.strip().replace("\\/", "/"))]
        for depth, name in enumerate(names, 1):
            categories += [separator.join(names[:depth]), name]
    return list(dict.fromkeys(categories))


def lists_from(text: pa.ChunkedArray, split: Callable[[str], list[str]] = split_commas) -> pa.ChunkedArray:
    """Each cell as a list. Cells repeat, so each is split once."""
    distinct = text.unique().drop_null()
    return pa.array(map(split, distinct.to_pylist()), Kind.LIST.arrow).take(pc.index_in(text, distinct))


def by_name(
    sheet: Sheet, rows: Ints, names: pa.ChunkedArray, values: pa.ChunkedArray
) -> dict[str, pa.ChunkedArray]:
    """A column for each name, from triples of a row, a name and a value."""
    given = np.flatnonzero(flags(names.is_valid()) & flags(values.is_valid()))
    spelled = names.take(given).combine_chunks().dictionary_encode()
    if len(spelled.dictionary) > _MAX_OPTIONS:
        raise sheet.error(
            f"its items have {len(spelled.dictionary):,} options; the limit is {_MAX_OPTIONS:,}"
        )
    spellings = np.array([snake_case(name) for name in spelled.dictionary.to_pylist()], np.str_)
    codes, columns = spelled.indices.to_numpy(), {}
    for name in sorted(set(spellings.tolist()) - {""}):
        these, places = given[(spellings == name)[codes]], np.full(len(sheet.rows), -1)
        places[rows[these]] = these
        columns[name] = taken(values, places)
    return columns


def from_pairs(
    sheet: Sheet, pairs: Sequence[tuple[pa.ChunkedArray, pa.ChunkedArray]]
) -> dict[str, pa.ChunkedArray]:
    """A column for each name, from pairs of columns such as `Option1 Name` and `Option1 Value`."""
    names, values = (
        pa.chunked_array([chunk for pair in pairs for chunk in pair[side].chunks], pa.string())
        for side in (0, 1)
    )
    return by_name(sheet, np.tile(np.arange(len(sheet.rows)), len(pairs)), names, values)


def unescaped(column: SheetColumn, before: str) -> pa.ChunkedArray:
    """Without the apostrophe that stops a spreadsheet from rewriting a cell which starts like `before`."""
    cells = column.cells
    if cells.type != pa.string() or not flags(pc.starts_with(cells, "'")).any():
        return cells
    return pc.replace_substring_regex(cells, f"^'({before})", r"\1")
