"""What is particular to each shelf. `test_pages` holds them all to the reference page."""

import gc
import math
import weakref
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.random_model import random_model
from espalier.catalog.table import Catalog
from espalier.engine.explain import explain
from espalier.engine.messages import PastEvent
from espalier.engine.recommend import recommend
from espalier.engine.trends import Trends
from espalier.models.builtin import content
from espalier.models.folder import load_model
from tests.engine.related import with_random_companions
from tests.engine.test_newcomers import IDS, ITEMS, like, shop
from tests.engine.test_pages import make_catalog
from tests.models.test_builtin import KNOWN, WINDOW
from tests.support.engine import ask, change, unsorted


def page(snapshot, trends=None, **fields):
    request = ask(**fields)
    request.trends = trends or request.trends
    (found,) = recommend(snapshot, [request]).pages
    if isinstance(found, Exception):
        raise found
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


def related_shop():
    return unsorted(with_random_companions(tuple(IDS[:KNOWN])), Catalog.from_arrow(ITEMS[: KNOWN + 10]))


@pytest.mark.parametrize("shelf", ["similar", "together"])
def test_anchors_are_a_set_in_which_each_has_a_say(shelf):
    snapshot, anchors = related_shop(), [*IDS[1 : 1 + 3 * WINDOW], IDS[KNOWN + 2]]
    whole = page(snapshot, shelf=shelf, anchors=anchors, k=200)
    assert len(whole) == KNOWN + 10 - len(anchors)
    assert page(snapshot, shelf=shelf, anchors=[*anchors[::-1], anchors[3], "nothing"], k=200) == whole
    for anchor in anchors:
        others = [each for each in anchors if each != anchor]
        assert page(snapshot, shelf=shelf, anchors=others, exclude=[anchor], k=60) != whole[:60]


@pytest.mark.parametrize("shelf", ["similar", "together"])
def test_a_variant_is_an_anchor_for_its_product_and_a_page_has_products(shelf):
    snapshot = related_shop()
    before = page(snapshot, shelf=shelf, anchors=[IDS[4]])
    parents = {"S": IDS[4], "M": before[0][0], "L": before[0][0]}
    change(snapshot, *({"id": id, "_parent": of, "available": True} for id, of in parents.items()))
    assert page(snapshot, shelf=shelf, anchors=["S"]) == before
    assert recommend(snapshot, [ask(shelf=shelf, anchors=["S"])]).pages[0].items[0].variant_id == "L"
    change(snapshot, {"id": "M", "available": False}, {"id": "L", "available": False})
    assert page(snapshot, shelf=shelf, anchors=["S"], k=9) == before[1:]


@pytest.mark.parametrize("number", [5, KNOWN + 3])
def test_similar_goes_both_ways_between_a_newcomer_and_an_item_that_is_sold_out(number):
    snapshot = related_shop()
    before = page(snapshot, shelf="similar", anchors=[IDS[number]])
    change(snapshot, like(number))
    assert dict(page(snapshot, shelf="similar", anchors=["new"]))[IDS[number]] == pytest.approx(0, abs=1e-6)
    change(snapshot, {"id": IDS[number], "available": False})
    after = dict(page(snapshot, shelf="similar", anchors=[IDS[number]], k=11))
    assert after.pop("new") == pytest.approx(0, abs=1e-6)
    assert after == dict(before)


@pytest.mark.parametrize("shelf", ["similar", "together"])
def test_anchors_that_are_all_unknown_give_the_prior(shelf):
    snapshot = related_shop()
    assert list(dict(page(snapshot, shelf=shelf, anchors=["nothing"]))) == list(dict(page(snapshot)))


def test_a_shelf_that_the_model_cannot_serve_is_refused_with_the_cause():
    ids = pa.array(IDS)
    bare, imported = unsorted(random_model(ids), Catalog.from_arrow(ITEMS)), make_catalog(0, 5)[1]
    for snapshot, shelf, cause in [
        (bare, "similar", "content"),
        (imported, "similar", "imported"),
        (imported, "together", "imported"),
    ]:
        refused, served = recommend(snapshot, [ask(shelf=shelf, anchors=[IDS[0]]), ask()]).pages
        assert (refused.code, refused.field) == ("invalid", "shelf")
        assert cause in str(refused) and served.items
    assert len(page(bare, shelf="together", anchors=[IDS[0]])) == 10


def test_a_model_from_before_companions_serves_together_from_its_lookalikes():
    model = load_model(Path(__file__).parents[1] / "fixtures/model-format-2")
    snapshot = unsorted(model, Catalog.from_arrow(pa.table({"id": model.ids})))
    nearest = model.ids.take(model.known.lookalikes[3, :4]).to_pylist()
    assert list(dict(page(snapshot, shelf="together", anchors=[model.ids[3].as_py()], k=4))) == nearest


def test_no_request_builds_an_index_and_none_outlives_its_snapshot(monkeypatch):
    snapshot = related_shop()
    snapshot.warm_up()
    change(snapshot, like(5))
    with monkeypatch.context() as patched:
        patched.setattr(content, "transpose", None)
        assert len(page(snapshot, shelf="similar", anchors=[IDS[5]])) == 10
    related = weakref.ref(snapshot.default.model.related(snapshot.default.index.placement))
    del snapshot
    gc.collect()
    assert related() is None
