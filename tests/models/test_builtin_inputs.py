"""From a request's events to what the encoder and the repeat term read, against figures worked by hand."""

import numpy as np
import pytest

from espalier.models.base import NO_TIME, Context
from espalier.models.builtin import inputs
from espalier.models.builtin.histories import pack_contexts, read_requests
from espalier.models.builtin.inputs import HABITS, MOST_REPEATS
from espalier.models.builtin.shape import MEMORY, Shape

DAY, NOW = 86_400_000_000, 1_700_000_000_000_000
SHAPE = Shape(
    (2,), 8, types=("view", "purchase"), typed=True, longest_wait=100 * 86_400, orders=True, repeats=True
)
ITEMS = 2000


def read(rows, days_ago=None, types=None):
    times = days_ago and np.array([NO_TIME if days is None else NOW - days * DAY for days in days_ago])
    habits = np.arange(ITEMS * HABITS, dtype=np.float32).reshape(1, ITEMS, HABITS)
    context = Context(np.array(rows), types=types, times=times, at=NOW)
    return read_requests(np.arange(ITEMS, dtype=np.int32), habits, pack_contexts(SHAPE, [context]))


def test_the_lines_of_one_order_have_one_age_and_equal_shares_in_the_question():
    found = read([1, 2, 3, 4, 5], [9, 9, 4, 2, 2]).inputs
    assert found.ages.tolist() == [[[3, 2, 2, 1, 0, 0]]]
    assert found.newest.tolist() == [[[0, 0, 0, 0, 0.5, 0.5]]]
    buckets = [(days * 86_400).bit_length() for days in (9, 9, 4, 2, 2)]
    assert found.lapses.tolist() == [[[0, *buckets]]]


def test_events_with_no_time_are_orders_of_their_own():
    found = read([1, 2, 3]).inputs
    assert found.ages.tolist() == [[[3, 2, 1, 0]]]
    assert not found.lapses.any() and not found.waits.any()


def test_an_event_with_no_time_among_timed_ones_takes_that_of_the_next():
    assert read([1, 2], [None, 5]).inputs.lapses.tolist() == read([1, 2], [5, 5]).inputs.lapses.tolist()


def test_a_longer_absence_than_the_log_had_counts_as_its_longest():
    late, latest, sooner = (read([1], [days]) for days in (3000, 100, 10))
    assert (
        late.repeats.features.tolist() == latest.repeats.features.tolist() != sooner.repeats.features.tolist()
    )


def test_an_items_row_holds_its_counts_and_its_rhythm():
    repeats = read([7, 7, 3, 7], [37, 22, 14, 7], ["purchase", "purchase", "view", "view"]).repeats
    assert repeats.events.tolist() == [7, 3]
    row = repeats.features[0]
    assert row[2] == pytest.approx(sum(0.5 ** (days / 30) for days in (37, 22, 7)))
    assert row[inputs._COUNTS - 1] == 3
    hours = row[[inputs._SINCE_LAST, inputs._SINCE_FIRST, inputs._USUAL_GAP]]
    assert (hours / 24).tolist() == [7, 37, 15]
    assert row[inputs._HABIT :].tolist() == [21, 22, 23, 1, 1, 2, 0]


def test_a_long_history_gives_its_newest_distinct_items_within_the_memory():
    assert read(range(ITEMS)).repeats.events.tolist() == list(range(ITEMS - 1, ITEMS - 1 - MOST_REPEATS, -1))
    assert read([5] * 2 * MEMORY).repeats.features[0, inputs._COUNTS - 1] == MEMORY
