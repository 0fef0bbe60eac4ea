"""The fused step. A branching level is two launches, and a forced one is one.

`_expand` divides a query's beams among programs. Each takes the log-sum-exp of its rows, gathers their
children, and keeps the best live ones on a top list. `_select` merges a query's top lists into its next
beams. Sizes and addresses are read on the device, so shapes depend only on the bucket and the vocabularies.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from espalier.index.trie import Trie
from espalier.search.gpu.lookups import (
    NOTHING,
    add_step,
    bonus,
    code_at,
    float_at,
    items_below,
    live,
    log_sum_exp,
)
from espalier.search.gpu.staging import CODES, FLOOR, LEVEL, OFFSETS, OWNER, RECORD, TAILS, WIDTH
from espalier.search.gpu.top_list import (
    NO_KEY,
    TILE,
    append,
    bar_below,
    bound_of,
    capacity_for,
    key_of,
    node_of,
    shrink,
)

_MOST_PARTS = tl.constexpr(128)  # Programs that share one query.
_PROGRAMS = 1024  # Enough to fill a large GPU. More would only lengthen the merge.
# 128 registers a thread let two programs share a multiprocessor. No sum here could gain from fusion.
_OPTIONS = {"num_warps": 8, "maxnreg": 128, "enable_fp_fusion": False}


class BeamState(NamedTuple):
    """A query's beams fill the first `counts` of its rows, in no order. A row's codes are always valid."""

    counts: Tensor  # int32 [queries]
    pruned: Tensor  # float32 [queries]
    nodes: Tensor  # int32 [queries * rows]
    scores: Tensor  # float32 [queries * rows]
    bounds: Tensor  # float32 [queries * rows]
    owners: Tensor  # int64 [queries * rows]
    codes: Tensor  # int64 [queries * rows, depth]


class TopLists(NamedTuple):
    """One for each of a query's parts, and one more for their merge."""

    keys: Tensor  # int64 [queries, parts + 1, capacity]
    parents: Tensor  # int32 [queries, parts + 1, capacity]: rows of the state.
    counts: Tensor  # int32 [queries, parts + 1]
    bars: Tensor  # int64 [queries, parts + 1]
    normalizers: Tensor  # float32 [queries * rows]


