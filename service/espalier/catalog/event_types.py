"""The types of event that mean the same in every shop. Files and the service both name them from here."""

import re
from functools import lru_cache

VIEW, CART, PURCHASE, RETURN, DISLIKE = "view", "cart", "purchase", "return", "dislike"
REMOVAL = "remove_from_cart"  # Nothing was bought, so it is no return.

# These undo an earlier event or speak against an item, so no model reads or learns one as a choice.
NEGATIVE_TYPES = frozenset({DISLIKE, RETURN, REMOVAL})
LONGEST_TYPE = 64  # Characters.

# How shops spell a `return`, in any case. Both Python and Arrow can match this pattern.
UNDONE = r"(?:wc.?|order.?)?(?:return(?:ed|s)?|refund(?:ed|s)?|cancel(?:l?ed|lation)?|void(?:ed)?)"

_USUAL_NAMES = {name: name for name in (VIEW, CART, PURCHASE, DISLIKE)} | {
    "viewitem": VIEW,
    "addtocart": CART,
    "removefromcart": REMOVAL,
    "removedfromcart": REMOVAL,
}


def type_key(type: str) -> str:
    """What two spellings of one type have in common, whatever their case and spacing."""
    # A hyphen between words is spacing, but `-1` is not `1`.
    return re.sub(r"[\s_]+|(?<=\w)-", "", type.casefold())


@lru_cache(maxsize=1024)
def usual_name(type: str) -> str:
    """Our name for `type`, if it is a usual one or GA4's, in any case or spacing. Another keeps its own."""
    key = type_key(type)
    return RETURN if re.fullmatch(UNDONE, key) else _USUAL_NAMES.get(key, type.strip() or type)
