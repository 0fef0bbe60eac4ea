"""All that one pass tells the device, as one array of int64, and the pinned buffers that carry it.

    levels    [branching levels, LEVEL]   where the trie's arrays are
    records   [queries, RECORD]           each query's settings
    inputs    [queries, length]           each query's history, if the pass reads it
    the rest                              listed items, then a bitmap and a bonus per rule

Kernels find the trie and the bitmaps by the addresses written here, so a graph holds none of them.
Floats travel as their bits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from espalier.arrays import Floats, Ints
from espalier.index.bitmap import Bitmap
from espalier.search.beam import Pass
from espalier.search.constraints import Constraints
from espalier.search.gpu.device import Device, Launch
from espalier.search.query import Query
from espalier.search.tensor import TensorLevel

# Both lengths are even: Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
LEVEL, RECORD = tl.constexpr(6), tl.constexpr(10)
OFFSETS, CODES, STARTS, TAILS, CODE_BYTES = map(tl.constexpr, range(5))
OWNER, WIDTH, FLOOR, MASK, ONLY, LISTED_AT, LISTED, RULES_AT, RULES = map(tl.constexpr, range(9))


def inputs_at(levels: int, queries: int) -> int:
    return int(levels * LEVEL.value + queries * RECORD.value)


def pack_levels(levels: Sequence[TensorLevel], tails: Tensor) -> Ints:
    """The level of items has no `starts`, which an address of 0 says."""
    words = np.zeros((len(levels), LEVEL), np.int64)
    for row, level in zip(words, levels, strict=True):
        row[OFFSETS], row[CODES], row[TAILS] = (
            level.offsets.data_ptr(),
            level.codes.data_ptr(),
            tails.data_ptr(),
        )
        row[STARTS] = level.starts.data_ptr() if len(level.starts) else 0
        row[CODE_BYTES] = level.codes.element_size()
    return words.ravel()


def pack_queries(
    group: Ints,
    queries: Sequence[Query],
    constraints: Constraints,
    reach: Pass,
    address_of: Callable[[Bitmap], int],
    inputs: Ints,
) -> list[Ints]:
    """The words, in pieces, for the queries numbered `group`. Further rows of `inputs` get a width of 0.

    `LISTED_AT` and `RULES_AT` count from the first record.
    """
    members = [queries[number] for number in group.tolist()]
    starts, lengths = constraints.offsets[group], np.diff(constraints.offsets)[group]
    places = lengths.cumsum() - lengths
    listed = constraints.listed[np.repeat(starts - places, lengths) + np.arange(lengths.sum())]
    masks, rule_counts = [query.mask for query in members], (constraints.bonus_masks[group] != 0).sum(1)
    rules = [rule for query in members for rule in query.bonuses] if rule_counts.any() else []
    bitmaps = {*masks, *(bitmap for bitmap, _ in rules)}  # A batch shares a few.
    addresses = {bitmap: 0 if bitmap is None else address_of(bitmap) for bitmap in bitmaps}
    rule_words = np.empty((len(rules), 2), np.int64)
    rule_words[:, 0] = [addresses[bitmap] for bitmap, _ in rules]
    rule_words[:, 1] = _bits(np.array([bonus for _, bonus in rules], np.float32))

    records = np.zeros((len(inputs), RECORD), np.int64)
    fields, rest = records[: len(group)].T, records.size + inputs.size
    fields[OWNER], fields[ONLY] = constraints.owners[group], constraints.only[group]
    fields[WIDTH], fields[FLOOR] = reach.widths[group], _bits(reach.floors[group])
    fields[MASK] = [addresses[mask] for mask in masks]
    fields[LISTED_AT], fields[LISTED] = rest + places, lengths
    fields[RULES_AT], fields[RULES] = (
        rest + len(listed) + 2 * (rule_counts.cumsum() - rule_counts),
        rule_counts,
    )
    return [records.ravel(), inputs.ravel(), listed, rule_words.ravel()]


def _bits(numbers: Floats) -> Ints:
    return numbers.view(np.int32)


class Staging:
    """One copy in and one out. `words` moves only if it is sent more than it holds."""

    def __init__(self, device: Device, capacity: int = 2) -> None:
        self._device = device
        self._incoming = device.pinned(1, torch.int32)
        self._reserve(capacity)

    def exchange(self, pieces: Sequence[Ints], work: Launch) -> Tensor:
        """Send `pieces`, let `work` read them in `words`, and bring its int32 answer to the host."""
        with self.sent(pieces):
            answer = work()
            if len(answer) > len(self._incoming):
                self._incoming = self._device.pinned(2 * len(answer), torch.int32)
            arrived = self._incoming[: len(answer)].copy_(answer, non_blocking=True)
        return arrived.clone()

    @contextmanager
    def sent(self, pieces: Sequence[Ints]) -> Iterator[None]:
        """Leaving waits for the device, after an error too, since it reads these words and their bitmaps."""
        size = sum(map(len, pieces))
        if size > len(self.words):
            self._reserve(2 * size)
        np.concatenate(pieces, out=self._outgoing.numpy()[:size])
        try:
            self.words[:size].copy_(self._outgoing[:size], non_blocking=True)
            yield
        finally:
            self._device.wait()

    def _reserve(self, capacity: int) -> None:
        words = torch.empty(capacity, dtype=torch.int64, device=self._device.name)
        self.words, self._outgoing = words, self._device.pinned(capacity, torch.int64)
