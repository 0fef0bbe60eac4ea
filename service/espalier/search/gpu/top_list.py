"""Selection in Triton: a list in device memory that keeps the `width` best of the keys offered to it.

A key holds a bound and a node in 63 bits. Keys order as bounds do, prefer the lower of two nodes, and are
never equal, so the best are the same however the work is divided. A key enters only if it is above the
*bar*. When the list is long, bisection finds the key that leaves `width` above it, and the bar rises to it.

One program owns a list. Its threads read what others wrote, hence the barriers.
"""

import triton
import triton.language as tl

TILE = tl.constexpr(2048)  # Keys offered at once.
NO_KEY = tl.constexpr(-1)
_LOW = tl.constexpr(0x7FFFFFFF)
_TOP = tl.constexpr(0x7FFFFFFFFFFFFFFF)


def capacity_for(width: int) -> int:
    return int(2 * width + TILE.value)


@triton.jit
def key_of(bound: tl.tensor, node: tl.tensor) -> tl.tensor:
    bits = bound.to(tl.int32, bitcast=True)
    order = (bits ^ (bits >> 31 & _LOW)).to(tl.int64) + _LOW + 1
    return order << 31 | (node ^ _LOW).to(tl.int64)


@triton.jit
def bound_of(key: tl.tensor) -> tl.tensor:
    bits = ((key >> 31) - _LOW - 1).to(tl.int32)
    return (bits ^ (bits >> 31 & _LOW)).to(tl.float32, bitcast=True)


@triton.jit
def node_of(key: tl.tensor) -> tl.tensor:
    return (~key & _LOW).to(tl.int32)


@triton.jit
def bar_below(bound: tl.tensor) -> tl.tensor:
    """The bar that just the keys with `bound` or more are above."""
    return key_of(bound, tl.full((), _LOW, tl.int32)) - 1


@triton.jit
def append(
    keys: tl.tensor, parents: tl.tensor, count: tl.tensor, bar: tl.tensor, key: tl.tensor, parent: tl.tensor
) -> tl.tensor:
    """Add those of `key` [TILE] that are above `bar`, each with its `parent`. Returns the new count."""
    enters = (key > bar).to(tl.int32)
    place = count + tl.cumsum(enters, 0) - 1
    tl.debug_barrier()
    tl.store(keys + place, key, enters > 0)
    tl.store(parents + place, parent, enters > 0)
    tl.debug_barrier()
    return count + tl.sum(enters, 0)


@triton.jit
def shrink(keys: tl.tensor, parents: tl.tensor, count: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Cut a list of more than `width` keys down to its best. Returns the best key that was dropped."""
    cut = _cut(keys, count, width)
    kept = tl.full((), 0, tl.int32)
    dropped = tl.full((TILE,), NO_KEY, tl.int64)
    for first in range(0, count, TILE):
        at = first + tl.arange(0, TILE)
        key = tl.load(keys + at, at < count, NO_KEY)
        dropped = tl.where((key <= cut) & (key > dropped), key, dropped)
        kept = append(keys, parents, kept, cut, key, tl.load(parents + at, at < count, 0))
    return tl.max(dropped, 0)


@triton.jit
def _cut(keys: tl.tensor, count: tl.tensor, width: tl.tensor) -> tl.tensor:
    """A number that exactly `width` of the keys are above."""
    lows = tl.full((TILE,), _TOP, tl.int64)
    highs = tl.full((TILE,), NO_KEY, tl.int64)
    for first in range(0, count, TILE):
        at = first + tl.arange(0, TILE)
        key = tl.load(keys + at, at < count, NO_KEY)
        lows = tl.where((at < count) & (key < lows), key, lows)
        highs = tl.maximum(highs, key)
    low = tl.min(lows, 0)
    high = tl.max(highs, 0)

    above_low = count - 1  # At least `width`, while fewer than `width` are above `high`.
    while above_low > width:
        middle = low + ((high - low) >> 1)
        tally = tl.full((TILE,), 0, tl.int32)
        for first in range(0, count, TILE):
            at = first + tl.arange(0, TILE)
            tally += (tl.load(keys + at, at < count, NO_KEY) > middle).to(tl.int32)
        above = tl.sum(tally, 0)
        low = tl.where(above >= width, middle, low)
        high = tl.where(above >= width, high, middle)
        above_low = tl.where(above >= width, above, above_low)
    return low
