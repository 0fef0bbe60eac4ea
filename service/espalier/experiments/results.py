"""An experiment's results. The query engine sums up each user, and only sums by arm and look come back."""

import math
from typing import NamedTuple

import numpy as np
from duckdb import DuckDBPyConnection

from espalier.catalog.values import SECOND, format_time
from espalier.engine.times import micros_of
from espalier.experiments import statistics
from espalier.experiments.attribution import CLOCK_ERROR, Products, credit
from espalier.experiments.messages import ArmResult, Interval, Lift, Look, Results
from espalier.experiments.statistics import Bounds, Moments, Numbers
from espalier.experiments.verdict import judge
from espalier.versions.messages import Experiment

LOOKS = 50

# A merge can give one user the pages of two arms. All that they do then counts for the first.
# The time and the arm are packed in one number, which takes less time and memory than a struct.
_EXPOSED = """
    CREATE OR REPLACE TEMP TABLE exposed AS
    SELECT user_id, first // len($arms) AS time, first % len($arms) AS arm, pages FROM (
        SELECT user_id, count(*) AS pages,
            min(epoch_us(time) * len($arms) + list_position($arms, arm) - 1) AS first
        FROM pages
        WHERE experiment = $experiment AND list_contains($arms, arm) AND user_id IS NOT NULL
            AND time BETWEEN make_timestamp($since) AND make_timestamp($until)
        GROUP BY user_id
    )
"""

# The first look that sees something which happened at `time`.
_LOOK = "greatest(0, ({time} - $started - 1) // $step)"

_USERS = f"SELECT arm, {_LOOK.format(time='time')}, count(*), sum(pages) FROM exposed GROUP BY ALL"

_CLICKS = """
    SELECT user_id, greatest(min(time), shown) AS time, 1.0::DOUBLE AS count, 0.0::DOUBLE AS value
    FROM credited GROUP BY user_id, page, shown, product
"""

# A purchase may be dated to the second. One that names a page shows that it came later, so its sender's
# clock may be slow too. Any other with an earlier time is old, though it may have been pushed just now.
_PURCHASES = f"""
    SELECT user_id, actions.time, 1.0::DOUBLE AS count, value
    FROM actions JOIN exposed USING (user_id)
    WHERE bought AND received >= exposed.time AND actions.time >= if(
        recommendation_id IS NULL, exposed.time - exposed.time % {SECOND}, exposed.time - {CLOCK_ERROR})
"""

# What each look adds to the sums of users' totals and of their squares. A total that rises by d to t adds
# d (2 t - d) to the squares.
_GROWTH = f"""
    WITH added AS (
        SELECT user_id, arm, {_LOOK.format(time="greatest(done.time, exposed.time)")} AS look,
            sum(count) AS count, sum(value) AS value
        FROM ({{done}}) AS done JOIN exposed USING (user_id) GROUP BY ALL
    ), running AS (
        SELECT arm, look, count, value,
            sum(count) OVER so_far AS count_so_far, sum(value) OVER so_far AS value_so_far
        FROM added WINDOW so_far AS (PARTITION BY user_id ORDER BY look ROWS UNBOUNDED PRECEDING)
    )
    SELECT arm, look, sum(count), sum(count * (2 * count_so_far - count)),
        fsum(value), fsum(value * (2 * value_so_far - value))
    FROM running GROUP BY ALL
"""


class Measures(NamedTuple):
    """Arrays of [arms, looks], each as things stood at that look."""

    clicks: Moments
    purchases: Moments
    value: Moments


def results_of(
    db: DuckDBPyConnection, experiment: Experiment, now: int, products: Products | None = None
) -> Results:
    """As of `now`, or of the stop if that is earlier."""
    started = micros_of(experiment.started)
    stopped = micros_of(experiment.stopped) if experiment.stopped else None
    until = max(started, min(now, stopped or now))
    step = max(SECOND, -((started - until) // LOOKS))
    times = [*range(started + step, until, step), until]
    measures, pages = _measure(db, experiment, times, step, products)
    users = measures.clicks.users[:, -1]

    arms, looks = [], []
    for number, arm in enumerate(experiment.arms):
        lifts = lifts_of(measures, number) if number else []
        looks += [Look(format_time(time), arm.name, lift) for time, lift in zip(times, lifts, strict=False)]
        clicks, purchases, value = (float(measure.total[number, -1]) for measure in measures)
        counts = int(users[number]), int(pages[number]), int(clicks), int(purchases)
        latest = lifts[-1] if lifts else None
        arms.append(ArmResult(arm.name, arm.weight, arm.model or "", *counts, value, latest))
    balanced = statistics.is_balanced(users, np.array([arm.weight for arm in arms], float))
    winner, verdict = judge(arms, balanced, stopped is not None)
    return Results(
        name=experiment.name,
        placement=experiment.placement,
        started=format_time(started),
        stopped=None if stopped is None else format_time(stopped),
        promoted=experiment.promoted,
        arms=arms,
        balanced=balanced,
        winner=winner,
        verdict=verdict,
        looks=looks,
    )


def results_read_from(experiment: Experiment) -> int:
    """What to give `Log.reading` for `results_of`. A worker's clock may be behind the one that started it."""
    return max(0, micros_of(experiment.started) - CLOCK_ERROR)


def lifts_of(measures: Measures, arm: int) -> list[Lift]:
    """One later arm against the control, at each look. All arms and measures share one chance of error."""
    alpha = statistics.ALPHA / (len(measures) * (len(measures.clicks.users) - 1))

    def intervals(measure: Moments, counted: Moments) -> list[Interval]:
        control, treated = (Moments(*(sums[number] for sums in measure)) for number in (0, arm))
        errors = statistics.radius(counted.total[0] + counted.total[arm], alpha)
        return _intervals(statistics.lift(control, treated, errors))

    clicks, purchases, value = measures
    each = intervals(clicks, clicks), intervals(purchases, purchases), intervals(value, purchases)
    return list(map(Lift, *each))


def _intervals(bounds: Bounds) -> list[Interval]:
    rows = np.stack(bounds, axis=1).tolist()
    return [Interval(*(None if math.isnan(part) else part for part in row)) for row in rows]


def _measure(
    db: DuckDBPyConnection, experiment: Experiment, times: list[int], step: int, products: Products | None
) -> tuple[Measures, Numbers]:
    """The measures at each of `times`, and each arm's pages at the last."""
    names = [arm.name for arm in experiment.arms]
    since, until = results_read_from(experiment), times[-1]
    clock = {"started": micros_of(experiment.started), "step": step}

    def running_sums(query: str, columns: int) -> Numbers:
        """[columns, arms, looks], from rows of an arm, a look and what that look adds."""
        added = np.zeros((columns, len(names), len(times)))
        for arm, look, *sums in db.execute(query, clock).fetchall():
            added[:, arm, look] = sums
        return added.cumsum(axis=2)

    db.execute(_EXPOSED, {"experiment": experiment.name, "arms": names, "since": since, "until": until})
    credit(db, experiment.name, since, until, products)
    users, pages = running_sums(_USERS, 2)
    clicks = running_sums(_GROWTH.format(done=_CLICKS), 4)
    sales = running_sums(_GROWTH.format(done=_PURCHASES), 4)
    return Measures(*(Moments(users, *sums) for sums in (clicks[:2], sales[:2], sales[2:]))), pages[:, -1]
