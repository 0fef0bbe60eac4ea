"""Reports and experiments' results, as callers ask for and get them."""

from typing import Annotated

from msgspec import Meta, Struct

from espalier.engine.messages import Label, Name, Strict
from espalier.versions.messages import Experiment


class ByName(Strict):
    name: Name


class Stop(Strict):
    """`promote` names the arm whose model becomes the live one."""

    name: Name
    promote: Label | None = None


class Experiments(Struct):
    """Newest first."""

    experiments: list[Experiment]


class Interval(Struct):
    """A relative lift: 0.1 is 10% more than the control. A number is null while it cannot be said."""

    estimate: float | None
    low: float | None
    high: float | None


class Lift(Struct):
    clicks: Interval
    purchases: Interval
    value: Interval


class ArmResult(Struct):
    """`clicks` are on its pages. `purchases` and `value` are all since each user's first page."""

    name: str
    weight: float
    model: str
    users: int
    pages: int
    clicks: int
    purchases: int
    value: float
    lift: Lift | None  # Null for the control.


class Look(Struct):
    """An arm's lift as it stood at an earlier time."""

    time: str
    arm: str
    lift: Lift


class Results(Struct):
    """`balanced` is false if the arms' sizes do not fit their weights. `verdict` is in plain words."""

    name: str
    placement: str
    started: str
    stopped: str | None
    promoted: str | None
    arms: list[ArmResult]
    balanced: bool
    winner: str | None
    verdict: str
    looks: list[Look]


class ReportQuery(Strict):
    days: Annotated[int, Meta(ge=1, le=3660)] = 7


class ReportRow(Struct):
    day: str
    shelf: str
    placement: str | None
    pages: int
    clicks: int
    purchases: int
    value: float


class Report(Struct):
    """A purchase counts for a click that came up to `window_days` before it."""

    rows: list[ReportRow]
    window_days: int
