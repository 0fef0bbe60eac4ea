"""The kernel that serves on CPUs: log-sum-exp, gather, liveness and selection in one compiled step.

Rows are ragged, so the model sees live beams only. Work is lazy: a child is first held against the bar
that it must clear to enter the beam, and only the few that clear it are looked up in the bitmaps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.index.bitmap import rank
from espalier.index.trie import END, Level, Trie
from espalier.jit import LANES, brief_kernel, inline, kernel, not_below, popcount
from espalier.search.beam import UNSCORED, Found, Kernel, Pass, decode
from espalier.search.constraints import Constraints, is_live, most_bonus
from espalier.search.decoder import Decoder
from espalier.search.heap import bound_of, key_of, node_of, pop, push
from espalier.search.query import Query
from espalier.search.softmax import log_sum_exp

_STRETCH = 8 * LANES  # Children are listed this many at a time, so that a rising bar spares the later ones.


class CpuKernel(Kernel):
    def run(self, decoder: Decoder, queries: Sequence[Query], constraints: Constraints, reach: Pass) -> Found:
        beams = _CpuBeams(self.trie, constraints, reach, decoder.normalized)
        decode(self.trie, decoder, beams)
        rows = beams.rows
        return Found(rows.offsets, rows.nodes, rows.scores, rows.bounds, beams.pruned)


class _Live(NamedTuple):
    """Each query's beams in turn, best bound first."""

    offsets: Ints  # int64 [queries + 1]
    owners: Ints  # int64 [rows]
    nodes: Ints  # int64 [rows]
    scores: Floats  # float32 [rows]
    bounds: Floats  # float32 [rows]
    codes: Ints  # int64 [rows, depth]


class _CpuBeams:
    def __init__(self, trie: Trie, constraints: Constraints, reach: Pass, normalized: bool) -> None:
        self._trie, self._constraints, self._reach, self._normalized = trie, constraints, reach, normalized
        self.pruned = np.full(len(reach.widths), -np.inf, np.float32)
        self._move_to(_roots(constraints, reach.widths, trie.depth))

    def branch(self, level: int, logits: Floats) -> None:
        trie = self._trie
        self._move_to(
            _branch(
                self.rows,
                logits,
                self._normalized,
                level,
                trie.levels[level],
                trie.tails,
                self._constraints,
                self._reach,
                self.pruned,
            )
        )

    def follow(self, level: int, logits: Floats) -> None:
        _follow(self.rows, logits, self._normalized, level)

    def _move_to(self, rows: _Live) -> None:
        self.rows = rows
        self.owners: np.ndarray = rows.owners
        self.codes: np.ndarray = rows.codes


@kernel
def _branch(
    beams: _Live,
    logits: Floats,
    normalized: bool,
    depth: int,
    level: Level,
    tails: Ints,
    constraints: Constraints,
    reach: Pass,
    pruned: Floats,
) -> _Live:
    queries = len(reach.widths)
    # Room for each query's beam and one more child, which is then the best that was pruned.
    rooms = np.zeros(queries, np.int64)
    for query in range(queries):
        for row in range(beams.offsets[query], beams.offsets[query + 1]):
            rooms[query] += level.offsets[beams.nodes[row] + 1] - level.offsets[beams.nodes[row]]
        rooms[query] = min(rooms[query], reach.widths[query] + 1)
    out = _new_rows(queries, rooms.sum(), beams.codes.shape[1])
    heap, children = np.empty((rooms.max(), 2), np.int64), np.empty(_STRETCH, np.int64)
    normalizers = np.zeros(len(logits), np.float32)

    end = 0
    for query in range(queries):
        size = _select(
            heap[: rooms[query]],
            children,
            beams,
            logits,
            normalized,
            normalizers,
            level,
            constraints,
            reach,
            query,
        )
        if size > reach.widths[query]:
            pruned[query] = max(pruned[query], bound_of(heap[0, 0]))
            size = pop(heap, size)
        end += size
        for row in range(end - 1, end - 1 - size, -1):  # The heap gives the worst first.
            node, parent = node_of(heap[0, 0]), heap[0, 1]
            code = level.codes[node]
            out.owners[row], out.nodes[row], out.bounds[row] = (
                beams.owners[parent],
                node,
                bound_of(heap[0, 0]),
            )
            out.scores[row] = _add(beams.scores[parent], logits, parent, code, normalizers[parent])
            for earlier in range(depth):
                out.codes[row, earlier] = beams.codes[parent, earlier]
            out.codes[row, depth] = code
            if not len(level.starts):
                for later in range(tails.shape[1]):
                    out.codes[row, depth + 1 + later] = tails[node, later]
            size = pop(heap, size)
        out.offsets[query + 1] = end
    return _Live(
        out.offsets, out.owners[:end], out.nodes[:end], out.scores[:end], out.bounds[:end], out.codes[:end]
    )


