"""All that a request reads: a model, an index of the catalog, and the masks of its filters."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np

from espalier.catalog.masks import MaskCache
from espalier.engine.index import Index
from espalier.errors import Damaged
from espalier.models.base import Model
from espalier.search.beam import Kernel
from espalier.search.cpu import CpuKernel
from espalier.search.decoder import Decoder
from espalier.search.gpu.device import TURN
from espalier.search.gpu.loading import load_kernel
from espalier.search.proof import beam_search
from espalier.search.query import Query

MASK_BYTES = 256 << 20


class Snapshot:
    """Only the engine's thread may change `items` and `feed_position`, and only between batches."""

    def __init__(
        self,
        model: Model,
        index: Index,
        *,
        version: int = 0,
        feed_position: str = "",
        device: str = "cpu",
        mask_bytes: int = MASK_BYTES,
        eager: bool = False,  # On a GPU, capture no graphs.
    ) -> None:
        if index.trie.vocab_sizes != tuple(model.vocab_sizes):
            raise Damaged(
                f"the index has vocabularies {index.trie.vocab_sizes} and the model {model.vocab_sizes}: "
                "they come from different SID maps"
            )
        self.model, self.index, self.device = model, index, device
        self.trie, self.items, self.placement = index.trie, index.items, index.placement
        self.version, self.feed_position = version, feed_position
        self.masks = MaskCache(self.items, self.trie.size, mask_bytes)
        self.kernel: Kernel = (
            CpuKernel(self.trie)
            if device == "cpu"
            else load_kernel(self.trie, device, self._sample, mask_bytes, eager)
        )

    @property
    def turn(self) -> AbstractContextManager[object]:
        """Held while the model or the kernel runs, so that no other thread captures a CUDA graph."""
        return nullcontext() if self.device == "cpu" else TURN

    @property
    def nbytes(self) -> int:
        arrays = (self.placement.sids, self.placement.inputs, self.placement.vectors, self.index.id_rank)
        return self.trie.nbytes + self.items.nbytes + self.masks.nbytes + sum(a.nbytes for a in arrays)

    def placed(self, row: int) -> bool:
        """Whether the item has a SID here. A deleted one keeps it, and so still counts as history."""
        return row < self.trie.size or (row < len(self.placement.sids) and self.placement.sids[row, 0] >= 0)

    def state(self, row: int) -> str:
        if self.items.deleted[row]:
            return "deleted"
        if row < self.trie.size:
            return "indexed"
        return "pending" if row >= len(self.placement.sids) or self.placed(row) else "unplaced"

    def warm_up(self) -> None:
        """Compile every kernel for these arrays, so that no request waits for it."""
        rows = np.arange(min(2, self.trie.size))
        self.items.values(self.items.rows(self.items.ids(rows)), list(self.items.schema))
        available = self.masks.get(None)
        available.without(available).assign(rows, rows >= 0)
        queries = [Query(k=2, beam=2, mask=available), Query(k=2, beam=2, owner=1)]
        beam_search(self.kernel, self._sample(), queries, self.index.id_rank)

    def _sample(self) -> Decoder:
        """Two histories: a short one and an empty one."""
        rows = np.arange(min(2, self.trie.size, self.model.window))
        return self.model.encode(self.placement, [rows, rows[:0]], [False, False])
