"""The built-in model's whole search on a CPU, as one kernel.

An item's score is the log of its share of all mass: the generator's P(group) times a softmax within the
group, plus its pointers'. So the mass below a prefix bounds every score there. The kernel keeps the prefixes
that it has yet to open, and in each round opens those that are near the best. It ends when the k-th item
beats them all, which proves the page.

To open a group costs a product for each member, eligible or not, so a scan first bounds the eligible ones.
Bounds only choose what to open, so both plans give the same scores, bit for bit.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.jit import (
    LANES,
    Held,
    borrowing_kernel,
    hold,
    kernel,
    larger,
    not_below,
    popcount,
    prefetch,
    widest_vectors,
)
from espalier.models.base import Searcher
from espalier.models.builtin.cpu_decoder import (
    CpuDecoder,
    HeadWeights,
    scratch_for,
)
from espalier.models.builtin.cpu_frontier import (
    BLOCK,
    NONE,
    Ask,
    Room,
    Waiting,
    bound_of_mass,
)
from espalier.models.builtin.cpu_groups import HIGH, LOW, Groups
from espalier.models.builtin.cpu_opening import open_group, open_prefixes
from espalier.models.builtin.cpu_reader import Reading
from espalier.models.builtin.cpu_scan import bound_items
from espalier.models.builtin.items import SEATS, WITH_SPARES
from espalier.search.beam import UNSCORED
from espalier.search.constraints import flatten, is_live, most_bonus, unflatten
from espalier.search.decoder import Decoder
from espalier.search.heap import bound_of, pop
from espalier.search.query import Query, Result

_BUDGET = 2048  # The prefixes that a default search may open, once it has k items. About 2 ms.
_ROUND = np.float32(0.6)  # A round takes the prefixes whose bounds are within this of the best.


class CpuSearcher(Searcher):
    def __init__(self, head: HeadWeights, groups: Groups) -> None:
        self._held, self._size = hold((head, groups)), len(groups.seats)

    def search(self, decoder: Decoder, queries: Sequence[Query], scans: Sequence[bool]) -> list[Result]:
        assert isinstance(decoder, CpuDecoder)
        size, asks, room = self._size, list[float](), 0
        for query, scan in zip(queries, scans, strict=True):
            k = min(query.k, size)
            asks += k, math.inf if query.exact else _BUDGET + 8 * k, query.floor, scan
            room = max(room, k)
        items, scores = (
            np.empty((len(queries), 2 + room), np.int64),
            np.empty((len(queries), room), np.float32),
        )
        _search_each(self._held, decoder.reading, *flatten(queries, size), np.array(asks), items, scores)
        results = []
        for (count, proven, *best), their in zip(items.tolist(), scores.tolist(), strict=True):
            del best[count:], their[count:]
            finite: Any = their if proven == count else [each if each > UNSCORED else None for each in their]
            results.append(Result(best, finite, proven))
        return results


@kernel
def _search_each(
    held: Held, reading: Reading, numbers: Ints, bonuses: Floats, asks: Floats, items: Ints, scores: Floats
) -> None:
    """`asks` has each query's k, budget, floor and plan. A row of `items` starts with two counts."""
    head, groups = held.value
    constraints = unflatten(numbers, bonuses, len(groups.seats))
    entries = groups.nodes.shape[1] + LANES
    floats = np.empty((3, entries), np.float32)
    waiting = Waiting(np.empty(entries, np.int32), floats[0], floats[1], floats[2])
    room = Room(
        scratch_for(head, BLOCK),
        np.empty(entries, np.int64),
        np.empty(head.vocab_sizes.max(), np.float32),
        np.zeros(SEATS * head.widest, np.float32),
        np.empty((1, len(head.vocab_sizes)), np.int64),
        np.full((len(reading.states), head.vocab_sizes[0] + 1), np.nan, np.float32),
        np.empty(1, np.int64),
    )
    heap = np.empty((scores.shape[1], 2), np.int64)
    for query in range(len(items)):
        k, budget, floor, scan = asks[4 * query : 4 * query + 4]
        ask = Ask(
            constraints.owners[query],
            constraints.masks[query],
            constraints.listed[constraints.offsets[query] : constraints.offsets[query + 1]],
            constraints.only[query],
            constraints.bonus_masks[query],
            constraints.bonuses[query],
            scan > 0,
        )
        size, unopened = _search(
            head, groups, reading, ask, waiting, room, heap[: int(k)], budget, np.float32(floor)
        )
        items[query, 0], items[query, 1] = size, 0
        while size:  # The heap gives the worst first.
            items[query, 1] += bound_of(heap[0, 0]) > max(unopened, UNSCORED)
            items[query, 1 + size], scores[query, size - 1] = heap[0, 1] & 0xFFFFFFFF, bound_of(heap[0, 1])
            size = pop(heap, size)


@borrowing_kernel
def _search(
    head: HeadWeights,
    groups: Groups,
    reading: Reading,
    ask: Ask,
    waiting: Waiting,
    room: Room,
    heap: Ints,
    budget: float,
    bar: Any,
) -> tuple[int, float]:
    """Fill `heap` with the best items. Returns their number, and the best bound that was left unopened."""
    widest_vectors()
    nodes, bounds, due, first_group = groups.nodes, waiting.bounds, room.due, groups.levels[-2]
    total = WITH_SPARES + reading.pointed[ask.owner]
    log_total, count, size, work = np.float32(math.log(total)), 1, 0, 0.0
    waiting.nodes[0], waiting.chances[0], waiting.pointed[0] = 0, 0, reading.pointed[ask.owner]
    bounds[0] = np.inf
    while True:
        best = NONE
        for entry in range(count):
            best = larger(best, bounds[entry])
        if best == NONE or best < bar or (work > budget and size == len(heap)):
            return size, best
        least = max(best - _ROUND, bar)

        # Those that are live and, with their own bonus, still near the best. Groups are listed from the end.
        prefixes, first = 0, len(due)
        bounds[count : count + LANES] = NONE
        for start in range(0, count, LANES):
            bits = not_below(bounds.ctypes.data, start, least)
            while bits:
                entry = start + popcount(~bits & (bits - 1))
                bits &= bits - 1
                node = waiting.nodes[entry]
                if node >= 0:
                    low, high = nodes[LOW, node], nodes[HIGH, node]
                    if not is_live(ask.mask, ask.listed, ask.only, low, high):
                        bounds[entry] = NONE
                        continue
                    if len(ask.bonuses):
                        own = bound_of_mass(waiting.chances[entry], waiting.pointed[entry], log_total)
                        own += most_bonus(ask.bonus_masks, ask.bonuses, low, high)
                        bounds[entry] = min(bounds[entry], own)
                        if own < least:
                            continue
                if 0 <= node < first_group:
                    due[prefixes], prefixes = entry, prefixes + 1
                    prefetch(groups.sids[nodes[LOW, node]].ctypes.data)
                else:
                    due[first - 1], first = entry, first - 1

        if prefixes:
            count = open_prefixes(
                head, groups, reading, ask, waiting, room, due[:prefixes], count, log_total, bar
            )
            work += prefixes
        if ask.scan and first < len(due):
            work += (
                bound_items(head, groups, reading, ask, waiting, room.by_seat, due[first:], log_total) / 16
            )
        for at in range(first, len(due)):
            if work > budget and size == len(heap):
                break
            entry = due[at]
            if bounds[entry] >= max(least, bar):
                size, bar, cost = open_group(
                    head, groups, reading, ask, waiting, room, entry, heap, size, log_total, bar
                )
                bounds[entry], work = NONE, work + cost
