"""An event's quantity and money value. Training needs neither, so a file is not refused for them lightly."""

import pyarrow as pa
import pyarrow.compute as pc

from espalier.catalog.schema import Kind
from espalier.errors import InvalidInput
from espalier.files.cells import as_kind
from espalier.files.sheet import SheetColumn

QUANTITY_NAMES = (
    *("quantity", "qty", "units", "net_quantity", "quantity_refund"),  # WooCommerce: `Quantity (- Refund)`.
    *(
        f"{what}_{count}"
        for what in ("lineitem", "line", "item", "product", "order", "ordered", "sales")
        for count in ("quantity", "qty")
    ),
    *(
        f"{count}_{what}"
        for count in ("quantity", "qty", "units")
        for what in ("ordered", "purchased", "sold")
    ),
    *("menge", "anzahl", "aantal", "antal", "quantité", "quantite", "cantidad", "quantità", "quantidade"),
)
# A bare `total` is mostly the whole order's, and a `price` is that of one unit.
VALUE_NAMES = (
    *("item_revenue", "items.item_revenue", "line_total", "line_amount", "line_value", "sales_value"),
    *("value", "event_value", "revenue"),
)


def quantities(column: SheetColumn) -> pa.ChunkedArray | None:
    """How many, whether taken or returned. The sign has become the event's type, so it is left out."""
    try:
        return pc.abs(as_kind(column, Kind.NUMBER))
    except InvalidInput as error:
        column.notice(f"only the sign of each quantity is read: {error}")
        return None


def values(column: SheetColumn) -> pa.ChunkedArray | None:
    """A column that the user named must hold numbers. One that was only guessed is otherwise left out."""
    try:
        return as_kind(column, Kind.NUMBER)
    except InvalidInput as error:
        if column.sheet.options.value_column:
            raise
        column.notice(f"not taken for each event's value: {error}")
        return None
