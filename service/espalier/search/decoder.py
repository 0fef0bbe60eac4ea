"""What the search asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Floats, Ints


class Decoder(ABC):
    """A model that has read a batch of histories, and now scores prefixes of SIDs for them.

    The search names prefixes in full and keeps no model state, so a decoder that has a cache keys it
    by (owner, prefix). A prefix's parent was always asked for earlier, and a later pass may ask again.
    """

    normalized = False
    """True if `logits` gives log-probabilities, as it must when the vocabulary is wider than the codes."""

    proof_width = 256
    """The most beams that a default search opens per level. A model with costly rows lowers it."""

    exact_width = 65_536
    """The same for an `exact` search."""

    seconds = 0.0
    """The time that the engine has seen it take, level by level."""

    counts: Mapping[str, int] = MappingProxyType({})
    """The work that it has done, by the name of the metric that counts it."""

    @abstractmethod
    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterable[Tensor]:
        """For each of `levels`, float32 [rows, the level's vocabulary]: the code after `codes[:, :level]`.

        `owners` is int64 [rows], and says whose history each row continues. A query's rows are adjacent.
        `codes` is int64 [rows, levels[-1] or more]. Several levels are asked for at once when the rest
        of each SID is forced. Past the end of a short SID a code is -1, and its logits are ignored.
        The search has finished with one level's tensor before it takes the next.
        """

    def arrays(self, owners: Ints, codes: Ints, levels: range) -> Iterable[Floats]:
        """`logits` in numpy, for a CPU's search. A model that computes in numpy overrides it."""
        for logits in self.logits(torch.from_numpy(owners), torch.from_numpy(codes), levels):
            yield np.ascontiguousarray(logits.detach().numpy())

    @property
    def approximates(self) -> bool:
        """Whether `tolerance` is worth asking for."""
        return type(self).tolerance is not Decoder.tolerance

    def tolerance(self, owner: int, sids: Ints) -> float:
        """The most by which the scores given for `sids` [items, depth] may exceed the true ones.

        A decoder that approximates must never understate a log-probability, nor give one above zero.
        """
        return 0.0
