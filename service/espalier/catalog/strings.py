"""Millions of distinct strings in three flat arrays, each found by its bytes or by its number."""

import secrets
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from espalier.arrays import Bools, Ints
from espalier.catalog.schema import shown
from espalier.errors import InvalidInput
from espalier.jit import brief_kernel, inline, kernel, prefetch

T = TypeVar("T", bound=np.generic)

END = 0xFF  # Ends each element of a packed list. UTF-8 never uses this byte.
_BLOCK = 64  # Keys that are looked up together.


def with_room(array: NDArray[T], size: int) -> NDArray[T]:
    """A copy with room for `size` elements and more. Spare pages cost no memory until written."""
    grown = np.zeros(size + size // 4 + 64, array.dtype)
    grown[: len(array)] = array
    return grown


def writable(array: NDArray[T]) -> NDArray[T]:
    """The array itself if it can be written, as a mapped one can, and otherwise a copy."""
    return np.require(array, requirements=["C", "W"])


class Packed(NamedTuple):
    """Strings packed for a look-up: key i is data[offsets[i] : offsets[i + 1]]."""

    data: bytes
    offsets: Ints


def pack(texts: Sequence[str]) -> Packed:
    joined = "".join(texts)
    if joined.isascii():
        data, lengths = joined.encode(), map(len, texts)
    else:
        encoded = [text.encode("utf-8", "surrogatepass") for text in texts]
        data, lengths = b"".join(encoded), map(len, encoded)
    return Packed(data, np.fromiter(accumulate(lengths, initial=0), np.int64, len(texts) + 1))


def buffers_of(strings: pa.Array) -> tuple[Ints, Ints]:
    """Views of a large_binary array: its bytes, and int64 offsets into them that start at 0."""
    if not len(strings):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, offset_buffer, data = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1, 8 * strings.offset)
    first = offsets[0]
    return np.frombuffer(data or b"", np.uint8)[first : offsets[-1]], offsets - first if first else offsets


def binary_array(data: Ints, offsets: Ints) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


