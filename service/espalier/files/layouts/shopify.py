"""Shopify's product export, with its older or its newer headers.

The rows of one handle are a product. The row with the title holds the product's own values, each row with an
option, a SKU or a price is a variant, and the rest add images.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.catalog.schema import Kind
from espalier.catalog.stock import NO, YES
from espalier.errors import InvalidInput
from espalier.files.cells import as_text
from espalier.files.ids import as_ids, repeated_rows, total_row
from espalier.files.layouts.product_export import (
    ProductExport,
    Stock,
    from_pairs,
    lists_from,
    named_stock,
    no_stock,
    status_columns,
    text_of,
    unescaped,
    unpublished,
    values_of,
    with_ancestors,
)
from espalier.files.sheet import Role, Sheet, blank, flags, matches, only_where, places_in, snake_case

HANDLE = Role("--layout plain and --id-column", None, ("Handle", "URL handle"))
QUANTITY = ("Variant Inventory Qty", "Inventory quantity")

_SKU, _PRICE = ("Variant SKU", "SKU"), ("Variant Price", "Price")
_OPTIONS = [(f"Option{number} Name", f"Option{number} Value") for number in (1, 2, 3)]
_OF_VARIANT = re.compile(
    r"variant_.*|option\d_value|sku|barcodes?|(compare_at_|unit_)?price(_.*)?|cost_per_item|charge_tax|tax_code"
    r"|inventory_.*|continue_selling.*|weight_(value|unit).*|requires_shipping|fulfillment_service|packed_.*"
)


def recognises(sheet: Sheet) -> bool:
    marks = Role("", None, ("Option1 Value", "Variant SKU", "Variant Price", *QUANTITY, "Body (HTML)"))
    return bool(HANDLE.find(sheet.headers) and marks.find(sheet.headers))


def read_products(sheet: Sheet) -> ProductExport:
    sheet, is_product = _products_then_variants(sheet)
    handle, price = sheet.required(HANDLE), sheet.named(*_PRICE)
    handles = as_ids(handle)
    products = places_in(handles, handles)
    option_columns = [(sheet.named(name), sheet.named(value)) for name, value in _OPTIONS]
    pairs = [(text_of(name, sheet).take(products), text_of(value, sheet)) for name, value in option_columns]
    ids = pc.if_else(is_product, handles, _variant_ids(sheet, handles, [values for _, values in pairs]))
    handle.holding(ids).refuse(
        places_in(ids, ids) != np.arange(len(ids)), "is also in an earlier row; a variant needs one row"
    )

    title, vendor, tags = sheet.named("Title"), sheet.named("Vendor"), sheet.named("Tags")
    paths = (text_of(sheet.named(name), sheet) for name in ("Product Category", "Type"))
    categories = only_where(is_product, pc.binary_join_element_wise(*paths, "\n", null_handling="replace"))
    status = status_columns(sheet, ("Status",), ("Published", "Published on online store"))
    return ProductExport(
        key=handle.holding(ids),
        parents=only_where(~is_product, handles),
        stock=named_stock(sheet) or _stock(sheet, is_product),
        status=status,
        hidden={"not published": unpublished(sheet, status, is_product)},
        common={
            "title": text_of(title, sheet),
            "price": values_of(price, sheet, Kind.NUMBER),
            "brand": text_of(vendor, sheet),
            "categories": lists_from(categories, lambda cell: with_ancestors(cell.split("\n"))),
            "tags": lists_from(text_of(tags, sheet)),
        },
        # A product with no options has one variant, whose option Title is Default Title.
        options=from_pairs(
            sheet, [(names, only_where(~matches(values, "Default Title"), values)) for names, values in pairs]
        ),
        spent=[handle, title, vendor, tags, price, *(column for pair in option_columns for column in pair)],
    )


def _products_then_variants(sheet: Sheet) -> tuple[Sheet, Bools]:
    """A sheet in which each item has a row with its own cells alone, and which rows are products."""
    sheet = sheet.skip(blank(as_text(sheet.required(HANDLE))), "with no handle")
    if not len(sheet.rows):
        raise InvalidInput(f"{sheet.path} holds no items")
    sheet = sheet.skip(total_row(sheet), "of totals")
    codes = (sheet.named(*_SKU), sheet.named("Variant Barcode", "Barcode"))
    sheet = sheet.having({column.header: unescaped(column, r"[-+=@\d]") for column in codes if column})
    sheet = sheet.skip(_copies(sheet), "like an earlier one")
    handle = sheet.required(HANDLE)
    handles = as_text(handle)
    titled_first = np.argsort(blank(text_of(sheet.named("Title"), sheet)), kind="stable")
    heads = titled_first[np.unique(places_in(handles, handles.take(titled_first)))]
    sold = _is_variant(sheet)
    sold[heads] |= places_in(handles.take(heads), handles.filter(sold)) < 0  # Every product has a variant.
    rows = np.concatenate([heads, np.flatnonzero(sold)])
    is_product, sheet = np.arange(len(rows)) < len(heads), sheet.take(rows)
    own = {
        header: only_where(is_product != bool(_OF_VARIANT.fullmatch(snake_case(header))), sheet.cells[header])
        for header in sheet.headers
        if header != handle.header
    }
    return sheet.having(own), is_product


def _is_variant(sheet: Sheet) -> Bools:
    marks = [text_of(sheet.named(*names), sheet) for names in (_OPTIONS[0][1:], _SKU, _PRICE)]
    return np.array(pc.coalesce(*marks).is_valid(), np.bool_)


def _copies(sheet: Sheet) -> Bools:
    copies = _is_variant(sheet)
    variants = sheet.keep(copies)
    handle = variants.required(HANDLE)
    names = (_SKU, *(option[1:] for option in _OPTIONS))
    parts = [text_of(variants.named(*each), variants) for each in names]
    keys = pc.binary_join_element_wise(as_text(handle), *parts, "/", null_handling="skip")
    copies[np.flatnonzero(copies)] = repeated_rows(handle.holding(keys))
    return copies


def _variant_ids(sheet: Sheet, handles: pa.ChunkedArray, options: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Shopify lets variants share a SKU, or have a handle for one. Such a SKU cannot be an ID."""
    first, *rest = options
    spelled = pc.binary_join_element_wise(
        handles, first.fill_null("Default Title"), *rest, "/", null_handling="skip"
    )
    if (column := sheet.named(*_SKU)) is None:
        return spelled
    skus = as_ids(column.holding(only_where(~blank(as_text(column)), as_text(column))))
    firsts = places_in(skus, skus) + 1
    shared = (firsts > 0) & (np.bincount(firsts)[firsts] > 1) | (places_in(skus, handles) >= 0)
    column.point_out(shared, "names more than one item, so its variants go by their handle and options")
    return pc.coalesce(only_where(~shared, skus), spelled)


def _stock(sheet: Sheet, is_product: Bools) -> Stock:
    """A variant can be bought if it has stock, if nothing tracks its stock, or if it sells on without any."""
    quantity, tracker = sheet.named(*QUANTITY), sheet.named("Variant Inventory Tracker", "Inventory tracker")
    uncounted = np.zeros(len(is_product), np.bool_) if tracker is None else blank(as_text(tracker))
    if policy := sheet.named("Variant Inventory Policy", "Continue selling when out of stock"):
        text = text_of(policy, sheet)
        sells_on = matches(text, f"continue|{YES}")
        policy.refuse(
            ~blank(text) & ~sells_on & ~matches(text, f"deny|{NO}"),
            "is not deny or continue (--available-column names a column that gives the stock by itself)",
        )
        uncounted |= sells_on
    counts = values_of(quantity, sheet, Kind.NUMBER)
    if counts.null_count == len(counts) and not (uncounted | is_product).all():
        raise no_stock(sheet, f"it gives no {QUANTITY[0]}, as happens in a shop with several locations")
    in_stock = pa.chunked_array([uncounted | flags(pc.greater(counts, 0))])
    return Stock(in_stock, quantity, uncounted)
