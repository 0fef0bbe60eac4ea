"""Narrowed passes must give the pages of full ones, in fewer rows. Any kernel shows that."""

import numpy as np
import pytest
from hypothesis import given, settings

from espalier.index.build import build_trie
from espalier.search import narrowing
from espalier.search.cpu import CpuKernel
from espalier.search.narrowing import Narrowing
from espalier.search.proof import beam_search
from espalier.search.query import Query
from tests.search.behaviour import bitmap, cases
from tests.support.tables import TableDecoder


class Noting(CpuKernel):
    def run(self, decoder, queries, constraints, reach):
        self.widths.append(reach.widths.tolist())
        return super().run(decoder, queries, constraints, reach)


def widths_of(trie, decoder, queries):
    """Of each narrowed pass, once the pages are seen to be the same."""
    kernel = Noting(trie)
    kernel.widths = []
    assert beam_search(Narrowing(kernel), decoder, queries) == beam_search(CpuKernel(trie), decoder, queries)
    return np.array(kernel.widths)


@pytest.fixture(scope="module")
def shop():
    """Groups of eight items, which share their group's probability unevenly."""
    table = np.random.default_rng(0).normal(0, 1.2, (24, 2, 61, 250))
    table[:, 1, :, 8:] = -30
    return build_trie(np.argwhere(np.ones((250, 8))), 250)[0], TableDecoder(table)


@settings(max_examples=60)
@given(cases())
def test_the_pages_are_the_same(case):
    sids, vocab_size, _, decoder, queries = case
    widths_of(build_trie(sids, vocab_size)[0], decoder, queries)


def test_a_default_search_takes_fewer_rows(shop):
    _, *later = widths_of(*shop, [Query(owner=owner) for owner in range(24)])
    assert 0 < np.sum(later) < 0.6 * 256 * np.count_nonzero(later[0])


def test_a_pass_is_no_wider_than_the_eligible_items(shop):
    few = range(0, 2000, 40)
    queries = [Query(mask=bitmap(few, 2000)), Query(candidates=few[:30])]
    assert widths_of(*shop, queries).tolist() == [[16, 16], [64, 32]]


def test_only_the_queries_that_were_guessed_too_low_get_a_full_pass(shop, monkeypatch):
    monkeypatch.setattr(narrowing, "_MARGIN", 1e-9)
    _, guessed, full = widths_of(*shop, [Query(owner=owner) for owner in range(24)])
    assert (set(guessed) - {0}, set(full)) == ({32}, {0, 256})
    assert np.count_nonzero(full) < np.count_nonzero(guessed)
