"""The names and words by which shops give stock. Files and changes are read by the same ones.

A catalog may have a stock attribute, such as a quantity. A change that sets it also sets `available`.
"""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from espalier.catalog.schema import shown
from espalier.catalog.values import Value
from espalier.errors import InvalidInput

YES = r"true|yes|y|t|on|ja|oui|s[ií]|wahr|vrai|enabled|active|[1-9]\d*\+|> ?\d+"
NO = "false|no|n|f|off|nein|non|falsch|faux|disabled|inactive"
_SCHEMA_ORG = r"(?:https?://schema\.org/)?"
IN_STOCK = (
    f"{_SCHEMA_ORG}(?:available|(?:in|low).?stock|(?:on.?)?back.?order|pre.?(?:order|sale)"
    "|limited.?availability)"
)
OUT_OF_STOCK = (
    f"{_SCHEMA_ORG}(?:unavailable|not.?available|(?:out.?of|not.?in|no).?stock|sold.?out|discontinued)"
)
UNREADABLE = "is not yes or no, in stock or out of stock, or a quantity"

SOLD_OUT_NAMES = (
    *("sold_out", "is_sold_out", "out_of_stock", "is_out_of_stock"),
    *("unavailable", "is_unavailable"),
)
# A yes under one of these keeps an item unavailable whatever its stock, and a no says nothing.
DISCONTINUED_NAMES = ("discontinued", "is_discontinued")
# Where a row's own value of one of these is true, a change to its stock attribute leaves it as it is.
SOLD_WITHOUT_STOCK = "sold_without_stock"  # It is not sold out: a back order, or stock that nothing tracks.
WITHHELD = "withheld"  # It is not restocked: the shop hides it, or has taken it off sale.
VAGUE_NAMES = ("quantity", "qty")  # Also used for the size of a pack.
QUANTITY_NAMES = (
    *("stock", "stock_quantity", "inventory", "inventory_quantity", "stock_level", "stock_qty"),
    *("stock_count", "inventory_level", "inventory_qty", "inventory_count", "on_hand", "stock_on_hand"),
    *("qty_on_hand", "quantity_on_hand", "qty_available", "quantity_available", "available_qty"),
    *("available_quantity", "available_stock", "units_in_stock", "qty_in_stock", "quantity_in_stock"),
    *VAGUE_NAMES,
)

_SOLD_OUT = re.compile(
    r"sold_?out|out_?of_?stock|unavailable|not_(available|in_stock)|discontinued|(^|_)oos(_|$)|ausverkauft"
)
STOCK_WORD = (
    r"(?:stock(?!ing|holm|ist)s?|inventor[a-z]*|on_?hand|sold_?out|avail[a-z]*|remaining|discontinued"
    r"|(?<![^_])(?:qty|quantity|oos|qoh|soh|left)(?![^_])|bestand|lager|vorr[aä]t(?:ig)?|verf[uü]gbar(?:keit)?"
    r"|ausverkauft|voorraad|disponib[^_]*|existencias?|estoque|giacenz[ae]|magazyn)"
)
_STOCK_FIELD = re.compile(f"{STOCK_WORD}|back_?order|^{WITHHELD}$")


def means_sold_out(name: str) -> bool:
    """Whether a yes under this name means that an item cannot be bought."""
    return bool(_SOLD_OUT.search(name.lower()))


def is_about_stock(name: str, stock: str | None) -> bool:
    """Whether a field is one that a warehouse's system may send. `stock` is the stock attribute."""
    return name == stock or bool(_STOCK_FIELD.search(name.lower()))


def in_stock(name: str, value: Value) -> bool:
    """What a value of the stock attribute `name` says. It is not null."""
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(IN_STOCK, text, re.IGNORECASE):
            return True
        if re.fullmatch(OUT_OF_STOCK, text, re.IGNORECASE):
            return False
        if re.fullmatch(f"{YES}|{NO}", text, re.IGNORECASE):
            value = bool(re.fullmatch(YES, text, re.IGNORECASE))
        elif re.fullmatch(r"-?\d+([.,]\d+)?", text):
            value = float(text.replace(",", "."))
    if not isinstance(value, int | float):
        raise InvalidInput(f"{shown(value)} {UNREADABLE}")
    return (value > 0) != means_sold_out(name)


def says_no(name: str, value: Value) -> bool:
    """Whether a value rules an item out, where it need not be readable as stock."""
    try:
        return value is not None and not in_stock(name, value)
    except InvalidInput:  # A date or a remark.
        return False


def quantity_behind(items: pa.Table, names: Iterable[str]) -> str | None:
    """The attribute of `names` that counts the stock, if it agrees with `available` in every row."""
    present = set(names)
    for name in QUANTITY_NAMES:
        if name in present and items[name].type == pa.float64():
            positive = pc.greater(items[name], 0)
            agrees = pc.all(pc.equal(positive, items["available"]), min_count=0).as_py()
            if agrees and (name not in VAGUE_NAMES or not pc.all(positive, min_count=0).as_py()):
                return name
    return None
