"""One CUDA graph per bucket, each holding the model's reading of the histories and a whole pass."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Ints
from espalier.index.trie import Trie
from espalier.search.beam import decode
from espalier.search.gpu.bucketed import BucketedEncoder
from espalier.search.gpu.deferred import DeferredDecoder, Encoder
from espalier.search.gpu.device import Device, Launch
from espalier.search.gpu.staging import Staging, inputs_at
from espalier.search.gpu.step import FusedBeams

_SPARE_WORDS = 1 << 20  # Room in one launch for exclusions, candidates and rules.
_MOST_ROWS = 1 << 14  # In one launch. A model's working memory grows with them.
_MOST_LOGITS = 1 << 25


class Bucket(NamedTuple):
    queries: int
    width: int


BUCKETS = tuple(Bucket(1 << power, width) for power in range(9) for width in (16, 32, 64, 128, 256))


def most_queries(trie: Trie, width: int) -> int:
    """How many queries of this width one launch takes: a power of two, so that they fill a bucket."""
    rows = min(_MOST_ROWS, _MOST_LOGITS // max(trie.vocab_sizes))
    return min(BUCKETS[-1].queries, 1 << max(0, (rows // width).bit_length() - 1))


class GraphRunner:
    """Serves every trie with the same vocabularies and number of branching levels, whatever its size."""

    def __init__(
        self, trie: Trie, decoder: DeferredDecoder, device: Device, buckets: Iterable[Bucket]
    ) -> None:
        self._encoder = decoder.encoder  # Also keeps alive the weights whose addresses the graphs hold.
        samples = _samples(decoder)
        buckets = sorted(one for one in buckets if one.queries <= most_queries(trie, one.width))
        self._buckets = {  # By the length of the inputs.
            length: [one for one in buckets if _suits(self._encoder, one, length)] for length in samples
        }
        shapes = [(bucket, length) for length, own in self._buckets.items() for bucket in own]
        words = (inputs_at(len(trie.levels), one.queries) + one.queries * length for one, length in shapes)
        self._staging = Staging(device, max(words, default=0) + _SPARE_WORDS)
        self._turn = device.turn
        self._recorder = device.recorder()
        self._graphs: dict[tuple[Bucket, int], Launch] = {}

        # The largest goes first, so that the others fit in the memory that it leaves behind.
        for bucket, length in sorted(shapes, key=lambda one: (-one[0].queries * one[0].width, -one[1])):
            idle = np.zeros(inputs_at(len(trie.levels), bucket.queries), np.int64)  # Queries of width 0.
            work = partial(read_and_search, trie, self._encoder, self._staging.words, bucket, length)
            with self._staging.sent([idle, np.tile(samples[length], bucket.queries)]):
                self._graphs[bucket, length] = self._recorder.capture(work)

    def bucket_for(self, decoder: DeferredDecoder, need: Bucket) -> Bucket | None:
        """The smallest that holds `need`, if these graphs read as `decoder` does."""
        buckets = self._buckets.get(decoder.inputs.shape[1], ()) if decoder.encoder is self._encoder else ()
        return next((one for one in buckets if one.queries >= need.queries and one.width >= need.width), None)

    def fits(self, pieces: Sequence[Ints]) -> bool:
        return sum(map(len, pieces)) <= len(self._staging.words)

    def run(self, bucket: Bucket, length: int, pieces: Sequence[Ints]) -> Tensor:
        with self._turn:  # A version that is being checked shares these graphs with the one that serves.
            return self._staging.exchange(pieces, self._graphs[bucket, length])


def _samples(decoder: DeferredDecoder) -> dict[int, Ints]:
    """A valid row of inputs, for each length that they may have."""
    if isinstance(decoder.encoder, BucketedEncoder):
        return {length: np.zeros(length, np.int64) for length in decoder.encoder.lengths}
    return {decoder.inputs.shape[1]: decoder.inputs[0]}


def _suits(encoder: Encoder, bucket: Bucket, length: int) -> bool:
    return not isinstance(encoder, BucketedEncoder) or encoder.suits(*bucket, length)


def read_and_search(trie: Trie, encoder: Encoder, staged: Tensor, bucket: Bucket, length: int) -> Tensor:
    """What one graph holds."""
    inputs = staged[inputs_at(len(trie.levels), bucket.queries) :]
    decoder = encoder(inputs[: bucket.queries * length].view(bucket.queries, length))
    owners = torch.arange(bucket.queries, device=staged.device)
    beams = FusedBeams(trie, staged, owners, bucket.width, decoder.normalized)
    decode(trie, decoder, beams)
    return beams.answer


_IN_USE: WeakValueDictionary[object, GraphRunner] = WeakValueDictionary()


def runner_for(trie: Trie, decoder: DeferredDecoder, device: Device) -> GraphRunner:
    """The graphs of a version that is still alive, if they fit this one, or else new ones."""
    key = decoder.encoder, tuple(_samples(decoder)), trie.vocab_sizes, len(trie.levels), device
    runner = _IN_USE[key] = _IN_USE.get(key) or GraphRunner(trie, decoder, device, BUCKETS)
    return runner
