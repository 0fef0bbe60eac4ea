"""What is sent to keep a bitmap's copy current."""

import numpy as np
import pytest
import torch

from espalier.index.bitmap import Bitmap
from espalier.search.gpu.bitmaps import BitmapCopy
from espalier.search.gpu.device import device_named
from tests.gpu.shops import DEVICE

SIZE = 32_000


@pytest.fixture
def pinned(monkeypatch):
    """The size of each pinned buffer that is asked for."""
    sizes, device = [], device_named(DEVICE)
    make = device.pinned
    monkeypatch.setattr(device, "pinned", lambda size, dtype: sizes.append(size) or make(size, dtype))
    return sizes


def copied():
    bitmap = Bitmap(np.random.default_rng(0).random(SIZE) < 0.5)
    copy, words = BitmapCopy(device_named(DEVICE)), torch.empty(1001, dtype=torch.int64, device=DEVICE)
    copy.refresh(words, bitmap)
    return bitmap, copy, words


def flip(bitmap, items):
    bitmap.assign(np.array(items), ~bitmap.holds(np.array(items)))


def test_only_changed_words_are_sent_and_the_counts_follow(pinned):
    bitmap, copy, words = copied()
    for items, sent in [([0], 3), ([31, 32, 33, SIZE - 1], 9), (range(64, 640), 54), (range(SIZE), 1001)]:
        pinned.clear()
        flip(bitmap, items)
        copy.refresh(words, bitmap)
        copy.refresh(words, bitmap)
        assert (words.tolist(), pinned) == (bitmap.words.tolist(), [sent])


def test_a_copy_that_failed_midway_is_sent_whole(monkeypatch):
    bitmap, copy, words = copied()
    flip(bitmap, [5])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(BitmapCopy, "_patch", lambda *_: words.zero_().sum().item() // 0)
        copy.refresh(words, bitmap)
    copy.refresh(words, bitmap)
    assert words.tolist() == bitmap.words.tolist()
