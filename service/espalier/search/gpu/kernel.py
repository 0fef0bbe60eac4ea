"""The kernel that serves on GPUs. It stages a pass, and replays a graph or launches the steps itself."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Ints
from espalier.index.bitmap import Bitmap
from espalier.search.beam import Found, Kernel, Pass, decode
from espalier.search.constraints import Constraints
from espalier.search.decoder import Decoder
from espalier.search.gpu.bitmaps import BitmapCopy
from espalier.search.gpu.deferred import DeferredDecoder
from espalier.search.gpu.device import Device
from espalier.search.gpu.graphs import BUCKETS, Bucket, GraphRunner, most_queries
from espalier.search.gpu.staging import Staging, pack_levels, pack_queries
from espalier.search.gpu.step import FusedBeams, split_answer, staged_owners
from espalier.search.query import Query
from espalier.search.tensor import TensorKernel


class FusedKernel(Kernel):
    def __init__(
        self, plain: TensorKernel, device: Device, graphs: GraphRunner | None, counts: Counter[str]
    ) -> None:
        """Reads the copy of the trie that `plain` has made on the device."""
        super().__init__(plain.trie)
        self.graphs, self._counts = graphs, counts
        self._device, self._staging = device, Staging(device)
        self._arrays = plain.levels, plain.tails  # Kernels reach these by address, so they must stay alive.
        self._levels = pack_levels(*self._arrays)
        self._bitmaps: WeakKeyDictionary[Bitmap, tuple[Tensor, BitmapCopy]] = WeakKeyDictionary()

    def run(self, decoder: Decoder, queries: Sequence[Query], constraints: Constraints, reach: Pass) -> Found:
        counts = np.zeros(len(queries), np.int64)
        pruned = np.full(len(queries), -np.inf, np.float32)
        reach = reach._replace(widths=np.minimum(reach.widths, self.trie.size))  # No level has more nodes.
        parts, groups = [], list(self._groups(reach.widths))
        for group in groups:
            with self._device.current():
                bucket, answer = self._launch(decoder, group, queries, constraints, reach)
            reached, best_pruned, *columns = (field.numpy() for field in split_answer(answer, *bucket))
            counts[group], pruned[group] = reached[: len(group)], best_pruned[: len(group)]
            kept = (np.arange(bucket.width) < reached[:, None]).ravel()
            parts.append([column[kept] for column in columns])
        items, scores, bounds = parts[0]
        if len(parts) > 1:
            numbers = np.concatenate(groups)
            order = numbers.repeat(counts[numbers]).argsort(kind="stable")
            items, scores, bounds = (np.concatenate(each)[order] for each in zip(*parts, strict=True))
        return Found(np.append(0, counts.cumsum()), items.astype(np.int64), scores, bounds, pruned)

    def _groups(self, widths: Ints) -> Iterator[Ints]:
        """Queries of like width, since all in a launch are padded to its widest."""
        powers = np.where(widths > 0, np.frexp(np.maximum(widths, BUCKETS[0].width) - 1)[1], 0)
        for power in sorted(set(powers.tolist()) - {0}):
            members = np.flatnonzero(powers == power)
            most = most_queries(self.trie, 1 << power)
            yield from (members[start : start + most] for start in range(0, len(members), most))

    def _launch(
        self, decoder: Decoder, group: Ints, queries: Sequence[Query], constraints: Constraints, reach: Pass
    ) -> tuple[Bucket, Tensor]:
        pack = partial(pack_queries, group, queries, constraints, reach, self._address_of)
        need, graphs = Bucket(len(group), int(reach.widths[group].max())), self.graphs
        if graphs and isinstance(decoder, DeferredDecoder) and (bucket := graphs.bucket_for(decoder, need)):
            inputs, owners = decoder.inputs, np.resize(constraints.owners[group], bucket.queries)
            if not np.array_equal(owners, np.arange(len(inputs))):  # A full batch needs no copy.
                inputs = inputs.take(owners, 0)
            if graphs.fits(pieces := [self._levels, *pack(inputs)]):
                self._counts["graph_replays"] += 1
                return bucket, graphs.run(bucket, inputs.shape[1], pieces)

        self._counts["graph_misses"] += 1
        pieces = [self._levels, *pack(np.empty((len(group), 0), np.int64))]
        return need, self._staging.exchange(pieces, partial(self._search, decoder, need))

    def _search(self, decoder: Decoder, need: Bucket) -> Tensor:
        staged = self._staging.words
        owners = staged_owners(self.trie, staged, need.queries)
        beams = FusedBeams(self.trie, staged, owners, need.width, decoder.normalized)
        decode(self.trie, decoder, beams)
        return beams.answer

    def _address_of(self, bitmap: Bitmap) -> int:
        """Where its copy is, once that is current. The copy goes when the bitmap does."""
        if bitmap not in self._bitmaps:
            words = torch.empty(len(bitmap.words), dtype=torch.int64, device=self._device.name)
            self._bitmaps[bitmap] = words, BitmapCopy(self._device)
        words, copy = self._bitmaps[bitmap]
        copy.refresh(words, bitmap)
        return words.data_ptr()
