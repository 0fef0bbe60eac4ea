"""From events to the numbers that the encoder and the repeat term read, for training and serving alike.

A *moment* is a place in a history at which the next item is predicted. A request has one, at its end, and
training has many in each history.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.jit import inline, kernel

NO_TYPE, START, FIRST_TYPE = 0, 1, 2  # START marks the slot before a history's first event.
TIME_BUCKETS = 29  # Bucket 0 is an unknown time. The others double from a second to four years.
MOST_REPEATS = 256  # The newest distinct items that the repeat term scores.
HABITS = 3  # What it knows of an item: its repurchase rate, and its recent and its long-run sales.

# A page is asked for at any instant between two events of a visit, so a shorter wait than this says nothing.
_VISIT = 1800.0
_HOUR, _DAY = 3600.0, 86_400.0
_HALF_LIVES = (_HOUR, 7 * _DAY, 30 * _DAY, 180 * _DAY)
_HALF_LIVES_IN_ORDERS = (1.5, 8.0, 40.0)
_COUNTS = len(_HALF_LIVES) + len(_HALF_LIVES_IN_ORDERS) + 1  # The last does not decay.
_SINCE_LAST, _SINCE_FIRST, _USUAL_GAP, _ORDERS_SINCE, _ALL_ORDERS, _HABIT = range(_COUNTS, _COUNTS + 6)
_BY_TYPE = _HABIT + HABITS  # Then two for each type: its count, and whether the item's last event had it.
_CELLS = 4 * MOST_REPEATS  # In the hash table of a moment's items. A power of two.


class Events(NamedTuple):
    """Histories end to end, each oldest first."""

    rows: Ints  # int64: what tells items apart.
    items: Ints  # int64: the known item that each is read as.
    types: Ints  # int64: NO_TYPE, or FIRST_TYPE plus a place in `Shape.types`.
    seconds: Floats  # float64: NaN throughout a history with no times.
    orders: Ints  # int64: it rises by one at each new order.


class Inputs(NamedTuple):
    """What the encoder reads besides items' vectors. Slot 0 is the start, and slot s the s-th event."""

    types: Ints  # int64 [histories, slots]
    gaps: Ints  # int64 [histories, slots]: the bucket of the time since the order before.
    ages: Ints  # int64 [histories, moments, slots]: the orders since, or window + 1 if it is yet to come.
    lapses: Ints  # int64 [histories, moments, slots]: the bucket of the time since.
    newest: Floats  # float32 [histories, moments, slots]: equal shares of 1 for the slots of age 0.
    goals: Ints  # int64 [histories, moments]: as a type.
    waits: Ints  # int64 [histories, moments]: the bucket of the time since the last event.


class Repeats(NamedTuple):
    """A row for each distinct item that came before each moment, newest first within a moment."""

    features: Floats  # float32 [rows, features], none negative.
    moments: Ints  # int64 [rows]
    events: Ints  # int64 [rows]: the item's last event.


def type_numbers(types: Sequence[str]) -> dict[str | None, int]:
    return {name: number for number, name in enumerate(types, FIRST_TYPE)}


def repeat_features(types: int) -> int:
    return _BY_TYPE + 2 * types


@inline
def wait_before(events: Events, oldest: int, cut: int, at: float, longest: float) -> float:
    """The seconds from the last event before `cut` until `at`, as the model takes them. NaN if unknown."""
    if cut == oldest or math.isnan(at - events.seconds[cut - 1]):
        return np.nan
    wait = min(at - events.seconds[cut - 1], longest)
    return 0.0 if wait < _VISIT else wait


