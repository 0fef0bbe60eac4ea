"""The items that a model was trained on, and the room that their SIDs leave for new ones."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from espalier.arrays import Floats, Ints

# A new item sits beside its anchor, the most similar known item: it has the anchor's SID, with the last code
# moved up by one, two or three strides. These spare SIDs split the anchor's allowance for new items.
SPARE_SHARES = (0.4, 0.33, 0.27)
# That allowance, as a part of what the anchor itself gets from the generator, and as a lookalike.
SPARE_OF_GENERATED = 0.05
SPARE_OF_LOOKALIKE = 1.0
# The least probability of a code, so that every SID has a finite score.
FLOOR = 1e-12


@dataclass(frozen=True)
class KnownItems:
    """Rows are in SID order, so that a group's members lie together."""

    ids: pa.Array
    sids: Ints  # int32 [items, depth]
    vectors: Floats  # float32 [items, width]: how an item is read in a history, and scored in its group.
    biases: Floats  # float32 [items]
    lookalikes: Ints  # int32 [items, count]: the item itself, then the nearest others by content.
    similarity: Floats  # float32 [items, count]: their cosines, with 0 for a blank.

    @cached_property
    def stride(self) -> int:
        return int(self.sids[:, -1].max()) + 1

    def groups(self, group_codes: tuple[int, ...]) -> tuple[Ints, Ints]:
        """Each group's key, ascending, and the rows at which groups start, with one more for the end."""
        keys, starts = np.unique(group_keys(self.sids, group_codes), return_index=True)
        return keys, np.append(starts, len(self.sids))


def group_keys(sids: Ints, group_codes: tuple[int, ...]) -> Ints:
    """The leading codes of each SID, read as the digits of one number."""
    return np.asarray(np.ravel_multi_index(tuple(sids[:, : len(group_codes)].T), group_codes), np.int64)
