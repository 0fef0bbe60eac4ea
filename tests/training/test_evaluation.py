"""Metrics against worked examples, and rankings against naive ones."""

import numpy as np
import pyarrow as pa
import pytest

from espalier.catalog.table import Catalog
from espalier.engine.recommend import recommend
from espalier.errors import InvalidInput
from espalier.training import metrics
from espalier.training.baselines import Baseline, Recent, by_popularity
from espalier.training.cases import Cases
from espalier.training.evaluation import Trial, evaluate
from espalier.training.events import EventLog, Split, divide
from espalier.training.features import co_occurrence
from espalier.training.ranking import Ranker
from espalier.training.synthetic import make_shop
from tests.support.engine import ask, unsorted
from tests.support.logs import make_typed_shop
from tests.support.shop import trained_shop


def test_metrics_of_a_worked_example():
    ranked = np.full((4, 20), -1)
    ranked[:, :3] = [[0, 1, 2], [0, 1, 2], [0, 1, 3], [0, 1, 2]]
    ranked[3, 14] = 9
    cases = Cases(np.arange(4), np.arange(5), np.arange(4), np.array([0, 2, 2, 9]))
    result = metrics.summarise(ranked, cases, np.arange(4), eligible=10)
    assert [result[f"recall@{k}"] for k in (1, 5, 10, 20)] == [0.25, 0.5, 0.5, 0.75]
    assert [result[f"ndcg@{k}"] for k in (1, 5, 10, 20)] == pytest.approx([1 / 4, 1.5 / 4, 1.5 / 4, 1.75 / 4])
    assert result["coverage@10"] == 0.4


def test_metrics_of_sets_count_each_wanted_item_once():
    cases = Cases(np.arange(2), np.array([0, 4, 7]), np.arange(7), np.array([1, 5, 1, 7, 0, 1, 2]))
    ranked = np.array([[0, 1], [2, 0]])
    assert metrics.recall(ranked, cases, 2) == pytest.approx([1 / 3, 2 / 3])
    second = 1 / np.log2(3)
    assert metrics.ndcg(ranked, cases, 2) == pytest.approx([second / (1 + second), 1])
    assert metrics.recall(ranked[:0], cases[:0], 2).tolist() == []


def test_intervals_cover_the_truth_when_a_users_events_are_alike():
    rng, users = np.random.default_rng(0), np.arange(200).repeat(10)
    intervals = [
        metrics.interval(rng.random(2000) < rng.beta(0.2, 0.8, 200)[users], users) for _ in range(400)
    ]
    assert 0.92 < np.mean([low < 0.2 < high for low, high in intervals]) < 0.98


@pytest.mark.parametrize("filter_seen", [True, False])
def test_a_baseline_ranks_as_a_dense_product_would(filter_seen):
    events = EventLog.of(make_shop(items=200, users=40).events)
    affinity, popular = co_occurrence(events), by_popularity(events, np.arange(len(events.catalog)) % 3 > 0)
    cases = events.cases(np.arange(0, len(events), 7))
    for case, ranked in zip(
        cases.cuts,
        Baseline(events, [affinity, affinity], popular, [Recent(0.99)]).rank(cases, 20, filter_seen),
        strict=True,
    ):
        history = events.history(case)
        scores = 0.99 ** np.arange(len(history)) @ (affinity @ affinity).toarray()[history[::-1]]
        allowed = [item for item in popular if not (filter_seen and item in history)]
        expected = sorted(allowed, key=lambda item: -scores[item])[:20]
        assert set(ranked) <= set(allowed)
        np.testing.assert_allclose(scores[ranked], scores[expected], atol=1e-5)
        assert ranked[scores[ranked] == 0].tolist() == [item for item in expected if scores[item] == 0]


