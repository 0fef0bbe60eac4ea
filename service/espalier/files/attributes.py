"""The names and values of the attributes that an item file's columns become."""

from collections.abc import Mapping
from itertools import count

import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.catalog.schema import BUILT_IN, Kind, Schema, shown, suggestion
from espalier.errors import InvalidInput
from espalier.files.cells import as_kind, as_text
from espalier.files.kinds import typed
from espalier.files.layouts.product_export import ProductExport
from espalier.files.sheet import Sheet, SheetColumn, blank, flags, letters, only_where, snake_case

_VARIANT_ID = "variant_id"  # In a filter, this is the variant's own ID.


def attribute_names(sheet: Sheet, headers: list[str], known: Schema, variants: bool) -> dict[str, str]:
    """Each attribute's name, with its header."""
    names: dict[str, str] = {}
    for header, name in zip(headers, _names(sheet, headers, known, variants), strict=True):
        if name in names:
            raise sheet.error(f"columns {shown(names[name])} and {shown(header)} would both be named {name}")
        names[name] = header
    return names


def inheriting(column: SheetColumn, values: pa.ChunkedArray, variants: Bools) -> pa.ChunkedArray:
    """A product's blank list is empty. A variant's is null, so that it takes its product's."""
    if not pa.types.is_list(values.type) or not variants.any():
        return values
    unset = flags(column.cells.is_null()) if pa.types.is_nested(column.cells.type) else blank(as_text(column))
    return only_where(~(variants & unset), values)


def export_attributes(
    export: ProductExport, known: Schema, varied: Bools
) -> tuple[dict[str, pa.ChunkedArray], str | None]:
    """A shop's attributes, and the name of its quantity, which is null in the `varied` products' rows.

    Nobody chooses the columns of an export, so one whose name is taken is renamed, and not refused.
    """
    sheet, variants = export.key.sheet, flags(export.parents.is_valid())
    spent = {column.header for column in [*export.spent, export.stock.status] if column is not None}
    headers = [header for header in sheet.headers if header not in spent]
    others = _names(sheet, headers, known, bool(variants.any()))
    reserved = {*BUILT_IN, _VARIANT_ID, *export.common, *others}
    options = {
        f"option_{name}" if name in reserved else name: cells for name, cells in export.options.items()
    }
    attributes = {}
    for name, cells in {**export.common, **options}.items():
        # Sizes are text even if today's are all numbers. The layout's own lists are lists in any catalog.
        kind = Kind.of(cells.type) or Kind.TEXT
        kinds = {name: kind if kind is Kind.LIST and name in export.common else known.get(name, kind)}
        attributes[name] = typed(SheetColumn(sheet, name, cells), name, kinds)
        if kind is Kind.LIST is Kind.of(attributes[name].type):
            unset = pc.and_(attributes[name].is_null(), ~variants)
            attributes[name] = pc.if_else(unset, pa.scalar([], kind.arrow), attributes[name])
    quantity = None
    for header, name in zip(headers, others, strict=True):
        if name in attributes:
            name = next(
                free for n in count(1) if (free := f"file_{name}" + f"_{n}" * (n > 1)) not in attributes
            )
        column = sheet.column(header)
        if export.stock.quantity is not None and header == export.stock.quantity.header:
            column, quantity = column.holding(only_where(~varied, column.cells)), name
        attributes[name] = inheriting(column, _typed_or_text(column, name, known), variants)
    check_types(sheet, {name: name for name in attributes})
    return attributes, quantity


def check_types(sheet: Sheet, headers: Mapping[str, str]) -> None:
    """A mistyped --types is refused, unless it may be meant for the event file's --where."""
    present = {letters(name) for name in [*headers, *sheet.headers]}
    for name in sheet.options.types:
        if letters(name) not in present and letters(name) not in letters(sheet.options.where or ""):
            raise sheet.error(
                f"--types names {shown(name)}, which is not a column{suggestion(name, headers)}"
            )


def _names(sheet: Sheet, headers: list[str], known: Schema, variants: bool) -> list[str]:
    """A name of the catalog's wins over another spelling of it."""
    spellings = {letters(name): name for name in known}
    names = []
    for header in headers:
        name = snake_case(header) or f"column_{sheet.headers.index(header) + 1}"
        name = header if header in known else name if name in known else spellings.get(letters(name), name)
        names.append(f"file_{name}" if name in BUILT_IN or (variants and name == _VARIANT_ID) else name)
    return names


def _typed_or_text(column: SheetColumn, name: str, known: Schema) -> pa.ChunkedArray:
    """An export is not refused for a doubt about a column that decides nothing, such as a date of editing."""
    try:
        return typed(column, name, known)
    except InvalidInput as error:
        if name in known or letters(name) in map(letters, column.sheet.options.types):
            raise
        column.notice(f"read as text, since {error}")
        return as_kind(column, Kind.TEXT)
