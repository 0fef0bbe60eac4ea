"""The built-in model's whole search on a CPU, as one kernel.

An item's score is the log of its share of all mass: the generator's P(group) times a softmax within the
group, plus its pointers'. So the mass below a prefix bounds every score there. The kernel keeps the prefixes
that it has yet to open, and in each round opens those that are near the best. It ends when the k-th item
beats them all, which proves the page.

To open a group costs a product for each member, eligible or not. A scan first bounds each eligible item by
two products, its own and that of the group's centre, and opens the group only if one of them may still make
the page. Bounds only choose what to open, so both plans give the same scores, bit for bit.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.index.bitmap import rank
from espalier.jit import (
    LANES,
    LINE,
    TILE_ROWS,
    Held,
    borrowing_kernel,
    hold,
    inline,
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
    Scratch,
    code_logits,
    continues,
    gather_pointers,
    hidden_layer,
    score_level,
    score_members,
    scratch_for,
)
from espalier.models.builtin.cpu_groups import BELOW, CODE, HIGH, LOW, SEATS, Groups, seat_of
from espalier.models.builtin.cpu_products import dot
from espalier.models.builtin.cpu_reader import Reading
from espalier.models.builtin.items import FLOOR, SPARE_SHARES, WITH_SPARES
from espalier.search.beam import UNSCORED
from espalier.search.decoder import Decoder
from espalier.search.heap import bound_of, key_of, pop, push
from espalier.search.query import Query, Result, flatten, is_live, most_bonus, next_allowed, unflatten
from espalier.search.softmax import log_sum_exp

_BUDGET = 2048  # The prefixes that a default search may open, once it has k items. About 2 ms.
_FEW = 4  # A group's items are bounded first if under one in this many is eligible.
_ROUND = np.float32(0.6)  # A round takes the prefixes whose bounds are within this of the best.
_MARGIN = np.float32(1e-3)  # Added to each bound, since it is rounded in another way than a score is.
_BLOCK = 2 * TILE_ROWS  # Prefixes that share a matrix product.
_AHEAD = 8  # Groups between a prefetch and its use.
_SEATS_AHEAD = 96  # Those of the largest group that training makes.
_LOG_SHARES = np.log([1, *SPARE_SHARES]).astype(np.float32)
_NONE: Any = np.float32(-np.inf)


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


class _Ask(NamedTuple):
    """One query."""

    owner: int
    mask: int
    listed: Ints
    only: int
    bonus_masks: Ints
    bonuses: Floats
    scan: bool


class _Waiting(NamedTuple):
    """An entry for each prefix that has been reached. Masses are not yet divided by their total."""

    nodes: Ints  # int32: inverted, once a group's items have been bounded.
    chances: Floats  # float32: the generator's log-probability.
    pointed: Floats  # float32: the pointers' mass.
    bounds: Floats  # float32: the most that an item below can rank, or -inf once the prefix is open.


class _Room(NamedTuple):
    scratch: Scratch
    due: Ints  # int64 [nodes]: the entries of one round.
    logs: Floats  # float32 [the widest vocabulary]
    by_seat: Floats  # float32 [SEATS * the largest group]: pointers' masses, and all 0 between uses.
    sid: Ints  # int64 [1, depth]
    totals: Floats  # For `score_level`.
    owners: Ints  # int64 [1]


@kernel
def _search_each(
    held: Held, reading: Reading, numbers: Ints, bonuses: Floats, asks: Floats, items: Ints, scores: Floats
) -> None:
    """`asks` has each query's k, budget, floor and plan. A row of `items` starts with two counts."""
    head, groups = held.value
    constraints = unflatten(numbers, bonuses, len(groups.seats))
    entries = groups.nodes.shape[1] + LANES
    floats = np.empty((3, entries), np.float32)
    waiting = _Waiting(np.empty(entries, np.int32), floats[0], floats[1], floats[2])
    room = _Room(
        scratch_for(head, _BLOCK),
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
        ask = _Ask(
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
    ask: _Ask,
    waiting: _Waiting,
    room: _Room,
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
        best = _NONE
        for entry in range(count):
            best = larger(best, bounds[entry])
        if best == _NONE or best < bar or (work > budget and size == len(heap)):
            return size, best
        least = max(best - _ROUND, bar)

        # Those that are live and, with their own bonus, still near the best. Groups are listed from the end.
        prefixes, first = 0, len(due)
        bounds[count : count + LANES] = _NONE
        for start in range(0, count, LANES):
            bits = not_below(bounds.ctypes.data, start, least)
            while bits:
                entry = start + popcount(~bits & (bits - 1))
                bits &= bits - 1
                node = waiting.nodes[entry]
                if node >= 0:
                    low, high = nodes[LOW, node], nodes[HIGH, node]
                    if not is_live(ask.mask, ask.listed, ask.only, low, high):
                        bounds[entry] = _NONE
                        continue
                    if len(ask.bonuses):
                        own = _bound(waiting.chances[entry], waiting.pointed[entry], log_total)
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
            count = _open_prefixes(
                head, groups, reading, ask, waiting, room, due[:prefixes], count, log_total, bar
            )
            work += prefixes
        if ask.scan and first < len(due):
            work += (
                _bound_items(head, groups, reading, ask, waiting, room.by_seat, due[first:], log_total) / 16
            )
        for at in range(first, len(due)):
            if work > budget and size == len(heap):
                break
            entry = due[at]
            if bounds[entry] >= max(least, bar):
                size, bar, cost = _open_group(
                    head, groups, reading, ask, waiting, room, entry, heap, size, log_total, bar
                )
                bounds[entry], work = _NONE, work + cost


@borrowing_kernel
def _open_prefixes(
    head: HeadWeights,
    groups: Groups,
    reading: Reading,
    ask: _Ask,
    waiting: _Waiting,
    room: _Room,
    due: Ints,
    count: int,
    log_total: Any,
    bar: Any,
) -> int:
    """Replace the entries in `due` by their children. Returns the new number of entries."""
    widest_vectors()
    (hiddens, flat, _, pointed, reached), nodes, levels = room.scratch, groups.nodes, groups.levels
    codes, highs, mask = nodes[CODE], nodes[HIGH], ask.mask if ask.scan else 0
    while len(due):
        level, rows = np.searchsorted(levels, waiting.nodes[due[0]], "right") - 1, 0
        while rows < min(len(due), _BLOCK) and levels[level] <= waiting.nodes[due[rows]] < levels[level + 1]:
            prefix = groups.sids[nodes[LOW, waiting.nodes[due[rows]]], :level]
            hidden_layer(head, reading.code_states[ask.owner], prefix, hiddens[rows])
            rows += 1
        padded, width = rows if rows < TILE_ROWS - 1 else max(rows, TILE_ROWS), head.widths[level]
        code_logits(head, level, hiddens[:padded], flat)
        logits = flat[: padded * width].reshape(padded, width)

        for row in range(rows):
            node, reach = waiting.nodes[due[row]], 0
            shift = waiting.chances[due[row]] - log_sum_exp(logits, row)
            bonus = most_bonus(ask.bonus_masks, ask.bonuses, nodes[LOW, node], highs[node])
            if waiting.pointed[due[row]] != 0:
                reach = gather_pointers(
                    reading, ask.owner, groups.sids[nodes[LOW, node], :level], pointed, reached
                )
            child = _wide(nodes[BELOW, node])
            end = nodes[BELOW, node + 1] if node + 1 < levels[level + 1] else levels[level + 2]
            # Where most children have no eligible item, it is quicker to go by the items.
            by_items = (
                mask > 0 and _FEW * (rank(mask, highs[node]) - rank(mask, nodes[LOW, node])) < end - child
            )
            item = _wide(nodes[LOW, node])
            while child < end:
                if by_items:
                    item = next_allowed(mask, ask.listed, 0, item, highs[node])
                    if item >= highs[node]:
                        break
                    child += np.searchsorted(highs[child:end], item, "right")
                    item = _wide(highs[child])
                code, at = np.uint64(codes[np.uint64(child)]), np.uint64(count)
                chance, mass = logits[row, code] + shift, pointed[code]
                bound = _bound(chance, mass, log_total) + bonus
                waiting.nodes[at], waiting.chances[at] = child, chance
                waiting.pointed[at], waiting.bounds[at] = mass, bound
                count, child = count + (bound >= bar), child + 1
            for code in reached[:reach]:
                pointed[code] = 0
            waiting.bounds[due[row]] = _NONE
        due = due[rows:]
    return count


@borrowing_kernel
def _bound_items(
    head: HeadWeights,
    groups: Groups,
    reading: Reading,
    ask: _Ask,
    waiting: _Waiting,
    by_seat: Floats,
    due: Ints,
    log_total: Any,
) -> int:
    """Lower the bound of each group that has few eligible items to that of its best. Counts those items."""
    widest_vectors()
    products = 0
    for at in range(-2 * _AHEAD, len(due)):
        # Each step finds its addresses in the cache lines that the step before it asked for.
        if at + 2 * _AHEAD < len(due):
            _prefetch_group(groups, waiting.nodes[due[at + 2 * _AHEAD]])
        if 0 <= at + _AHEAD < len(due):
            _prefetch_items(head, groups, ask, waiting.nodes[due[at + _AHEAD]])
        if at < 0:
            continue
        entry, node = due[at], waiting.nodes[due[at]]
        if not _has_few(groups, ask, node):
            continue
        group, low, high = groups.nodes[BELOW, node], groups.nodes[LOW, node], groups.nodes[HIGH, node]
        first, state = head.group_starts[group], reading.states[ask.owner]
        if waiting.pointed[entry] != 0:
            _seat_pointers(head, reading, ask.owner, group, groups.sids[low], by_seat)
        normalizer = dot(state, groups.centres[group]) + groups.centres[group, -1]
        item, best = next_allowed(ask.mask, ask.listed, ask.only, _wide(low), high), _NONE
        while item < high and groups.seats[item] >= 0:
            seat = groups.seats[item]
            share = dot(state, head.vectors[first + seat // SEATS]) + head.biases[first + seat // SEATS]
            chance = waiting.chances[entry] + min(share - normalizer, np.float32(0))
            bound = _bound(chance + _LOG_SHARES[seat % SEATS], by_seat[seat], log_total)
            best = max(best, bound + most_bonus(ask.bonus_masks, ask.bonuses, item, item + 1))
            item, products = next_allowed(ask.mask, ask.listed, ask.only, item + 1, high), products + 1
        if item >= high:  # Or else it has an item with no seat, which only the group's own bound covers.
            waiting.bounds[entry] = min(waiting.bounds[entry], best)
        if waiting.pointed[entry] != 0:
            by_seat[: SEATS * (head.group_starts[group + 1] - first)] = 0
        waiting.nodes[entry] = ~node
    return products


@inline
def _has_few(groups: Groups, ask: _Ask, node: int) -> bool:
    """Whether this is a group whose items are worth bounding, and have not been."""
    if node < 0 or groups.nodes[BELOW, node] < 0:
        return False
    low, high = groups.nodes[LOW, node], groups.nodes[HIGH, node]
    return bool(
        ask.only > 0 or (ask.mask > 0 and _FEW * (rank(ask.mask, high) - rank(ask.mask, low)) <= high - low)
    )


@inline
def _prefetch_group(groups: Groups, node: int) -> None:
    if node >= 0:
        _prefetch_all(groups.seats[groups.nodes[LOW, node] : groups.nodes[HIGH, node]][:_SEATS_AHEAD])
        _prefetch_all(groups.centres[max(groups.nodes[BELOW, node], 0)])


@inline
def _prefetch_items(head: HeadWeights, groups: Groups, ask: _Ask, node: int) -> None:
    if _has_few(groups, ask, node):
        first, high = head.group_starts[groups.nodes[BELOW, node]], groups.nodes[HIGH, node]
        item = next_allowed(ask.mask, ask.listed, ask.only, _wide(groups.nodes[LOW, node]), high)
        while item < high and groups.seats[item] >= 0:
            member = first + groups.seats[item] // SEATS
            _prefetch_all(head.vectors[member])
            prefetch(head.biases[member:].ctypes.data)
            item = next_allowed(ask.mask, ask.listed, ask.only, item + 1, high)


@borrowing_kernel
def _open_group(
    head: HeadWeights,
    groups: Groups,
    reading: Reading,
    ask: _Ask,
    waiting: _Waiting,
    room: _Room,
    entry: int,
    heap: Ints,
    size: int,
    log_total: Any,
    bar: Any,
) -> tuple[int, Any, int]:
    """Offer the heap each eligible item. Returns its size, the new bar, and the work in groups."""
    node = max(waiting.nodes[entry], ~waiting.nodes[entry])
    group, item, high = groups.nodes[BELOW, node], _wide(groups.nodes[LOW, node]), groups.nodes[HIGH, node]
    logits, by_seat, shift, work = room.scratch.scores, room.by_seat, np.float32(0), 1
    first, end = (head.group_starts[group], head.group_starts[group + 1]) if group >= 0 else (0, 0)
    has_pointers = group >= 0 and waiting.pointed[entry] != 0
    _prefetch_all(groups.seats[item:high][:_SEATS_AHEAD])
    _prefetch_all(groups.tie_ranks[item:high][:_SEATS_AHEAD])
    if has_pointers:
        _seat_pointers(head, reading, ask.owner, group, groups.sids[item], by_seat)
    if group >= 0:
        normalizer = score_members(
            head.vectors[first:end], head.biases[first:end], reading.states[ask.owner], logits
        )
        shift = waiting.chances[entry] - normalizer
    most = most_bonus(ask.bonus_masks, ask.bonuses, item, high)

    item = next_allowed(ask.mask, ask.listed, ask.only, item, high)
    while item < high:
        seat, score = groups.seats[item], _NONE
        after = item + max(1, -seat)
        if seat >= 0:
            chance = logits[seat // SEATS] + shift + _LOG_SHARES[seat % SEATS]
            score = min(_log_mass(chance, by_seat[seat]) - log_total, np.float32(0))
            if score + most < bar and np.float32(FLOOR) + most < bar:
                item = next_allowed(ask.mask, ask.listed, ask.only, after, high)
                continue
        if is_live(ask.mask, ask.listed, ask.only, item, after):
            if not score > FLOOR:
                score, work = _score_by_levels(head, reading, ask.owner, groups.sids[item], room), work + 2
                if group >= 0:  # That used the same room.
                    score_members(
                        head.vectors[first:end], head.biases[first:end], reading.states[ask.owner], logits
                    )
            for twin in range(item, after if score + most >= bar else item):
                ranked = score + most_bonus(ask.bonus_masks, ask.bonuses, twin, twin + 1)
                if ranked >= bar and is_live(ask.mask, ask.listed, ask.only, twin, twin + 1):
                    size = push(
                        heap,
                        size,
                        key_of(ranked, groups.tie_ranks[twin]),
                        key_of(score, 0) >> 32 << 32 | twin,
                    )
                    if size == len(heap):
                        bar = bound_of(heap[0, 0])
        item = next_allowed(ask.mask, ask.listed, ask.only, after, high)
    if has_pointers:
        by_seat[: SEATS * (end - first)] = 0
    return size, bar, work


@borrowing_kernel
def _seat_pointers(
    head: HeadWeights, reading: Reading, owner: int, group: int, sid: Ints, by_seat: Floats
) -> None:
    """Sum by seat the pointers into the group that `sid` is in."""
    group_levels, stride = len(head.first_code) - 1, head.vocab_sizes[-1] // SEATS
    members, pointer = (
        head.sids[head.group_starts[group] : head.group_starts[group + 1]],
        reading.chains[owner, sid[0]],
    )
    while pointer >= 0:
        target = reading.pointers[pointer, 1:]
        if continues(target, sid[:group_levels]):
            seat = seat_of(members, target, group_levels, stride, target[-1] % stride)  # Where it usually is.
            if seat < 0:
                seat = seat_of(members, target, group_levels, stride, 0)
            if seat >= 0:
                by_seat[seat] += reading.masses[pointer]
        pointer = reading.pointers[pointer, 0]


@borrowing_kernel
def _score_by_levels(head: HeadWeights, reading: Reading, owner: int, sid: Ints, room: _Room) -> Any:
    """The definition, for a SID that is not one member's, or whose score some level's floor may hold up."""
    score, room.owners[0] = np.float32(0), owner
    for level in range(len(sid)):
        room.sid[0, level], width = sid[level], head.vocab_sizes[level]
        logs = room.logs[:width].reshape(1, width)
        score_level(head, reading, room.totals, room.owners, room.sid, level, room.scratch, logs)
        score += np.float32(0) if logs[0, sid[level]] > 0 else logs[0, sid[level]]
    return score if score > UNSCORED else np.float32(UNSCORED)


@inline
def _log_mass(chance: Any, pointed: Any) -> Any:
    return chance if pointed == 0 else np.float32(math.log(math.exp(chance) + pointed))


@inline
def _bound(chance: Any, pointed: Any, log_total: Any) -> Any:
    """The most that an item can score among this mass. If some level's floor holds it up, that is FLOOR."""
    bound = _log_mass(chance + np.float32(math.log(WITH_SPARES)), pointed) - log_total
    return (bound if bound > FLOOR else np.float32(FLOOR)) + _MARGIN


@inline
def _prefetch_all(row: Floats | Ints) -> None:
    """Its numbers have four bytes each. It need not start a cache line."""
    for at in range(0, len(row) + LINE - 1, LINE):
        prefetch(row.ctypes.data + 4 * at)


@inline
def _wide(number: Any) -> int:
    """numba's `int` keeps an int32 as it is, and a function is compiled again for each type."""
    return np.int64(number)  # type: ignore[return-value]
