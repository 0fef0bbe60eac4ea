from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

from espalier.index.build import build_trie
from espalier.search.constraints import pack
from espalier.search.cpu import CpuKernel
from espalier.search.proof import beam_search
from espalier.search.query import Query
from espalier.search.scan import scan
from espalier.search.softmax import log_sum_exp
from espalier.search.tensor import TensorKernel
from tests.search.behaviour import Behaviour, bitmap, cases
from tests.support.tables import TableDecoder


class TestCpuKernel(Behaviour):
    examples = 400

    def kernel(self, trie):
        return CpuKernel(trie)


class TestTensorKernel(Behaviour):
    def kernel(self, trie):
        return TensorKernel(trie)


@pytest.mark.parametrize("dense_bytes", [0, 1 << 20])
def test_kernels_keep_the_same_beams(dense_bytes):
    random = np.random.default_rng(0)
    trie, _ = build_trie(random.integers(0, 200, (50_000, 5)), 200, dense_bytes=dense_bytes)
    assert bool(len(trie.levels[1].dense)) == bool(dense_bytes)
    mask = bitmap(random.choice(trie.size, 900), trie.size)
    queries = [Query(k=30, beam=30), Query(k=20, beam=45, mask=mask), Query(bonuses=[(mask, 2.0)])]
    decoder = TableDecoder.random(5, 200)
    fused, plain = (beam_search(kernel(trie), decoder, queries) for kernel in (CpuKernel, TensorKernel))
    assert [(one.items, one.proven) for one in fused] == [(one.items, one.proven) for one in plain]


def test_a_later_pass_opens_only_what_is_not_beaten():
    sids = np.random.default_rng(0).integers(0, 64, (20_000, 3))
    decoder = TableDecoder.random(3, 64, spread=3.0)
    kernel = CpuKernel(build_trie(sids, 64)[0])
    (plain,) = beam_search(kernel, decoder, [Query(k=16, beam=16)])
    decoder.calls.clear()
    (sought,) = beam_search(kernel, decoder, [Query(k=16)])
    assert (plain.certified, sought.certified) == (False, True)
    assert len(decoder.calls) == 6
    assert 16 < decoder.calls[-1][0] < decoder.proof_width


@pytest.mark.parametrize("width", [1, 7, 256, 2051])
@pytest.mark.parametrize("spread", [0.01, 3, 40, 1e4])
def test_log_sum_exp(width, spread):
    logits = np.random.default_rng(0).normal(5, spread, (20, width)).astype(np.float32)
    expected = np.logaddexp.reduce(logits.astype(np.float64), axis=1)
    assert [log_sum_exp(logits, row) for row in range(20)] == pytest.approx(expected, rel=1e-6, abs=4e-6)


@settings(max_examples=150)
@given(cases())
def test_a_scan_gives_the_page_that_an_exact_beam_does(case):
    sids, vocab_size, _, decoder, queries = case
    trie, order = build_trie(sids, vocab_size)
    queries, ties = [replace(query, beam=None, exact=True) for query in queries], np.arange(trie.size)[::-1]
    beams = beam_search(CpuKernel(trie), decoder, queries, ties.astype(np.int32))
    for scanned, beam in zip(scan(decoder, sids[order], queries, ties, "cpu"), beams, strict=True):
        assert (scanned.items, scanned.certified) == (beam.items, True)
        assert scanned.scores == pytest.approx(beam.scores, abs=1e-4)


@pytest.mark.parametrize("count", [0, 1, 10, 40, 3000])
def test_listed_items_are_packed_ascending_and_once_each(count):
    random = np.random.default_rng(count)
    exclude, mask = random.integers(-5, 1005, count).tolist(), bitmap(random.choice(1000, 700), 1000)
    packed = pack([Query(exclude=exclude), Query(mask=mask, exclude=exclude)], 1000)
    within = sorted(set(exclude) & set(range(1000)))
    assert packed.listed.tolist() == within + [item for item in within if item in mask]
    assert packed.offsets[1] == len(within)
