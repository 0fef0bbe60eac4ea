"""A trie's items by the model's groups: what `cpu_search` walks."""

from typing import Any, NamedTuple, Self

import numpy as np

from espalier.arrays import Floats, Ints, frozen
from espalier.errors import Damaged
from espalier.jit import inline, kernel
from espalier.models.builtin.cpu_decoder import HeadWeights
from espalier.models.builtin.items import SEATS

CODE, LOW, HIGH, BELOW = range(4)


class Groups(NamedTuple):
    """A tree whose nodes are the prefixes of group codes, numbered level by level from the root."""

    # int32 [4, nodes]: the last code, the range of positions, and the first child.
    # A group has the model's number for it in place of a child, or -1 if the model has no such group.
    nodes: Ints
    levels: Ints  # int64 [group levels + 2]: the first node of each length, and then the number of nodes.
    # int32 [positions]: SEATS times the item's member, plus which spare it has. Where a SID is not that of
    # one member, the negative number of items from here on that have it.
    seats: Ints
    sids: Ints  # int32 [positions, depth], in order.
    tie_ranks: Ints  # int32 [positions]
    centres: Floats  # float32 [the model's groups, width + 1]: the mean vector, then mean bias + log size.

    @classmethod
    def of(cls, head: HeadWeights, centres: Floats, sids: Ints, tie_ranks: Ints) -> Self:
        """`sids` has at least one row."""
        if sids.min() < 0:
            raise Damaged("the index's trie holds an item that its placement gives no whole SID")
        size, keys, lows = len(sids), np.zeros(len(sids), np.int64), [np.zeros(1, np.int64)]
        for level, codes in enumerate(np.diff(head.first_code)):
            keys = keys * codes + sids[:, level]
            lows.append(np.flatnonzero(np.diff(keys, prepend=-1)))
        levels, keys = np.cumsum([0, *map(len, lows)]), keys[lows[-1]]
        groups = head.group_keys.searchsorted(keys).clip(max=len(head.group_keys) - 1)
        groups[head.group_keys[groups] != keys] = -1
        below = [
            first + lows[level + 1].searchsorted(lows[level]) for level, first in enumerate(levels[1:-1])
        ]
        columns: list[Any] = [
            [[0], *(sids[low, level] for level, low in enumerate(lows[1:]))],
            lows,
            [np.append(low[1:], size) for low in lows],
            [*below, groups],
        ]
        nodes, sids = np.array(list(map(np.concatenate, columns)), np.int32), frozen(sids)
        seats = np.empty(size, np.int32)
        _seat(head, nodes, levels[-2], sids, seats)
        return cls(nodes, levels, seats, sids, frozen(tie_ranks), centres)


@kernel
def find_centres(head: HeadWeights) -> Floats:
    """By Jensen's inequality, a state's product with a centre is at most its group's log-sum-exp."""
    width, starts = head.vectors.shape[1], head.group_starts
    centres, sums = np.empty((len(starts) - 1, width + 1), np.float32), np.empty(width + 1)
    for group in range(len(centres)):
        sums[:], size = 0, starts[group + 1] - starts[group]
        for member in range(starts[group], starts[group + 1]):
            for i in range(width):
                sums[i] += head.vectors[member, i]
            sums[width] += head.biases[member]
        for i in range(width + 1):
            centres[group, i] = sums[i] / size
        centres[group, width] += np.log(size)
    return centres


@inline
def seat_of(members: Ints, sid: Ints, group_levels: int, stride: int, start: int) -> int:
    """The seat of `sid` among the SIDs of a group's `members`, looking from `start` on, or -1."""
    spare, code = divmod(sid[-1], stride)
    for member in range(start, len(members)):
        same = members[member, -1] == code
        for level in range(group_levels, len(sid) - 1):
            same &= members[member, level] == sid[level]
        if same:
            return int(SEATS * member + spare)
    return -1


@kernel
def _seat(head: HeadWeights, nodes: Ints, first_group: int, sids: Ints, seats: Ints) -> None:
    group_levels, stride = len(head.first_code) - 1, head.vocab_sizes[-1] // SEATS
    for node in range(first_group, nodes.shape[1]):
        group, high = nodes[BELOW, node], nodes[HIGH, node]
        first, end = (head.group_starts[group], head.group_starts[group + 1]) if group >= 0 else (0, 0)
        members, numbered = head.sids[first:end], sids.shape[1] == group_levels + 1
        for member in range(len(members)):
            numbered &= members[member, -1] == member
        for item in range(high - 1, nodes[LOW, node] - 1, -1):
            start = sids[item, -1] % stride if numbered else 0
            seat = seat_of(members, sids[item], group_levels, stride, start)
            if not numbered and seat_of(members, sids[item], group_levels, stride, seat // SEATS + 1) >= 0:
                seat = -1
            if seat < 0 and item + 1 < high and (sids[item] == sids[item + 1]).all():
                seat = seats[item + 1] - 1
            seats[item] = seat