@triton.jit(do_not_specialize=["rows", "vocab_size", "capacity"])
def _expand(
    level: tl.tensor,
    records: tl.tensor,
    beams: BeamState,
    lists: TopLists,
    logits: tl.tensor,
    rows: tl.tensor,
    vocab_size: tl.tensor,
    capacity: tl.tensor,
    NORMALIZED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    query, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    record = records + query * RECORD
    width = tl.load(record + WIDTH).to(tl.int32)
    end = query * rows + tl.minimum(tl.load(beams.counts + query), width)
    offsets = tl.load(level + OFFSETS).to(tl.pointer_type(tl.int32))
    own = query * (parts + 1) + part
    keys, parents = lists.keys + own * capacity, lists.parents + own * capacity
    count, bar = tl.full((), 0, tl.int32), bar_below(float_at(record + FLOOR))

    for top in range(query * rows + part * (TILE // COLUMNS), end, parts * (TILE // COLUMNS)):
        row = top + tl.arange(0, TILE // COLUMNS)[:, None]
        parent = tl.load(beams.nodes + row, row < end, 0)
        score = tl.load(beams.scores + row, row < end, 0.0)
        first, after = tl.load(offsets + parent, row < end, 0), tl.load(offsets + parent + 1, row < end, 0)
        row_logits = logits + row.to(tl.int64) * vocab_size
        normalizer = tl.full(row.shape, 0, tl.float32)
        if not NORMALIZED:
            normalizer = log_sum_exp(row_logits, vocab_size, row < end, COLUMNS)
        tl.store(lists.normalizers + row, normalizer, row < end)

        for slot in range(0, tl.max(after - first), COLUMNS):
            node = first + slot + tl.arange(0, COLUMNS)[None, :]
            exists = node < after
            low, high = items_below(level, node, exists)
            child = add_step(score, row_logits, normalizer, code_at(level, CODES, node, exists), exists)
            key = key_of(child + bonus(records, record, low, high, exists), node)
            key = tl.where(live(records, record, low, high, exists & (key > bar)), key, NO_KEY)
            count = append(keys, parents, count, bar, key.reshape(TILE), top + tl.arange(0, TILE) // COLUMNS)
            if count > 2 * width:
                bar, count = shrink(keys, parents, count, width), width
    if count > width:
        bar, count = shrink(keys, parents, count, width), width
    tl.store(lists.counts + own, count)
    tl.store(lists.bars + own, bar)


@triton.jit
def _merge(
    lists: TopLists, first: tl.tensor, parts: tl.tensor, capacity: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Merge `parts` lists, from number `first` on, into the one after them. Returns its count and bar."""
    keys, parents = lists.keys + (first + parts) * capacity, lists.parents + (first + parts) * capacity
    # A part that raised its bar has a full beam above it, so the highest bar holds for all.
    every = tl.arange(0, _MOST_PARTS)
    bar = tl.max(tl.load(lists.bars + first + every, every < parts, NO_KEY), 0)
    count = tl.full((), 0, tl.int32)
    for start in range(0, parts * width, TILE):
        entry = start + tl.arange(0, TILE)
        part, at = first + entry // width, entry % width
        filled = at < tl.load(lists.counts + part, entry < parts * width, 0)
        key = tl.load(lists.keys + part * capacity + at, filled, NO_KEY)
        count = append(
            keys, parents, count, bar, key, tl.load(lists.parents + part * capacity + at, filled, 0)
        )
        if count > 2 * width:
            bar, count = shrink(keys, parents, count, width), width
    if count > width:
        bar, count = shrink(keys, parents, count, width), width
    return count, bar


@triton.jit(do_not_specialize=["rows", "new_rows", "vocab_size", "capacity", "parts", "position", "tail"])
def _select(
    level: tl.tensor,
    records: tl.tensor,
    beams: BeamState,
    new: BeamState,
    lists: TopLists,
    logits: tl.tensor,
    rows: tl.tensor,
    new_rows: tl.tensor,
    vocab_size: tl.tensor,
    capacity: tl.tensor,
    parts: tl.tensor,
    position: tl.tensor,
    tail: tl.tensor,
    DEPTH: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
) -> None:
    """The new code goes at `position`, and `tail` forced codes after it."""
    query = tl.program_id(0)
    record = records + query * RECORD
    count, bar = _merge(lists, query * (parts + 1), parts, capacity, tl.load(record + WIDTH).to(tl.int32))
    pruned = tl.where(bar > bar_below(float_at(record + FLOOR)), bound_of(bar), NOTHING)
    tl.store(new.pruned + query, tl.maximum(tl.load(beams.pruned + query), pruned))
    tl.store(new.counts + query, count)

    merged = (query * (parts + 1) + parts) * capacity
    column = tl.arange(0, PADDED_DEPTH)[None, :]
    for top in range(0, new_rows, TILE // PADDED_DEPTH):
        beam = top + tl.arange(0, TILE // PADDED_DEPTH)[:, None]
        row, within = query * new_rows + beam, beam < new_rows
        # An empty row repeats the first, which spares a model that caches by prefix.
        place = tl.where(beam < count, beam, 0)
        entry, found = merged + place, within & (place < count)
        key = tl.load(lists.keys + entry, found, 0)
        parent = tl.where(found, tl.load(lists.parents + entry, found, 0), query * rows)
        node = node_of(key)
        code = code_at(level, CODES, node, found)
        score = tl.load(beams.scores + parent, found, 0.0)
        normalizer = tl.load(lists.normalizers + parent, found, 0.0)
        score = add_step(score, logits + parent.to(tl.int64) * vocab_size, normalizer, code, found)
        tl.store(new.nodes + row, node, within)
        tl.store(new.scores + row, score, within)
        tl.store(new.bounds + row, bound_of(key), within)
        tl.store(new.owners + row, tl.load(beams.owners + parent), within)

        earlier = tl.load(beams.codes + parent * DEPTH + column, column < position, 0)
        in_tail = found & (column > position) & (column <= position + tail)
        later = code_at(level, TAILS, node.to(tl.int64) * tail + column - position - 1, in_tail)
        codes = tl.where(column == position, code, earlier + later)
        tl.store(new.codes + row * DEPTH + column, codes, within & (column < DEPTH))


@triton.jit(do_not_specialize=["rows", "vocab_size", "position"])
def _follow(
    beams: BeamState,
    logits: tl.tensor,
    rows: tl.tensor,
    vocab_size: tl.tensor,
    position: tl.tensor,
    DEPTH: tl.constexpr,
    NORMALIZED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    query, top = tl.program_id(1), tl.program_id(0) * (TILE // COLUMNS)
    count = tl.load(beams.counts + query)
    if top < count:
        beam = top + tl.arange(0, TILE // COLUMNS)[:, None]
        row, kept = query * rows + beam, beam < count
        row_logits = logits + row.to(tl.int64) * vocab_size
        normalizer = tl.full(row.shape, 0, tl.float32)
        if not NORMALIZED:
            normalizer = log_sum_exp(row_logits, vocab_size, kept, COLUMNS)
        code = tl.load(beams.codes + row * DEPTH + position, kept, 0)
        score = add_step(tl.load(beams.scores + row, kept, 0.0), row_logits, normalizer, code, kept)
        bound = add_step(tl.load(beams.bounds + row, kept, 0.0), row_logits, normalizer, code, kept)
        tl.debug_barrier()  # Several threads may read a row, and one writes it.
        tl.store(beams.scores + row, score, kept)
        tl.store(beams.bounds + row, bound, kept)


class FusedBeams:
    """The beams of the `len(owners)` queries in `staged`. `answer` holds all that the host needs of them."""

    def __init__(self, trie: Trie, staged: Tensor, owners: Tensor, width: int, normalized: bool) -> None:
        self._vocab_sizes, self._branching = trie.vocab_sizes, len(trie.levels)
        self._staged, self._records = staged, staged[self._branching * LEVEL.value :]
        self._queries, self._width, self._normalized = len(owners), width, normalized
        self._move_to(self._new_state(1))
        self.answer.zero_()
        self._state.counts.fill_(1)
        self._state.pruned.fill_(-torch.inf)
        self.owners.copy_(owners)
        self.codes.zero_()

    def branch(self, level: int, logits: Tensor) -> None:
        old, queries, depth = self._state, self._queries, len(self._vocab_sizes)
        rows, on_items = len(old.nodes) // queries, level == self._branching - 1
        # Items may share a code. Any other node has one child per code at most, and one for END.
        new_rows = self._width if on_items else min(self._width, rows * (self._vocab_sizes[level] + 1))
        self._move_to(self._new_state(new_rows))

        logits, vocab_size = logits.contiguous(), logits.shape[1]
        columns, tiles = _tiling(rows, vocab_size)
        parts = min(tiles, _MOST_PARTS.value, max(1, _PROGRAMS // queries))
        capacity = capacity_for(new_rows)
        lists = TopLists(
            old.codes.new_empty(queries, parts + 1, capacity),
            old.nodes.new_empty(queries, parts + 1, capacity),
            old.nodes.new_empty(queries, parts + 1),
            old.codes.new_empty(queries, parts + 1),
            torch.empty_like(old.scores),
        )
        source = self._staged[level * LEVEL.value :], self._records, old
        _expand[queries, parts](
            *source, lists, logits, rows, vocab_size, capacity, self._normalized, columns, **_OPTIONS
        )
        sizes = rows, new_rows, vocab_size, capacity, parts, level, depth - level - 1 if on_items else 0
        _select[(queries,)](
            *source,
            self._state,
            lists,
            logits,
            *sizes,
            depth,
            triton.next_power_of_2(depth),
            **_OPTIONS,
        )

    def follow(self, level: int, logits: Tensor) -> None:
        rows, vocab_size, depth = self._width, logits.shape[1], len(self._vocab_sizes)
        columns, tiles = _tiling(rows, vocab_size)
        _follow[tiles, self._queries](
            self._state,
            logits.contiguous(),
            rows,
            vocab_size,
            level,
            depth,
            self._normalized,
            columns,
            **_OPTIONS,
        )

    def _new_state(self, rows: int) -> BeamState:
        cells, staged = self._queries * rows, self._staged
        self.answer = staged.new_empty(sum(_spans(self._queries, rows)), dtype=torch.int32)
        owners, codes = staged.new_empty(cells), staged.new_empty(cells, len(self._vocab_sizes))
        return BeamState(*split_answer(self.answer, self._queries, rows), owners, codes)

    def _move_to(self, state: BeamState) -> None:
        self._state, self.owners, self.codes = state, state.owners, state.codes


def staged_owners(trie: Trie, staged: Tensor, queries: int) -> Tensor:
    return staged[len(trie.levels) * LEVEL.value + OWNER.value :: RECORD.value][:queries]


def split_answer(answer: Tensor, queries: int, rows: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The first five fields of a `BeamState`, which lie in one tensor so that one copy brings them back."""
    counts, pruned, nodes, scores, bounds = answer.split(_spans(queries, rows))
    pruned, scores, bounds = (part.view(torch.float32) for part in (pruned, scores, bounds))
    cells = queries * rows
    return counts[:queries], pruned[:queries], nodes[:cells], scores[:cells], bounds[:cells]


def _spans(queries: int, rows: int) -> list[int]:
    """Multiples of 16 bytes, so that every bucket shares one compilation of each kernel."""
    return [size + -size % 4 for size in 2 * [queries] + 3 * [queries * rows]]


def _tiling(rows: int, vocab_size: int) -> tuple[int, int]:
    """The columns of a tile, and how many tiles cover `rows`. A small vocabulary puts many rows in one."""
    columns = min(max(triton.next_power_of_2(vocab_size), 32), TILE.value)
    return columns, triton.cdiv(rows, TILE.value // columns)
