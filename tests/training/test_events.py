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


def test_histories_follow_time_and_then_the_file():
    log = pa.table({"user": list("uvuuv"), "item": list("abcde"), "time": [5, 2, 1, 5, 1]})
    assert named(EventLog.of(log), slice(None)) == "cad" + "eb"
    assert named(EventLog.of(log.drop_columns("time")), slice(None)) == "acd" + "be"


def test_items_that_the_catalog_lacks_are_added_blank():
    events = EventLog.of(
        pa.table({"user": ["u", "u"], "item": ["7", "007"]}), pa.table({"id": ["007"], "title": ["Bond"]})
    )
    assert events.catalog.to_pylist() == [{"id": "007", "title": "Bond"}, {"id": "7", "title": None}]
    assert events.items.tolist() == [1, 0]


def test_the_last_split_tests_only_events_that_have_a_history():
    events = EventLog.of(pa.table({"user": list("uuuuvvw"), "item": list("abcdefg")}))
    division = divide(events, Split.LAST)
    assert [named(events, part) for part in vars(division).values()] == ["abeg", "c", "df"]


def test_the_time_split_trains_on_the_past_alone():
    events = EventLog.of(SHOP.events)
    training, validation, test = (events.order[part] for part in vars(divide(events, Split.TIME)).values())
    assert training.max() < validation.min() <= validation.max() < test.min()
    assert len(training) / len(events) == pytest.approx(0.85, abs=0.001)


def test_with_no_split_a_longer_log_validates_on_events_that_a_shorter_one_did_not_train_on():
    earlier, later = EventLog.of(SHOP.events[: len(SHOP.events) * 9 // 10]), EventLog.of(SHOP.events)
    learned = earlier.fingerprints[divide(earlier, None).training]
    division = divide(later, None)
    assert (len(division.validation), len(division.test)) == (300, 0)
    assert np.isin(later.fingerprints[division.validation], learned).mean() < 0.1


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
