"""The search: passes of growing width, until the best k items are proved or the budget is spent.

A narrow pass finds k good items. If the k-th beats every prefix that was pruned, nothing better exists.
If not, the next pass has more room, but opens only the prefixes that the k-th does not beat.
Passes keep no model state between them, so each has static shapes and can be one CUDA graph.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.jit import brief_kernel, inline
from espalier.search.beam import UNSCORED, Found, Kernel, Pass
from espalier.search.decoder import Decoder
from espalier.search.query import Query, Result, pack

NARROW = 16
_GROWTH = 16
_MOST_LOGITS = 1 << 24  # Per query and level: 64 MiB.
_NO_TIES = np.empty(0, np.int32)
_NO_TIES.flags.writeable = False


class _Best(NamedTuple):
    """Each query's best items so far, in order, in k places that start at its offset."""

    offsets: Ints  # int64 [queries + 1]
    counts: Ints  # int64 [queries]
    proven: Ints  # int64 [queries]
    items: Ints  # int64
    scores: Floats  # float32
    bounds: Floats  # float32


def beam_search(
    kernel: Kernel, decoder: Decoder, queries: Sequence[Query], tie_ranks: Ints | None = None
) -> list[Result]:
    """Each query's best eligible items. Equal ones are ordered by `tie_ranks` [items], or by position."""
    trie = kernel.trie
    if not queries or not trie.size:
        return [Result([], [], 0) for _ in queries]
    if tie_ranks is not None and tie_ranks.shape != (trie.size,):
        raise ValueError("every item needs one tie rank")
    constraints = pack(queries, trie.size)
    schedules = [_widths(query, decoder, max(trie.vocab_sizes)) for query in queries]

    offsets = [0, *accumulate(min(query.k, trie.size) for query in queries)]
    counts, proven = np.zeros((2, len(queries)), np.int64)
    scores, bounds = np.empty((2, offsets[-1]), np.float32)
    best = _Best(np.array(offsets), counts, proven, np.empty(offsets[-1], np.int64), scores, bounds)

    floors = np.full(len(queries), -np.inf, np.float32)
    widths = [schedule.pop(0) for schedule in schedules]
    while any(widths):
        reach = Pass(np.array(widths), floors)
        found = kernel.run(decoder, queries, constraints, reach)
        _absorb(best, found, reach, _NO_TIES if tie_ranks is None else tie_ranks)
        unproved = (proven < counts).tolist()
        widths = [
            rest.pop(0) if rest and again else 0 for rest, again in zip(schedules, unproved, strict=True)
        ]

    items = best.items.tolist()
    finite = [score if score > UNSCORED else None for score in scores.tolist()]
    return [
        Result(items[start : start + count], finite[start : start + count], sure)
        for start, count, sure in zip(offsets, counts.tolist(), proven.tolist(), strict=False)
    ]


def _widths(query: Query, decoder: Decoder, vocab_size: int) -> list[int]:
    """The width of each pass that a query may use. None is below k, which is why pages are full."""
    first = max(query.k, NARROW if query.beam is None else query.beam)
    if query.beam is not None and not query.exact:
        return [first]
    widths = [first, max(decoder.proof_width, 4 * first)]
    widest = min(decoder.exact_width, _MOST_LOGITS // vocab_size) if query.exact else 0
    while widths[-1] < widest:
        widths.append(min(widths[-1] * _GROWTH, widest))
    return widths


@brief_kernel
def _absorb(best: _Best, found: Found, reach: Pass, tie_ranks: Ints) -> None:
    """Merge what a pass found into `best`, count the items that are now proved, and raise the floors."""
    for query in range(len(best.counts)):
        if not reach.widths[query]:
            continue
        start, room = best.offsets[query], best.offsets[query + 1]
        end = start + best.counts[query]
        items, scores, bounds = best.items, best.scores, best.bounds
        for row in range(found.offsets[query], found.offsets[query + 1]):
            item, bound = found.items[row], found.bounds[row]
            place = end
            while place > start and _before(bound, item, bounds[place - 1], items[place - 1], tie_ranks):
                place -= 1
            if place == room or _holds(items, start, end, item):
                continue
            end = min(end + 1, room)
            for at in range(end - 1, place, -1):
                items[at], scores[at], bounds[at] = items[at - 1], scores[at - 1], bounds[at - 1]
            items[place], scores[place], bounds[place] = item, found.scores[row], bound

        # A tie is not beaten: the pruned prefix may hold an equal item that sorts first.
        sure = start
        while sure < end and bounds[sure] > max(found.pruned[query], UNSCORED):
            sure += 1
        best.counts[query], best.proven[query] = end - start, sure - start
        if end == room:
            reach.floors[query] = bounds[end - 1]


@inline
def _before(bound: float, item: int, other_bound: float, other: int, tie_ranks: Ints) -> bool:
    if bound != other_bound:
        return bound > other_bound
    return bool(tie_ranks[item] < tie_ranks[other]) if len(tie_ranks) else item < other


@inline
def _holds(items: Ints, start: int, end: int, item: int) -> bool:
    matches = 0
    for at in range(start, end):
        matches += items[at] == item
    return matches > 0
