"""Each known item's companions: the items that go with it in an order, and how much it speaks for each."""

from typing import NamedTuple, Self

import numpy as np

from espalier.arrays import Floats, Ints


class Companions(NamedTuple):
    """A sparse matrix [known item, known item]. It has no rows in a model that has not learned it."""

    starts: Ints  # int64 [items + 1]
    items: Ints  # int32
    weights: Floats  # float32. A negative one takes back what other anchors would count twice.
    baskets: Ints  # int32 [items]: how many each row was learned from.
    bases: Floats  # float32 [items]: what each has of its own, once the anchors speak for it.

    @classmethod
    def none(cls) -> Self:
        ints, floats = np.zeros(0, np.int32), np.zeros(0, np.float32)
        return cls(np.zeros(1, np.int64), ints, floats, ints, floats)

    def counts(self, items: Ints) -> Ints:
        """How many each of `items` has."""
        return self.starts[items + 1] - self.starts[items] if len(self.baskets) else np.zeros_like(items)

    def check(self, size: int) -> None:
        """Raise ValueError unless it fits a model of `size` items."""
        starts, items, weights, baskets, bases = self
        if [(array.dtype, array.ndim) for array in self] != [(array.dtype, 1) for array in self.none()]:
            raise ValueError("the companions have the wrong type")
        if (
            len(baskets) not in (0, size)
            or len(bases) != len(baskets)
            or len(starts) != len(baskets) + 1
            or starts[0] != 0
            or (np.diff(starts) < 0).any()
            or not starts[-1] == len(items) == len(weights)
        ):
            raise ValueError("the companions do not add up")
        if items.min(initial=0) < 0 or items.max(initial=0) >= size:
            raise ValueError("a companion is not an item")
        if not np.isfinite(weights).all() or (baskets < 0).any() or not ((bases >= 0) & (bases <= 1)).all():
            raise ValueError("a companion's weight, count or base is out of range")
