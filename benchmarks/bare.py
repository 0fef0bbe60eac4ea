"""A request for the engine on a host that has no msgspec, and so cannot make the wire message."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from espalier.catalog.filters.tree import Filter
from espalier.engine.request import Request


@dataclass(slots=True)
class _Asked:
    """What the engine reads of a `RecommendRequest`, with the same defaults. An empty list is `()` here."""

    history: list[str]
    k: int
    beam: int | None
    exclude_history: bool = True
    exact: bool = False
    caps: Sequence[Any] = ()
    candidates = query = shelf = goal = at = None
    events = exclude = exclude_types = anchors = fields = boosts = slots = ()


def request(
    history: list[str], k: int, beam: int | None, filter: Filter | None = None, **fields: Any
) -> Request:
    return Request(_Asked(history, k, beam, **fields), filter)
