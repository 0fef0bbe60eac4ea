"""The product export of Magento, or Adobe Commerce. A configurable product lists its variants in one cell."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools, Ints
from espalier.catalog.schema import Kind
from espalier.files.availability import in_stock
from espalier.files.cells import as_text
from espalier.files.ids import as_ids, item_rows
from espalier.files.layouts.product_export import (
    ProductExport,
    Stock,
    by_name,
    is_yes,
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
from espalier.files.sheet import Role, Sheet, SheetColumn, blank, flags, matches, only_where, places_in, taken

_SKU = Role("--layout plain and --id-column", None, ("sku",))
_MARKS = ("product_online", "attribute_set_code", "store_view_code", "configurable_variations")
_IN_CATALOG, _NOT_IN_CATALOG = "catalog(?:, ?search)?|2|4", "not visible individually|search|1|3"


def recognises(sheet: Sheet) -> bool:
    return bool(_SKU.find(sheet.headers) and Role("", None, _MARKS).find(sheet.headers))


def read_products(sheet: Sheet) -> ProductExport:
    skus, in_view = as_text(sheet.required(_SKU)), ~blank(text_of(sheet.named("store_view_code"), sheet))
    overrides = in_view & (places_in(skus, skus.filter(~in_view)) >= 0)
    switched_off = skus.filter(_is_off_in_the_only_view(sheet, "product_online", "0|2") & overrides)
    unlisted = skus.filter(_is_off_in_the_only_view(sheet, "visibility", _NOT_IN_CATALOG) & overrides)
    key = item_rows(sheet.skip(overrides, "for one store view"), _SKU)
    sheet, ids = key.sheet, as_ids(key)
    variations, additional = sheet.named("configurable_variations"), sheet.named("additional_attributes")
    products, options = _variants(sheet, ids, text_of(variations, sheet))
    is_product = products < 0
    details = by_name(sheet, *_pairs(text_of(additional, sheet)))
    for name in options:
        own = details.pop(name, text_of(sheet.named(name), sheet))
        options[name] = pc.coalesce(options[name], own)
    chosen = [sheet.named(name) for name in options]
    sheet = sheet.having({name: cells for name, cells in details.items() if not sheet.named(name)})
    # A variant has no page of its own, so it goes by its product's.
    of_page = filter(None, map(sheet.named, ("name", "categories", "url_key", "visibility")))
    sheet = sheet.having({column.header: only_where(is_product, column.cells) for column in of_page})

    title, categories, regular = sheet.named("name"), sheet.named("categories"), sheet.named("price")
    brand, status = sheet.named("brand", "manufacturer"), status_columns(sheet, ("product_online", "status"))
    types, tags = text_of(sheet.named("product_type"), sheet), sheet.named("tags")
    sites = text_of(sheet.named("product_websites"), sheet)
    return ProductExport(
        key=sheet.required(_SKU).holding(ids),
        parents=taken(ids, products),
        stock=named_stock(sheet) or _stock(sheet, products, matches(types, "configurable|grouped|bundle")),
        status=status,
        hidden={
            "not published": unpublished(sheet, status, is_product) | (places_in(ids, switched_off) >= 0),
            "hidden from the catalog": _is_hidden(sheet) | (places_in(ids, unlisted) >= 0) & is_product,
            "in no website": blank(sites) & (sites.null_count < len(sites)),
            "no variants": matches(types, "configurable") & ~np.isin(np.arange(len(ids)), products),
        },
        common={
            "title": text_of(title, sheet),
            "price": _price(sheet, regular, matches(types, "bundle")),
            "brand": text_of(brand, sheet),
            "categories": lists_from(text_of(categories, sheet), _categories),
            "tags": lists_from(text_of(tags, sheet)),
            "regular_price": values_of(regular, sheet, Kind.NUMBER),
        },
        options=options,
        spent=[key, title, categories, regular, brand, tags, variations, additional, *chosen],
    )


def _is_off_in_the_only_view(sheet: Sheet, name: str, off: str) -> Bools:
    """With one store view, what its rows override is what shoppers see."""
    views = text_of(sheet.named("store_view_code"), sheet).drop_null().unique()
    return matches(text_of(sheet.named(name), sheet), off) & (len(views) == 1)


def _price(sheet: Sheet, regular: SheetColumn | None, bundles: Bools) -> pa.ChunkedArray:
    """A bundle's special price is a percentage of its regular one."""
    special, starts, ends = (sheet.named(f"special_price{end}") for end in ("", "_from_date", "_to_date"))
    if special is not None and bundles.any():
        full, reduced = (values_of(column, sheet, Kind.NUMBER) for column in (regular, special))
        special = special.holding(pc.if_else(bundles, pc.divide(pc.multiply(full, reduced), 100), reduced))
    return price_paid(sheet, regular, special, starts, ends)


