"""What the engine gives, in the form in which callers get it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Item:
    id: str
    score: float | None  # None where the model gave no finite score.
    boost: float
    source: str  # "model", "slot" or "fallback".
    fields: dict[str, Any]
    variant_id: str | None = None  # The variant on offer, whose `fields` these are.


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
    # The service sets these. It is the same page whatever its ID.
    recommendation_id: str | None = field(default=None, compare=False)
    experiment: str | None = None
    arm: str | None = None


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
    variant_id: str | None = None  # The variant that a page would offer.
    plan: str = "beam"  # How the request's page is searched for: "beam" or "scan".


@dataclass(slots=True)
class Answers:
    """One batch's outcome: a page or an error per request, and where the time went."""

    pages: list[Page | Exception]
    seconds: dict[str, float] = field(default_factory=dict)  # By stage: filter, model, search.
    counts: Mapping[str, int] = field(
        default_factory=dict
    )  # Searches by plan, and the models' work by metric.
    rerun: bool = False  # The batch failed as a whole, so each request was run alone.
