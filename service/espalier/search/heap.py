"""The min-heap in which the CPU kernel gathers a beam: int64 [room, 2], a key and a parent row per entry.

A key holds a bound and a node in one integer. Keys order as bounds do, and prefer the lower of two nodes.
"""

import numpy as np

from espalier.arrays import Ints
from espalier.jit import inline

_LOW = 0x7FFFFFFF


@inline
def key_of(bound: float, node: int) -> int:
    bits = int(np.float32(bound).view(np.int32))
    return (bits ^ (bits >> 31 & _LOW)) << 32 | (_LOW - node)


@inline
def bound_of(key: int) -> float:
    bits = key >> 32
    return np.int32(bits ^ (bits >> 31 & _LOW)).view(np.float32)  # type: ignore[return-value]


@inline
def node_of(key: int) -> int:
    return _LOW - (key & _LOW)


@inline
def push(heap: Ints, size: int, key: int, row: int) -> int:
    """Add to a min-heap. A full one drops its least entry, which may be the new one."""
    if size == len(heap):
        if key > heap[0, 0]:
            _sink(heap, size, key, row)
        return size
    at = size
    while at and heap[(at - 1) >> 1, 0] > key:
        above = (at - 1) >> 1
        heap[at, 0], heap[at, 1] = heap[above, 0], heap[above, 1]
        at = above
    heap[at, 0], heap[at, 1] = key, row
    return size + 1


@inline
def pop(heap: Ints, size: int) -> int:
    _sink(heap, size - 1, heap[size - 1, 0], heap[size - 1, 1])
    return size - 1


@inline
def _sink(heap: Ints, size: int, key: int, row: int) -> None:
    """Put an entry in place of the least one."""
    at, below = 0, 1
    while below < size:
        below += below + 1 < size and heap[below + 1, 0] < heap[below, 0]
        if heap[below, 0] >= key:
            break
        heap[at, 0], heap[at, 1] = heap[below, 0], heap[below, 1]
        at, below = below, 2 * below + 1
    heap[at, 0], heap[at, 1] = key, row
