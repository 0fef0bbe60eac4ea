"""A batch of requests as the events that a model reads. Both decoders start from this."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.jit import inline, kernel
from espalier.models.base import EARLIEST_DATE, NO_TIME, Context
from espalier.models.builtin.inputs import (
    NO_TYPE,
    Events,
    Inputs,
    Repeats,
    describe,
    describe_repeats,
    repeat_features,
    type_numbers,
    wait_before,
)
from espalier.models.builtin.shape import Shape

_NOTHING = np.zeros(0, np.int64)


class Histories(NamedTuple):
    """Each has one moment, at its end."""

    rows: Ints  # int64 [histories, slots]: rows of the placement, with -1 for none.
    items: Ints  # int64 [histories, slots]: the known items that they are read as.
    inputs: Inputs
    repeats: Repeats  # Its `events` are rows of the placement.


class Requests(NamedTuple):
    """Contexts end to end, and how much of them a model reads."""

    rows: Ints  # int64 [events]
    types: Ints  # int64 [events], or empty.
    times: Ints  # int64 [events], or empty.
    columns: Ints  # int64 [3, requests]: lengths, goals, and the times to predict for.
    window: int
    memory: int
    features: int  # Of the repeat term, or 0 if there is none.
    longest_wait: float


def pack_contexts(shape: Shape, contexts: Sequence[Context]) -> Requests:
    columns = np.zeros((3, len(contexts)), np.int64)
    columns[0] = [len(context.history) for context in contexts]
    rows = np.concatenate([context.history for context in contexts], dtype=np.int64)
    types = times = _NOTHING
    if len(shape.types) > 1:
        numbers = type_numbers(shape.types)
        columns[1] = [numbers.get(context.goal, NO_TYPE) for context in contexts]
        if shape.typed:
            named = (one.types or [None] * len(one.history) for one in contexts)
            types = np.array([numbers.get(name, NO_TYPE) for names in named for name in names], np.int64)
    if shape.orders and any(context.times is not None for context in contexts):
        columns[2] = [context.at for context in contexts]
        given = [np.full(len(one.history), NO_TIME) if one.times is None else one.times for one in contexts]
        times = np.concatenate(given, dtype=np.int64)
    if len(types) not in (0, len(rows)) or len(times) not in (0, len(rows)):
        raise ValueError("a history needs one type and one time for each event, or none")
    features = repeat_features(len(shape.types)) if shape.repeats else 0
    return Requests(
        rows, types, times, columns, shape.window, shape.memory, features, float(shape.longest_wait)
    )


@kernel
def read_requests(read_as: Ints, habits: Floats, requests: Requests) -> Histories:
    """`read_as` has the known item, or -1, for each row of the placement."""
    rows, types, times, columns, window, memory, features, longest_wait = requests
    lengths, goals, ats, size = columns[0], columns[1], columns[2], len(rows)
    events = Events(
        np.empty(size, np.int64),
        np.empty(size, np.int64),
        np.full(size, NO_TYPE, np.int64),
        np.full(size, np.nan),
        np.empty(size, np.int64),
    )
    oldest, cuts, waits = np.empty_like(lengths), np.empty_like(lengths), np.empty(len(lengths))
    given = end = 0
    for history, length in enumerate(lengths):
        first, last_time = end, NO_TIME
        for at in range(given, given + length):
            if read_as[rows[at]] < 0:
                continue
            time = times[at] if len(times) else NO_TIME
            events.rows[end], events.items[end] = rows[at], read_as[rows[at]]
            is_new = time != last_time or time == NO_TIME
            events.orders[end], last_time = 0 if end == first else events.orders[end - 1] + is_new, time
            if len(types):
                events.types[end] = types[at]
            if longest_wait and time >= EARLIEST_DATE:
                events.seconds[end] = time / 1e6
            end += 1
        given += length
        _sort_lines(events, first, end)
        _fill_times(events.seconds[first:end], ats[history] / 1e6)
        oldest[history], cuts[history] = max(first, end - memory), end
        waits[history] = wait_before(events, first, end, ats[history] / 1e6, longest_wait)

    starts, column = np.maximum(oldest, cuts - window), (len(cuts), 1)
    items, inputs = describe(
        events, starts, cuts.reshape(column), waits.reshape(column), goals.reshape(column), window
    )
    slots = np.full(items.shape, -1, np.int64)
    for history in range(len(cuts)):
        for slot, event in enumerate(range(starts[history], cuts[history]), 1):
            slots[history, slot] = events.rows[event]
    counted = len(cuts) if features else 0
    repeats = describe_repeats(
        events, oldest[:counted], cuts[:counted], waits, habits, np.zeros(counted, np.int64), features
    )
    for row, event in enumerate(repeats.events):
        repeats.events[row] = events.rows[event]
    return Histories(slots, items, inputs, repeats)


@inline
def _sort_lines(events: Events, first: int, end: int) -> None:
    """Put each order's lines in a sequence of their own, which is as arbitrary as those of training."""
    while first < end:
        after = first + 1
        while after < end and events.orders[after] == events.orders[first]:
            after += 1
        if after - first > 1:
            items, types, rows = (
                events.items[first:after],
                events.types[first:after],
                events.rows[first:after],
            )
            order = np.argsort((items * 2654435761 & 0xFFFFFFFF) << 8 | types)
            for column in (items, types, rows):
                for line, value in enumerate(column[order]):
                    column[line] = value
        first = after


@inline
def _fill_times(seconds: Floats, at: float) -> None:
    """Where only some events have a time, each other takes that of the next, or else the present."""
    latest = -np.inf
    for time in seconds:
        latest = time if time > latest else latest
    if latest > -np.inf:
        following = max(at, latest)
        for event in range(len(seconds) - 1, -1, -1):
            following = seconds[event] = following if np.isnan(seconds[event]) else seconds[event]
