"""What the engine takes and gives. Limits are checked and filters are parsed before a request gets here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from espalier.catalog.filters.tree import Filter


@dataclass(frozen=True, slots=True)
class Boost:
    filter: Filter
    factor: float


@dataclass(frozen=True, slots=True)
class Slot:
    filter: Filter
    positions: Sequence[int]  # From 1.


@dataclass(frozen=True, slots=True)
class Cap:
    attribute: str
    max: int


@dataclass(slots=True)
class Request:
    history: Sequence[str] = ()  # Oldest first.
    k: int = 10
    filter: Filter | None = None
    scope: Filter | None = None  # A key's filter: an item outside it looks like an unknown ID.
    candidates: Sequence[str] | None = None
    exclude: Sequence[str] = ()
    exclude_history: bool = True
    beam: int | None = None
    exact: bool = False
    fields: Sequence[str] = ()
    boosts: Sequence[Boost] = ()
    slots: Sequence[Slot] = ()
    caps: Sequence[Cap] = ()


@dataclass(slots=True)
class Item:
    id: str
    score: float | None  # None where the model gave no finite score.
    boost: float
    source: str  # "model", "slot" or "fallback".
    fields: dict[str, Any]


@dataclass(slots=True)
class Page:
    items: list[Item]
    certified: bool
    score_tolerance: float
    exhausted: bool
    unknown_ids: list[str]
    notices: list[str]
    version: int
    feed_position: str


@dataclass(slots=True)
class Explanation:
    item_id: str
    eligible: bool
    reasons: list[str]  # Why not: unknown, deleted, unavailable, pending, unplaced, excluded, in_history...
    score: float | None
    sid: list[int]
    level_scores: list[float | None]
    boost: float
    version: int
    feed_position: str


@dataclass(slots=True)
class Answers:
    """One batch's outcome: a page or an error per request, and where the time went."""

    pages: list[Page | Exception]
    seconds: dict[str, float] = field(default_factory=dict)  # By stage: filter, model, search.
    rerun: bool = False  # The batch failed as a whole, so each request was run alone.
