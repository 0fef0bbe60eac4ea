"""Histories, and their division into training, validation and test events."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from espalier.errors import InvalidInput
from espalier.training import overlap
from espalier.training.events import EventLog, Split, divide, newest_items
from espalier.training.synthetic import make_shop

SHOP = make_shop(items=100, users=3000)


def named(events, positions):
    return "".join(events.catalog["id"].take(events.items[positions]).to_pylist())


def wanted(events, cases):
    """Each case as its history and its wanted items, both sorted."""
    return [
        (
            "".join(sorted(named(events, np.arange(events.firsts[cut], cut)))),
            "".join(sorted(named(events, part))),
        )
        for cut, part in zip(cases.cuts, np.split(cases.positions, cases.starts[1:-1]), strict=True)
    ]


def test_histories_follow_time_or_else_the_file():
    log = pa.table({"user": list("uvuuv"), "item": list("abcde"), "time": [5, 2, 1, 6, 1]})
    assert named(EventLog.of(log), slice(None)) == "cad" + "eb"
    untimed = EventLog.of(log.drop_columns("time"))
    assert named(untimed, slice(None)) == "acd" + "be"
    assert untimed.catalog["id"].to_pylist() == list("abcde")
    assert not untimed.has_baskets()


@pytest.mark.parametrize("column", ["time", "order"])
def test_the_sequence_of_an_orders_lines_leaves_no_trace(column):
    rng = np.random.default_rng(0)
    order = np.sort(rng.integers(40, size=300))
    items, types = rng.integers(100, size=300).astype(str), rng.choice(["cart", "purchase"], 300)
    log = pa.table({"user": (order % 7).astype(str), "item": items, "type": types, column: order})
    one, other = (EventLog.of(log.take(np.lexsort((rng.random(300), order)))) for _ in range(2))
    assert len(np.unique(one.orders)) == len(np.unique(order))
    assert one.catalog.equals(other.catalog)
    np.testing.assert_equal(
        {**vars(one), "catalog": None, "rows": None}, {**vars(other), "catalog": None, "rows": None}
    )


def test_types_are_numbered_and_negative_events_left_out():
    types = ["view", "return", None, "cart", "dislike"]
    events = EventLog.of(pa.table({"user": list("uuuuu"), "item": list("abcde"), "type": types}))
    assert (events.type_names, events.types.tolist()) == (("", "cart", "view"), [2, 0, 1])
    assert named(events, events.of_type("view", "purchase")) == "a"


def test_positions_in_a_time_column_are_no_clock():
    assert EventLog.of(SHOP.events).times.min() == SHOP.events["time"][0].value
    times = pa.array([2, 1, 2], pa.timestamp("s")).cast(pa.timestamp("us"))
    events = EventLog.of(pa.table({"user": list("uuu"), "item": list("abc"), "time": times}))
    assert (events.times, events.orders.tolist()) == (None, [0, 1, 1])


def test_a_guests_order_is_a_user_of_its_own():
    users, orders = ["1", None, None, None, None, None], ["1", "1", "2", "1", None, None]
    events = EventLog.of(pa.table({"user": users, "item": list("abcdef"), "order": orders}))
    assert events.firsts.tolist() == events.orders.tolist() == [0, 1, 1, 3, 4, 5]
    assert divide(events, Split.LAST).training.all()


def test_the_basket_split_holds_out_whole_orders():
    log = {"user": list("uuuuuuuvvvww"), "item": list("abcdaeeghijk"), "order": list("112233345566")}
    events = EventLog.of(pa.table({**log, "type": ["cart" if item == "e" else None for item in log["item"]]}))
    division = divide(events, Split.BASKET)
    assert "".join(sorted(named(events, division.training))) == "abgjk"
    assert wanted(events, division.validation) == [("ab", "cd")]
    assert wanted(events, division.test) == [("abcd", "aee"), ("g", "hi")]
    assert events.repeats(division.test).tolist() == [0.5, 0]
    assert wanted(events, division.test[np.array([1, 0])]) == wanted(events, division.test)[::-1]
    assert wanted(events, division.wanting(events.of_type("cart")).test) == [("abcd", "ee")]
    assert events.only(division.training).orders.tolist() == [0, 0, 2, 3, 3]


def test_with_no_split_validation_takes_whole_orders():
    order = np.arange(600) // 3
    events = EventLog.of(pa.table({"user": (order // 2).astype(str), "item": ["a"] * 600, "time": order}))
    cases = divide(events, None).validation
    assert (cases.cuts % 6).tolist() == np.diff(cases.starts).tolist() == [3] * 10


def test_items_that_the_catalog_lacks_are_added_blank():
    events = EventLog.of(
        pa.table({"user": ["u", "u"], "item": ["7", "007"]}), pa.table({"id": ["007"], "title": ["Bond"]})
    )
    assert events.catalog.to_pylist() == [{"id": "007", "title": "Bond"}, {"id": "7", "title": None}]
    assert events.items.tolist() == [1, 0]


def test_the_last_split_tests_only_events_that_have_a_history():
    events = EventLog.of(pa.table({"user": list("uuuuvvw"), "item": list("abcdefg")}))
    division = divide(events, Split.LAST)
    assert [
        named(events, part) for part in (division.training, division.validation.cuts, division.test.cuts)
    ] == ["abeg", "c", "df"]


def test_the_time_split_trains_on_the_past_alone():
    events = EventLog.of(SHOP.events)
    division = divide(events, Split.TIME)
    training, validation, test = (
        events.order[part] for part in (division.training, division.validation.cuts, division.test.cuts)
    )
    assert training.max() < validation.min() <= validation.max() < test.min()
    assert len(training) / len(events) == pytest.approx(0.85, abs=0.001)


def test_with_no_split_a_longer_log_validates_on_events_that_a_shorter_one_did_not_train_on():
    earlier, later = EventLog.of(SHOP.events[: len(SHOP.events) * 9 // 10]), EventLog.of(SHOP.events)
    learned = earlier.fingerprints[divide(earlier, None).training]
    division = divide(later, None)
    assert (len(division.validation), len(division.test)) == (300, 0)
    assert np.isin(later.fingerprints[division.validation.cuts], learned).mean() < 0.1


def test_cold_items_are_the_newest_and_never_blank():
    days = [datetime(2024, 1, day, tzinfo=UTC) if day else None for day in (3, 0, 9, 1, 0)]
    catalog = pa.table({"id": list("abcde"), "added": days})
    assert np.flatnonzero(newest_items(catalog, 0.4)).tolist() == [0, 2]
    assert np.flatnonzero(newest_items(catalog, 0.99)).tolist() == [0, 2, 3]
    with pytest.raises(InvalidInput, match="selects none"):
        newest_items(catalog, 0.1)


@pytest.mark.parametrize("size", [5000, 20_000])
def test_a_sketch_tells_whether_training_stayed_within_some_events(size):
    fingerprints = EventLog.of(SHOP.events).fingerprints
    sketch = overlap.sketch(fingerprints[100:size], earlier=overlap.sketch(fingerprints[:100]))
    assert len(sketch) == min(size, 8192)
    assert overlap.trained_within(sketch, fingerprints)
    assert not overlap.trained_within(sketch, fingerprints[100:])
    assert not overlap.trained_within(sketch, fingerprints + 1)
    assert not overlap.trained_within([], fingerprints)


def test_events_beyond_a_sketch_count_as_new_only_if_those_within_it_are():
    fingerprints = EventLog.of(SHOP.events).fingerprints
    sketch = overlap.sketch(fingerprints[2000:])
    assert overlap.untrained(sketch, fingerprints[:2000]).all()
    mixed = overlap.untrained(sketch, fingerprints[:4000])
    assert mixed[:2000].any()
    assert not mixed[2000:].any()
