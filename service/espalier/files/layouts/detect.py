"""Which layout a file has: the one that --layout names, or else the one that its header shows."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from espalier.catalog.schema import PARENT
from espalier.files.ids import id_role
from espalier.files.layouts import ga4, magento, merchant, shopify, shopify_orders, woocommerce
from espalier.files.layouts.product_export import ProductExport
from espalier.files.options import FileOptions
from espalier.files.sheet import Sheet
from espalier.files.sources import read_sheet

PLAIN = "plain"

_ITEMS = {"shopify": shopify, "magento": magento, "woocommerce": woocommerce, "merchant": merchant}
_EVENTS = {"shopify": shopify_orders, "ga4": ga4}

PRODUCTS: dict[str, Callable[[Sheet], ProductExport]] = {
    name: each.read_products for name, each in _ITEMS.items()
}
EVENT_ROWS: dict[str, Callable[[Sheet], Sheet]] = {name: each.event_rows for name, each in _EVENTS.items()}

# The names by which a header is found, and the columns that are read, before the layout is known.
USER_NAMES = [name for each in _EVENTS.values() for name in each.USER_NAMES]
ITEM_NAMES = [name for each in _EVENTS.values() for name in each.ITEM_NAMES]
EVENT_COLUMNS = [name for each in _EVENTS.values() for name in each.COLUMNS]


def read_item_sheet(path: Path, options: FileOptions) -> Sheet:
    key = id_role(options)
    key = replace(key, usual=[*key.usual, *shopify.HANDLE.usual, *merchant.ID.usual])
    return read_sheet(path, options, [key], fewest_cells=woocommerce.fewest_cells)


def item_layout(sheet: Sheet) -> str:
    """One --layout serves both of a command's files, so one that has no item files leaves these to `auto`."""
    options = sheet.options
    if options.layout in _ITEMS and options.id_column is not None:
        raise sheet.error(f"--layout {options.layout} has its own IDs, so it cannot go with --id-column")
    if options.layout in (PLAIN, *_ITEMS):
        return options.layout
    if options.id_column is not None:
        return PLAIN
    return shown_by_header(sheet)


def shown_by_header(sheet: Sheet) -> str:
    """Our own export of a shop's catalog has many of the shop's columns, and is plain."""
    if PARENT in sheet.headers or list(sheet.headers[:2]) == ["id", "available"]:
        return PLAIN
    return next((name for name, layout in _ITEMS.items() if layout.recognises(sheet)), PLAIN)


def event_layout(sheet: Sheet) -> str:
    """`--layout shopify` may be meant for the item file alone, so orders are always told by their header."""
    if sheet.options.layout in (PLAIN, "ga4"):
        return sheet.options.layout
    return next((name for name, layout in _EVENTS.items() if layout.recognises(sheet)), PLAIN)
