"""What an encoder adds to `deferred.Encoder` if its inputs vary in length, or its rows are costly."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from espalier.search.decoder import Decoder


class BucketedEncoder(ABC):
    lengths: Sequence[int]
    """Those that its inputs may have. Each has graphs of its own, and a row of zeros is valid at each."""

    rounding: float
    """How far apart the scores of one item may lie, in batches of different shapes."""

    @abstractmethod
    def suits(self, queries: int, width: int, length: int) -> bool:
        """Whether a pass of this shape is to have a graph."""

    @abstractmethod
    def __call__(self, inputs: Tensor) -> Decoder:
        """As an `Encoder`."""
