"""The types of event that mean the same in every shop. Files and the service both name them from here."""

import re
from functools import lru_cache

VIEW, CART, PURCHASE, RETURN, DISLIKE = "view", "cart", "purchase", "return", "dislike"

# These undo an earlier event or speak against an item, so no model reads or learns one as a choice.
NEGATIVE_TYPES = frozenset({DISLIKE, RETURN})
LONGEST_TYPE = 64  # Characters.

# How shops spell a `return`, in any case. Both Python and Arrow can match this pattern.
UNDONE = (
    r"(?:wc-|order.)?(?:return(?:ed)?|refund(?:ed)?|cancel(?:l?ed|lation)?|void(?:ed)?)|remove.?from.?cart"
)

_GA4_NAMES = {"view_item": VIEW, "add_to_cart": CART}
_USUAL_NAMES = {name: name for name in (VIEW, CART, PURCHASE, DISLIKE)} | _GA4_NAMES


@lru_cache(maxsize=1024)
def usual_name(type: str) -> str:
    """Our name for `type`, if it is a usual one in any case or GA4's name for one. Another keeps its own."""
    name = type.strip() or type
    return RETURN if re.fullmatch(UNDONE, name, re.IGNORECASE) else _USUAL_NAMES.get(name.lower(), name)
