"""Google Merchant Center's feeds. Each row is an offer, and `item_group_id` can make products of them."""

import re
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from espalier.catalog.schema import Kind
from espalier.files.availability import in_stock
from espalier.files.cells import as_text
from espalier.files.ids import as_ids, item_rows
from espalier.files.layouts.product_export import (
    ProductExport,
    Stock,
    lists_from,
    named_stock,
    no_stock,
    price_paid,
    split_commas,
    status_columns,
    text_of,
    unpublished,
    values_of,
    with_ancestors,
)
from espalier.files.sheet import Origin, Role, Sheet, blank, flags, matches, only_where, places_in
from espalier.files.variants import read_parents

ID = Role("--layout plain and --id-column", None, ("id", "g:id"))

_MARKS = ("image_link", "item_group_id", "google_product_category", "link", "gtin", "mpn")
_OPTIONS = ("color", "size", "material", "pattern", "age_group", "gender")


def recognises(sheet: Sheet) -> bool:
    if sheet.origin is Origin.XML or "g:id" in sheet.headers:
        return True
    marks = [name for name in _MARKS if sheet.named(name)]
    least = 3 if sheet.named("availability") is None else 1 if set(marks) - {"gtin", "mpn"} else len(_MARKS)
    return bool(sheet.named("id") and sheet.named("title") and sheet.named("price") and len(marks) >= least)


def read_products(sheet: Sheet) -> ProductExport:
    headers = [header.removeprefix("g:") for header in sheet.headers]
    if len(set(headers)) == len(headers):
        sheet = replace(sheet, headers=headers, cells=sheet.cells.rename_columns(headers))
    key = item_rows(sheet, ID)
    sheet, ids, parents = key.sheet, as_ids(key), text_of(None, key.sheet)
    given = sheet.options.parent_column
    if group := sheet.optional(Role("--parent-column", given and given.removeprefix("g:"), ())):
        # A group often has the ID of its first offer, which must not then stand for the others' stock.
        groups = as_text(group)
        clash = places_in(ids, groups.filter(pc.not_equal(groups, ids))) >= 0
        key.point_out(clash, "is also a group's ID, so this offer's ID is written twice, with / between")
        groups = pc.if_else(clash & blank(groups), ids, groups)
        ids = pc.if_else(clash, pc.binary_join_element_wise(ids, ids, "/"), ids)
        parents = read_parents(group.holding(groups), ids)

    title, brand, regular, tags = map(sheet.named, ("title", "brand", "price", "tags"))
    period = sheet.named("sale_price_effective_date")
    bounds = pc.extract_regex(text_of(period, sheet), "^(?P<start>[^/]*)/(?P<end>[^/]*)$").flatten()
    own, googles = (text_of(sheet.named(name), sheet) for name in ("product_type", "google_product_category"))
    googles = pc.replace_substring(only_where(~matches(googles, r"\d+"), googles), ",", "\\,")
    options = [column for name in _OPTIONS if (column := sheet.named(name))]
    status = status_columns(sheet)
    return ProductExport(
        key=key.holding(ids),
        parents=parents,
        stock=named_stock(sheet) or _stock(sheet),
        status=status,
        hidden={"not published": unpublished(sheet, status, np.zeros(len(ids), np.bool_))},
        common={
            "title": text_of(title, sheet),
            "price": price_paid(
                sheet, regular, sheet.named("sale_price"), *(period and period.holding(at) for at in bounds)
            ),
            "brand": text_of(brand, sheet),
            "categories": lists_from(pc.coalesce(own, googles), _categories),
            "tags": lists_from(text_of(tags, sheet)),
            "regular_price": values_of(regular, sheet, Kind.NUMBER),
        },
        options={column.name: text_of(column, sheet) for column in options},
        spent=[key, group, title, brand, regular, tags, *options],
    )


def _categories(cell: str) -> list[str]:
    """Commas part the paths, unless they are within quotes."""
    escaped = re.sub(r'"([^"]*,[^"]*)"', lambda path: re.sub(r"(?<!\\),", r"\\,", path[1]), cell)
    return with_ancestors(split_commas(escaped))


def _stock(sheet: Sheet) -> Stock:
    """Pre-orders and back orders can be bought."""
    column = sheet.named("availability")
    if column is None:
        raise no_stock(sheet, "no column is named availability")
    said = in_stock(column)
    column.refuse(flags(said.is_null()), "does not say whether the item is in stock (see --available-column)")
    return Stock(said, status=column)
