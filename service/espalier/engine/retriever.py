"""One model ready to answer: its index, its masks, and the kernel that searches its trie."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from espalier.catalog.filters.tree import Filter
from espalier.catalog.masks import MaskCache
from espalier.engine.index import Index
from espalier.index.bitmap import Bitmap
from espalier.models.base import Context
from espalier.search.beam import Kernel
from espalier.search.cpu import CpuKernel
from espalier.search.decoder import Decoder
from espalier.search.gpu.loading import load_kernel
from espalier.search.proof import beam_search
from espalier.search.query import Query, Result


@dataclass(frozen=True)
class Runtime:
    """Where retrievers run, and with how much memory for masks."""

    device: str = "cpu"
    mask_bytes: int = 256 << 20
    eager: bool = False  # On a GPU, capture no graphs.


class Retriever:
    def __init__(self, index: Index, masks: MaskCache, runtime: Runtime) -> None:
        self.index, self.model, self.order = index, index.model, index.order
        self._masks, self._runtime = masks, runtime

    @cached_property
    def kernel(self) -> Kernel:
        """Made at first use, since a builder's snapshot answers nothing."""
        runtime = self._runtime
        if runtime.device == "cpu":
            return CpuKernel(self.index.trie)
        return load_kernel(self.index.trie, runtime.device, self._sample, runtime.mask_bytes, runtime.eager)

    def mask(self, filter: Filter | None) -> Bitmap:
        """The eligible products, in this trie's order."""
        return self._masks.get(filter).bitmaps[self.order]

    def encode(self, contexts: Sequence[Context]) -> Decoder:
        return self.model.encode(self.index.placement, contexts)

    def search(self, decoder: Decoder, queries: Sequence[Query]) -> list[Result]:
        return beam_search(self.kernel, decoder, queries, self.index.id_rank)

    def warm_up(self) -> None:
        """Compile every kernel for these arrays, so that no request waits for it."""
        available, positions = self.mask(None), np.arange(min(2, self.order.size))
        self.index.are_placed(positions)
        available.without(available).assign(positions, positions >= 0)
        self.search(self._sample(), [Query(k=2, beam=2, mask=available), Query(k=2, beam=2, owner=1)])

    def _sample(self) -> Decoder:
        """Two histories: a short one and an empty one."""
        rows = self.order.rows(np.arange(min(2, self.order.size, self.model.window)))
        return self.encode([Context(rows), Context(rows[:0])])
