"""The catalog's SIDs as a trie in flat arrays: STATIC (arXiv 2602.22647), over items sorted by SID.

Sorting makes every node cover one range of items, so a constraint can be a bitmap over that order.
Nodes are numbered within their level, so an edge's position is the state that it leads to. The last
level's nodes are the items themselves, and what is left of each SID below it is a row of `tails`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from espalier.arrays import Ints, frozen, read_array
from espalier.errors import Damaged
from espalier.folders import new_folder, read_manifest, write_manifest

KIND = "trie"
FORMAT = 1

END = -1
"""The code that pads a short SID. It costs nothing, so a finished beam rides along unchanged."""

CODE_TYPES = (np.uint8, np.int16, np.int32)
DENSE_BYTES = 32 << 20


class Level(NamedTuple):
    """The edges from the prefixes of one length (parents) to those one code longer (nodes)."""

    offsets: Ints  # int32 [parents + 1]: parent p has nodes offsets[p] to offsets[p + 1]. CSR's row pointers.
    codes: Ints  # [nodes]: the code on the edge into each node.
    starts: Ints  # int32 [nodes + 1]: node n covers items starts[n] to starts[n + 1]. Empty for items.
    dense: Ints  # int32 [parents, vocabulary]: the node for each code, or -1. Empty on a sparse level.


class Trie:
    """Read-only, and checked on creation, because the kernels that read it have no bounds checks."""

    def __init__(
        self,
        vocab_sizes: Sequence[int],
        offsets: Sequence[Ints],
        codes: Sequence[Ints],
        tails: Ints,
        dense_bytes: int = DENSE_BYTES,
    ) -> None:
        _check(vocab_sizes, offsets, codes, tails)
        self.vocab_sizes = tuple(vocab_sizes)
        self.depth = len(vocab_sizes)
        self.size = len(tails)
        self.tails = frozen(tails)  # [items, depth - len(levels)]
        self.fanouts = tuple(int(np.diff(rows).max(initial=0)) for rows in offsets)

        # A node's first item is that of its first child.
        starts: list[Ints] = [np.empty(0, np.int32)]
        for rows in offsets[:0:-1]:
            starts.insert(0, starts[0][rows] if len(starts) > 1 else rows)
        levels = []
        for level, rows in enumerate(offsets):
            budget = dense_bytes if level < len(offsets) - 1 else 0  # Items may share a code.
            dense = _dense_table(rows, codes[level], vocab_sizes[level], budget)
            dense_bytes -= dense.nbytes
            levels.append(Level(*map(frozen, (rows, codes[level], starts[level], dense))))
        self.levels = tuple(levels)

    @property
    def nbytes(self) -> int:
        arrays = [self.tails, *(array for level in self.levels for array in level)]
        return sum({array.ctypes.data: array.nbytes for array in arrays if array.size}.values())

    def save(self, path: Path) -> None:
        """Write a folder with a format version and checksums, whole or not at all."""
        with new_folder(Path(path), KIND) as draft:
            self.write(draft)
            write_manifest(draft, KIND, FORMAT, {})

    @classmethod
    def load(cls, path: Path) -> Self:
        """Verify a saved trie, and map it into memory."""
        read_manifest(Path(path), KIND, FORMAT)
        return cls.read(Path(path))

    def write(self, folder: Path) -> None:
        """Add the arrays to a folder whose manifest will cover them. All else follows from these."""
        np.save(folder / "trie.vocab_sizes.npy", np.array(self.vocab_sizes, np.int32))
        np.save(folder / "trie.tails.npy", self.tails)
        for number, level in enumerate(self.levels):
            np.save(folder / f"trie.offsets.{number}.npy", level.offsets)
            np.save(folder / f"trie.codes.{number}.npy", level.codes)

    @classmethod
    def read(cls, folder: Path) -> Self:
        vocab_sizes = read_array(folder / "trie.vocab_sizes.npy", 1, np.int32)
        tails = read_array(folder / "trie.tails.npy", 2, *CODE_TYPES)
        levels = range(len(vocab_sizes) - tails.shape[1])
        offsets = [read_array(folder / f"trie.offsets.{number}.npy", 1, np.int32) for number in levels]
        codes = [read_array(folder / f"trie.codes.{number}.npy", 1, tails.dtype.type) for number in levels]
        return cls(vocab_sizes.tolist(), offsets, codes, tails)


def _check(vocab_sizes: Sequence[int], offsets: Sequence[Ints], codes: Sequence[Ints], tails: Ints) -> None:
    if not 0 < len(offsets) == len(codes) == len(vocab_sizes) - tails.shape[1] or min(vocab_sizes) < 1:
        raise Damaged("the trie's levels do not match its vocabularies")
    parents = 1
    for level, (rows, edges) in enumerate(zip(offsets, codes, strict=True)):
        spans = len(rows) == parents + 1 and rows[0] == 0 and rows[-1] == len(edges)
        empty_root = level == 0 and len(edges) == 0
        if not spans or not (empty_root or np.all(rows[1:] > rows[:-1])):
            raise Damaged(f"level {level} of the trie does not divide its nodes among their parents")
        ascends = edges[1:] > edges[:-1] if level < len(offsets) - 1 else edges[1:] >= edges[:-1]
        ascends[rows[1:-1] - 1] = True
        if not ascends.all():
            raise Damaged(f"level {level} of the trie is not in order")
        parents = len(edges)
    if parents != len(tails):
        raise Damaged("the trie's last level does not have one node per item")
    for level, column in enumerate([*codes, *tails.T]):
        if len(column) and not END <= column.min() <= column.max() < vocab_sizes[level]:
            raise Damaged(f"level {level} of the trie has a code outside its vocabulary")


def _dense_table(offsets: Ints, codes: Ints, vocab_size: int, budget: int) -> Ints:
    """A table pays where a scan of whole rows of logits beats a gather: from about a quarter full."""
    parents = len(offsets) - 1
    cells = parents * vocab_size
    if 4 * cells > budget or 4 * len(codes) < cells or codes.min(initial=0) == END:
        return np.empty((0, 0), np.int32)
    table = np.full((parents, vocab_size), -1, np.int32)
    table[np.repeat(np.arange(parents, dtype=np.int32), np.diff(offsets)), codes] = np.arange(len(codes))
    return table
