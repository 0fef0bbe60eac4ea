"""A catalog drawn from the titles and prices that an order log gives beside its items."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.catalog.schema import Kind
from espalier.errors import InvalidInput
from espalier.files.cells import as_kind
from espalier.files.event_rows import names_no_item
from espalier.files.events import EventFile
from espalier.files.sheet import SheetColumn, places_in, taken

_TITLE_NAMES = (
    *("title", "item_name", "items.item_name", "item_title", "product_name", "product_title"),
    *("lineitem_name", "description", "item_description", "product_description"),
)
_PRICE_NAMES = ("price", "unit_price", "items.price", "item_price", "product_price", "lineitem_price")
COLUMNS = (*_TITLE_NAMES, *_PRICE_NAMES)


def logged_items(file: EventFile) -> pa.Table:
    """`id` and, where the log gives them, each item's latest `title` and `price`. A log gives no stock."""
    events = file.events
    moments = np.arange(len(events))
    if "time" in events.column_names:
        moments = events["time"].cast(pa.int64()).to_numpy()
    elif "order" in events.column_names:
        first = places_in(events["order"], events["order"])
        moments = np.where(first < 0, moments, first)
    # The lines of an order go by their items, so that their sequence in the file changes nothing.
    oldest_first = pc.sort_indices(
        pa.table({"moment": moments, "item": events["item"]}),
        [("moment", "ascending"), ("item", "ascending")],
    ).to_numpy()
    oldest_first = oldest_first[~file.negative[oldest_first]]
    newest_first = oldest_first[::-1].astype(np.int64)
    ids = pa.chunked_array([events["item"].take(oldest_first).unique()])

    def latest(column: SheetColumn, kind: Kind) -> pa.ChunkedArray:
        rows = newest_first[~names_no_item(column)[newest_first]]
        places = places_in(ids, events["item"].take(rows))
        given = places >= 0
        values = as_kind(file.sheet.take(rows[places[given]]).column(column.header), kind)
        return taken(values, np.where(given, np.cumsum(given) - 1, -1))

    columns = {"id": ids}
    for name, kind, headers in (("title", Kind.TEXT, _TITLE_NAMES), ("price", Kind.NUMBER, _PRICE_NAMES)):
        column = file.sheet.named(*headers)
        if column is not None and column.header != file.chosen["item"]:
            try:
                columns[name] = latest(column, kind)
                column.notice(f"taken for each item's {name}, since there is no item file")
            except InvalidInput as error:  # A log in several currencies can still be learned from.
                column.notice(f"not taken for each item's {name}: {error}")
    return pa.table(columns)
