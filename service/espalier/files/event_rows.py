"""What each row of an event file says: its type, and whether it names a user, an item and an order."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.catalog.event_types import NEGATIVE_TYPES, RETURN, UNDONE, type_key, usual_name
from espalier.files.cells import as_text, trimmed, unwrapped
from espalier.files.sheet import Role, Sheet, SheetColumn, flags, matches, only_where

TYPE_NAMES = ("event_type", "event_name", "event", "action", "transaction_type", "type")
STATUS = Role("", None, ("order_status", "status"))

_NO_VALUE = r"|null|\\N|nan|none|undefined|#?n/a|<na>|\((?:not set|none|null|blank)\)"
_GUEST = (
    r"na|nil|-+|\?+|-1(?:\.0)?|0{8}(?:-0+)+|[(<\[]?(?:guest|anonymous|anon|unknown|unregistered|not.?logged.?in"
    r"|walk.?in|gast|invité|invitado)(?:.?(?:user|customer|checkout))?[)>\]]?"
)
_MINUS = "[-\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}]"
_NEGATIVE = rf"""(?:'|=")?(?:{_MINUS}|\() ?[.,]?\pN.*|\pN.*{_MINUS}"""
_ZERO = r"""(?:'|=")?[-+]?(?:0+[.,]?0*|[.,]0+)(?:e[-+]?\d+)?(?: ?\pL+\.?)?"?"""
_BROWSING = r".*(?:view|click|visit|select|detail|cart|wish|like).*"
# Many orders would share these: a placeholder, or a long number that a spreadsheet has rounded.
_NO_ORDER = rf"{_NO_VALUE}|na|-+|-1(?:\.0)?|0+(?:\.0)?|\d(?:[.,]\d+)?e\+\d+"


def event_types(column: SheetColumn) -> pa.ChunkedArray:
    """Each row's type under our name for it, if we have one. A blank is null.

    Any other type that is spelled in several ways takes its commonest spelling.
    """
    text, renamed = as_text(column), column.sheet.options.event_types
    renamed_by_key = {type_key(name): ours for name, ours in renamed.items()}
    counts = sorted(
        text.drop_null().value_counts().to_pylist(), key=lambda each: (-each["counts"], each["values"])
    )
    distinct = pa.array([each["values"] for each in counts], pa.string())
    spellings: dict[str, str] = {}
    types = []
    for name in pc.utf8_trim_whitespace(distinct).to_pylist():
        name = usual_name(renamed.get(name, renamed_by_key.get(type_key(name), name)))
        types.append(spellings.setdefault(type_key(name), name))
    named = pa.chunked_array([types], pa.string())
    return only_where(~matches(named, _NO_VALUE), named).take(pc.index_in(text, distinct))


def is_negative(types: pa.ChunkedArray) -> Bools:
    """The events that undo an earlier one or speak against an item, which no model learns as a choice."""
    return flags(pc.is_in(types, pa.array(sorted(NEGATIVE_TYPES))))


def is_browsing(type: SheetColumn) -> Bools:
    """The events in which no goods change hands."""
    return _spelled(type, _BROWSING)


def without_void_rows(sheet: Sheet, quantity: SheetColumn | None, type: SheetColumn | None) -> Sheet:
    """Without the rows in which nothing was taken or returned. A row of a negative type is always an event.

    Only a quantity's sign is read here, so its decimal mark and its unit need no flag.
    """
    typed = np.zeros(len(sheet.rows), np.bool_) if type is None else is_negative(type.cells)
    nothing = np.zeros_like(typed)
    if quantity is not None:
        nothing, negative = _spelled(quantity, _ZERO), _spelled(quantity, _NEGATIVE)
        if type is not None:
            # A view has no quantity, and some logs write that as 0. A cart's -1 is no return of goods.
            nothing = np.where(is_browsing(type), negative & ~nothing, nothing) & ~typed
        typed = typed | negative
    sheet, typed = sheet.skip(nothing, "with a quantity of 0 or less"), typed[~nothing]
    if (status := sheet.optional(STATUS)) is not None:
        sheet = sheet.skip(_spelled(status, UNDONE) & ~typed, "of returns or cancellations")
    return sheet


def with_returns(types: pa.ChunkedArray, quantity: SheetColumn) -> pa.ChunkedArray:
    """`types`, in which a row with a negative quantity is a return."""
    returned = _spelled(quantity, _NEGATIVE) & ~_spelled(quantity, _ZERO) & ~is_negative(types)
    return pc.if_else(returned, RETURN, types)


def order_numbers(order: SheetColumn) -> pa.ChunkedArray:
    """Null where a row has none. In a column with blanks, pandas writes 7 as 7.0."""
    text = trimmed(order).cells
    numbers = pc.replace_substring_regex(unwrapped(text, text), r"^(\d+)\.0$", r"\1")
    return only_where(~_spelled(order, _NO_ORDER), numbers)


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
