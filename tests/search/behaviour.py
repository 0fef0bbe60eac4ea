"""What every kernel must do. A test class inherits `Behaviour` and says how to make its kernel."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espalier.errors import InvalidInput
from espalier.index.bitmap import Bitmap
from espalier.index.build import build_trie
from espalier.search.proof import beam_search
from espalier.search.query import Query
from tests.support.tables import TableDecoder, eligible, rank_of, reference

A, B, C, D, E, F = 1, 2, 3, 4, 0, 5  # Positions in SID order.
LETTERS = [(0, 0, 0), (1, 2, 3), (1, 2, 4), (5, 6, 7), (5, 6, 7), (9, 1, 1)]


def letters_model():
    """Ranks A > B > C = D > E > F."""
    table = np.zeros((1, 3, 1, 10))
    table[0, 0, 0, [1, 5, 0, 9]] = 9, 6, 4, 2
    table[0, 2, 0, 3] = 1
    return TableDecoder(table)


def bitmap(members, size):
    return Bitmap(np.isin(np.arange(size), members))


@st.composite
def cases(draw):
    """A skewed catalog with collisions and short SIDs, and a batch of unlike queries."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    depth, vocab_size = draw(st.integers(1, 5)), draw(st.sampled_from([2, 5, 16, 130]))
    size = draw(st.sampled_from([1, 7, 64, 300]))
    sids = (vocab_size * random.random((size, depth)) ** draw(st.sampled_from([1, 3]))).astype(int)
    if draw(st.booleans()):
        sids[np.arange(depth) >= random.integers(1, depth + 1, (size, 1))] = -1

    def some(share):
        return np.flatnonzero(random.random(size) < share).tolist()

    def query():
        return Query(
            k=draw(st.sampled_from([1, 3, 10, 40])),
            owner=draw(st.integers(0, 1)),
            mask=draw(st.sampled_from([None, *(bitmap(some(share), size) for share in (0.03, 0.5))])),
            exclude=some(draw(st.sampled_from([0, 0.1, 0.9]))),
            candidates=draw(st.sampled_from([None, None, some(0.05), some(0.6)])),
            bonuses=[
                (bitmap(some(share), size), bonus)
                for share, bonus in draw(st.sampled_from([[], [], [(0.05, 4.0)], [(0.8, -3.0), (0.2, 1.5)]]))
            ],
            **draw(st.sampled_from([{}, {"exact": True}, {"beam": 1}, {"beam": 12}])),
        )

    queries = [query() for _ in range(draw(st.integers(1, 4)))]
    decoder = TableDecoder.random(depth, vocab_size + draw(st.sampled_from([0, 3])), 2, random.integers(99))
    return sids, vocab_size, draw(st.sampled_from([0, 1 << 20])), decoder, queries


