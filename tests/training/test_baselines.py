"""The simple rules, against their definitions written out naively."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from espalier.training import baselines
from espalier.training.baselines import Decayed, Recent
from espalier.training.evaluation import Trial, baselines_for
from espalier.training.events import EventLog, Split
from tests.support.logs import DAY, END, make_typed_shop

LOG = make_typed_shop(users=60).events
EVENTS = EventLog.of(LOG)
MICROS = DAY * 10**6


def log_of(items, days, **columns):
    times = (END.timestamp() + np.array(days) * DAY).astype(int) * 10**6
    return EventLog.of(pa.table({"user": ["u"] * len(items), "item": list(items), "time": times, **columns}))


def by_name(events, weights):
    return dict(zip(events.catalog["id"].to_pylist(), weights.toarray()[0], strict=True))


@pytest.mark.parametrize("by_type", [False, True])
def test_own_counts_halve_with_each_half_life(by_type):
    cuts = np.flatnonzero(EVENTS.orders > EVENTS.firsts)[::37]
    worth = {"cart": 6, "purchase": 3} if by_type else {}
    for cut, weights in zip(cuts, Decayed(7, by_type)(EVENTS, cuts).toarray(), strict=True):
        expected = np.zeros(len(weights))
        for event in range(EVENTS.firsts[cut], cut):
            days = (EVENTS.times[cut] - EVENTS.times[event]) / MICROS
            expected[EVENTS.items[event]] += worth.get(EVENTS.type_names[EVENTS.types[event]], 1) / 2 ** (
                days / 7
            )
        np.testing.assert_allclose(weights / weights.max(), expected / expected.max(), rtol=1e-5)


def test_with_no_clock_a_half_life_is_in_orders():
    events = EventLog.of(pa.table({"user": ["u"] * 6, "item": list("abcabz"), "order": list("111234")}))
    assert by_name(events, Decayed(1)(events, np.array([5]))) == {"a": 0.75, "b": 1.25, "c": 0.25, "z": 0}


def test_the_lines_of_an_order_are_equally_recent():
    events = log_of("abcdez", [0, 0, 0, 1, 1, 2])
    weights = by_name(events, Recent(0.5)(events, np.array([5])))
    assert weights == {"a": 0.25, "b": 0.25, "c": 0.25, "d": 1, "e": 1, "z": 0}


def test_an_item_of_long_ago_still_comes_before_a_popular_one():
    events = log_of("abz", [0, 3000, 3001])
    rule = replace(baselines.own_counts(events, np.array([2, 1, 0])), choices=[Decayed(1)])
    assert rule.rank(events.cases(np.array([2])), 3, filter_seen=False).tolist() == [[1, 0, 2]]


def test_validation_chooses_the_half_life():
    staple, fad = (log_of("aaab" + last, [0, 1, 2, 900, 901]) for last in "ab")
    chosen = [
        baselines.own_counts(events, np.arange(2)).tuned(events.cases(np.array([4])), False).choices
        for events in (staple, fad)
    ]
    assert chosen == [[Decayed(math.inf)], [Decayed(120)]]


@pytest.mark.parametrize("split", [Split.BASKET, Split.TIME])
def test_bestsellers_are_those_of_the_week_before_the_case(split):
    trial = Trial.of(EVENTS, split, 0.0, 1000, "purchase")
    sales = trial.training.only(trial.training.of_type("purchase"))
    ranked = baselines_for(trial)["bestsellers"].rank(trial.test, 10, filter_seen=False)
    for cut, items in zip(trial.test.cuts, ranked, strict=True):
        end = sales.times.max()
        while end >= trial.events.times[cut]:
            end -= MICROS
        counts = Counter(sales.items[(sales.times > end - 7 * MICROS) & (sales.times <= end)].tolist())
        assert [counts[item] for item in items] == sorted(counts.values(), reverse=True)[:10]


def test_a_case_before_all_training_events_gets_popular_items():
    events = log_of("abcd", [0, 1, 50, 51])
    rule = baselines.bestsellers(events, events.only(np.arange(4) >= 2), np.array([1, 0, 2, 3]))
    assert rule.rank(events.cases(np.array([1, 2, 3])), 1, filter_seen=False).tolist() == [[1], [1], [2]]


def test_a_log_with_no_clock_has_no_last_week():
    timed, untimed = (
        baselines_for(Trial.of(EventLog.of(log), Split.LAST, 0.0, 100))
        for log in (LOG, LOG.select(["user", "item"]))
    )
    assert set(timed) - set(untimed) == {"bestsellers"}
    assert not any(choice.by_type for choice in untimed["own_counts"].choices)
