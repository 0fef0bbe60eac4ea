"""A mask less the values that a cap has used up, kept so that neither the host nor a GPU makes it again."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import reduce
from weakref import ref

import numpy as np

from espalier.index.bitmap import Bitmap

_MOST_BYTES = 32 << 20  # One is always kept, whatever its size.
_MOST_BITMAPS = 256


class Differences:
    """For bitmaps of one size. Only the engine's thread uses it, once its snapshot serves."""

    def __init__(self) -> None:
        # By its operands, with their revisions. Least recently used first.
        self._kept: OrderedDict[tuple[ref[Bitmap], ...], tuple[Bitmap, list[int]]] = OrderedDict()

    def get(self, whole: Bitmap, parts: Sequence[Bitmap]) -> Bitmap:
        """`whole` without `parts`, as of now. A later call may patch it in place."""
        operands = whole, *parts
        key, revisions = tuple(map(ref, operands)), [operand.revision for operand in operands]
        bitmap, made_from = self._kept.pop(key, (None, None))
        if bitmap is None:
            bitmap = reduce(Bitmap.without, operands)
        elif made_from != revisions:
            np.copyto(bitmap.words, reduce(Bitmap.without, operands).words)
            bitmap.revision += 1
        self._kept[key] = bitmap, revisions
        while len(self._kept) > max(1, min(_MOST_BITMAPS, _MOST_BYTES // bitmap.words.nbytes)):
            self._kept.popitem(last=False)
        return bitmap
