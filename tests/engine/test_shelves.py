"""What is particular to each shelf. `test_pages` holds them all to the reference page."""

import math

import numpy as np
import pytest

from espalier.engine.explain import explain
from espalier.engine.messages import PastEvent
from espalier.engine.recommend import recommend
from espalier.engine.trends import Trends
from tests.engine.test_newcomers import IDS, shop
from tests.support.engine import ask, change


def page(snapshot, trends=None, **fields):
    request = ask(**fields)
    request.trends = trends or request.trends
    (found,) = recommend(snapshot, [request]).pages
    assert found.certified
    return [(item.id, item.score) for item in found.items]


def test_trending_is_the_prior_until_there_are_events_whoever_asks():
    snapshot = shop()
    assert page(snapshot, shelf="trending", history=IDS[:3], exclude_history=False) == page(snapshot)


def test_trending_adds_up_a_products_variants_and_passes_over_unknown_ids():
    snapshot = shop()
    change(snapshot, {"id": "S", "_parent": IDS[4], "available": True})
    trends = Trends(["S", "nothing", IDS[7], IDS[4], IDS[9]], np.array([2.0, 50, 3, 1.5, 0.001]))
    prior = [(id, score + math.log(0.01)) for id, score in page(snapshot, exclude=[IDS[4], IDS[7]], k=2)]
    assert page(snapshot, trends, shelf="trending", k=4) == [
        (IDS[4], math.log(3.5)),
        (IDS[7], math.log(3)),
        *prior,
    ]


def test_again_has_only_what_was_bought_and_kept():
    snapshot = shop()
    kinds = [
        (1, "purchase", 5),
        (2, "view", 6),
        (3, None, 7),
        (4, "return", 9),
        (4, "purchase", 8),
        (5, "return", 1),
    ]
    events = [PastEvent(IDS[n], type, 1.7e9 + time) for n, type, time in [*kinds, (5, "purchase", 2)]]
    asked = {"events": events, "at": 1.7e9 + 99}
    due = page(snapshot, shelf="again", **asked)
    bought = [IDS[1], IDS[3], IDS[5]]
    assert due == page(snapshot, goal="purchase", candidates=bought, exclude_history=False, **asked)
    assert [id for id, _ in page(snapshot, shelf="again", candidates=IDS[2:5], **asked)] == [IDS[3]]
    assert [explain(snapshot, ask(shelf="again", **asked), id).reasons for id in IDS[1:3]] == [
        [],
        ["not_bought"],
    ]
    assert page(snapshot, shelf="again") == []


@pytest.mark.parametrize("shelf", ["similar", "together"])
def test_a_shelf_that_starts_from_anchors_needs_some(shelf):
    (refused,) = recommend(shop(), [ask(shelf=shelf)]).pages
    assert (refused.code, refused.field) == ("invalid", "anchors")
