"""The scan in `cpu_search`: each eligible item is bounded by two products, before its group is opened.

Those are its own and that of the group's centre, which never exceeds the group's normaliser.
"""

from typing import Any

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.index.bitmap import rank
from espalier.jit import (
    borrowing_kernel,
    inline,
    prefetch,
    widest_vectors,
)
from espalier.models.builtin.cpu_decoder import (
    HeadWeights,
)
from espalier.models.builtin.cpu_frontier import (
    FEW,
    LOG_SHARES,
    NONE,
    SEATS_AHEAD,
    Ask,
    Waiting,
    bound_of_mass,
    prefetch_all,
    seat_pointers,
    wide,
)
from espalier.models.builtin.cpu_groups import BELOW, HIGH, LOW, Groups
from espalier.models.builtin.cpu_products import dot
from espalier.models.builtin.cpu_reader import Reading
from espalier.models.builtin.items import SEATS
from espalier.search.constraints import most_bonus, next_allowed

_AHEAD = 8  # Groups between a prefetch and its use.


@borrowing_kernel
def bound_items(
    head: HeadWeights,
    groups: Groups,
    reading: Reading,
    ask: Ask,
    waiting: Waiting,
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
            seat_pointers(head, reading, ask.owner, group, groups.sids[low], by_seat)
        normalizer = dot(state, groups.centres[group]) + groups.centres[group, -1]
        item, best = next_allowed(ask.mask, ask.listed, ask.only, wide(low), high), NONE
        while item < high and groups.seats[item] >= 0:
            seat = groups.seats[item]
            share = dot(state, head.vectors[first + seat // SEATS]) + head.biases[first + seat // SEATS]
            chance = waiting.chances[entry] + min(share - normalizer, np.float32(0))
            bound = bound_of_mass(chance + LOG_SHARES[seat % SEATS], by_seat[seat], log_total)
            best = max(best, bound + most_bonus(ask.bonus_masks, ask.bonuses, item, item + 1))
            item, products = next_allowed(ask.mask, ask.listed, ask.only, item + 1, high), products + 1
        if item >= high:  # Or else it has an item with no seat, which only the group's own bound covers.
            waiting.bounds[entry] = min(waiting.bounds[entry], best)
        if waiting.pointed[entry] != 0:
            by_seat[: SEATS * (head.group_starts[group + 1] - first)] = 0
        waiting.nodes[entry] = ~node
    return products


@inline
def _has_few(groups: Groups, ask: Ask, node: int) -> bool:
    """Whether this is a group whose items are worth bounding, and have not been."""
    if node < 0 or groups.nodes[BELOW, node] < 0:
        return False
    low, high = groups.nodes[LOW, node], groups.nodes[HIGH, node]
    return bool(
        ask.only > 0 or (ask.mask > 0 and FEW * (rank(ask.mask, high) - rank(ask.mask, low)) <= high - low)
    )


@inline
def _prefetch_group(groups: Groups, node: int) -> None:
    if node >= 0:
        prefetch_all(groups.seats[groups.nodes[LOW, node] : groups.nodes[HIGH, node]][:SEATS_AHEAD])
        prefetch_all(groups.centres[max(groups.nodes[BELOW, node], 0)])


@inline
def _prefetch_items(head: HeadWeights, groups: Groups, ask: Ask, node: int) -> None:
    if _has_few(groups, ask, node):
        first, high = head.group_starts[groups.nodes[BELOW, node]], groups.nodes[HIGH, node]
        item = next_allowed(ask.mask, ask.listed, ask.only, wide(groups.nodes[LOW, node]), high)
        while item < high and groups.seats[item] >= 0:
            member = first + groups.seats[item] // SEATS
            prefetch_all(head.vectors[member])
            prefetch(head.biases[member:].ctypes.data)
            item = next_allowed(ask.mask, ask.listed, ask.only, item + 1, high)
