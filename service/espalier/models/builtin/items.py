"""The items that a model was trained on, and the room that their SIDs leave for new ones."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from espalier.arrays import Floats, Ints
from espalier.models.builtin.companions import Companions
from espalier.models.builtin.inputs import HABITS
from espalier.models.builtin.shape import Shape

LOOKALIKES = 16  # For each item.
# A new item sits beside its nearest known item: it has that item's SID, with the last code
# moved up by one, two or three strides. Each of these spare SIDs gets a share of that item's mass.
SPARE_SHARES = (0.02, 0.0175, 0.015)
SEATS = 1 + len(SPARE_SHARES)  # For each member of a group: its own SID, and its spares.
WITH_SPARES = 1 + sum(SPARE_SHARES)
MAX_CODE = 2**20 - 1
# The least log-probability of a code, so that every SID has a finite score.
FLOOR = -30.0


@dataclass(frozen=True)
class KnownItems:
    """Rows are in SID order, so that a group's members lie together."""

    ids: pa.Array
    sids: Ints  # int32 [items, depth]
    vectors: Floats  # float32 [items, width]: how an item is read in a history, and scored in its group.
    biases: Floats  # float32 [items]
    lookalikes: Ints  # int32 [items, count]: other items that have similar content, or often follow.
    similarity: Floats  # float32 [items, count]: on the scale of a cosine, with 0 for a blank.
    # float32 [items, HABITS], or no rows in a model with no repeat term.
    habits: Floats = field(default_factory=lambda: np.zeros((0, HABITS), np.float32))
    companions: Companions = field(default_factory=Companions.none)

    @cached_property
    def stride(self) -> int:
        return int(self.sids[:, -1].max()) + 1

    @cached_property
    def free_sid(self) -> Ints:
        """A SID whose first code no known item has."""
        return np.array([self.sids[:, 0].max() + 1] + [0] * (self.sids.shape[1] - 1), np.int32)

    @cached_property
    def unlike_sids(self) -> Ints:
        """The spares of the free SID, which are for new items that are like no known one."""
        sids = np.tile(self.free_sid, (len(SPARE_SHARES), 1))
        sids[:, -1] = self.stride * np.arange(1, SEATS)
        return sids

    def check(self, shape: Shape) -> None:
        """Raise ValueError unless kernels, which check no index, can read these arrays safely."""
        size = len(self.ids)
        shapes = self.vectors.shape, self.biases.shape, self.lookalikes.shape, self.similarity.shape
        if (
            shapes != ((size, shape.width), (size,), (size, LOOKALIKES), (size, LOOKALIKES))
            or len(self.sids) != size
            or self.habits.shape not in ((size, HABITS), (size if shape.repeats else 0, HABITS))
        ):
            raise ValueError("the item arrays differ in shape")
        arrays = self.sids, self.lookalikes, self.vectors, self.biases, self.similarity, self.habits
        if [array.dtype for array in arrays] != [np.int32] * 2 + [np.float32] * 4:
            raise ValueError("an item array has the wrong type")
        if self.lookalikes.min() < 0 or self.lookalikes.max() >= size:
            raise ValueError("a lookalike is not an item")
        if (
            self.sids.min() < 0
            or self.sids.shape[1] <= len(shape.group_codes)
            or self.free_sid[0] >= shape.group_codes[0]
            or self.sids.max() > MAX_CODE
        ):
            raise ValueError("the SIDs do not fit the network")
        if (np.diff(self.groups(shape.group_codes)[1]) <= 0).any():
            raise ValueError("the items are not in SID order")
        self.companions.check(size)

    def groups(self, group_codes: tuple[int, ...]) -> tuple[Ints, Ints]:
        """Each group's key, ascending, and the rows at which groups start, with one more for the end.

        A key is the group's codes, read as the digits of one number.
        """
        keys = np.ravel_multi_index(tuple(self.sids[:, : len(group_codes)].T), group_codes)
        distinct, starts = np.unique(keys, return_index=True)
        return distinct, np.append(starts, len(keys))