def _categories(cell: str) -> list[str]:
    return with_ancestors(split_commas(cell.replace("|", ",")), "/")


def _pairs(text: pa.ChunkedArray) -> tuple[Ints, pa.ChunkedArray, pa.ChunkedArray]:
    """The rows, names and values in cells such as `size=S,color="Red"`. A value may hold commas."""
    marked = pc.replace_substring_regex(text, r",(\w+=)", "\x1f\\1")
    rows, pairs = _split(marked, "\x1f")
    names, values = pc.extract_regex(pairs, r"(?s)^(?P<name>\w+)=(?P<value>.+)$").flatten()
    if flags(pc.starts_with(values, '"')).any():
        values = pc.replace_substring(pc.replace_substring_regex(values, r'^"|"$|"(\|)"', r"\1"), '""', '"')
    return rows, names, values


def _split(text: pa.ChunkedArray, separator: str) -> tuple[Ints, pa.ChunkedArray]:
    parts = pc.split_pattern(text, separator)
    lengths = pc.list_value_length(parts).fill_null(0).to_numpy()
    return np.repeat(np.arange(len(text)), lengths), pc.list_flatten(parts)


def _variants(
    sheet: Sheet, ids: pa.ChunkedArray, variations: pa.ChunkedArray
) -> tuple[Ints, dict[str, pa.ChunkedArray]]:
    """Each row's product or -1, and the options, from cells such as `sku=A,size=S|sku=B,size=M`."""
    owners, entries = _split(variations, "|")
    entry, names, values = _pairs(entries)
    is_sku, children = flags(pc.equal(names, "sku")), np.full(len(entries), -1)
    children[entry[is_sku]] = places_in(values.filter(is_sku), ids)
    children[np.isin(children, owners)] = -1  # There is one level.
    listed = np.flatnonzero(children >= 0)
    rows, firsts = np.unique(children[listed], return_index=True)
    products = np.full(len(ids), -1)
    products[rows] = owners[listed[firsts]]
    shared = np.isin(np.arange(len(ids)), children[listed][products[children[listed]] != owners[listed]])
    sheet.required(_SKU).point_out(shared, "is a variant of several products, and counts for the first")
    kept = ~is_sku & (children[entry] >= 0)
    return products, by_name(sheet, children[entry[kept]], names.filter(kept), values.filter(kept))


def _is_hidden(sheet: Sheet) -> Bools:
    """Magento itself recommends only what is visible in the catalog."""
    column = sheet.named("visibility")
    text = text_of(column, sheet)
    if column is not None:
        column.refuse(
            flags(text.is_valid()) & ~matches(text, f"{_IN_CATALOG}|{_NOT_IN_CATALOG}"),
            "is not one of Magento's visibilities; export from an admin account in English",
        )
    return matches(text, _NOT_IN_CATALOG)


def _stock(sheet: Sheet, products: Ints, composite: Bools) -> Stock:
    """A managed item needs `is_in_stock`, and more than its threshold unless it takes back orders."""
    status, quantity = sheet.named("is_in_stock"), sheet.named("qty")
    decides = status or quantity
    if decides is None:
        raise no_stock(sheet, "no column is named is_in_stock or qty")
    # Not every export shows the shop's own settings. By default it manages stock, and takes no back orders.
    unmanaged = flags(pc.invert(values_of(sheet.named("manage_stock"), sheet, Kind.BOOLEAN)))
    unmanaged &= ~is_yes(sheet.named("use_config_manage_stock"), sheet)
    backorders = is_yes(sheet.named("allow_backorders"), sheet)
    threshold = values_of(sheet.named("out_of_stock_qty"), sheet, Kind.NUMBER).fill_null(0)
    enough = only_where(~composite, pc.greater(values_of(quantity, sheet, Kind.NUMBER), threshold))
    said = pc.coalesce(in_stock(status), enough) if status else enough
    decides.refuse(
        flags(said.is_null()) & ~composite & ~unmanaged,
        "does not say whether the item is in stock (see --available-column)",
    )
    buyable = unmanaged | flags(said.fill_null(True)) & (backorders | flags(enough.fill_null(True)))
    buyable &= (products < 0) | buyable[products]
    uncounted = unmanaged | backorders | composite | flags(pc.less(threshold, 0))
    return Stock(pa.chunked_array([buyable]), quantity, uncounted, status)
