"""What the engine and the builder ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from espalier.arrays import Bools, Floats, Ints
from espalier.search.decoder import Decoder


@dataclass(frozen=True)
class Placement:
    """Where one model puts a list of items, and how it reads them in a history."""

    sids: Ints  # int32 [items, depth]. A short SID is padded with -1, and an unplaced item is all -1.
    inputs: (
        Ints  # int32 [items]: i >= 0 is the model's own item i, -1 is nothing, i <= -2 is vectors[-2 - i].
    )
    vectors: Floats  # float32 [new items, width]: inputs made from content. The width may be 0.

    @property
    def placed(self) -> Bools:
        return np.asarray(self.sids[:, 0] >= 0)

    def take(self, rows: Ints) -> Self:
        """The placement of `rows`, holding only the vectors that they use."""
        inputs = self.inputs[rows]
        new = inputs <= -2
        vectors = self.vectors[-2 - inputs[new]]
        inputs[new] = -2 - np.arange(len(vectors))
        return type(self)(self.sids[rows], inputs, vectors)

    def extend(self, other: Self) -> Self:
        shifted = np.where(other.inputs <= -2, other.inputs - len(self.vectors), other.inputs)
        return type(self)(
            np.concatenate([self.sids, other.sids]),
            np.concatenate([self.inputs, shifted]),
            np.concatenate([self.vectors, other.vectors]),
        )


class Model(ABC):
    """A retriever, loaded on one device. It never changes, so versions of the catalog share it."""

    ids: pa.Array  # The items that it was made for.
    vocab_sizes: tuple[int, ...]  # Codes per SID level: level d holds codes in [0, vocab_sizes[d]).
    window: int  # How many of a history's newest items it reads.
    sid_map: str  # A digest of what the codes mean. Models that share it can share SIDs.

    @abstractmethod
    def place(self, items: pa.Table, taken: Ints | None = None, given: Ints | None = None) -> Placement:
        """Place `items`: a table with a text column `id` and any attributes.

        An item that the model knows keeps its SID. Another takes its row of `given` [items, depth]
        unless that is all -1, or else a SID from its content that avoids the model's own and those in
        `taken` while tie-breaking codes last. Failing that, it is unplaced.
        """

    @abstractmethod
    def encode(self, placement: Placement, histories: Sequence[Ints], exact: Sequence[bool]) -> Decoder:
        """Read histories, each int64 rows of `placement`: oldest first, all placed, at most `window`.

        An empty history gets the model's prior. Where `exact` is set, scores have no tolerance.
        """

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write a model folder, whole or not at all."""
