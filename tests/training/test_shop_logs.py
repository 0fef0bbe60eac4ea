"""What training makes of types, times, orders and repeat buying, and of a shop with no log."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

from espalier.catalog.table import Catalog
from espalier.engine.messages import PastEvent
from espalier.engine.recommend import recommend
from espalier.errors import InvalidInput
from espalier.training.evaluation import Trial, evaluate
from espalier.training.events import EventLog, Split, divide
from espalier.training.fit import train
from espalier.training.plan import plan_shape
from espalier.training.ranking import Ranker
from espalier.training.refinement import refine
from espalier.training.settings import Settings
from espalier.training.synthetic import Shop, make_shop
from espalier.training.validation import Validation, merit
from tests.support.engine import ask, unsorted
from tests.support.logs import DAY, END, make_typed_shop
from tests.training.test_fit import weights


def shop_in_which_only_its_type_marks_a_cart():
    """No view comes before a cart, and half of the other views come after it."""
    shop, rng = make_typed_shop(users=300), np.random.default_rng(0)
    rows = shop.events.to_pylist()
    carted = {(row["user"], row["item"]) for row in rows if row["type"] == "cart"}
    rows = [row for row in rows if row["type"] != "view" or (row["user"], row["item"]) not in carted]
    for row in rows:
        row["time"] += timedelta(seconds=290 * int(row["type"] == "view" and rng.random() < 0.5))
    return Shop(shop.items, pa.Table.from_pylist(rows, shop.events.schema))


SHOP = shop_in_which_only_its_type_marks_a_cart()
NOW = END.timestamp()


@cache
def typed_model():
    return train(SHOP.events, SHOP.items, Settings(split=Split.BASKET, epochs=8))


@cache
def content_model():
    return train(None, SHOP.items, Settings(epochs=2))


def pages(model, *requests, items=SHOP.items):
    snapshot = unsorted(
        model, Catalog.from_arrow(items.select([name for name in items.column_names if name != "available"]))
    )
    found = recommend(snapshot, list(requests)).pages
    assert all(page.certified for page in found)
    return [[item.id for item in page.items] for page in found]


def test_a_shoppers_next_order_is_predicted_better_than_by_any_rule():
    trial = Trial.of(EventLog.of(SHOP.events, SHOP.items), Split.BASKET, 0.0, 1000, "purchase")
    table = evaluate(Ranker.of(typed_model(), trial.events, trial.eligible, "cpu"), trial)["seen_kept"]
    ours = table.pop("model")["ndcg@10"]
    assert ours > max(rule["ndcg@10"] for rule in table.values())


def test_what_is_in_the_cart_leads_a_page_of_purchases_and_what_was_only_viewed_does_not():
    def asked(carted, viewed):
        types = [(carted, "cart"), (viewed, "view")]
        events = [PastEvent(id, type, NOW - 90 + 40 * step) for step, (id, type) in enumerate(types)]
        return ask([], events=events, at=NOW + 400, goal="purchase", exclude_history=False)

    pairs = [(f"item-{n}", f"item-{n + 50}") for n in range(20)]
    found = pages(typed_model(), *(asked(*pair) for pair in pairs))
    assert [page[0] for page in found] == [carted for carted, _ in pairs]


def test_a_staple_stays_on_the_page_though_many_views_have_followed_it():
    bought = [PastEvent("item-9", "purchase", NOW - days * DAY) for days in (28, 21, 14, 7)]
    viewed = [PastEvent(f"item-{20 + n}", "view", NOW - 4000 + 40 * n) for n in range(80)]
    request = ask([], events=bought + viewed, at=NOW, goal="purchase", exclude_history=False)
    assert "item-9" in pages(typed_model(), request)[0]


def test_the_hit_of_the_last_days_leads_for_a_new_visitor_though_others_have_sold_more():
    """For months users take one of ten items, and in the last week an eleventh, which stays the rarest."""
    rng, users = np.random.default_rng(0), 20_000
    days = np.sort(rng.uniform(0, 100, users)).repeat(2)
    items = np.where((days < 7) & (rng.random(2 * users) < 0.7), 10, rng.integers(10, size=2 * users))
    times = pa.array(
        (NOW - DAY * days + np.tile([0, 60], users)).astype(np.int64) * 10**6, pa.timestamp("us", "UTC")
    )
    log = pa.table(
        {"user": np.arange(users).repeat(2).astype(str), "item": SHOP.items["id"].take(items), "time": times}
    )
    assert np.bincount(items).argmin() == 10
    model = train(log, SHOP.items[:11], Settings(epochs=1))
    assert pages(model, ask([]), items=SHOP.items[:11])[0][0] == "item-10"


def test_the_sequence_of_an_orders_lines_in_the_file_teaches_nothing():
    small = make_typed_shop(items=40, users=30, visits=3)
    by_user = [("user", "ascending"), ("time", "ascending")]
    one, other = (small.events.sort_by([*by_user, ("item", way)]) for way in ("ascending", "descending"))
    assert one != other
    assert weights(train(one, small.items, Settings(epochs=1))) == weights(
        train(other, small.items, Settings(epochs=1))
    )


def test_guests_orders_teach_what_goes_together():
    pairs = np.random.default_rng(0).integers(40, size=600)
    items = SHOP.items["id"].take(np.column_stack([pairs, pairs + 40]).ravel())
    log = pa.table(
        {"user": pa.nulls(1200, pa.string()), "item": items, "order": np.arange(600).repeat(2).astype(str)}
    )
    found = pages(train(log, SHOP.items), *(ask([f"item-{n}"]) for n in range(80)))
    assert [page[0] for page in found] == [f"item-{(n + 40) % 80}" for n in range(80)]


def test_a_model_is_planned_with_the_parts_that_its_log_can_teach():
    def parts(table):
        shape = plan_shape(EventLog.of(pa.table(table)), (2,), None)
        return shape.depth, shape.window > 64, shape.typed, shape.timed, shape.repeats

    short = {"user": np.arange(100).repeat(5).astype(str), "item": np.arange(500).astype(str)}
    assert parts(short) == (1, False, False, False, False)
    assert parts(short | {"user": np.arange(2).repeat(250).astype(str)}) == (2, True, False, False, False)
    assert parts(SHOP.events) == (1, False, True, True, True)


def test_validation_keeps_the_parts_that_help_and_drops_those_that_harm():
    model, events = typed_model(), EventLog.of(SHOP.events, SHOP.items)
    assert model.network.shape.typed and model.network.shape.repeats
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # Not every random layer does harm.
        spoiled = model.changed(model.network.reshaped(replace(model.network.shape, depth=2)))
        spoiled.network.encoder.lower[0].contract.weight.normal_(0, 3)
    validation = Validation.of(model, events, divide(events, Split.BASKET).validation)
    training = events.with_items(pc.index_in(model.ids.cast(pa.string()), events.catalog["id"]).to_numpy())
    spoiled = validation.measured(spoiled)
    assert merit(spoiled) < merit(model)
    refined = refine(spoiled, training, validation, for_the_present=False)
    assert refined.network.shape.depth == 1 and merit(refined) >= merit(model)


def test_a_refresh_gains_the_parts_that_a_richer_log_can_teach():
    plain = train(SHOP.events.select(["user", "item"])[:300], SHOP.items, Settings(epochs=1))
    refreshed = train(SHOP.events, SHOP.items, Settings(epochs=2), origin=plain)
    assert not plain.goals and set(refreshed.goals) == {"view", "cart", "purchase"}
    assert refreshed.sid_map == plain.sid_map and refreshed.network.shape.timed


def test_with_no_events_a_model_goes_by_content():
    categories = dict(zip(*SHOP.items.select(["id", "category"]).to_pydict().values(), strict=True))
    found = pages(content_model(), *(ask([id], k=5) for id in categories))
    alike = [
        categories[id] == own for own, page in zip(categories.values(), found, strict=True) for id in page
    ]
    assert np.mean(alike) > 0.8
    assert (content_model().record["events"], content_model().record["sketch"]) == (0, [])


def test_a_model_that_went_by_content_is_tested_as_it_is_and_learns_from_its_first_log():
    trial = Trial.of(EventLog.of(SHOP.events, SHOP.items), Split.BASKET, 0.0, 1000)
    assert trial.is_new_to(content_model())
    refreshed = train(SHOP.events, None, Settings(split=Split.BASKET, epochs=2), origin=content_model())
    before, after = (
        evaluate(Ranker.of(each, trial.events, trial.eligible, "cpu"), trial)["ndcg@10"]
        for each in (content_model(), refreshed)
    )
    assert after > 1.5 * before


@pytest.mark.parametrize("size", [1, 30])
def test_a_catalog_of_bare_ids_trains_with_no_events(size):
    items = SHOP.items.select(["id", "available"])[:size]
    assert len(pages(train(None, items, Settings(epochs=1)), ask([], k=50), items=items)[0]) == size


def test_what_needs_events_is_refused_without_them():
    with pytest.raises(InvalidInput, match="needs --events, or --items"):
        train(None)
    with pytest.raises(InvalidInput, match="holding out needs --events"):
        train(None, SHOP.items, Settings(split=Split.LAST))
    with pytest.raises(InvalidInput, match="--from needs --events"):
        train(None, SHOP.items, origin=content_model())


def test_a_model_with_no_content_gives_a_new_item_an_average_items_chance():
    shop = make_shop(items=50, users=100)
    model = train(shop.events, settings=Settings(epochs=2))
    items = pa.table({"id": [*model.ids.to_pylist(), "new"]})
    (page,) = recommend(unsorted(model, Catalog.from_arrow(items)), [ask([], k=100)]).pages
    chances = {item.id: np.exp(item.score) for item in page.items}
    assert chances.pop("new") == pytest.approx(np.mean(list(chances.values())), rel=0.1)


def departments(lines, time):
    """Each order is from one of four departments of 100 items, and the next is from the next department."""
    rng, rows = np.random.default_rng(0), []
    for user, order in np.ndindex(60, 4):
        items = 100 * ((user + order) % 4) + rng.permutation(100)[:lines]
        rows += [{"user": str(user), "item": str(item), "time": time(order)} for item in items]
    return pa.Table.from_pylist(rows)


def test_an_order_that_is_longer_than_the_window_teaches_what_follows_it():
    log = departments(80, lambda order: END + timedelta(days=order))
    model, lines = train(log, settings=Settings(epochs=3)), [PastEvent(str(n), None, NOW) for n in range(80)]
    assert model.network.shape.window < 80
    (page,) = pages(model, ask(events=lines, at=NOW + DAY), items=pa.table({"id": model.ids}))
    assert {int(id) // 100 for id in page} == {1}


def test_times_that_are_no_dates_still_make_orders_in_a_request():
    lines = [PastEvent(f"item-{n}", "purchase", 1) for n in (1, 40, 70)]
    one, other = pages(typed_model(), ask(events=lines, k=50), ask(events=lines[::-1], k=50))
    assert one == other


def test_purchases_are_learned_though_eight_other_types_are_commoner():
    types = np.repeat([*"abcdefgh", "purchase"], [50] * 8 + [20])
    shape = plan_shape(EventLog.of(pa.table({"user": types, "item": types, "type": types})), (2,), None)
    assert shape.types == (*"abcde", "purchase")


def test_placeholder_dates_neither_stop_a_run_nor_count_as_waits():
    times = [datetime(1900, 1, 1, tzinfo=UTC), END, END + timedelta(days=2)]
    log = departments(1, lambda order: [*times, datetime(9999, 12, 31, tzinfo=UTC)][order])
    assert train(log, settings=Settings(epochs=1)).record["validation"]
    assert (
        plan_shape(EventLog.of(departments(1, lambda order: times[min(order, 2)])), (2,), None).longest_wait
        == 2 * DAY
    )


def test_a_new_shops_first_events_are_learned_whatever_a_few_cases_say(monkeypatch):
    monkeypatch.setattr(Validation, "measure", lambda _, model: {"ndcg@10": 0.1 if model.record else 0.9})
    assert train(SHOP.events[:200], None, Settings(epochs=1), origin=content_model()).record["epoch"] == 1
