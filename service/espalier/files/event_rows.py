"""The rows of an event file that do not say that someone took an item: returns, guests and placeholders."""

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
TYPE = Role("", None, ("event_type", "event_name", "event", "action", "transaction_type", "type"))
STATUS = Role("", None, ("order_status", "status"))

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


def without_returns(sheet: Sheet, quantity: SheetColumn | None) -> Sheet:
    """Only a quantity's sign is read, so its decimal mark and its unit need no flag."""
    if quantity is not None:
        nothing = _spelled(quantity, _ZERO)
        if (type := sheet.optional(TYPE)) is not None:
            nothing &= ~_spelled(type, _BROWSING)  # A view has no quantity, and some logs write that as 0.
        sheet = sheet.skip(nothing | _spelled(quantity, _NEGATIVE), "with a quantity of 0 or less")
    for role in (TYPE, STATUS):
        if (column := sheet.optional(role)) is not None:
            sheet = sheet.skip(_spelled(column, _UNDONE), "of returns or cancellations")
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
