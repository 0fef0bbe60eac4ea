"""An experiment's results, from pages and events through the queries."""

import json
from datetime import datetime

import msgspec
import numpy as np
import pyarrow as pa
import pytest
import tea_tasting

from espalier.catalog.values import DAY, SECOND
from espalier.engine.times import micros_of
from espalier.experiments import statistics
from espalier.experiments.attribution import report
from espalier.experiments.messages import Interval, Lift
from espalier.experiments.results import results_of
from tests.experiments.logged import HOUR, MINUTE, START, event, page, trial, views

NOW = START + 10 * DAY
MEASURES = ("clicks", "purchases", "value")


def counts(pages, events, experiment=None, products=None):
    results = results_of(views(pages, events), experiment or trial(), NOW, products)
    return {arm.name: (arm.users, arm.pages, arm.clicks, arm.purchases, arm.value) for arm in results.arms}


def shop(users, through_pages=(0.3, 0.3), buying=(1, 1), share=0.5):
    """Users of very unequal activity, who each buy some things through a page and the rest elsewhere.

    It gives the pages, the events, and each user's arm and totals.
    """
    rng, pages, events, totals = np.random.default_rng(0), [], [], []
    for n in range(users):
        arm, user, first = int(rng.random() < share), f"u{n}", int(rng.integers(9 * DAY))
        name, prices = (
            ("control", "new")[arm],
            rng.lognormal(3, 1, rng.poisson(rng.lognormal() * buying[arm])),
        )
        pages.append(page(user, first, user, arm=name))
        events.append(event("purchase", first - HOUR, None, user, value=1000))
        led = rng.random(len(prices)) < through_pages[arm]
        for k, price in enumerate(prices):
            at, item = int(rng.integers(first + 1, 10 * DAY - MINUTE)), f"item-{k}"
            if led[k]:
                pages.append(page(f"{user}/{k}", at, user, [item], name))
                events.append(event("view", at + SECOND, f"{user}/{k}", user, item))
            events.append(event("purchase", at + MINUTE, None, user, item, value=price))
        totals.append({"arm": arm, "clicks": int(led.sum()), "purchases": len(prices), "value": prices.sum()})
    return pages, events, pa.Table.from_pylist(totals)


def test_clicks_are_on_its_pages_and_purchases_are_all_since_the_first():
    pages = [page("p", HOUR, arm="new"), page("q", 2 * HOUR, arm="new"), page("b", user="bob", arm="control")]
    pages += [page("elsewhere"), page("other", arm="control", experiment="other"), page("c", user="cy")]
    events = [
        event("view", 3 * HOUR, id, item=item)
        for id in ("p", "elsewhere", "other")
        for item in ("hat", "hat/S")
    ]
    events += [
        event("purchase", 4 * HOUR, item=item, value=10, quantity=2) for item in ("hat", "never shown")
    ]
    events += [event("return", 5 * HOUR, value=10), event("purchase", HOUR, user="cy", value=7)]
    found = counts(pages, events, products=lambda ids: [id.partition("/")[0] for id in ids])
    assert found == {"control": (1, 1, 0, 0, 0), "new": (1, 2, 1, 2, 20)}