@pytest.mark.parametrize("filter_seen", [True, False])
def test_rankings_are_the_pages_served_for_whole_histories(filter_seen):
    shop = trained_shop()
    one_user = shop.events[:150].set_column(0, "user", [["u"] * 150]).drop_columns("time")
    events, ids = EventLog.of(one_user, shop.items), shop.items["id"].to_numpy()
    cases = np.array([1, 10, 149])
    ranked = Ranker.of(shop.model, events, np.ones(len(ids), bool), "cpu").rank(
        events.cases(cases), 20, filter_seen=filter_seen
    )

    snapshot = unsorted(shop.model, Catalog.from_arrow(shop.items.drop_columns("available")))
    requests = [ask(one_user["item"][:case].to_pylist(), 20, exclude_history=filter_seen) for case in cases]
    pages = recommend(snapshot, requests).pages
    assert ids[ranked.items].tolist() == [[item.id for item in page.items] for page in pages]


@pytest.mark.parametrize("clock", [True, False])
def test_a_model_is_told_the_types_and_orders_of_its_window(monkeypatch, clock):
    shop, contexts = trained_shop(), []
    model, encode = shop.model, shop.model.encode
    monkeypatch.setattr(model, "goals", ["cart"])
    monkeypatch.setattr(
        model, "encode", lambda placed, given: contexts.extend(given) or encode(placed, given)
    )
    size = 7 * (model.window // 7 + 3)
    times = (np.arange(size) // 7 + 1_700_000_000 * clock) * 10**6
    log = {"user": ["u"] * size, "item": shop.events["item"][:size], "type": ["cart"] * size, "time": times}
    events = EventLog.of(pa.table(log), shop.items)
    ranker = Ranker.of(model, events, np.ones(len(events.catalog), bool), "cpu")
    ranker.rank(divide(events, Split.BASKET).test, 5, filter_seen=True, goal="cart")

    told, start = contexts[-1], (size - 7 - model.window) // 7 * 7
    assert told.history.tolist() == events.items[start:-7].tolist()
    assert (set(told.types), told.goal) == ({"cart"}, "cart")
    assert set(np.unique(told.times, return_counts=True)[1]) == {7}
    assert told.at == times[-1] if clock else told.at > told.times[-1]


TYPED = pa.table(
    {
        "user": list("uuuuuvvvw"),
        "item": list("abcdefghi"),
        "type": ["view", "cart", "view", "cart", "view", "view", "Gift Wrap", "return", "cart"],
    }
)


@pytest.mark.parametrize(
    ("goal", "item", "learned"), [("Add to cart", "d", "abfi"), ("gift_wrap", "g", "abcfi")]
)
def test_a_goal_tests_each_users_last_event_of_its_type_and_learns_nothing_later(goal, item, learned):
    trial = Trial.of(EventLog.of(TYPED), Split.LAST, 0.0, 10, goal)
    assert TYPED["item"].take(trial.events.rows[trial.test.positions]).to_pylist() == [item]
    assert TYPED["item"].take(trial.training.rows).to_pylist() == list(learned)


@pytest.mark.parametrize(
    ("log", "goal", "cause"),
    [
        (TYPED, "refund", "is a negative type"),
        (TYPED, "purchase", "their types are 'Gift Wrap', 'cart', 'view'"),
        (TYPED.drop_columns("type"), "cart", "they have no types"),
        (TYPED[5:], "cart", "no held-out event is of type 'cart' and follows"),
    ],
)
def test_a_goal_that_cannot_be_tested_is_refused(log, goal, cause):
    with pytest.raises(InvalidInput, match=cause):
        Trial.of(EventLog.of(log), Split.LAST, 0.0, 10, goal)


@pytest.mark.parametrize("learned", [True, False])
def test_the_model_is_asked_for_the_goal_or_the_result_warns(monkeypatch, learned):
    shop, contexts = trained_shop(), []
    model, encode = shop.model, shop.model.encode
    monkeypatch.setattr(model, "goals", ["cart"] * learned)
    monkeypatch.setattr(
        model, "encode", lambda placed, given: contexts.extend(given) or encode(placed, given)
    )
    trial = Trial.of(EventLog.of(make_typed_shop(users=20).events, shop.items), Split.LAST, 0.0, 10, "cart")
    result = evaluate(Ranker.of(model, trial.events, trial.eligible, "cpu"), trial)
    assert {context.goal for context in contexts} == {"cart" if learned else None}
    assert len(result["warnings"]) == (not learned)
