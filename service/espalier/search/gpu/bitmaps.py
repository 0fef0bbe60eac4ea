"""A bitmap's copy on a device, kept current by sending only the words whose bits have changed."""

import numpy as np
from torch import Tensor

from espalier.arrays import Ints
from espalier.index.bitmap import Bitmap
from espalier.search.gpu.device import Device

_WORDS_A_CHANGE = 3  # Its place, what its bits gain as a number, and what every later count gains.


class BitmapCopy:
    """It remembers the bits that the device has, which takes half as much host memory as the bitmap."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._bits: Ints | None = None  # uint32: the low half of each word.
        self._revision = -1

    def refresh(self, words: Tensor, bitmap: Bitmap) -> None:
        """Queue the work that makes `words` equal the bitmap's. It does not wait for the device."""
        if self._revision == bitmap.revision:
            return
        # If the device fails midway, nothing is known of its words, and the next call sends them all.
        old, self._bits, bits = self._bits, None, bitmap.words.astype(np.uint32)
        if old is None or _WORDS_A_CHANGE * len(places := np.flatnonzero(bits != old)) >= len(bits):
            self._device.send(bitmap.words, words)
        elif len(places):
            self._patch(words, places, old[places], bits[places])
        self._bits, self._revision = bits, bitmap.revision

    def _patch(self, words: Tensor, places: Ints, old: Ints, new: Ints) -> None:
        """One flip moves the count in every later word, so the device adds those up for itself."""
        members = np.bitwise_count(new).astype(np.int64) - np.bitwise_count(old)
        changes = np.stack([places, new.astype(np.int64) - old, members << 32])
        at, bit_gains, count_gains = self._device.send(changes, words.new_empty(changes.shape))
        words += words.new_zeros(len(words) + 1).index_add_(0, at + 1, count_gains)[:-1].cumsum(0)
        words.index_add_(0, at, bit_gains)
