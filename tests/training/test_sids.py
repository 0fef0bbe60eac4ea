"""Making SIDs, and completing those that a user gives."""

import math

import numpy as np
import pytest

from espalier.errors import InvalidInput
from espalier.training.sids import complete_sids, group_codes_of, make_sids, plan_codes


@pytest.mark.parametrize(("items", "levels"), [(1, 1), (50, 1), (12_000, 1), (10**6, 2), (10**8, 3)])
def test_code_books_and_depth_grow_with_the_catalog(items, levels):
    plan = plan_codes(items)
    assert len(plan) == levels
    assert max(plan) <= 512
    assert 1 <= items / math.prod(plan) <= 48


@pytest.mark.parametrize(("items", "width", "spread"), [(30_000, 4, 1), (500, 4, 0), (500, 0, 1), (1, 4, 1)])
def test_sids_are_distinct_and_groups_small_even_if_all_items_are_alike(items, width, spread):
    features = spread * np.random.default_rng(0).standard_normal((items, width), np.float32) ** 3
    sids = make_sids(features, 0)
    assert len(np.unique(sids, axis=0)) == items
    assert sids[:, -1].max() <= 2 * items / math.prod(plan_codes(items)) + 1


def test_similar_items_share_a_code():
    rng = np.random.default_rng(0)
    kinds = np.arange(100) % 10
    codes = make_sids((np.eye(10)[kinds] + 0.01 * rng.random((100, 10))).astype(np.float32), 0)[:, 0]
    np.testing.assert_array_equal(codes[:, None] == codes, kinds[:, None] == kinds)


def test_given_sids_stay_and_other_items_join_their_like():
    given = np.array([[0, 4], [1, 0], [1, 0], [-1, -1], [-1, -1], [-1, -1]])
    features = np.eye(2, dtype=np.float32)[[0, 1, 1, 1, 0, 1]]
    assert complete_sids(given, features).tolist() == [[0, 4], [1, 0], [1, 0], [1, 1], [0, 5], [1, 2]]


def test_a_short_sid_goes_on_with_a_code_that_no_other_has():
    given = np.array([[0, 1, -1], [0, 1, 0], [0, 1, 2]])
    assert complete_sids(given, np.eye(3, dtype=np.float32))[:, 2].tolist() == [3, 0, 2]


@pytest.mark.parametrize(("given", "cause"), [([[-1, -1]], "do the item IDs match"), ([[0, 2**16]], "limit")])
def test_unusable_sids_are_refused(given, cause):
    with pytest.raises(InvalidInput, match=cause):
        complete_sids(np.array(given), np.ones((1, 1), np.float32))


def test_a_group_takes_as_many_levels_as_make_it_small():
    sids = np.indices((2, 30, 20)).reshape(3, -1).T
    assert group_codes_of(sids) == (3, 30)
    assert group_codes_of(sids[sids[:, 1] < 5]) == (3,)