class StringPool:
    """Distinct byte strings, numbered by codes from 0 in order of arrival. Nothing is ever removed.

    One thread may add while others read. A string is written before `_count` admits it, and growth replaces
    the arrays, so a reader that takes `_count` first and the arrays second sees every string that it counts.
    """

    def __init__(self, data: Ints, offsets: Ints, slots: Ints, count: int, seed: int) -> None:
        """String i is data[offsets[i] : offsets[i + 1]]. Both arrays may have room to spare."""
        self._data, self._offsets, self._slots = writable(data), writable(offsets), writable(slots)
        self._count, self._seed = count, seed

    @classmethod
    def of(cls, strings: pa.Array) -> Self:
        # The seed is secret, so that nobody can choose IDs that all fall into one slot.
        data, offsets = buffers_of(strings.cast(pa.large_binary()))
        pool = cls(data, offsets, np.zeros(0, np.int32), len(strings), secrets.randbits(63))
        pool._rehash()
        return pool

    def arrays(self) -> dict[str, Ints]:
        """What `from_arrays` takes back, without the spare room."""
        offsets = self._offsets[: self._count + 1]
        state = np.array([self._count, self._seed])
        return {"data": self._data[: offsets[-1]], "offsets": offsets, "slots": self._slots, "state": state}

    @classmethod
    def from_arrays(cls, data: Ints, offsets: Ints, slots: Ints, state: Ints) -> Self:
        """Raises ValueError unless the kernels, which check no index, can use these arrays."""
        count, seed = state.tolist()
        if [array.dtype for array in (data, offsets, slots, state)] != [
            np.uint8,
            np.int64,
            np.int32,
            np.int64,
        ]:
            raise ValueError("the strings' arrays have the wrong types")
        if not 0 <= count < min(len(offsets), len(slots)) or len(slots).bit_count() != 1 or offsets[0]:
            raise ValueError("the strings' arrays differ in length")
        pool = cls(data, offsets, slots, count, seed)
        pool.to_arrow().validate(full=True)
        if not _is_sound(count, pool._data, pool._offsets, pool._slots, seed):
            raise ValueError("the strings' hash table is wrong")
        return pool

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        return int(self._offsets[self._count]) + 8 * self._count + self._slots.nbytes

    def find(self, keys: Packed) -> Ints:
        """The int64 code of each key, or -1."""
        codes = np.empty(len(keys.offsets) - 1, np.int64)
        _find(self._count, self._data, self._offsets, self._slots, self._seed, keys.data, keys.offsets, codes)
        return codes

    def intern(self, string: bytes) -> int:
        """The code of `string`, which is added if it is new."""
        code = int(self.find(Packed(string, np.array((0, len(string)), np.int64)))[0])
        if code >= 0:
            return code
        code = self._count
        start = int(self._offsets[code])
        stop = start + len(string)
        if stop > len(self._data):
            self._data = with_room(self._data, stop)
        if code + 2 > len(self._offsets):
            self._offsets = with_room(self._offsets, code + 2)
        if 4 * (code + 1) >= 3 * len(self._slots):
            self._rehash()
        self._data.data[start:stop] = string
        self._offsets[code + 1] = stop
        _enter(code, code + 1, self._data, self._offsets, self._slots, self._seed)
        self._count += 1
        return code

    def get(self, codes: Ints) -> list[bytes]:
        """The strings of `codes`, each of which must be in the pool."""
        data, offsets = self._data.data, self._offsets.data
        return [data[offsets[code] : offsets[code + 1]].tobytes() for code in codes.tolist()]

    def to_arrow(self) -> pa.Array:
        """A large_binary view of the strings so far."""
        count = self._count
        return binary_array(self._data, self._offsets[: count + 1])

    def compare(self, codes: Ints, other: bytes) -> Ints:
        """For each int32 code, -1, 0 or 1 as its string is below, at or above `other`. A null gives 0."""
        signs = np.zeros(len(codes), np.int8)
        _compare(self._count, self._data, self._offsets, codes, other, signs)
        return signs

    def least(self, codes: Ints, groups: Ints, count: int) -> Ints:
        """For each of `count` groups, which of its int64 `codes` has the lowest string, or -1."""
        least = np.full(count, -1)
        _least(self._data, self._offsets, codes, groups, least)
        return least

    def hold(self, codes: Ints, element: bytes) -> Bools:
        """For each int32 code, whether its string, a packed list, has `element`."""
        found = np.zeros(len(codes), np.bool_)
        _hold(self._count, self._data, self._offsets, codes, element, found)
        return found

    def _rehash(self) -> None:
        # Open addressing, at most half full at first. A slot holds a tag and code + 1, or 0 if empty.
        slots = np.zeros(1 << (2 * self._count + 16).bit_length(), np.int32)
        repeated = _enter(0, self._count, self._data, self._offsets, slots, self._seed)
        if repeated >= 0:
            text = self.get(np.array([repeated]))[0].decode(errors="replace")
            raise InvalidInput(f"{shown(text)} appears twice")
        self._slots = slots


@inline
def _hash(seed: int, key: Any, at: int, end: int) -> int:
    state: Any = seed
    for i in range(at, end):
        state = (state ^ np.int64(key[i])) * 0x100000001B3
    return int((state ^ state >> 29) * 0x2545F4914F6CDD1D >> 1) & (2**62 - 1)


@inline
def _tag(hashed: int, slots: Ints) -> int:
    """The bits of a hash that fit above a code in its slot. They spare most reads of the wrong string."""
    return hashed & (2**31 - len(slots))


@inline
def _probe(
    count: int, data: Ints, offsets: Ints, slots: Ints, hashed: int, key: Any, at: int, end: int
) -> int:
    """The slot that holds key[at:end] among the first `count` strings, or the empty one where it belongs."""
    last, tag = len(slots) - 1, _tag(hashed, slots)
    slot = hashed >> 31 & last
    while slots[slot]:
        code = (slots[slot] ^ tag) - 1  # Past `count` unless the tags agree.
        if code < count and offsets[code + 1] - offsets[code] == end - at:
            start, same = offsets[code], 0
            while same < end - at and data[start + same] == key[at + same]:
                same += 1
            if same == end - at:
                break
        slot = (slot + 1) & last
    return slot


@inline
def _likely(count: int, slots: Ints, hashed: int) -> int:
    """The first code that `_probe` would compare, or else 0."""
    last, tag = len(slots) - 1, _tag(hashed, slots)
    slot = hashed >> 31 & last
    while slots[slot] and (slots[slot] ^ tag) > count:
        slot = (slot + 1) & last
    code = (slots[slot] ^ tag) - 1
    return int(code) if 0 <= code < count else 0


