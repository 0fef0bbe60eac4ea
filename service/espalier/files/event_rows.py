"""The rows of an event file that do not say that someone took an item: returns, guests and placeholders."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.files.cells import as_text
from espalier.files.sheet import Role, Sheet, SheetColumn, flags, matches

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
TYPE_NAMES = ("event_type", "event_name", "event", "action", "transaction_type", "type")
STATUS = Role("", None, ("order_status", "status"))

_GA4_TYPES = {"view_item": "view", "add_to_cart": "cart", "refund": "return"}
_NO_VALUE = r"|null|\\N|nan|none|undefined|#?n/a|<na>|\((?:not set|none|null|blank)\)"
_GUEST = (
    r"na|nil|-+|\?+|-1(?:\.0)?|0{8}(?:-0+)+|[(<\[]?(?:guest|anonymous|anon|unknown|unregistered|not.?logged.?in"
    r"|walk.?in|gast|invité|invitado)(?:.?(?:user|customer|checkout))?[)>\]]?"
)
_MINUS = "[-\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}]"
_NEGATIVE = rf"""(?:'|=")?(?:{_MINUS}|\() ?[.,]?\pN.*|\pN.*{_MINUS}"""
_ZERO = r"""(?:'|=")?\+?(?:0+[.,]?0*|[.,]0+)(?: ?\pL+\.?)?"?"""
_UNDONE = (
    r"(?:wc-|order.)?(?:return(?:ed)?|refund(?:ed)?|cancel(?:l?ed|lation)?|void(?:ed)?)|remove.?from.?cart"
)
_BROWSING = r".*(?:view|click|visit|select|detail|cart|wish|like).*"


def event_types(column: SheetColumn) -> pa.ChunkedArray:
    """Each row's type under our name for it, if we have one. A blank is null."""
    text = as_text(column)
    distinct = text.unique().drop_null()
    names = {**_GA4_TYPES, **column.sheet.options.event_types}
    types = [names.get(name.strip(), name.strip()) or None for name in distinct.to_pylist()]
    return pa.array(types, pa.string()).take(pc.index_in(text, distinct))


def is_negative_type(type: SheetColumn) -> Bools:
    """The events that undo an earlier one or speak against an item, which no model learns as a choice."""
    return _spelled(type, f"{_UNDONE}|dislike")


def without_returns(sheet: Sheet, quantity: SheetColumn | None, type: SheetColumn | None) -> Sheet:
    """Only a quantity's sign is read, so its decimal mark and its unit need no flag.

    A row whose type says that it is a return is an event of that type, and stays.
    """
    if quantity is not None:
        nothing, negative = _spelled(quantity, _ZERO), _spelled(quantity, _NEGATIVE)
        if type is not None:
            nothing &= ~_spelled(type, _BROWSING)  # A view has no quantity, and some logs write that as 0.
        typed = type is not None and is_negative_type(type)
        sheet = sheet.skip((nothing | negative) & np.logical_not(typed), "with a quantity of 0 or less")
    if (status := sheet.optional(STATUS)) is not None:
        sheet = sheet.skip(_spelled(status, _UNDONE), "of returns or cancellations")
    return sheet


def names_no_item(item: SheetColumn) -> Bools:
    return _spelled(item, _NO_VALUE)


def names_no_user(user: SheetColumn) -> Bools:
    """Many people share a word such as `guest`, so its rows are nobody's history."""
    nobody, zero = _spelled(user, f"{_NO_VALUE}|{_GUEST}"), _spelled(user, r"0+(?:\.0)?")
    if not zero.any():
        return nobody
    # Shops write 0 for every guest, but data sets count their users from 0. There it is one among its like.
    others = as_text(user).filter(~(nobody | zero))
    counted_from_zero = matches(others, r"0*1(?:\.0)?").any()
    if counted_from_zero and zero.sum() <= 2 * pc.max(others.value_counts().field("counts")).as_py():
        return nobody
    return nobody | zero


def _spelled(column: SheetColumn, pattern: str) -> Bools:
    """The cells that match, with null as empty text. A log repeats its cells, so each is matched once."""
    text = pc.fill_null(as_text(column), "")
    distinct = text.unique()
    found = matches(pa.chunked_array([pc.utf8_trim_whitespace(distinct)]), pattern)
    return flags(pc.is_in(text, distinct.filter(found)))
