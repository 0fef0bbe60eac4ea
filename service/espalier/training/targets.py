"""The items that a batch's moments want, and the pointers that lead to each."""

from typing import NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.jit import kernel, vector_kernel
from espalier.models.builtin.encoder import POINTER_REACH
from espalier.models.builtin.inputs import NO_TYPE, Repeats
from espalier.training.batches import Batch
from espalier.training.covisits import Covisits, own_count


class Targets(NamedTuple):
    """Each moment's distinct items, in the order of the moments."""

    items: Ints
    moments: Ints
    events: Ints  # Positions in the batch's events.


class Hits(NamedTuple):
    """One for each target and each earlier event that has its item, or lists it."""

    targets: Ints
    slots: Ints
    same: Floats  # 1 if the event has the target's item.
    similarity: Floats  # As one of its lookalikes, or 0.
    counts: Floats  # As one of its covisits, less what the target itself added.


@kernel
def find_targets(batch: Batch) -> Targets:
    moments, events = batch.moments, batch.events
    most, size = (moments.ends - moments.wanted).sum(), 0
    items, owners, positions = np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most, np.int64)
    for moment, goal in enumerate(moments.goals):
        first = size
        for event in range(moments.wanted[moment], moments.ends[moment]):
            is_wanted = goal == NO_TYPE or batch.types[event] == goal
            for earlier in range(first, size):
                is_wanted &= items[earlier] != events.items[event]
            if is_wanted:
                items[size], owners[size], positions[size] = events.items[event], moment, event
                size += 1
    return Targets(items[:size], owners[:size], positions[:size])


@vector_kernel
def find_hits(
    batch: Batch, targets: Targets, orders: Ints, lookalikes: Ints, similarity: Floats, covisits: Covisits
) -> Hits:
    """`orders` is the log's."""
    events, starts = batch.events, batch.starts.repeat(batch.counts)
    most, size = (batch.moments.cuts - starts)[targets.moments].sum(), 0
    places, values = np.empty((2, most), np.int64), np.empty((3, most), np.float32)
    for target, moment in enumerate(targets.moments):
        wanted, cut = np.int32(targets.items[target]), batch.moments.cuts[moment]
        for event in range(cut - 1, starts[moment] - 1, -1):
            if events.orders[cut - 1] - events.orders[event] > POINTER_REACH:
                break
            item, alike, count = events.items[event], np.float32(0), np.float32(0)
            for k in range(lookalikes.shape[1]):
                alike += similarity[item, k] * (lookalikes[item, k] == wanted)
            for k in range(covisits.items.shape[1]):
                count += covisits.counts[item, k] * (covisits.items[item, k] == wanted)
            if count:
                count -= own_count(orders, batch.originals[event], batch.originals[targets.events[target]])
            if alike or count > 0 or item == wanted:
                places[0, size], places[1, size] = target, 1 + event - starts[moment]
                values[0, size], values[1, size], values[2, size] = item == wanted, alike, count
                size += 1
    return Hits(places[0, :size], places[1, :size], values[0, :size], values[1, :size], values[2, :size])


@kernel
def find_repeated(items: Ints, targets: Targets, repeats: Repeats) -> Ints:
    """For each target, its row of `repeats`, or else one past the last. `items` are the events'."""
    rows = np.full(len(targets.items), len(repeats.moments))
    for target, first in enumerate(np.searchsorted(repeats.moments, targets.moments)):
        for row in range(first, len(repeats.moments)):
            if repeats.moments[row] != targets.moments[target]:
                break
            if items[repeats.events[row]] == targets.items[target]:
                rows[target] = row
    return rows