@kernel
def describe(
    events: Events, starts: Ints, cuts: Ints, waits: Floats, goals: Ints, window: int
) -> tuple[Ints, Inputs]:
    """The known items [histories, slots], with -1 for none, and the rest of the encoder's inputs.

    A history begins at its event in `starts`. Its moments [histories, moments] come just before the events
    at `cuts`, which are at most `window` further on.
    """
    histories, moments = cuts.shape
    slots = 1
    for history in range(histories):
        slots = max(slots, 1 + cuts[history].max() - starts[history])
    items = np.full((histories, slots), -1, np.int64)
    inputs = Inputs(
        np.zeros((histories, slots), np.int64),
        np.zeros((histories, slots), np.int64),
        np.full((histories, moments, slots), window + 1, np.int64),
        np.zeros((histories, moments, slots), np.int64),
        np.zeros((histories, moments, slots), np.float32),
        goals,
        np.zeros((histories, moments), np.int64),
    )
    for history, start in enumerate(starts):
        inputs.types[history, 0], gap = START, 0
        for slot, event in enumerate(range(start, cuts[history].max()), 1):
            if event > start and events.orders[event] > events.orders[event - 1]:
                gap = _bucket(events.seconds[event] - events.seconds[event - 1])
            items[history, slot], inputs.types[history, slot] = events.items[event], events.types[event]
            inputs.gaps[history, slot] = gap
        for moment in range(moments):
            cut, wait = cuts[history, moment], waits[history, moment]
            ages, lapses = inputs.ages[history, moment], inputs.lapses[history, moment]
            inputs.waits[history, moment] = _bucket(wait)
            if cut == start:
                ages[0], inputs.newest[history, moment, 0] = 0, 1
                continue
            lines = 0
            for slot, event in enumerate(range(start, cut), 1):
                ages[slot] = events.orders[cut - 1] - events.orders[event]
                lapses[slot] = _bucket(wait + events.seconds[cut - 1] - events.seconds[event])
                lines += ages[slot] == 0
            ages[0] = ages[1] + 1
            inputs.newest[history, moment, 1 + cut - start - lines : 1 + cut - start] = 1 / lines
    return items, inputs


@kernel
def describe_repeats(
    events: Events, oldest: Ints, cuts: Ints, waits: Floats, habits: Floats, periods: Ints, features: int
) -> Repeats:
    """For each moment, the items of the events from its `oldest` up to its cut.

    `habits` is [periods, known items, HABITS], and `periods` has the one in which each moment lies.
    """
    most = np.minimum(cuts - oldest, MOST_REPEATS).sum()
    found = Repeats(
        np.zeros((most, features), np.float32), np.empty(most, np.int64), np.empty(most, np.int64)
    )
    cells, worth, size = np.full(_CELLS, -1, np.int64), np.ones(_COUNTS, np.float32), 0
    for moment, cut in enumerate(cuts):
        first, hours = size, 0.0  # Rows below `first` are other moments', so their cells count as empty.
        for event in range(cut - 1, oldest[moment] - 1, -1):
            age = events.orders[cut - 1] - events.orders[event]
            if event == cut - 1 or events.orders[event] < events.orders[event + 1]:
                hours = _decay(waits[moment] + events.seconds[cut - 1] - events.seconds[event], age, worth)
            cell = (events.rows[event] * 2654435761 >> 12) & (_CELLS - 1)
            while cells[cell] >= first and events.rows[found.events[cells[cell]]] != events.rows[event]:
                cell = (cell + 1) & (_CELLS - 1)
            by_type = _BY_TYPE + 2 * (events.types[event] - FIRST_TYPE)
            if cells[cell] < first:
                if size - first == MOST_REPEATS:
                    continue
                cells[cell], found.moments[size], found.events[size] = size, moment, event
                found.features[size, _SINCE_LAST], found.features[size, _ORDERS_SINCE] = hours, age
                found.features[size, _ALL_ORDERS] = events.orders[cut - 1] - events.orders[oldest[moment]]
                for habit in range(HABITS):
                    found.features[size, _HABIT + habit] = habits[periods[moment], events.items[event], habit]
                size += 1
            row = cells[cell]
            for count in range(_COUNTS):
                found.features[row, count] += worth[count]
            found.features[row, _SINCE_FIRST] = hours
            if by_type >= _BY_TYPE:
                found.features[row, by_type] += 1
                found.features[row, by_type + 1] += events.orders[event] == events.orders[found.events[row]]
        for row in range(first, size):
            span = found.features[row, _SINCE_FIRST] - found.features[row, _SINCE_LAST]
            found.features[row, _USUAL_GAP] = span / max(found.features[row, _COUNTS - 1] - 1, 1)
    return Repeats(found.features[:size], found.moments[:size], found.events[:size])


@inline
def _decay(seconds: float, orders: int, worth: Floats) -> float:
    """Set what an event so long ago adds to each count. Returns the hours, with 0 for unknown."""
    timed = not math.isnan(seconds)
    for count, half_life in enumerate(_HALF_LIVES):
        worth[count] = math.exp2(max(-seconds / half_life, -40.0)) if timed else 0
    for count, half_life in enumerate(_HALF_LIVES_IN_ORDERS, len(_HALF_LIVES)):
        worth[count] = math.exp2(max(-orders / half_life, -40.0))
    return seconds / _HOUR if timed else 0.0


@inline
def _bucket(seconds: float) -> int:
    return 0 if math.isnan(seconds) else min(math.frexp(1 + max(seconds, 0.0))[1], TIME_BUCKETS - 1)
