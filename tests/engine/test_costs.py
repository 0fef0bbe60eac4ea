"""What a request costs: its plan, the scans of the catalog that it causes, and its pauses."""

import pyarrow as pa
import pytest

from benchmarks.random_model import random_model
from espalier.catalog import masks
from espalier.catalog.filters.parser import parse
from espalier.catalog.table import Catalog
from espalier.catalog.values import SECOND, format_time, now_micros
from espalier.engine.differences import Differences
from espalier.engine.explain import explain
from espalier.engine.plan import Plan, choose_plan
from espalier.engine.recommend import recommend
from espalier.models.base import Costs
from tests.engine.test_pages import make_catalog, make_shop
from tests.support.engine import ask, change, unsorted


@pytest.mark.parametrize(
    ("eligible", "k", "costs", "plan"),
    [
        (250, 10, Costs(scan_share=0.25), Plan.SCAN),
        (251, 10, Costs(scan_share=0.25), Plan.BEAM),
        (16, 10, Costs(), Plan.SCAN),
        (17, 10, Costs(), Plan.BEAM),
        (100, 100, Costs(), Plan.SCAN),
        (1, 10, Costs(scan_per_beam=0), Plan.BEAM),
    ],
)
def test_the_plan_follows_from_counts(eligible, k, costs, plan):
    assert choose_plan(eligible, 1000, k, costs) is plan


@pytest.mark.parametrize("make", [make_catalog, make_shop])
@pytest.mark.parametrize(
    ("fields", "plan"),
    [
        ({}, "beam"),
        ({"filter": "price > 95"}, "scan"),
        ({"candidates": ["i1"]}, "scan"),
        ({"candidates": ["i1"], "beam": 9}, "beam"),
    ],
)
def test_explain_and_the_counts_name_the_plan(make, fields, plan):
    _, snapshot = make(0, 200)
    fields = fields | {
        "filter": ("filter" in fields and parse(fields["filter"], None, snapshot.catalog.schema)) or None
    }
    assert explain(snapshot, ask(**fields), "i1").plan == plan
    assert recommend(snapshot, [ask(**fields)]).counts == {plan: 1}


def test_a_short_list_of_candidates_makes_no_mask():
    _, snapshot = make_shop(0, 200)
    cheap, sale = (parse(text, None, snapshot.catalog.schema) for text in ("price < 50", "sale"))
    rules = {"boosts": [(sale, 2.0)], "slots": [(sale, [1])], "caps": [("brand", 1)]}
    (page,) = recommend(snapshot, [ask(filter=cheap, candidates=[f"i{n}" for n in range(90)], **rules)]).pages
    assert page.items and page.certified and snapshot.masks.recent(9) == []


def test_a_cap_skips_items_before_it_makes_a_mask():
    _, snapshot = make_shop(0, 200)
    (page,) = recommend(snapshot, [ask(k=30, caps=[("brand", 1), ("price", 1)])]).pages
    assert page.exhausted and page.certified and snapshot.masks.recent(9) == [None]


def test_a_cap_makes_one_mask_for_all_its_full_values():
    _, snapshot = make_catalog(0, 200)
    (page,) = recommend(snapshot, [ask(k=4, caps=[("sale", 1)])]).pages
    assert (len(page.items), page.certified, len(snapshot.masks.recent(9))) == (2, True, 2)


def test_capped_requests_share_what_is_left_of_a_mask_and_it_follows_stock(monkeypatch):
    _, snapshot = make_catalog(0, 200)
    searched, get = [], Differences.get
    monkeypatch.setattr(Differences, "get", lambda *given: searched.append(get(*given)) or searched[-1])

    def ids():
        return [item.id for item in recommend(snapshot, [ask(k=3, caps=[("sale", 1)])]).pages[0].items]

    first, second = ids()
    assert ids() == [first, second]
    revisions = [bitmap.revision for bitmap in searched]
    change(snapshot, {"id": second, "available": False})
    assert ids()[0] == first and len(ids()) == 2 and second not in ids()
    assert len(searched) > 2 * len(set(searched)) and searched[0].revision > revisions[0]


