"""Who is in which arm, and what reaches the log while it cannot be written."""

import asyncio
from collections import Counter
from datetime import UTC, datetime

import pytest
from scipy import stats

from espalier.catalog.schema import Schema
from espalier.engine.answers import Item, Page
from espalier.engine.messages import Boost
from espalier.engine.recommend import recommend
from espalier.errors import StoreUnavailable
from espalier.events.stores import open_log
from espalier.experiments.assignment import Assignment, Assignments
from espalier.serving import page_log
from espalier.serving.metrics import Metrics
from espalier.versions.messages import Arm, Experiment
from tests.engine.test_pages import make_catalog
from tests.support.engine import ask

USERS = [f"user-{number}" for number in range(20_000)]


def experiment(name, *arms):
    return Experiment(name, "home", list(arms), datetime.now(UTC))


def arms_of(name, *weights):
    assignment = Assignment(experiment(name, *(Arm(str(n), w) for n, w in enumerate(weights))), Schema({}))
    return list(map(assignment.arm_of, USERS))


def test_arms_fill_by_weight_and_experiments_are_independent():
    first, second = arms_of("first", 70, 20, 10), arms_of("second", 1, 1)
    assert stats.chisquare([first.count(arm) for arm in range(3)], [14_000, 4000, 2000]).pvalue > 0.001
    both = Counter(zip(first, second, strict=True))
    assert stats.chi2_contingency([[both[a, b] for b in range(2)] for a in range(3)]).pvalue > 0.001


def test_the_hash_never_changes():
    """An upgrade would otherwise move users between the arms of a running experiment."""
    assert "".join(map(str, arms_of("sale-boost", 50, 50)[:24])) == "110111100011100011011010"


def test_an_experiment_whose_rules_no_longer_fit_rests_as_a_whole():
    running, assignments = (
        (experiment("e", Arm("a"), Arm("b", boosts=[Boost("price < 5", 2)])),),
        Assignments(),
    )
    assert assignments.at("home", running, Schema({"price": "number"})).name == "e"
    assert assignments.at("cart", running, Schema({"price": "number"})) is None
    assert assignments.at("home", running, Schema({"price": "boolean"})) is None


def test_a_request_that_a_stop_overtakes_gets_the_live_model():
    _, snapshot = make_catalog(0, 40)
    request = ask()
    Assignment(experiment("e", Arm("a", model="gone")), Schema({})).enrol(request, "u")
    assert recommend(snapshot, [request]).pages == recommend(snapshot, [ask()]).pages and request.arm is None


@pytest.mark.parametrize("lost_reply", [False, True])
def test_a_full_buffer_drops_pages_but_no_exposure(tmp_path, monkeypatch, lost_reply):
    monkeypatch.setattr(page_log, "MOST_ITEMS", 6)
    monkeypatch.setattr(page_log, "MOST_EXPOSURES", 2)
    log, metrics = open_log(str(tmp_path), None, "test", False), Metrics()
    append = log.append_pages

    def failing(*batch):
        if lost_reply:
            append(*batch)
        raise StoreUnavailable("down")

    def show(pages, user, arm=None):
        request = ask(user_id=user)
        request.arm = arm and ("e", arm)
        pages.add(request, Page([Item("A", -1.0, 1.0, "model", {})], True, 0.0, False, [], [], 1, ""), "m")

    async def run():
        pages = page_log.PageLog(log, metrics)
        for user in "abc":
            show(pages, user)
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
            patch.setattr(log, "append_pages", failing)
            await pages.write()
        for user, arm in [("d", None), ("e", "x"), ("e", "x"), ("f", "y")]:
            show(pages, user, arm)
        assert (pages.can_expose("e", "f"), pages.can_expose("e", "g")) == (True, False)
        await pages.write()
        show(pages, "h")
        await pages.close()

    asyncio.run(run())
    with log.reading() as db:
        logged = db.sql("SELECT user_id, len(items), arm FROM pages ORDER BY 1").fetchall()
    log.close()
    assert logged == [
        ("a", 1, None),
        ("b", 1, None),
        ("c", 1, None),
        ("e", 0, "x"),
        ("f", 0, "y"),
        ("h", 1, None),
    ]
    assert metrics.registry.get_sample_value("espalier_dropped_pages_total") == 4
