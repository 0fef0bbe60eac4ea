"""Items, the schema, stored histories, versions, status and metrics, on both transports."""

import io
import socket

import httpx
import pyarrow.parquet as pq
import pytest
from prometheus_client.parser import text_string_to_metric_families

from espalier.api.client import Client
from espalier.engine.messages import ExplainRequest, RecommendRequest
from espalier.errors import InvalidFilter, LimitExceeded, NotFound, NotReady, Unauthenticated
from tests.support.transports import ids, refusal


def test_an_acknowledged_change_holds_for_the_very_next_request(api):
    request = {"history": ["item-5"], "filter": "price > 0"}
    best, *rest = ids(api.call("recommend", **request))
    position = api.call("write_items", items=[{"id": best, "available": False}])["feed_position"]
    try:
        page = api.call("recommend", **request)
        assert ids(page)[:9] == rest and page["feed_position"] == position
        assert api.call("get_item", id=best)["available"] is False
        assert api.call("explain", item_id=best, min_feed_position=position)["reasons"] == ["unavailable"]
    finally:
        api.call("write_items", items=[{"id": best, "available": True}])
    assert ids(api.call("recommend", **request))[0] == best


@pytest.mark.parametrize("bad", [{"price": "cheap"}, {"colour": "red"}, {"available": None}, {"id": 7}])
def test_one_bad_change_refuses_the_whole_call(api, bad):
    before = api.call("get_item", id="item-1")
    refused = refusal(api, "write_items", items=[{"id": "item-1", "price": 1.5}, {"id": "item-2"} | bad])
    assert refused.code == "invalid" and next(iter(bad)) in refused.detail
    assert api.call("get_item", id="item-1") == before


def test_a_whole_number_that_would_be_rounded_is_refused(api):
    long = 712345678901234561
    for call, fields in (
        ("write_items", {"items": [{"id": "item-1", "price": long}]}),
        ("recommend", {"filter": "price = :p", "params": {"p": long}}),
    ):
        assert "make the attribute text" in refusal(api, call, **fields).detail


def test_a_new_item_keeps_its_values_and_is_served_after_the_next_version(open_api):
    id = f"new/{open_api.name} ?#%2F é\n"
    fields = {"title": "<b>red</b> tent", "price": None, "on_sale": True, "regions": [], "age_rating": 12}
    open_api.call("write_items", items=[{"id": id, "available": True, **fields}])
    item = open_api.call("get_item", id=id)
    assert item["id"] == id and item["fields"].items() >= fields.items()
    assert refusal(open_api, "get_item", id=id.strip()).code == "not_found"
    assert item["state"] == "indexed"
    assert ids(open_api.call("recommend", candidates=[id])) == [id]
    open_api.call("write_items", items=[{"id": id, "_delete": True}])
    assert refusal(open_api, "get_item", id=id).status in (404, "NOT_FOUND")


def test_an_added_attribute_can_be_written_and_filtered_at_once(open_api):
    name = f"rank_{open_api.name}"
    assert refusal(open_api, "recommend", filter=f"{name} = 1").code == "invalid_filter"
    open_api.call("change_schema", attributes={name: "number"})
    assert open_api.call("get_schema")["attributes"][name] == "number"
    open_api.call("write_items", items=[{"id": "item-1", name: 1, "available": True}])
    assert ids(open_api.call("recommend", filter=f"{name} = 1")) == ["item-1"]
    assert refusal(open_api, "change_schema", attributes={name: "colour"}).code == "invalid"


def test_the_catalog_can_be_paged_through_and_exported(api, catalog):
    found, page = [], {"next_cursor": ""}
    while page.get("next_cursor") is not None:
        page = api.call("list_items", q="BAGS", filter="NOT on_sale", cursor=page["next_cursor"], limit=7)
        found += ids(page)
    assert found == sorted(
        id for id, item in catalog.items() if item["category"] == "bags" and not item["on_sale"]
    )
    assert len(found) > 14
    exported = pq.read_table(io.BytesIO(api.call("export_items")["parquet"]))
    assert {item["id"]: item for item in exported.to_pylist()} == catalog


