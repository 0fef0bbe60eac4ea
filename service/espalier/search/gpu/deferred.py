"""How a model gets into a CUDA graph: it hands over its inputs, and leaves the reading to the search."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch
from torch import Tensor

from espalier.arrays import Ints
from espalier.search.decoder import Decoder

Encoder: TypeAlias = Callable[[Tensor], Decoder]
"""From int64 [histories, length] on a device to their decoder.

Neither it nor that decoder may read a tensor back, or use one that dies before the encoder does.
Graphs are kept per encoder, so a model passes the same object every time.
"""


class DeferredDecoder(Decoder):
    """Histories that are not read yet. A graph reads them itself; any other caller gets them read once."""

    def __init__(self, encoder: Encoder, inputs: Ints, *, normalized: bool) -> None:
        self.encoder, self.inputs, self.normalized = encoder, inputs, normalized
        self._decoder: Decoder | None = None

    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterable[Tensor]:
        if self._decoder is None:
            self._decoder = self.encoder(torch.tensor(self.inputs, dtype=torch.int64, device=owners.device))
        return self._decoder.logits(owners, codes, levels)
