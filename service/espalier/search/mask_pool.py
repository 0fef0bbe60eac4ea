"""Copies of bitmaps on a device, as rows of one tensor, so that a batch can mix any masks."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from espalier.index.bitmap import Bitmap
from espalier.search.gpu.bitmaps import BitmapCopy
from espalier.search.gpu.device import device_named


class MaskPool:
    """Row 0 allows every item. A row is freed with its bitmap, so the host's mask budget bounds this too."""

    def __init__(self, size: int, device: str) -> None:
        self.words = torch.from_numpy(Bitmap(np.ones(size, np.bool_)).words).to(device)[None]
        self._device = device_named(device)
        self._copies: WeakKeyDictionary[Bitmap, tuple[int, BitmapCopy]] = WeakKeyDictionary()  # With its row.

    def rows(self, bitmaps: Sequence[Bitmap | None]) -> list[int]:
        """Where each bitmap is, after copying those that are new or changed. `words` may grow."""
        return [0 if bitmap is None else self._row(bitmap) for bitmap in bitmaps]

    def _row(self, bitmap: Bitmap) -> int:
        if bitmap not in self._copies:
            self._copies[bitmap] = self._free_row(), BitmapCopy(self._device)
        row, copy = self._copies[bitmap]
        copy.refresh(self.words[row], bitmap)
        return row

    def _free_row(self) -> int:
        used = {row for row, _ in self._copies.values()}
        row = min(set(range(1, len(used) + 2)) - used)
        if row == len(self.words):
            self.words = torch.cat([self.words, torch.empty_like(self.words)])
        return row


def count_members(words: Tensor, rows: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """For each query, the members of its bitmap in `words[rows]` from `low` to `high` [queries, ranges]."""
    return _rank(words, rows, high) - _rank(words, rows, low)


def _rank(words: Tensor, rows: Tensor, items: Tensor) -> Tensor:
    word = words[rows[:, None], items >> 5]
    bits = word & ((1 << (items & 31)) - 1)
    # torch has no population count, so add up bits in pairs, then nibbles, then bytes.
    bits = bits - ((bits >> 1) & 0x55555555)
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F
    return (word >> 32) + (((bits * 0x01010101) >> 24) & 0xFF)
