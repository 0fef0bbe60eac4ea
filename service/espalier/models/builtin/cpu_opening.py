"""The model's steps in `cpu_search`: from a prefix to its children, and from a group to its items."""

from typing import Any

import numpy as np

from espalier.arrays import Ints
from espalier.index.bitmap import rank
from espalier.jit import (
    TILE_ROWS,
    borrowing_kernel,
    widest_vectors,
)
from espalier.models.builtin.cpu_decoder import (
    HeadWeights,
    code_logits,
    gather_pointers,
    hidden_layer,
    score_level,
    score_members,
)
from espalier.models.builtin.cpu_frontier import (
    BLOCK,
    FEW,
    LOG_SHARES,
    NONE,
    SEATS_AHEAD,
    Ask,
    Room,
    Waiting,
    bound_of_mass,
    log_mass,
    prefetch_all,
    seat_pointers,
    wide,
)
from espalier.models.builtin.cpu_groups import BELOW, CODE, HIGH, LOW, Groups
from espalier.models.builtin.cpu_reader import Reading
from espalier.models.builtin.items import FLOOR, SEATS
from espalier.search.beam import UNSCORED
from espalier.search.constraints import is_live, most_bonus, next_allowed
from espalier.search.heap import bound_of, key_of, push
from espalier.search.softmax import log_sum_exp


@borrowing_kernel
def open_prefixes(
    head: HeadWeights,
    groups: Groups,
    reading: Reading,
    ask: Ask,
    waiting: Waiting,
    room: Room,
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
        while rows < min(len(due), BLOCK) and levels[level] <= waiting.nodes[due[rows]] < levels[level + 1]:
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
            child = wide(nodes[BELOW, node])
            end = nodes[BELOW, node + 1] if node + 1 < levels[level + 1] else levels[level + 2]
            # Where most children have no eligible item, it is quicker to go by the items.
            by_items = (
                mask > 0 and FEW * (rank(mask, highs[node]) - rank(mask, nodes[LOW, node])) < end - child
            )
            item = wide(nodes[LOW, node])
            while child < end:
                if by_items:
                    item = next_allowed(mask, ask.listed, 0, item, highs[node])
                    if item >= highs[node]:
                        break
                    child += wide(np.searchsorted(highs[child:end], item, "right"))
                    item = wide(highs[child])
                code, at = np.uint64(codes[np.uint64(child)]), np.uint64(count)
                chance, mass = logits[row, code] + shift, pointed[code]
                bound = bound_of_mass(chance, mass, log_total) + bonus
                waiting.nodes[at], waiting.chances[at] = child, chance
                waiting.pointed[at], waiting.bounds[at] = mass, bound
                count, child = count + (bound >= bar), child + 1
            for code in reached[:reach]:
                pointed[code] = 0
            waiting.bounds[due[row]] = NONE
        due = due[rows:]
    return count


@borrowing_kernel
def open_group(
    head: HeadWeights,
    groups: Groups,
    reading: Reading,
    ask: Ask,
    waiting: Waiting,
    room: Room,
    entry: int,
    heap: Ints,
    size: int,
    log_total: Any,
    bar: Any,
) -> tuple[int, Any, int]:
    """Offer the heap each eligible item. Returns its size, the new bar, and the work in groups."""
    node = max(waiting.nodes[entry], ~waiting.nodes[entry])
    group, item, high = groups.nodes[BELOW, node], wide(groups.nodes[LOW, node]), groups.nodes[HIGH, node]
    logits, by_seat, shift, work = room.scratch.scores, room.by_seat, np.float32(0), 1
    first, end = (head.group_starts[group], head.group_starts[group + 1]) if group >= 0 else (0, 0)
    has_pointers = group >= 0 and waiting.pointed[entry] != 0
    prefetch_all(groups.seats[item:high][:SEATS_AHEAD])
    prefetch_all(groups.tie_ranks[item:high][:SEATS_AHEAD])
    if has_pointers:
        seat_pointers(head, reading, ask.owner, group, groups.sids[item], by_seat)
    if group >= 0:
        normalizer = score_members(
            head.vectors[first:end], head.biases[first:end], reading.states[ask.owner], logits
        )
        shift = waiting.chances[entry] - normalizer
    most = most_bonus(ask.bonus_masks, ask.bonuses, item, high)

    item = next_allowed(ask.mask, ask.listed, ask.only, item, high)
    while item < high:
        seat, score = groups.seats[item], NONE
        after = item + max(1, -seat)
        if seat >= 0:
            chance = logits[seat // SEATS] + shift + LOG_SHARES[seat % SEATS]
            score = min(log_mass(chance, by_seat[seat]) - log_total, np.float32(0))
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
def _score_by_levels(head: HeadWeights, reading: Reading, owner: int, sid: Ints, room: Room) -> Any:
    """The definition, for a SID that is not one member's, or whose score some level's floor may hold up."""
    score, room.owners[0] = np.float32(0), owner
    for level in range(len(sid)):
        room.sid[0, level], width = sid[level], head.vocab_sizes[level]
        logs = room.logs[:width].reshape(1, width)
        score_level(head, reading, room.totals, room.owners, room.sid, level, room.scratch, logs)
        score += np.float32(0) if logs[0, sid[level]] > 0 else logs[0, sid[level]]
    return score if score > UNSCORED else np.float32(UNSCORED)
