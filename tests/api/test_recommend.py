"""Recommend, batch and explain, on both transports."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from espalier.engine.messages import RecommendRequest
from tests.support.transports import ids, refusal

HISTORY = ["item-3", "item-40", "item-7"]
REQUESTS = [
    {},
    {"history": HISTORY, "k": 5, "beam": 20},
    {"history": HISTORY, "k": 300, "exclude_history": False, "exact": True},
    {"history": [*HISTORY, "nobody/knows"], "exclude": ["item-1", "item-2"], "fields": ["title", "price"]},
    {"filter": "price < :most AND :region IN regions", "params": {"most": 30, "region": "DE"}},
    {
        "filter": "category IN :these AND on_sale = :sale",
        "params": {"these": ["shoes", "bags"], "sale": False},
    },
    {"history": HISTORY, "fields": ["added", "regions", "on_sale"], "filter": "price IS NULL"},
    {"filter": "id NOT IN :seen", "params": {"seen": [f"item-{number}" for number in range(100, 2000)]}},
    {"candidates": ["item-9", "item-200", "item-17"]},
    {
        "history": HISTORY,
        "boosts": [{"filter": "on_sale", "factor": 3.5}],
        "slots": [{"filter": "category = 'games'", "positions": [2, 5]}],
        "caps": [{"attribute": "brand", "max": 1}],
    },
]


def assert_same_page(got, local, request):
    expected = local.recommend(msgspec.convert(request, RecommendRequest))
    assert ids(got) == [item.id for item in expected.items]
    for item, other in zip(got["items"], expected.items, strict=True):
        assert item["score"] == pytest.approx(other.score, abs=1e-4)
        assert (item["boost"], item["source"], item["fields"]) == (other.boost, other.source, other.fields)
    for field in ("certified", "exhausted", "unknown_ids", "notices"):
        assert got[field] == getattr(expected, field)
    assert got["version"] >= 1 and got["feed_position"]


@pytest.mark.parametrize("request_", REQUESTS, ids=lambda request: "+".join(request) or "empty")
def test_a_page_is_the_one_that_the_engine_gives_in_process(api, local, request_):
    assert_same_page(api.call("recommend", **request_), local, request_)


def test_a_narrow_filter_gives_every_item_that_passes_and_no_other(api, catalog):
    page = api.call("recommend", k=300, filter="price < 25 AND 'DE' IN regions", fields=["price"])
    passing = {
        id: item["price"]
        for id, item in catalog.items()
        if item["available"] and (item["price"] or 99) < 25 and "DE" in item["regions"]
    }
    assert len(passing) > 10
    assert {item["id"]: item["fields"]["price"] for item in page["items"]} == passing
    assert page["exhausted"] and page["certified"]


def test_candidates_hold_alone_and_in_a_batch_and_an_empty_list_allows_nothing(api, catalog):
    last = [id for id, item in catalog.items() if item["available"]][-1]
    assert ids(api.call("recommend", candidates=[last])) == [last]
    assert ids(api.call("recommend", candidates=[])) == []
    batch = api.call("recommend_batch", requests=[{"candidates": [last]}, {"candidates": []}, {}])
    assert [len(ids(page)) for page in batch["responses"]] == [1, 0, 10]


def test_requests_that_arrive_together_each_get_their_own_page(api, local):
    with ThreadPoolExecutor(12) as pool:
        pages = list(pool.map(lambda request: api.call("recommend", **request), REQUESTS * 3))
    for page, request in zip(pages, REQUESTS * 3, strict=True):
        assert_same_page(page, local, request)


def test_each_request_of_a_batch_is_answered_or_refused_on_its_own(api, local):
    bad = [{"k": 0}, {"filter": "prize < 3"}, {"k": 1001}]
    responses = api.call("recommend_batch", requests=[*bad, *REQUESTS])["responses"]
    assert [each["error"]["code"] for each in responses[:3]] == [
        "invalid",
        "invalid_filter",
        "limit_exceeded",
    ]
    for page, request in zip(responses[3:], REQUESTS, strict=True):
        assert "error" not in page
        assert_same_page(page, local, request)
    assert api.call("recommend_batch", requests=[]) == {"responses": []}


@pytest.mark.parametrize("request_", [{"k": 1}, {"k": 1, "exact": True}])
def test_an_idle_service_answers_the_largest_batch_whole(api, request_):
    responses = api.call("recommend_batch", requests=[request_] * 256)["responses"]
    assert [len(page["items"]) for page in responses] == [1] * 256


def test_explain_gives_the_score_of_the_page_and_the_reasons_against(api):
    best = api.call("recommend", history=HISTORY)["items"][0]
    told = api.call("explain", history=HISTORY, item_id=best["id"])
    assert told["eligible"] and told["reasons"] == []
    assert told["score"] == pytest.approx(best["score"], abs=1e-4) == sum(told["level_scores"])
    told = api.call("explain", history=HISTORY, item_id=best["id"], filter="price < 0", exclude=[best["id"]])
    assert not told["eligible"] and told["reasons"] == ["filtered", "excluded"]
    told = api.call("explain", item_id="nothing")
    assert (told["reasons"], told.get("score")) == (["unknown"], None)


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        ({"k": 0}, "k"),
        ({"beam": 0}, "beam"),
        ({"timeout_ms": 0}, "timeout_ms"),
        ({"user_id": ""}, "user_id"),
        ({"fields": ["titel"]}, "did you mean 'title'"),
        ({"boosts": [{"filter": "on_sale", "factor": 0}]}, "factor"),
        ({"boosts": [{"filter": "on_sale", "factor": "NaN"}]}, "factor"),
        ({"boosts": [{"filter": "on_sale", "factor": "Infinity"}]}, "factor"),
        ({"slots": [{"filter": "on_sale", "positions": [0]}]}, "positions"),
        ({"caps": [{"attribute": "regions", "max": 1}]}, "cannot be capped"),
        ({"caps": [{"attribute": "brand", "max": 0}]}, "max"),
        ({"params": {"a": {"b": 1}}}, "params"),
        ({"min_feed_position": "yesterday"}, "position"),
    ],
)
def test_a_bad_field_is_refused_by_name(api, request_, named):
    refused = refusal(api, "recommend", **request_)
    assert refused.code == "invalid" and refused.status in (422, "INVALID_ARGUMENT")
    assert named in refused.detail


def test_a_fault_in_a_filter_is_located(api):
    refused = refusal(api, "recommend", boosts=[{"filter": "on_sale AND prize < 3", "factor": 2}])
    assert (refused.code, refused.field, refused.column) == ("invalid_filter", "boosts[0].filter", 13)
    assert "'price'" in refused.detail


@pytest.mark.parametrize(
    ("name", "fields", "limit"),
    [
        ("recommend", {"k": 1001}, "max_k of 1,000"),
        ("recommend", {"beam": 4097}, "max_beam of 4,096"),
        ("recommend", {"history": ["a"] * 10_001}, "max_history of 10,000"),
        ("recommend", {"candidates": ["a"] * 100_001}, "max_candidates of 100,000"),
        ("explain", {"item_id": "a", "exclude": ["a"] * 100_001}, "max_exclude of 100,000"),
        ("recommend", {"caps": [{"attribute": "brand", "max": 1}] * 17}, "max_rules of 16"),
        ("recommend", {"filter": "on_sale" + " " * 8192}, "filter size limit of 8192"),
        ("recommend", {"filter": "(" * 33 + "on_sale" + ")" * 33}, "filter depth limit of 32"),
        ("recommend_batch", {"requests": [{}] * 257}, "max_requests of 256"),
        ("write_items", {"items": [{"id": "a"}] * 10_001}, "max_changes of 10,000"),
        ("add_events", {"events": [{"user_id": "u", "item_id": "a"}] * 10_001}, "max_changes of 10,000"),
        ("list_items", {"limit": 1001}, "max_k of 1,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_limit_is_refused_by_name(api, name, fields, limit):
    refused = refusal(api, name, **fields)
    assert refused.code == "limit_exceeded" and limit in refused.detail


def test_a_request_at_every_limit_is_answered(api):
    many = [f"item-{number}" for number in range(100_000)]
    page = api.call("recommend", k=1000, beam=4096, history=many[-10_000:], candidates=many, exclude=many[1:])
    assert page["exhausted"] and set(ids(page)) <= {"item-0"}


def test_a_body_over_the_limit_is_refused(api):
    refused = refusal(api, "recommend", history=["x" * (4 << 20)])
    assert refused.code == "too_large" and refused.status in (413, "RESOURCE_EXHAUSTED")
    assert "max_body_bytes" in refused.detail
    assert len(ids(api.call("recommend"))) == 10