@kernel
def _select(
    heap: Ints,
    children: Ints,
    beams: _Live,
    logits: Floats,
    normalized: bool,
    normalizers: Floats,
    level: Level,
    constraints: Constraints,
    reach: Pass,
    query: int,
) -> int:
    """Fill `heap` with (key, parent row) for one query's best live children, and return their number."""
    offsets, codes, starts, dense = level
    mask, only = constraints.masks[query], constraints.only[query]
    listed = constraints.listed[constraints.offsets[query] : constraints.offsets[query + 1]]
    bonus_masks, bonuses = constraints.bonus_masks[query], constraints.bonuses[query]
    size, bar = 0, reach.floors[query]

    for row in range(beams.offsets[query], beams.offsets[query + 1]):
        parent, score, bound = beams.nodes[row], beams.scores[row], beams.bounds[row]
        if bound < bar:
            break
        if not normalized:
            normalizers[row] = log_sum_exp(logits, row)
        normalizer = normalizers[row]
        least = _least_logit(bar, bound, normalizer)

        begin, end = (0, dense.shape[1]) if len(dense) else (offsets[parent], offsets[parent + 1])
        for first in range(begin, end, _STRETCH):
            stop = min(first + _STRETCH, end)
            if len(dense):
                count = _dense_children(children, logits, row, least, dense, parent, first, stop)
            else:
                count = _sparse_children(children, logits, row, least, codes, first, stop)
            if mask:
                count = _within_mask(children, count, mask, starts)
            for at in range(count):
                node = children[at]
                code = codes[node]
                if code != END and logits[row, code] < least:  # The bar has risen since.
                    continue
                low, high = (starts[node], starts[node + 1]) if len(starts) else (node, node + 1)
                if not is_live(mask, listed, only, low, high):
                    continue
                child = _add(score, logits, row, code, normalizer) + most_bonus(
                    bonus_masks, bonuses, low, high
                )
                if child >= bar:
                    size = push(heap, size, key_of(child, node), row)
                    if size == len(heap):
                        bar = bound_of(heap[0, 0])
                        least = _least_logit(bar, bound, normalizer)
    return size


@kernel
def _follow(beams: _Live, logits: Floats, normalized: bool, depth: int) -> None:
    for row in range(len(logits)):
        normalizer: Any = np.float32(0) if normalized else log_sum_exp(logits, row)
        code = beams.codes[row, depth]
        beams.scores[row] = _add(beams.scores[row], logits, row, code, normalizer)
        beams.bounds[row] = _add(beams.bounds[row], logits, row, code, normalizer)


@brief_kernel
def _roots(constraints: Constraints, widths: Ints, depth: int) -> _Live:
    roots = _new_rows(len(widths), int(np.count_nonzero(widths)), depth)
    for query in range(len(widths)):
        row = roots.offsets[query]
        roots.offsets[query + 1] = row + (widths[query] > 0)
        if widths[query]:
            roots.owners[row], roots.nodes[row] = constraints.owners[query], 0
            roots.scores[row] = roots.bounds[row] = 0
            for bonus in constraints.bonuses[query]:
                roots.bounds[row] += max(bonus, 0)
    return roots


@kernel
def _new_rows(queries: int, rows: int, depth: int) -> _Live:
    return _Live(
        np.zeros(queries + 1, np.int64),
        np.empty(rows, np.int64),
        np.empty(rows, np.int64),
        np.empty(rows, np.float32),
        np.empty(rows, np.float32),
        np.zeros((rows, depth), np.int64),
    )


@inline
def _add(score: float, logits: Floats, row: int, code: int, normalizer: float) -> float:
    """`score` after one more code. It cannot rise, even by rounding, and it stays finite."""
    if code == END:
        return score
    step = logits[row, code] - normalizer
    total = score if step > 0 else score + step
    return total if total > UNSCORED else np.float32(UNSCORED)  # type: ignore[return-value]


@inline
def _least_logit(bar: float, bound: float, normalizer: float) -> float:
    """A child with a lower logit cannot reach `bar`. The margin leaves close calls to the exact test."""
    margin = 1e-5 * (abs(bar) + abs(bound) + abs(normalizer))
    return np.float32(bar - bound + normalizer - margin if bar > UNSCORED else -np.inf)  # type: ignore[return-value]


@inline
def _dense_children(
    children: Ints, logits: Floats, row: int, least: float, dense: Ints, parent: int, start: int, stop: int
) -> int:
    """List the children whose logit is not below `least` by scanning the row, many codes at a time."""
    count, whole = 0, stop - (stop - start) % LANES
    for first in range(start, whole, LANES):
        bits = not_below(logits.ctypes.data, row * logits.shape[1] + first, least)
        while bits:
            children[count] = dense[parent, first + popcount(~bits & (bits - 1))]
            count += children[count] >= 0
            bits &= bits - 1
    for code in range(whole, stop):
        children[count] = dense[parent, code]
        count += children[count] >= 0
    return count


@inline
def _sparse_children(
    children: Ints, logits: Floats, row: int, least: float, codes: Ints, first: int, stop: int
) -> int:
    """The same by gathering the logit of each edge, with no branch to mispredict."""
    count = 0
    for node in range(first, stop):
        children[count] = node
        count += (codes[node] == END) | (not logits[row, max(codes[node], 0)] < least)
    return count


@inline
def _within_mask(children: Ints, count: int, mask: int, starts: Ints) -> int:
    """Keep the children with an item in `mask`. With no branch between them, their cache misses overlap."""
    kept = 0
    for at in range(count):
        node = children[kept] = children[at]
        low, high = (starts[node], starts[node + 1]) if len(starts) else (node, node + 1)
        kept += rank(mask, high) > rank(mask, low)
    return kept
