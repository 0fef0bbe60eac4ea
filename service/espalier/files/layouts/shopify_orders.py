"""Shopify's order export. Each row is a line of an order, and only the first has the order's own cells."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from espalier.files.cells import as_text
from espalier.files.layouts.product_export import text_of, unescaped
from espalier.files.sheet import Role, Sheet, blank, matches, only_where, places_in, taken

USER_NAMES, ITEM_NAMES = ("Email",), ("Lineitem sku", "Lineitem name")
COLUMNS = (*USER_NAMES, *ITEM_NAMES, "Name", "Financial Status", "Cancelled at", "Phone", "Payment Method")


def recognises(sheet: Sheet) -> bool:
    return all(Role("", None, names).find(sheet.headers) for names in (("Name",), ITEM_NAMES))


def event_rows(sheet: Sheet) -> Sheet:
    """A line with no SKU names its item by its title, which a catalog can turn into a product."""
    orders = text_of(sheet.named("Name"), sheet)
    for column in map(sheet.column, sheet.cells.column_names):
        if not column.name.startswith("lineitem") and (empty := blank(text := as_text(column))).any():
            own = taken(text.filter(~empty), places_in(orders, orders.filter(~empty)))
            sheet = sheet.having({column.header: pc.if_else(empty, own, text)})
    undone = ~blank(text_of(sheet.named("Cancelled at"), sheet))
    undone |= matches(text_of(sheet.named("Financial Status"), sheet), "refunded|voided|expired")
    sheet = sheet.skip(undone, "of returns or cancellations")
    sheet = sheet.skip(matches(text_of(sheet.named("Payment Method"), sheet), ".*bogus.*"), "of test orders")

    options = sheet.options
    user = sheet.required(Role("--user-column", options.user_column, ("Customer ID", *USER_NAMES)))
    item = sheet.required(Role("--item-column", options.item_column, ITEM_NAMES))
    columns = {"event_type": pa.chunked_array([pa.repeat("purchase", len(sheet.rows))])}
    if user.name == "email" and sheet.named("Phone") is not None:
        # A spreadsheet drops the plus, or rounds the number, which then names nobody.
        phones = text_of(sheet.named("Phone"), sheet)
        phones = pc.replace_substring_regex(
            only_where(matches(phones, r"'?\+?\d{7,15}"), phones), r"^\D*(\d+)$", r"+\1"
        )
        columns[user.header] = pc.coalesce(text_of(user, sheet), phones)
    if item.name == "lineitem_sku":
        skus = unescaped(item.holding(as_text(item)), r"[-+=@\d]")
        titles = text_of(sheet.named("Lineitem name"), sheet)
        columns[item.header] = pc.coalesce(only_where(~blank(skus), skus), titles)
    options = replace(options, user_column=user.header, item_column=item.header)
    if options.order_column is None and (name := sheet.named("Name")):
        options = replace(options, order_column=name.header)
    return replace(sheet.having(columns), options=options)
