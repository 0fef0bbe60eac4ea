"""The Triton step, against the behaviour that all kernels share and against the torch kernel."""

from collections import Counter

import numpy as np
import pytest

from espalier.index.build import build_trie
from espalier.search.gpu import step
from espalier.search.gpu.device import device_named
from espalier.search.gpu.kernel import FusedKernel
from espalier.search.proof import beam_search
from espalier.search.query import Query
from espalier.search.tensor import TensorKernel
from tests.gpu.shops import DEVICE
from tests.search.behaviour import Behaviour, bitmap
from tests.support.tables import TableDecoder


def fused(trie):
    return FusedKernel(TensorKernel(trie, DEVICE), device_named(DEVICE), None, Counter())


class TestFusedKernel(Behaviour):
    examples = 400 if DEVICE == "cuda" else 15

    def kernel(self, trie):
        return fused(trie)


@pytest.mark.parametrize(
    ("vocab_size", "items", "beam", "programs"),
    [
        pytest.param(2500, 30_000, 3, 1024, id="rows longer than a tile"),
        pytest.param(40_000, 300, 2, 1024, id="codes of four bytes"),
        pytest.param(256, 30_000, 20, 1, id="one program with many tiles"),
        pytest.param(80, 20_000, 2100, 1024, id="a beam longer than a tile"),
    ],
)
def test_it_keeps_the_torch_kernels_beams(vocab_size, items, beam, programs, monkeypatch):
    monkeypatch.setattr(step, "_PROGRAMS", programs)
    random = np.random.default_rng(0)
    trie, _ = build_trie(random.integers(0, vocab_size, (items, 2)), vocab_size)
    mask, boosted = (bitmap(random.choice(items, count), items) for count in (2 * items, items // 9))
    query = Query(beam, mask=mask, exclude=range(0, items, 7), bonuses=[(boosted, 1.5)], beam=beam)
    decoder = TableDecoder.random(2, vocab_size)
    (ours,), (theirs,) = (beam_search(make(trie), decoder, [query]) for make in (fused, TensorKernel))
    assert dict(zip(ours.items, ours.scores, strict=True)) == pytest.approx(
        dict(zip(theirs.items, theirs.scores, strict=True)), abs=1e-4
    )
    assert ours.proven == theirs.proven