@brief_kernel
def _find(
    count: int, data: Ints, offsets: Ints, slots: Ints, seed: int, keys: bytes, bounds: Ints, codes: Ints
) -> None:
    """A look-up reads a slot, then an offset, then bytes. A block takes each step together, so that its
    cache misses overlap. Until a key's code is known, `codes` holds its hash.
    """
    last = len(slots) - 1
    for first in range(0, len(codes), _BLOCK):
        block = range(first, min(first + _BLOCK, len(codes)))
        for i in block:
            codes[i] = _hash(seed, keys, bounds[i], bounds[i + 1])
            prefetch(np.int64(slots.ctypes.data) + 4 * (codes[i] >> 31 & last))
        for i in block:
            prefetch(np.int64(offsets.ctypes.data) + 8 * _likely(count, slots, codes[i]))
        for i in block:
            prefetch(np.int64(data.ctypes.data) + offsets[_likely(count, slots, codes[i])])
        for i in block:
            slot = _probe(count, data, offsets, slots, codes[i], keys, bounds[i], bounds[i + 1])
            code = (slots[slot] & last) - 1
            codes[i] = code if code < count else -1  # Another thread may just have filled the empty slot.


@kernel
def _enter(first: int, stop: int, data: Ints, offsets: Ints, slots: Ints, seed: int) -> int:
    """Give slots to codes [first, stop). Returns the first that repeats an earlier string, or -1."""
    hashes = np.empty(1024, np.int64)  # Hashing apart from probing lets the probes' cache misses overlap.
    for block in range(first, stop, len(hashes)):
        codes = range(block, min(block + len(hashes), stop))
        for code in codes:
            hashes[code - block] = _hash(seed, data, offsets[code], offsets[code + 1])
        for code in codes:
            hashed = hashes[code - block]
            slot = _probe(code, data, offsets, slots, hashed, data, offsets[code], offsets[code + 1])
            if slots[slot]:
                return code
            slots[slot] = _tag(hashed, slots) | (code + 1)
    return -1


@kernel
def _is_sound(count: int, data: Ints, offsets: Ints, slots: Ints, seed: int) -> bool:
    """Whether exactly `count` slots are filled, and a look-up of each string leads to its own."""
    last, filled = len(slots) - 1, 0
    for slot in slots:
        if slot < 0 or (slot and not 0 < slot & last <= count):
            return False
        filled += slot != 0
    for code in range(count if filled == count else 0):
        start, end = offsets[code], offsets[code + 1]
        slot = _probe(count, data, offsets, slots, _hash(seed, data, start, end), data, start, end)
        filled -= slots[slot] & last == code + 1
    return filled == 0 and np.count_nonzero(slots) == count


@kernel
def _compare(count: int, data: Ints, offsets: Ints, codes: Ints, other: bytes, signs: Ints) -> None:
    for i in range(len(codes)):
        code = codes[i]
        if 0 <= code < count:
            difference = _difference(data, offsets, code, other, 0, len(other))
            signs[i] = (difference > 0) - (difference < 0)


@brief_kernel
def _least(data: Ints, offsets: Ints, codes: Ints, groups: Ints, least: Ints) -> None:
    for i in range(len(codes)):
        best = least[groups[i]]
        if best < 0 or _difference(data, offsets, codes[i], data, offsets[best], offsets[best + 1]) < 0:
            least[groups[i]] = codes[i]


@inline
def _difference(data: Ints, offsets: Ints, code: int, other: Any, at: int, end: int) -> int:
    """Below, at or above 0 as the string of `code` sorts before, with or after other[at:end]."""
    start, length = offsets[code], offsets[code + 1] - offsets[code]
    for j in range(min(length, end - at)):
        if data[start + j] != other[at + j]:
            return int(np.int64(data[start + j]) - np.int64(other[at + j]))
    return int(length - (end - at))


@kernel
def _hold(count: int, data: Ints, offsets: Ints, codes: Ints, element: bytes, found: Bools) -> None:
    for i in range(len(codes)):
        code = codes[i]
        if 0 <= code < count:
            same = 0  # How many bytes of the present element have matched, or -1 after a mismatch.
            for j in range(offsets[code], offsets[code + 1]):
                if data[j] != END:
                    same = same + 1 if 0 <= same < len(element) and data[j] == element[same] else -1
                elif same == len(element):
                    found[i] = True
                    break
                else:
                    same = 0
