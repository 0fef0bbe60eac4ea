"""Versions, experiments and a worker's status, as callers get them. It imports no torch."""

from datetime import datetime
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from espalier.engine.messages import Boost, Cap, EventType, Label, Name, Shelf, Slot, Strict
from espalier.feed.messages import Rejection

# An experiment's name also names a file.
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]*$(?!\n)"
NAME_IN_WORDS = "ASCII letters, digits and any of _ . -, starting with a letter or a digit"
ExperimentName: TypeAlias = Annotated[str, Meta(pattern=NAME_PATTERN, max_length=64)]


class Arm(Strict, omit_defaults=False):
    """`model` names one in the store, by default the live one. The rules add to a request's own."""

    name: Label
    weight: Annotated[float, Meta(ge=1e-6, le=1e9)] = 50
    model: Name | None = None
    boosts: list[Boost] = []
    slots: list[Slot] = []
    caps: list[Cap] = []
    goal: EventType | None = None
    shelf: Shelf | None = None


class NewExperiment(Strict):
    """It covers the requests that have its `placement` and a `user_id`. The first arm is the control."""

    name: ExperimentName
    placement: Label
    arms: Annotated[list[Arm], Meta(min_length=2, max_length=10)]


class Experiment(NewExperiment):
    """Each of its arms names its model."""

    started: datetime
    stopped: datetime | None = None
    promoted: str | None = None


class Version(Struct):
    number: int
    active: bool
    model: str
    created: str
    reason: str
    items: int
    indexed: int
    unplaced: int
    feed_position: str
    feed_gap: bool
    can_roll_back: bool = False  # While this version is active, a rollback has an earlier model to return to.


class Latency(Struct):
    """Over the newest recommend calls that this worker answered."""

    p50: float
    p99: float


class Status(Struct, kw_only=True):
    """One worker's state. A key is not shown the counts, rejections or warnings that it has no use for."""

    ready: bool = True
    version: int
    active_version: int
    model: str
    feed_position: str
    feed_lag_seconds: float
    feed_connected: bool
    feed_gap: bool
    items: int | None = None
    indexed: int | None = None
    newcomers: int | None = None  # Those of the indexed items that this worker has placed by itself.
    pending: int | None = None
    unplaced: int | None = None
    rejected_entries: int
    recent_rejections: list[Rejection] = []
    refused_version: str | None = None
    warnings: list[str] = []
    queue_depth: int = 0
    latency_ms: Latency | None = None
    scopes: list[str] = []
