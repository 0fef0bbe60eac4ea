"""The state of one query in `cpu_search`, and the bounds that its steps share."""

import math
from typing import Any, NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.jit import (
    LINE,
    TILE_ROWS,
    borrowing_kernel,
    inline,
    prefetch,
)
from espalier.models.builtin.cpu_decoder import (
    HeadWeights,
    Scratch,
    continues,
)
from espalier.models.builtin.cpu_groups import seat_of
from espalier.models.builtin.cpu_reader import Reading
from espalier.models.builtin.items import FLOOR, SEATS, SPARE_SHARES, WITH_SPARES

FEW = 4  # Few is at most one eligible item for this many of a group's items, or of a prefix's children.
_MARGIN = np.float32(1e-3)  # Added to each bound, since it is rounded in another way than a score is.
BLOCK = 2 * TILE_ROWS  # Prefixes that share a matrix product.
SEATS_AHEAD = 96  # Seats to prefetch: about the largest group when training makes the SIDs.
LOG_SHARES = np.log([1, *SPARE_SHARES]).astype(np.float32)
NONE: Any = np.float32(-np.inf)


class Ask(NamedTuple):
    """One query."""

    owner: int
    mask: int
    listed: Ints
    only: int
    bonus_masks: Ints
    bonuses: Floats
    scan: bool


class Waiting(NamedTuple):
    """An entry for each prefix that has been reached. Masses are not yet divided by their total."""

    nodes: Ints  # int32: inverted, once a group's items have been bounded.
    chances: Floats  # float32: the generator's log-probability.
    pointed: Floats  # float32: the pointers' mass.
    bounds: Floats  # float32: the most that an item below can rank, or -inf once the prefix is open.


class Room(NamedTuple):
    scratch: Scratch
    due: Ints  # int64 [nodes]: the entries of one round.
    logs: Floats  # float32 [the widest vocabulary]
    by_seat: Floats  # float32 [SEATS * the largest group]: pointers' masses, and all 0 between uses.
    sid: Ints  # int64 [1, depth]
    totals: Floats  # For `score_level`.
    owners: Ints  # int64 [1]


@inline
def log_mass(chance: Any, pointed: Any) -> Any:
    return chance if pointed == 0 else np.float32(math.log(math.exp(chance) + pointed))


@inline
def bound_of_mass(chance: Any, pointed: Any, log_total: Any) -> Any:
    """The most that an item can score among this mass. If some level's floor holds it up, that is FLOOR."""
    bound = log_mass(chance + np.float32(math.log(WITH_SPARES)), pointed) - log_total
    return (bound if bound > FLOOR else np.float32(FLOOR)) + _MARGIN


@borrowing_kernel
def seat_pointers(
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


@inline
def prefetch_all(row: Floats | Ints) -> None:
    """Its numbers have four bytes each. It need not start a cache line."""
    for at in range(0, len(row) + LINE - 1, LINE):
        prefetch(row.ctypes.data + 4 * at)


@inline
def wide(number: Any) -> int:
    """numba's `int` keeps an int32 as it is, and a function is compiled again for each type."""
    return np.int64(number)  # type: ignore[return-value]
