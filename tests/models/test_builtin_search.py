"""The built-in model's own search, under both plans, against scoring every item level by level."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.random_model import random_model
from espalier.index.bitmap import Bitmap
from espalier.models.base import Context
from espalier.models.builtin import cpu_search
from espalier.search.query import Query
from espalier.search.scan import scan
from tests.models.test_builtin import HISTORIES, KNOWN, SHOP, VISITS, context_of, layouts, model_of


def searchable(model, placement):
    sids = placement.sids[placement.placed]
    sids = sids[np.lexsort(sids.T[::-1])]
    ties = np.random.default_rng(0).permutation(len(sids)).astype(np.int32)
    return sids, ties, model.searcher(sids, ties)


def odd_placement(model):
    """Known items, new ones, some that are like no other, and some whose given SIDs match no item."""
    blank = pa.table({"id": [f"blank-{number}" for number in range(25)]})
    items = pa.concat_tables([SHOP, blank.cast(SHOP.select(["id"]).schema)], promote_options="default")
    given = np.full((len(items), len(model.vocab_sizes)), -1)
    given[-15:] = np.random.default_rng(0).integers(model.vocab_sizes, size=given[-15:].shape)
    return model.place(items, None, given)


def scaled(model, factor):
    network = copy.deepcopy(model.network)
    network.code_output.weight *= factor
    return model.changed(network, replace(model.known, vectors=model.known.vectors * np.float32(factor)))


def queries_for(size, owners, count):
    random = np.random.default_rng(size)

    def some(*shares):
        return random.random(size) < random.choice(shares)

    return [
        Query(
            k=int(random.choice([1, 3, 10, 200])),
            owner=int(random.integers(owners)),
            mask=Bitmap(some(0.003, 0.03, 0.2, 0.9)) if random.random() < 0.8 else None,
            exclude=np.flatnonzero(some(0, 0.1, 0.9)).tolist(),
            candidates=np.flatnonzero(some(0.02, 0.5)).tolist() if random.random() < 0.3 else None,
            bonuses=[
                (Bitmap(some(0.05, 0.8)), random.choice([-3.0, 1.5, 40.0])) for _ in range(random.integers(3))
            ],
        )
        for _ in range(count)
    ]


def check(model, placement, contexts, count):
    sids, ties, searcher = searchable(model, placement)
    decoder, queries = model.encode(placement, contexts), queries_for(len(sids), len(contexts), count)
    by_beam, by_scan = (searcher.search(decoder, queries, [plan] * count) for plan in (False, True))
    assert by_beam == by_scan
    everything = scan(decoder, sids, [replace(query, k=len(sids)) for query in queries], ties, "cpu")
    for query, ours, whole in zip(queries, by_beam, everything, strict=True):
        scores = dict(zip(whole.items, whole.scores, strict=True))

        def ranks(items, query=query, scores=scores):
            return [
                scores[item] + sum(bonus * (item in mask) for mask, bonus in query.bonuses) for item in items
            ]

        assert ours.certified and len(set(ours.items)) == len(ours.items)
        assert ours.scores == pytest.approx([scores[item] for item in ours.items], abs=2e-4)
        assert ranks(ours.items) == pytest.approx(ranks(whole.items[: query.k]), abs=2e-4)
    assert searcher.search(decoder, queries[:1], [False]) == by_beam[:1]


@layouts
@pytest.mark.parametrize("factor", [1, 12])  # The second is so sure that most scores reach the floor.
def test_both_plans_find_the_best_items(layout, factor):
    model = scaled(model_of(layout), factor)
    histories = [*HISTORIES, [KNOWN + 1, 4], *([VISITS] if layout == "every part" else [])]
    check(model, odd_placement(model), list(map(context_of, histories)), 150)


@cache
def large():
    ids = pa.chunked_array([[f"i{number}" for number in range(30_000)]])
    model = random_model(ids)
    return model, model.place(pa.table({"id": ids}))


def test_both_plans_find_the_best_items_in_groups_of_a_real_size():
    check(*large(), [Context(np.arange(0)), Context(np.array([5, 20_000, 77]))], 12)


def test_items_with_one_sid_are_in_the_order_of_their_tie_ranks():
    model = model_of("every part")
    placement = model.place(pa.table({"id": [f"blank-{number}" for number in range(40)]}))
    sids, ties, searcher = searchable(model, placement)
    (result,) = searcher.search(model.encode(placement, [context_of([])]), [Query(k=20)], [False])
    scores = scan(model.encode(placement, [context_of([])]), sids, [Query(k=20)], ties, "cpu")[0]
    assert len(set(map(tuple, sids))) == 3 and result.items == scores.items


def test_a_spent_budget_gives_a_full_page_with_no_proof(monkeypatch):
    model, placement = large()
    model = scaled(model, 0.01)
    _, _, searcher = searchable(model, placement)
    decoder = model.encode(placement, [Context(np.arange(0))])
    monkeypatch.setattr(cpu_search, "_BUDGET", 0)
    hurried, exact = searcher.search(decoder, [Query(), Query(exact=True)], [False] * 2)
    assert (len(set(hurried.items)), hurried.certified, exact.certified) == (10, False, True)


@pytest.mark.parametrize("plan", [False, True])
def test_a_broken_model_still_fills_the_page_without_proof(plan):
    model = scaled(model_of("three group levels"), np.nan)
    sids, _, searcher = searchable(model, placement := model.place(SHOP[:KNOWN]))
    query = Query(k=5, mask=Bitmap(np.arange(len(sids)) % 9 == 0))
    (result,) = searcher.search(model.encode(placement, [context_of([3])]), [query], [plan])
    assert len({item for item in result.items if item % 9 == 0}) == 5
    assert (result.scores, result.proven) == ([None] * 5, 0)
