"""What training learns for the shelf `together`."""

import numpy as np
import pyarrow as pa
import pytest

from espalier.catalog.table import Catalog
from espalier.catalog.values import DAY
from espalier.training import companions
from espalier.training.baskets import Baskets
from espalier.training.events import EventLog
from espalier.training.fit import train
from espalier.training.settings import Settings
from espalier.training.synthetic import make_shop
from tests.engine.test_shelves import page
from tests.support.engine import unsorted

ITEMS = make_shop(items=40, users=1).items.select(["id", "title"])
IDS = ITEMS["id"].to_pylist()
BRIEF = Settings(epochs=1)


def log_of(pairs, *, orders=True, type="purchase", each=8):
    """Each user takes one of the pairs."""
    rows = [
        {"user": f"{type}{user}", "item": IDS[item], "type": type, "time": 9 * user + (0 if orders else line)}
        for user, pair in enumerate(pairs * each)
        for line, item in enumerate(pair)
    ]
    return pa.Table.from_pylist(rows)


def best(model, *anchors, k=1):
    snapshot = unsorted(model, Catalog.from_arrow(ITEMS))
    found = page(snapshot, shelf="together", anchors=[IDS[number] for number in anchors], k=k)
    return sorted(IDS.index(id) for id, _ in found)


PAIRS = [(number, number + 13) for number in range(12)]


@pytest.mark.parametrize(("orders", "regressed"), [(True, 100), (False, 100), (True, 7)])
def test_what_is_taken_together_is_learned_with_or_without_orders(monkeypatch, orders, regressed):
    monkeypatch.setattr(companions, "_MOST_REGRESSED", regressed)
    monkeypatch.setattr(companions, "_PAIRS_AT_ONCE", 64)
    model = train(log_of(PAIRS, orders=orders), ITEMS, BRIEF)
    assert [best(model, first) for first, _ in PAIRS] == [[second] for _, second in PAIRS]
    assert best(model, 0, 14, 2, k=3) == [1, 13, 15]


def test_an_order_counts_for_more_than_what_is_viewed_together():
    views = log_of([(0, 30)], orders=False, type="view", each=20)
    assert best(train(pa.concat_tables([log_of(PAIRS), views]), ITEMS, BRIEF), 0) == [13]


def test_a_refresh_learns_new_pairs_and_keeps_those_of_items_that_its_log_lacks():
    model = train(log_of(PAIRS), ITEMS, BRIEF)
    newer = train(log_of([(0, 31), (32, 33)], each=20), ITEMS, BRIEF, origin=model)
    assert [best(newer, number) for number in (0, 32, 5)] == [[31], [33], [18]]


def test_of_two_equal_companions_the_one_that_sells_now_comes_first():
    old, new = log_of([(0, 20), (0, 21), (5, 20)]), log_of([(6, 21)], type="cart")
    dated = [
        log.set_column(3, "time", pa.array([day * DAY] * len(log)))
        for log, day in ((old, 20_000), (new, 20_060))
    ]
    model = train(pa.concat_tables(dated), ITEMS, BRIEF)
    bases = dict(zip(model.ids.to_pylist(), model.known.companions.bases, strict=True))
    assert bases[IDS[21]] > 10 * bases[IDS[20]] > 0
    assert best(model, 0) == [21]


def test_a_customers_basket_joins_their_orders_if_they_have_several():
    lines = [("a", 0, 1), ("a", 1, 1), ("a", 1, 2), ("a", 2, 2), ("a", 3, 3), ("b", 4, 1), ("b", 5, 1)]
    log = pa.Table.from_pylist([{"user": user, "item": IDS[n], "time": time} for user, n, time in lines])
    (basket,) = Baskets.of_customers(EventLog.of(log, ITEMS)).items.toarray()
    assert np.flatnonzero(basket).tolist() == [0, 1, 2]


def test_a_log_with_no_two_items_together_leaves_the_lookalikes():
    model = train(log_of([(number,) for number in range(9)]), ITEMS, BRIEF)
    assert not len(model.known.companions.items)
    assert len(best(model, 0, k=5)) == 5


def test_a_model_with_no_events_offers_what_is_alike(monkeypatch):
    monkeypatch.setattr("espalier.training.walks._LEAST_WALKS", 100)
    model = train(None, ITEMS, BRIEF)
    row = model.ids.to_pylist().index(IDS[0])
    assert IDS[best(model, 0)[0]] in model.ids.take(model.known.lookalikes[row]).to_pylist()


def test_with_no_symmetry_the_regression_is_each_items_own_least_squares(monkeypatch):
    monkeypatch.setattr(companions, "_SYMMETRY", 0)
    baskets = (np.random.default_rng(0).random((60, 7)) < 0.4).astype(np.float32)
    weights = companions._regress(baskets.T @ baskets, np.full(7, 2, np.float32)).toarray()
    others = baskets[:, 1:]
    expected = np.linalg.solve(others.T @ others + 2 * np.eye(6), others.T @ baskets[:, 0])
    assert weights[:, 0] == pytest.approx([0, *expected], abs=1e-5)
