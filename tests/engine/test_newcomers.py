"""Items that come after a version are in pages at once, and alike on every worker."""

import numpy as np
import pyarrow as pa
import pytest

from espalier.catalog.filters.parser import parse
from espalier.catalog.table import Catalog
from espalier.catalog.values import SECOND, format_time, now_micros
from espalier.engine import newcomers
from espalier.engine.explain import explain
from espalier.engine.recommend import recommend
from tests.models.test_builtin import KNOWN, SHOP, model_of
from tests.support.engine import ask, change, unsorted

ITEMS = SHOP.select(["id", "title", "category", "price"])
IDS, TITLES = ITEMS["id"].to_pylist(), ITEMS["title"].to_pylist()


def shop(rows=slice(0, KNOWN + 10), layout="every part"):
    return unsorted(model_of(layout), Catalog.from_arrow(ITEMS[rows]))


def like(number, id="new", **fields):
    return ITEMS[number : number + 1].to_pylist()[0] | {"id": id, "available": True} | fields


def page(snapshot, history=(), k=1000, filter=None, **fields):
    filter = filter and parse(filter, None, snapshot.catalog.schema)
    (found,) = recommend(snapshot, [ask(history, k, filter, **fields)]).pages
    assert found.certified
    return {item.id: item.score for item in found.items}


def state(snapshot, id):
    return snapshot.state(snapshot.catalog.rows([id])[0], snapshot.default)


def test_a_newcomer_follows_what_it_is_like_and_moves_no_other_score():
    snapshot = shop()
    before = page(snapshot, IDS[5:6])
    change(snapshot, like(5))
    after = page(snapshot, IDS[5:6])
    assert after["new"] > page(snapshot, IDS[70:71])["new"] + 0.5
    told = explain(snapshot, ask(IDS[5:6]), "new")
    assert (told.eligible, told.score) == (True, pytest.approx(after.pop("new"), abs=1e-5))
    assert after == pytest.approx(before, abs=1e-5)


def test_a_lone_newcomer_scores_as_the_next_version_will():
    snapshot = shop(slice(0, KNOWN))
    change(snapshot, like(5))
    assert page(snapshot, IDS[5:8]) == pytest.approx(
        page(unsorted(snapshot.default.model, snapshot.catalog), IDS[5:8]), abs=1e-5
    )


def test_a_newcomer_in_a_history_is_read_as_the_item_that_it_is_like():
    snapshot = shop()
    change(snapshot, like(5))
    ours, theirs = page(snapshot, ["new", IDS[9]]), page(snapshot, [IDS[5], IDS[9]])
    assert [ours[id] for id in IDS[10:KNOWN]] == pytest.approx([theirs[id] for id in IDS[10:KNOWN]], abs=1e-4)


def test_an_item_that_the_model_knows_keeps_its_sid():
    snapshot = shop(slice(1, KNOWN))
    change(snapshot, like(0, IDS[0]))
    assert page(snapshot, IDS[3:5]) == pytest.approx(page(shop(slice(0, KNOWN)), IDS[3:5]), abs=1e-5)


def test_an_item_that_was_deleted_at_the_build_comes_back_with_its_sid():
    whole = shop()
    expected = page(whole, IDS[3:5])
    change(whole, {"id": IDS[0], "_delete": True})
    rebuilt = unsorted(whole.default.model, whole.catalog, whole.default.index.placement)
    change(rebuilt, like(0, IDS[0]))
    assert page(rebuilt, IDS[3:5]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_workers_agree_however_the_feed_was_cut(seed, monkeypatch):
    monkeypatch.setattr(newcomers, "MOST_NEWCOMERS", 8)
    random = np.random.default_rng(seed)

    def record():
        id, source = f"new-{random.integers(14)}", int(random.integers(3))
        edits = [
            {"title": TITLES[source + 40]},
            {"_delete": True},
            {"available": False},
            {"_parent": IDS[1]},
            {"_parent": None},
        ]
        edits += [{"_sid": model_of("every part").known.sids[source].tolist()}]
        return like(source, id) if random.random() < 0.5 else {"id": id} | random.choice(edits)

    feed, one_by_one = [record() for _ in range(60)], shop()
    for done, each in enumerate(feed, 1):
        change(one_by_one, each)
        ours = page(one_by_one, [IDS[0], "new-1"])
        if done % 12 == 0:
            change(restarted := shop(), *feed[:done])
            assert list(page(restarted, [IDS[0], "new-1"]).items()) == list(ours.items())
    assert any(id.startswith("new-") for id in ours)


def test_past_the_limit_items_wait_for_a_version(monkeypatch):
    monkeypatch.setattr(newcomers, "MOST_NEWCOMERS", 2)
    snapshot = shop()
    change(snapshot, like(1, "c"), like(2, "b"), like(3, "a"))
    assert [state(snapshot, id) for id in "cba"] == ["indexed", "indexed", "pending"]
    assert page(snapshot).keys() & set("abc") == {"b", "c"}


def test_a_newcomers_stock_attributes_and_variants_are_followed():
    snapshot = shop()
    assert not page(snapshot, filter="price < 0")
    change(snapshot, like(5, price=-1.0))
    assert page(snapshot, filter="price < 0").keys() == {"new"}
    change(snapshot, {"id": "new", "available": False})
    assert "new" not in page(snapshot) | page(snapshot, filter="price < 0")
    change(
        snapshot,
        {"id": "new", "available": True},
        {"id": "S", "_parent": "new", "available": True, "price": 5.0},
    )
    assert not page(snapshot, filter="price < 0")
    change(snapshot, {"id": "M", "_parent": "new", "available": True})
    (found,) = recommend(snapshot, [ask(filter=parse("price < 0", None, snapshot.catalog.schema))]).pages
    assert [(item.id, item.variant_id) for item in found.items] == [("new", "M")]


def test_a_newcomer_leaves_a_filter_as_time_passes():
    now = now_micros() // SECOND * SECOND
    table = ITEMS[:KNOWN].append_column("ends", pa.array([None] * KNOWN, pa.timestamp("us", "UTC")))
    snapshot = unsorted(model_of("every part"), Catalog.from_arrow(table))
    snapshot.masks._clock = lambda: now
    change(snapshot, like(5, ends=format_time(now + 2 * SECOND)))
    assert page(snapshot, filter="ends > now()").keys() == {"new"}
    now += 3 * SECOND
    assert not page(snapshot, filter="ends > now()")
