"""What the fused kernel must get right on a version's own trie before it serves that version."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from espalier.index.bitmap import Bitmap
from espalier.search.beam import Found, Kernel, Pass
from espalier.search.constraints import pack
from espalier.search.decoder import Decoder
from espalier.search.gpu.bucketed import BucketedEncoder
from espalier.search.gpu.deferred import DeferredDecoder
from espalier.search.query import Query

_OWNERS = 2
_WIDTH = 16
_ROUNDING = 1e-3
_MODEL_ROUNDING = 0.1  # A model in half precision rounds differently in batches of different shapes.


class Mismatch(Exception):
    pass


def check_step(fused: Kernel, plain: Kernel, normalized: bool) -> None:
    """Both kernels must keep the same beams, under made-up logits that are the same for both to the bit.

    Of two equal prefixes each may keep a different one. So every kind of query is asked for two owners,
    and one query may differ: a tie affects one of the two, and a fault affects both.
    """
    trie, decoder = plain.trie, _Noise(plain.trie.vocab_sizes, normalized)
    mask, gainers, losers = (_pattern(trie.size, share) for share in (0.3, 0.05, 0.9))
    queries = [Query(owner=owner) for owner in range(_OWNERS)]
    best = _run(plain, decoder, queries).items.tolist()
    for owner in range(_OWNERS):
        queries.append(Query(owner=owner, mask=mask, exclude=best, bonuses=[(gainers, 2.0), (losers, -1.0)]))
        queries.append(Query(owner=owner, candidates=_spread(trie.size, 4 * _WIDTH), exclude=best[::2]))
    differing = _differing(_run(fused, decoder, queries), _run(plain, decoder, queries), _ROUNDING)
    if differing > 1:
        raise Mismatch(f"{differing} of {len(queries)} searches found other items or scores")


def check_model(fused: Kernel, plain: Kernel, decoder: DeferredDecoder) -> None:
    """Both must give the same scores with the real model. Every candidate fits, so ties do not matter."""
    queries = [Query(owner=owner, candidates=_spread(plain.trie.size, _WIDTH)) for owner in range(_OWNERS)]
    rounding = decoder.encoder.rounding if isinstance(decoder.encoder, BucketedEncoder) else _MODEL_ROUNDING
    if _differing(_run(fused, decoder, queries), _run(plain, decoder, queries), rounding):
        raise Mismatch("a graph gave other scores than the model does")


class _Noise(Decoder):
    """Logits from a hash of the owner, the prefix and the code. The highest lie far apart."""

    def __init__(self, vocab_sizes: Sequence[int], normalized: bool) -> None:
        self._vocab_sizes, self.normalized = vocab_sizes, normalized

    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterator[Tensor]:
        for level in levels:
            digest = _mix(owners + 1)
            for code in codes[:, :level].unbind(1):
                digest = _mix(digest + code + 1)
            digest = _mix(digest[:, None] + torch.arange(self._vocab_sizes[level], device=owners.device))
            # A float's bits are nearly its logarithm, and unlike log() they are the same on any hardware.
            yield (digest + 1).float().view(torch.int32).sub(127 << 23).float() / -(1 << 23)


def _mix(numbers: Tensor) -> Tensor:
    for _ in range(2):
        numbers = (numbers ^ numbers >> 15) * 0x2C1B3C6D & 0x7FFFFFFF
    return numbers


def _pattern(size: int, share: float) -> Bitmap:
    return Bitmap(np.resize(np.random.default_rng(0).random(10_007) < share, size))


def _spread(size: int, count: int) -> list[int]:
    """Items from the first to the last."""
    return [place * (size - 1) // (count - 1) for place in range(count)]


def _run(kernel: Kernel, decoder: Decoder, queries: Sequence[Query]) -> Found:
    reach = Pass(np.full(len(queries), _WIDTH), np.full(len(queries), -np.inf, np.float32))
    return kernel.run(decoder, queries, pack(queries, kernel.trie.size), reach)


def _differing(ours: Found, theirs: Found, tolerance: float) -> int:
    differing = 0
    for query in range(len(ours.pruned)):
        (items, numbers), (other_items, other_numbers) = _in_order(ours, query), _in_order(theirs, query)
        differing += items != other_items or not np.allclose(numbers, other_numbers, 0, tolerance)
    return differing


def _in_order(found: Found, query: int) -> tuple[list[int], list[float]]:
    start, end = found.offsets[query : query + 2]
    rows = start + found.items[start:end].argsort()
    return found.items[rows].tolist(), [*found.scores[rows], *found.bounds[rows], found.pruned[query]]