def test_a_stored_history_comes_before_the_requests_own_until_it_is_erased(api):
    user = f"shopper/{api.name}"
    events = [
        {"user_id": user, "item_id": "item-3", "event_id": "first"},
        {"user_id": user, "item_id": "item-40"},
    ]
    assert api.call("add_events", events=events) == {"accepted": 2}
    page = api.call("recommend", user_id=user, history=["item-7"])
    assert page["notices"] == []
    assert ids(page) == ids(api.call("recommend", history=["item-3", "item-40", "item-7"]))
    assert api.call("erase_user", id=user) == {}
    assert ids(api.call("recommend", user_id=user)) == ids(api.call("recommend"))


def test_activating_a_version_serves_a_higher_one(open_api):
    (active,) = [each for each in open_api.call("list_versions")["versions"] if each["active"]]
    built = open_api.call("activate_version", number=active["number"])["version"]
    assert built["number"] > active["number"] and built["model"] == active["model"]
    assert open_api.call("recommend")["version"] >= built["number"]


def test_version_calls_that_cannot_be_met_change_nothing(api, shop):
    before = api.call("list_versions")
    assert refusal(api, "roll_back").status in (409, "FAILED_PRECONDITION")
    assert refusal(api, "activate_version", number=999).code == "not_found"
    assert refusal(api, "export_items", version=999).code == "not_found"
    for name in ("missing", str(shop.model_path), "../versions"):
        assert refusal(api, "publish_model", model=name).code in ("not_found", "invalid")
    assert api.call("list_versions") == before


def test_status_gives_the_version_the_lag_and_the_latency(api):
    page = api.call("recommend")
    status = api.call("get_status")
    assert (status["ready"], status["version"], status["items"]) == (True, page["version"], 300)
    assert status["feed_connected"] and not status["feed_gap"] and status["feed_lag_seconds"] >= 0
    assert 0 < status["latency_ms"]["p50"] <= status["latency_ms"]["p99"]


def samples(server):
    families = text_string_to_metric_families(
        httpx.get(f"http://127.0.0.1:{server.metrics_port}/metrics").text
    )
    return {
        (sample.name.removeprefix("espalier_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_what_happened(api, server):
    before = samples(server)
    api.call("recommend", candidates=[])
    api.call("recommend", k=1, beam=1)
    refusal(api, "recommend", k=0)
    after = samples(server)
    risen = {key: after[key] - before.get(key, 0) for key in after}
    assert risen["request_duration_seconds_count", "recommend", "ok", api.name] == 2
    assert risen["request_duration_seconds_count", "recommend", "invalid", api.name] == 1
    assert ("request_duration_seconds_bucket", "0.00025", "recommend", "ok", api.name) in after
    assert [risen["stage_seconds_count", stage] for stage in ("queue", "filter", "model", "search")] == [
        2
    ] * 4
    assert (risen["batch_size_sum",], risen["short_answers_total",]) == (2, 1)
    assert (after["items", "indexed"], after["ready",], after["queue_depth",]) == (300, 1, 0)
    assert after["index_version",] >= 1 and after["index_bytes",] > 0


def test_the_client_gives_typed_answers_and_the_services_own_errors(server, local):
    request = RecommendRequest(history=["item-3"], k=3, fields=["title"])
    with server.client("root-secret") as client:
        page = client.recommend(request)
        assert [item.fields for item in page.items] == [
            item.fields for item in local.recommend(request).items
        ]
        empty, refused = client.recommend_batch([RecommendRequest(candidates=[]), RecommendRequest(k=5000)])
        assert empty.items == [] and isinstance(refused, LimitExceeded)
        assert (
            client.explain(ExplainRequest(history=["item-3"], item_id="item-3")).reasons[-1] == "in_history"
        )
        assert client.item("item-3") == client.items(filter="id = 'item-3'").items[0]
        assert client.schema()["regions"] == "list"
        assert client.versions().versions[0].number == client.status().version
        with pytest.raises(NotFound, match=r"'\.\.'"):
            client.item("..")
        with pytest.raises(InvalidFilter) as raised:
            client.recommend(RecommendRequest(filter="on_sale AND prize < 3"))
        assert (raised.value.field, raised.value.column) == ("filter", 13)
    with server.client() as client, pytest.raises(Unauthenticated):
        client.status()


def test_the_client_names_a_service_that_it_cannot_reach():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with (
            Client(f"http://127.0.0.1:{unused.getsockname()[1]}") as client,
            pytest.raises(NotReady, match="cannot reach"),
        ):
            client.status()