def test_a_batch_looks_up_its_histories_and_each_mask_once(monkeypatch):
    _, snapshot = make_shop(0, 200)
    cheap = parse("price < 50", None, snapshot.catalog.schema)

    def requests():
        return [
            ask([f"i{n}", "none", f"i{n + 1}"][: n % 4], filter=cheap if n % 2 else None, key_filter=key)
            for n, key in enumerate([None, None, cheap] * 8)
        ]

    alone, calls = [recommend(snapshot, [one]).pages[0] for one in requests()], []
    for owner, name in ((snapshot.catalog, "rows"), (snapshot.masks, "get")):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda one, name=name, call=call: calls.append(name) or call(one))
    assert recommend(snapshot, requests()).pages == alone
    assert calls == ["rows", "get", "get", "get"]


@pytest.mark.parametrize("edit", [{"available": False}, {"price": 99.0}, {"_delete": True}])
def test_an_item_that_changes_during_any_pause_is_never_shown_wrongly(edit):
    def answer(changing_at):
        _, snapshot = make_shop(0, 200)
        cheap, sale = (parse(text, None, snapshot.catalog.schema) for text in ("price < 50", "sale"))
        request, pauses = (
            lambda: ask(k=8, filter=cheap, slots=[(sale, [2])], caps=[("brand", 3)], fields=["price"]),
            [],
        )
        best = recommend(snapshot, [request()]).pages[0].items[0].id

        def pause(changes=True):
            if changes and len(pauses) == changing_at:
                change(snapshot, {"id": best} | edit)
            pauses.append(None)

        assert recommend(snapshot, [request()], pause).pages == recommend(snapshot, [request()]).pages
        return len(pauses)

    count = answer(None)
    assert count >= 4
    for changing_at in range(count):
        answer(changing_at)


def test_an_offer_whose_time_passes_during_a_pause_is_not_shown():
    def answer(passing_at):
        now, pauses = [now_micros() // SECOND * SECOND], []
        table = pa.table({"id": ["A", "B", "C"], "ends": pa.array([None] * 3, pa.timestamp("us", "UTC"))})
        snapshot = unsorted(random_model(table["id"]), Catalog.from_arrow(table))
        snapshot.masks._clock = lambda: now[0]
        ends = {id: format_time(now[0] + seconds * SECOND) for id, seconds in (("A", 2), ("B", 99))}
        change(
            snapshot, *({"id": id.lower(), "_parent": id, "available": True, "ends": ends[id]} for id in ends)
        )
        running = parse("ends > now()", None, snapshot.catalog.schema)

        def pause(changes=True):
            if len(pauses) == passing_at:
                now[0] += 3 * SECOND
                recommend(snapshot, [ask(filter=running, slots=[(running, [1])])])
            pauses.append(None)

        (page,) = recommend(snapshot, [ask(filter=running, slots=[(running, [1, 2])])], pause).pages
        return sorted((item.id, item.variant_id) for item in page.items)

    assert answer(None) == [("A", "a"), ("B", "b")]
    assert [answer(passing_at) for passing_at in range(4)] == [[("B", "b")]] * 4


def test_a_long_list_that_names_a_variant_uses_the_filters_mask(monkeypatch):
    _, snapshot = make_shop(0, 200)
    change(snapshot, *({"id": size, "_parent": "i1", "available": True, "price": 1.0} for size in "LS"))
    change(snapshot, {"id": "i1", "available": True})
    request = {
        "k": 99,
        "filter": parse("price < 50", None, snapshot.catalog.schema),
        "candidates": ["S", "i2", "i3", "i4"],
    }
    (tested,) = recommend(snapshot, [ask(**request)]).pages
    monkeypatch.setattr(masks, "MOST_TESTED", 2)
    assert recommend(snapshot, [ask(**request)]).pages == [tested] and snapshot.masks.recent(9) == [
        request["filter"]
    ]
    assert "S" in [item.variant_id for item in tested.items]
