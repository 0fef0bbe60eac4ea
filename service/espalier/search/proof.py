"""The search: passes of growing width, until the best k items are proved or the budget is spent.

A narrow pass finds k good items. If the k-th beats every prefix that was pruned, nothing better exists.
If not, the next pass has more room, but opens only the prefixes that the k-th does not beat.
Passes keep no model state between them, so each has static shapes and can be one CUDA graph.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.jit import brief_kernel, inline
from espalier.search.beam import UNSCORED, Found, Kernel, Pass
from espalier.search.constraints import pack
from espalier.search.decoder import Decoder
from espalier.search.query import Query, Result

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
    # A batch has few kinds of query, so each kind's passes are worked out once.
    numbers: dict[tuple[int, int | None, bool], int] = {}
    kinds = np.array([numbers.setdefault((one.k, one.beam, one.exact), len(numbers)) for one in queries])
    schedules = [_widths(*kind, decoder, max(trie.vocab_sizes)) for kind in numbers]
    rooms = np.array([min(k, trie.size) for k, _, _ in numbers])[kinds]

    offsets = np.zeros(len(queries) + 1, np.int64)
    total = rooms.cumsum(out=offsets[1:])[-1]
    counts, proven = np.zeros((2, len(queries)), np.int64)
    scores, bounds = np.zeros((2, total), np.float32)
    best = _Best(offsets, counts, proven, np.empty(total, np.int64), scores, bounds)

    floors = np.full(len(queries), -np.inf, np.float32)
    for turn, by_kind in enumerate(zip_longest(*schedules, fillvalue=0)):
        widths = np.array(by_kind)[kinds]
        if turn and not np.count_nonzero(widths := widths * (proven < counts)):
            break
        reach = Pass(widths, floors)
        found = kernel.run(decoder, queries, constraints, reach)
        _absorb(best, found, reach, _NO_TIES if tie_ranks is None else tie_ranks)

    items, finite = best.items.tolist(), scores.tolist()
    if np.count_nonzero(scores > UNSCORED) < total:
        finite = [score if score > UNSCORED else None for score in finite]
    return [
        Result(items[start : start + count], finite[start : start + count], sure)
        for start, count, sure in zip(offsets.tolist(), counts.tolist(), proven.tolist(), strict=False)
    ]


def _widths(k: int, beam: int | None, exact: bool, decoder: Decoder, vocab_size: int) -> list[int]:
    """The width of each pass that a query may use. None is below k, which is why pages are full."""
    first = max(k, NARROW if beam is None else beam)
    if beam is not None and not exact:
        return [first]
    widths = [first, max(decoder.proof_width, 4 * first)]
    widest = min(decoder.exact_width, _MOST_LOGITS // vocab_size) if exact else 0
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