@pytest.mark.parametrize(
    ("done", "counted"),
    [
        (event("purchase", HOUR + MINUTE), 1),
        (event("purchase", HOUR + MINUTE, received=9 * DAY), 1),
        (event("purchase", HOUR, received=HOUR + SECOND), 1),  # Dated to the second.
        (event("purchase", HOUR - MINUTE, "p", received=HOUR + SECOND), 1),  # By a slow clock.
        (event("purchase", HOUR - MINUTE, received=HOUR + SECOND), 0),
        (event("purchase", HOUR - MINUTE, "earlier page"), 0),
        (event("purchase", HOUR + MINUTE, received=HOUR - MINUTE), 0),  # By a fast clock.
        (event("purchase", -30 * DAY, received=DAY), 0),  # From a file.
        (event("purchase", -START, received=DAY), 0),  # From a file with no times.
        (event("purchase", 2 * DAY), 1),
        (event("purchase", 2 * DAY + 1), 0),
    ],
)
def test_a_purchase_counts_if_it_happened_between_the_first_page_and_the_stop(done, counted):
    pages = [page("p", HOUR + SECOND // 2, arm="new"), page("late", 3 * DAY, "bob", arm="new")]
    users, pages, _, purchases, _ = counts(pages, [done], trial(stopped=2 * DAY))["new"]
    assert (users, pages, purchases) == (1, 1, counted)


def test_a_merged_user_is_in_the_arm_of_their_first_page_even_if_its_items_were_not_kept():
    pages = [page("q", HOUR, arm="control"), page("p", MINUTE, items=[], arm="new")]
    events = [event("purchase", 2 * MINUTE, value=1), event("purchase", 2 * HOUR, "q", value=2)]
    assert counts(pages, events) == {"control": (0, 0, 0, 0, 0), "new": (1, 2, 1, 2, 3)}


@pytest.mark.parametrize("now", [START - MINUTE, START, START + 1, START + 7 * SECOND, NOW])
@pytest.mark.parametrize("pages", [[], [page("p", -MINUTE, arm="new")]])
def test_a_young_experiment_says_that_it_knows_nothing(now, pages):
    results = results_of(views(pages, []), trial(), now)
    assert [arm.users for arm in results.arms] == [0, len(pages)]
    assert [arm.lift for arm in results.arms] == [None, Lift(*[Interval(None, None, None)] * 3)]
    assert (results.balanced, results.winner) == (True, None)
    assert results.verdict == "No winner yet: each arm needs at least 20 users."
    assert 1 <= len(results.looks) <= 50


def test_an_absurd_value_gives_neither_infinity_nor_a_winner():
    pages, events, _ = shop(200)
    events += [event("purchase", 10 * DAY, user="u0", value=1.7e308)] * 2
    results = results_of(views(pages, events), trial(), NOW)
    json.dumps(msgspec.to_builtins(results), allow_nan=False)
    assert results.winner is None and max(arm.value for arm in results.arms) > 1e15


def test_an_arm_that_only_moves_sales_does_not_win():
    db = views(*shop(6000, through_pages=(0.2, 0.6))[:2])
    results = results_of(db, trial(), NOW)
    lift = results.arms[1].lift
    assert lift.clicks.low > 1
    assert lift.purchases.low < 0 < lift.purchases.high and lift.value.low < 0 < lift.value.high
    assert results.winner is None and "only purchases and value decide" in results.verdict
    # Every click led to a sale, so by credited sales the arm would have seemed far better.
    assert sum(row.purchases for row in report(db, 30, NOW).rows) == sum(arm.clicks for arm in results.arms)


@pytest.mark.parametrize(("buying", "winner"), [((1, 1.6), "new"), ((1.6, 1), "control")])
def test_the_arm_that_sells_more_wins_unless_the_sizes_are_wrong(buying, winner):
    db = views(*shop(3000, buying=buying)[:2])
    results = results_of(db, trial(), NOW)
    assert (results.balanced, results.winner) == (True, winner)
    assert results.verdict.startswith(f"{winner} wins")
    skewed = results_of(db, trial({"control": 55, "new": 45}), NOW)
    assert (skewed.balanced, skewed.winner) == (False, None)


def test_each_look_is_the_result_of_stopping_then():
    db, weights = views(*shop(1000)[:2]), {"control": 1, "new": 1, "unseen": 1}
    results = results_of(db, trial(weights), NOW)
    assert [look.arm for look in results.looks] == ["new"] * 50 + ["unseen"] * 50
    assert results.looks[49].lift == results.arms[1].lift
    for look in results.looks[9:50:20]:
        stop = micros_of(datetime.fromisoformat(look.time)) - START
        then = results_of(db, trial(weights, stopped=stop), NOW)
        assert then.stopped == look.time
        for name in MEASURES:
            ours, theirs = (
                msgspec.structs.astuple(getattr(lift, name)) for lift in (look.lift, then.arms[1].lift)
            )
            assert ours == pytest.approx(theirs) and ours[1] is not None


def test_fixed_sample_estimates_agree_with_tea_tasting(monkeypatch):
    pages, events, totals = shop(8000, buying=(1, 1.1))
    theirs = tea_tasting.Experiment(
        {name: tea_tasting.Mean(name) for name in MEASURES}, variant="arm"
    ).analyze(totals)
    sequential = results_of(db := views(pages, events), trial(), NOW)
    monkeypatch.setattr(statistics, "radius", lambda actions, alpha: 1.96)
    control, new = results_of(db, trial(), NOW).arms
    for name in MEASURES:
        ours, expected = getattr(new.lift, name), theirs[name]
        means = [getattr(arm, name) / arm.users for arm in (control, new)]
        assert means == pytest.approx([expected.control, expected.treatment])
        assert ours.estimate == pytest.approx(expected.rel_effect_size)
        # Theirs is the delta method's interval, which nears Fieller's as users grow.
        bounds = expected.rel_effect_size_ci_lower, expected.rel_effect_size_ci_upper
        assert (ours.low, ours.high) == pytest.approx(bounds, abs=0.01 * (bounds[1] - bounds[0]))
        wider = getattr(sequential.arms[1].lift, name)
        assert wider.low < ours.low < ours.high < wider.high
