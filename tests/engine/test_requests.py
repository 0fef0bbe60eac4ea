import math
from dataclasses import replace

import numpy as np
import pytest

from espalier.catalog.apply import apply_changes
from espalier.catalog.changes import Change
from espalier.catalog.filters.parser import parse
from espalier.catalog.filters.tree import Compare, Filter
from espalier.catalog.schema import Schema
from espalier.catalog.values import now_micros
from espalier.engine.explain import explain
from espalier.engine.index import Index, sorted_for_default
from espalier.engine.recommend import recommend
from espalier.engine.snapshot import Snapshot
from espalier.errors import Damaged, InvalidFilter, InvalidInput, NotFound
from tests.engine.catalogs import TableModel, snapshot_of
from tests.search.behaviour import letters_model
from tests.support.engine import ask, unsorted
from tests.support.tables import TableDecoder

SIDS = {"A": (1, 2, 3), "B": (1, 2, 4), "C": (5, 6, 7), "D": (5, 6, 7), "E": (0, 0, 0), "F": (9, 1, 1)}


@pytest.fixture
def shop():
    """G has no SID."""
    kinds = ["bags", "bags", "bags", "bags", "shoes", "shoes", "shoes"]
    return snapshot_of(TableModel(SIDS, letters_model()), id=list("GFEDCBA"), kind=kinds)


def where(text):
    return parse(text, None, Schema({"kind": "text", "gone": "boolean"}))


def page(snapshot, **request):
    return recommend(snapshot, [ask(**request)]).pages[0]


def ids(snapshot, **request):
    return "".join(item.id for item in page(snapshot, **request).items)


def change(snapshot, id, delete=False, **fields):
    apply_changes(snapshot.catalog, [Change(id, fields, delete)], now_micros(), "table")


def test_a_page_names_its_items_and_its_state(shop):
    shop.warm_up()
    answer = page(shop, fields=["kind"], history=["x"], exclude=["y", "x"])
    assert [(item.id, item.fields["kind"]) for item in answer.items[2:4]] == [("C", "shoes"), ("D", "bags")]
    assert (len(answer.items), answer.exhausted, answer.certified) == (6, True, True)
    assert (answer.unknown_ids, answer.version, answer.feed_position) == (["x", "y"], 7, "p")


def test_stock_and_attributes_apply_at_once(shop):
    bags = where("kind = 'bags'")
    assert ids(shop, filter=bags) == "DEF"
    change(shop, "A", kind="bags")
    change(shop, "C", available=False)
    assert (ids(shop, filter=bags), ids(shop)) == ("ADEF", "ABDEF")
    change(shop, "A", kind="shoes")
    assert ids(shop, filter=bags) == "DEF"


def test_all_history_is_excluded_but_the_model_reads_its_window(shop):
    assert ids(shop, history=list("ABGCE")) == "DF"
    assert shop.default.model.histories == [[[1, 2, 4], [5, 6, 7], [0, 0, 0]]]
    assert ids(shop, history=["A"], exclude_history=False, k=1) == "A"


def test_a_deleted_item_still_counts_as_history_after_a_build(shop):
    change(shop, "A", delete=True)
    rebuilt = unsorted(shop.default.model, shop.catalog, shop.default.index.placement)
    assert (rebuilt.default.order.size, page(rebuilt, history=["A"]).unknown_ids) == (5, [])
    assert rebuilt.default.model.histories == [[[1, 2, 3]]]
    change(rebuilt, "A", available=True, kind="shoes")
    assert explain(rebuilt, ask(), "A").reasons == ["pending"]


def test_an_item_outside_the_scope_looks_unknown(shop):
    scope = where("kind = 'bags'")
    answer = page(shop, key_filter=scope, history=["A"], candidates=["B", "F"])
    assert ([item.id for item in answer.items], answer.unknown_ids) == (["F"], ["A", "B"])
    assert shop.default.model.histories == [[]]
    hidden, unknown = (explain(shop, ask(key_filter=scope), id) for id in "AZ")
    assert (hidden.reasons, hidden.sid, hidden.score) == (unknown.reasons, [], None)


def test_a_hidden_item_is_in_no_slot_and_no_fallback(shop):
    change(shop, "A", available=False)
    assert ids(shop, slots=[(where("id = 'A'"), [1])], k=2) == "BC"
    shop.default.model.decoder.table[:] = math.nan
    answer = page(shop, caps=[("kind", 2)])
    assert [(item.source, item.score) for item in answer.items] == [("fallback", None)] * 4
    assert "A" not in [item.id for item in answer.items]
    assert not answer.certified