class Behaviour:
    examples = 150

    def kernel(self, trie):
        raise NotImplementedError

    def run(self, sids, vocab_size, decoder, *queries):
        return beam_search(self.kernel(build_trie(sids, vocab_size)[0]), decoder, queries)

    def letters(self, decoder=None, **query):
        return self.run(LETTERS, 10, decoder or letters_model(), Query(**query))[0]

    def test_keeps_the_promises(self):
        @settings(max_examples=self.examples)
        @given(cases())
        def check(case):
            sids, vocab_size, dense_bytes, decoder, queries = case
            trie, order = build_trie(sids, vocab_size, dense_bytes=dense_bytes)
            kernel = self.kernel(trie)
            results = beam_search(kernel, decoder, queries)
            for query, result in zip(queries, results, strict=True):
                scores, allowed = decoder.score(sids[order], query.owner), eligible(query, len(sids))
                assert set(result.items) <= set(allowed)
                assert len(set(result.items)) == len(result.items) == min(query.k, len(allowed))
                assert result.scores == pytest.approx(scores[result.items], abs=1e-4)
                ranks = [rank_of(query, scores, item) for item in result.items]
                best = [rank_of(query, scores, item) for item in reference(query, scores)]
                assert ranks == pytest.approx(sorted(ranks, reverse=True), abs=1e-4)
                assert ranks[: result.proven] == pytest.approx(best[: result.proven], abs=1e-4)
                assert result.certified or not query.exact
            (alone,) = beam_search(kernel, decoder, queries[:1])
            assert alone.scores == pytest.approx(results[0].scores, abs=1e-5)
            assert alone.certified == results[0].certified

        check()

    def test_a_page_longer_than_the_catalog_holds_each_item_once(self):
        result = self.letters(k=10)
        assert result.items == [A, B, C, D, E, F]
        assert result.scores == pytest.approx(letters_model().score(LETTERS)[result.items], abs=1e-5)
        assert result.certified

    def test_an_empty_catalog_gives_an_empty_answer(self):
        (result,) = self.run(np.empty((0, 3), int), 10, letters_model(), Query())
        assert (result.items, result.certified) == ([], True)

    @pytest.mark.parametrize("bad", [math.nan, -math.inf, math.inf])
    def test_a_broken_model_still_fills_the_page_without_proof(self, bad):
        result = self.letters(TableDecoder(np.full((1, 3, 1, 10), bad)), k=3, exclude=[E])
        assert len(set(result.items) - {E}) == 3
        assert (result.scores, result.certified) == ([None] * 3, False)

    def test_impossible_items_come_last(self):
        decoder = letters_model()
        decoder.table[0, 0, 0, [0, 1]] = -math.inf
        result = self.letters(decoder, k=5)
        assert result.items[:3] == [C, D, F]
        assert (result.scores[3:], result.proven) == ([None, None], 3)

    def test_a_favoured_branch_with_nothing_left_takes_no_beam(self):
        assert self.letters(k=4, beam=4, mask=bitmap([C, D, E, F], 6)).items == [C, D, E, F]

    def test_items_that_share_a_sid_are_allowed_one_by_one(self):
        assert self.letters(k=1, beam=1, mask=bitmap([D, E, F], 6)).items == [D]
        assert self.letters(k=1, beam=1, exclude=[A, B, C]).items == [D]

    def test_a_tie_is_not_a_proof_until_it_is_opened(self):
        plain, sought = self.letters(k=3, beam=3), self.letters(k=3)
        assert (plain.items, plain.certified) == ([A, B, C], False)
        assert (sought.items, sought.certified) == ([A, B, C], True)

    def test_tie_ranks_order_equal_items(self):
        kernel = self.kernel(build_trie(LETTERS, 10)[0])
        (result,) = beam_search(
            kernel, letters_model(), [Query(k=3)], np.arange(6, dtype=np.int32)[::-1].copy()
        )
        assert result.items == [A, B, D]

    def test_candidates(self):
        assert self.letters(candidates=[F]).items == [F]
        assert self.letters(candidates=[]).items == []
        assert self.letters(candidates=[F, F, A, 99, -1], exclude=[A]).items == [F]

    def test_constraints_stay_with_their_query(self):
        first, second = self.run(LETTERS, 10, letters_model(), Query(k=2, exclude=[A]), Query(k=2))
        assert (first.items, second.items) == ([B, C], [A, B])

    def test_a_changed_mask_is_seen(self):
        kernel, mask = self.kernel(build_trie(LETTERS, 10)[0]), bitmap([A, B], 6)
        assert beam_search(kernel, letters_model(), [Query(k=1, mask=mask)])[0].items == [A]
        mask.assign(np.array([A]), np.array([False]))
        assert beam_search(kernel, letters_model(), [Query(k=1, mask=mask)])[0].items == [B]

    def test_a_bonus_finds_an_item_outside_the_beam(self):
        result = self.letters(k=1, beam=1, bonuses=[(bitmap([F], 6), 20.0)])
        assert result.items == [F]
        assert result.scores == pytest.approx(letters_model().score(LETTERS)[[F]], abs=1e-5)

    def test_only_the_ten_worst_are_eligible(self):
        sids = np.unique(np.random.default_rng(0).integers(0, 32, (10_000, 4)), axis=0)
        decoder = TableDecoder.random(4, 32)
        worst = np.argsort(decoder.score(sids))[:10]
        (result,) = self.run(sids, 32, decoder, Query(k=10, beam=10, mask=bitmap(worst, len(sids))))
        assert (result.items, result.certified) == (worst[::-1].tolist(), True)

    def test_k_may_exceed_the_vocabulary(self):
        sids = np.random.default_rng(0).integers(0, 16, (1000, 3))
        (result,) = self.run(sids, 16, TableDecoder.random(3, 16), Query(k=300, beam=1))
        assert len(set(result.items)) == 300

    def test_short_and_long_sids_mix(self):
        sids = [(0, 1, 2, -1), (0, 1, 2, 0), (0, 1, 2, 3), (1, 1, 1, -1), (1, 2, 0, 1), (3, 0, 0, -1)]
        decoder = TableDecoder.random(4, 4)
        (result,) = self.run(sids, 4, decoder, Query())
        assert result.items == np.argsort(-decoder.score(sids)).tolist()

    def test_a_forced_tail_is_one_model_call(self):
        decoder = TableDecoder.random(6, 64)
        self.run(np.random.default_rng(0).integers(0, 64, (500, 6)), 64, decoder, Query(beam=10))
        assert [levels for _, levels in decoder.calls] == [range(1), range(1, 2), range(2, 3), range(3, 6)]

    def test_log_probabilities_are_taken_as_they_are(self):
        decoder = TableDecoder(np.full((1, 3, 1, 10), -7.0))
        decoder.normalized = True
        assert self.letters(decoder, k=1).scores == [-21.0]

    def test_far_apart_logits_are_normalised(self):
        decoder = TableDecoder.random(3, 10, spread=300.0)
        result = self.letters(decoder)
        assert result.scores == pytest.approx(decoder.score(LETTERS)[result.items], rel=1e-5)

    def test_what_does_not_fit_the_trie_is_refused(self):
        with pytest.raises(InvalidInput, match="bitmap of 5 items"):
            self.letters(mask=bitmap([A], 5))
        with pytest.raises(ValueError, match="10 or more"):
            self.letters(TableDecoder.random(3, 9))