def test_a_cap_on_a_number_holds_across_slots_and_searches():
    shop = snapshot_of(TableModel(SIDS, letters_model()), id=list("ABCDEF"), price=[1.0, 9, 1, 5, 9, 7])
    slot = Filter.of(Compare("id", "=", "E"))
    assert ids(shop, caps=[("price", 1)], slots=[(slot, [1])]) == "EADF"


def test_a_failing_request_leaves_its_batch_alone(shop, reruns):
    requests = [
        ask(filter=where("gone")),
        ask(k=1),
        ask(fields=["gone"]),
        ask(exclude=["A"], k=1),
    ]
    answers = recommend(shop, requests)
    first, second, third, fourth = answers.pages
    assert answers.counts == recommend(shop, [ask(k=1), ask(exclude=["A"], k=1)]).counts != {}
    assert answers.seconds["search"] > 0
    assert isinstance(first, InvalidFilter)
    assert isinstance(third, Exception)
    assert (second.items[0].id, fourth.items[0].id) == ("A", "B")
    assert reruns.pop().exc_info[0] is InvalidInput


def test_explain_gives_every_reason(shop):
    change(shop, "A", available=False)
    change(shop, "B", delete=True)
    change(shop, "H", available=True)
    request = ask(history=["A"], exclude=["A"], candidates=["F"], filter=where("kind = 'bags'"))
    reasons = ["unavailable", "filtered", "not_a_candidate", "excluded", "in_history"]
    assert explain(shop, request, "A").reasons == reasons
    told = [explain(shop, ask(), id).reasons for id in "BGHZF"]
    assert told == [["deleted"], ["unplaced"], ["pending"], ["unknown"], []]


@pytest.mark.parametrize("arrange", [lambda *given: given, sorted_for_default])
def test_a_saved_index_answers_the_same(shop, tmp_path, arrange):
    catalog, indexes = arrange(shop.catalog, {"saved": shop.default.index})
    indexes["saved"].write(tmp_path)
    assert ids(Snapshot(catalog, {"read": Index.read(tmp_path, shop.default.model, 7)})) == "ABCDEF"


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("id_rank", np.zeros(3, np.int32)),
        ("placement.sids", np.full((7, 3), 10, np.int32)),
        ("placement.sids", np.zeros((7, 3))),
        ("rows", np.zeros(6, np.int32)),
        ("rows", np.arange(2, 8, dtype=np.int32)),
    ],
)
def test_an_index_that_contradicts_itself_is_refused(shop, tmp_path, name, array):
    shop.default.index.write(tmp_path)
    np.save(tmp_path / f"{name}.npy", array)
    with pytest.raises(Damaged):
        Index.read(tmp_path, shop.default.model, 7)


def test_an_index_from_another_sid_map_is_refused(shop):
    with pytest.raises(Damaged, match="different SID maps"):
        replace(shop.default.index, model=TableModel(SIDS, TableDecoder.random(3, 16)))


@pytest.mark.parametrize("arrange", [lambda *given: given, sorted_for_default])
def test_two_models_serve_one_catalog_and_a_change_shows_in_both(shop, arrange):
    """The second ranks the other way round, places G, and cannot place E."""
    reverse = TableModel(dict(zip("GFDCBA", SIDS.values(), strict=True)), letters_model())
    indexes = {"first": shop.default.index, "second": Index.build(reverse, shop.catalog)}
    both, bags = Snapshot(*arrange(shop.catalog, indexes)), where("kind = 'bags'")

    def pages(**request):
        requests = [ask(retriever=name, **request) for name in ("second", None, "second")]
        return ["".join(item.id for item in page.items) for page in recommend(both, requests).pages]

    assert pages() == ["GFCDBA", "ABCDEF", "GFCDBA"]
    assert pages(filter=bags, history=["F"]) == ["GD", "DE", "GD"]
    change(both, "D", available=False)
    change(both, "A", kind="bags")
    assert pages(filter=bags) == ["GFA", "AEF", "GFA"]
    assert pages(candidates=list("EGB"), caps=[("kind", 1)], boosts=[(bags, 1e9)]) == ["GB", "EB", "GB"]
    assert [explain(both, ask(retriever=name), "E").reasons for name in indexes] == [[], ["unplaced"]]
    assert isinstance(page(both, retriever="third"), NotFound)
