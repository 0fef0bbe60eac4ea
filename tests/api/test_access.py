"""Keys, scopes, restricted views, other origins and logs."""

import json
from contextlib import closing

import grpc
import httpx
import pytest

from espalier.api.keys import Keys
from espalier.api.routes import ROUTES
from espalier.api.server import Ports
from espalier.errors import InvalidInput, Unauthenticated
from espalier.v1 import espalier_pb2
from tests.support.transports import Grpc, ids, refusal

CHILDREN = "children-secret"
IN_PATH = {"id": "item-1", "number": 1, "name": "x"}
SCOPES = {
    "query": ["recommend", "recommend_batch", "explain", "list_items", "get_item"],
    "write": ["write_items", "export_items", "change_schema", "close_gap"],
    "users": ["add_events", "erase_user", "list_users", "get_user", "merge_user"],
    "admin": [
        "list_versions",
        "publish_model",
        "activate_version",
        "roll_back",
        "export_events",
        "get_report",
        "start_experiment",
        "list_experiments",
        "get_experiment",
        "stop_experiment",
    ],
}


def path_of(name):
    (path,) = [route.path for route in ROUTES if route.name == name]
    return {field: value for field, value in IN_PATH.items() if f"{{{field}}}" in path}


@pytest.fixture
def adult(catalog):
    return next(id for id, item in catalog.items() if item["age_rating"] == 18 and item["available"])


@pytest.fixture
def harmless(catalog):
    return {id for id, item in catalog.items() if item["age_rating"] == 0}


@pytest.mark.parametrize("key", ["", "wrong", "root-secre"])
def test_every_route_needs_a_key(api, key):
    for route in ROUTES:
        refused = refusal(api, route.name, key=key, **path_of(route.name))
        assert refused.code == "unauthenticated" and refused.status in (401, "UNAUTHENTICATED")


def test_a_key_reaches_only_the_routes_of_its_scopes(api):
    assert {route.name for route in ROUTES} == {"get_schema", "get_status"}.union(*SCOPES.values())
    for held in SCOPES:
        assert api.call("get_status", key=f"{held}-secret")["scopes"] == [held]
        for needed in SCOPES.keys() - {held}:
            for name in SCOPES[needed]:
                refused = refusal(api, name, key=f"{held}-secret", **path_of(name))
                assert refused.status in (403, "PERMISSION_DENIED") and repr(needed) in refused.detail


def test_reading_by_user_needs_the_users_scope(api):
    assert refusal(api, "recommend", key="query-secret", user_id="u").code == "forbidden"
    assert refusal(api, "explain", key="query-secret", user_id="u", item_id="item-1").code == "forbidden"
    (answer,) = api.call("recommend_batch", key="query-secret", requests=[{"user_id": "u"}])["responses"]
    assert answer["error"]["code"] == "forbidden"


def test_only_health_and_static_pages_are_open(server):
    for path in ("/healthz", "/readyz", "/docs", "/openapi.json", "/espalier.js"):
        assert httpx.get(server.url + path).status_code == 200
    for path in ("/v1/status", "/metrics"):
        assert httpx.get(server.url + path).headers["www-authenticate"] == "Bearer"


def test_metrics_need_admin_over_the_whole_catalog(http):
    for name, status in {"query": 403, "users": 403, "write": 403, "children": 403, "admin": 200}.items():
        answer = http.get("/metrics", headers={"authorization": f"Bearer {name}-secret"})
        assert (answer.status_code, "espalier_items" in answer.text) == (status, status == 200)


def test_the_metrics_port_needs_no_key_and_serves_nothing_else(server):
    with httpx.Client(base_url=f"http://127.0.0.1:{server.metrics_port}") as client:
        assert 'espalier_items{state="indexed"}' in client.get("/metrics").text
        assert [client.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
        assert {client.get(path).status_code for path in ("/", "/docs", "/v1/status")} == {404}
        assert client.get("/metrics", headers={"host": "rebound.example"}).status_code == 403


def test_no_request_gets_past_a_keys_filter(api, catalog, harmless, adult):
    expected = {id for id in harmless if catalog[id]["available"]}
    pinned = f"id = '{adult}'"
    for request in (
        {},
        {"filter": "on_sale OR NOT on_sale"},
        {"slots": [{"filter": pinned, "positions": [1]}], "boosts": [{"filter": pinned, "factor": 1e9}]},
        {"candidates": list(catalog)},
    ):
        assert set(ids(api.call("recommend", key=CHILDREN, k=300, **request))) == expected
    assert set(ids(api.call("list_items", key=CHILDREN, limit=300))) == harmless


def test_an_item_outside_a_keys_filter_looks_unknown(api, adult):
    def outcomes(id):
        answers = [
            api.call("recommend", key=CHILDREN, history=[id]),
            api.call("recommend", key=CHILDREN, candidates=[id], exclude=[id]),
            api.call("explain", key=CHILDREN, item_id=id),
            api.call("list_items", key=CHILDREN, filter=f"id = '{id}'"),
            vars(refusal(api, "get_item", key=CHILDREN, id=id)),
            vars(refusal(api, "write_items", key=CHILDREN, items=[{"id": id, "on_sale": True}])),
        ]
        for page in answers[:2]:
            del page["recommendation_id"]
        return json.dumps(answers, sort_keys=True).replace(f'{id}"', 'ID"').replace(f"{id}'", "ID'")

    assert outcomes(adult) == outcomes("never-made")


def test_an_attribute_outside_a_keys_list_looks_nonexistent(api, catalog, harmless):
    id, shown = min(harmless), ["category", "on_sale", "title"]

    def outcomes(name):
        refusals = [
            refusal(api, "recommend", key=CHILDREN, filter=f"{name} = 1"),
            refusal(api, "recommend", key=CHILDREN, fields=[name]),
            refusal(api, "recommend", key=CHILDREN, caps=[{"attribute": name, "max": 1}]),
            refusal(api, "recommend", key=CHILDREN, slots=[{"filter": f"{name} = 1", "positions": [1]}]),
            refusal(api, "list_items", key=CHILDREN, filter=f"{name} = 1"),
            refusal(api, "write_items", key=CHILDREN, items=[{"id": id, name: 1}]),
        ]
        return [str(refused).replace(name, "NAME") for refused in refusals]

    assert outcomes("price") == outcomes("prics")
    assert sorted(api.call("get_schema", key=CHILDREN)["attributes"]) == shown
    assert sorted(api.call("get_item", key=CHILDREN, id=id)["fields"]) == shown
    region = {"q": "GB", "limit": 300}  # Only `regions` holds this word.
    assert ids(api.call("list_items", **region)) and not ids(api.call("list_items", key=CHILDREN, **region))


def test_a_restricted_key_writes_what_it_sees_and_never_gets_the_whole_catalog(api, catalog, harmless):
    id = min(harmless)
    assert api.call("write_items", key=CHILDREN, items=[{"id": id, "title": catalog[id]["title"]}])[
        "feed_position"
    ]
    for name, fields in {
        "export_items": {},
        "change_schema": {},
        "list_versions": {},
        "roll_back": {},
    }.items():
        assert refusal(api, name, key=CHILDREN, **fields).code == "forbidden"
    assert api.call("get_status", key=CHILDREN).get("items") is None


def test_a_key_whose_filter_does_not_fit_is_refused_and_only_the_log_says_why(api, server):
    for name in ("recommend", "list_items", "get_schema"):
        refused = refusal(api, name, key="stale-secret")
        assert refused.code == "forbidden" and "certificate" not in refused.detail
    assert "certificate" in server.wait_for("key refused")["cause"]


def test_logs_carry_the_request_id_and_no_key_history_or_user(api, server):
    mark = f"trace-{api.name}"
    api.call("recommend", request_id=mark, history=["private-item"], user_id="private-user")
    assert api.request_id == mark
    refusal(api, "recommend", filter="title = private-word", request_id='"quoted" id')
    assert '"' not in api.request_id
    refusal(api, "get_item", id="private-item")
    refusal(api, "recommend", key="mistyped-secret")
    api.call("erase_user", id="private-user")
    api.call("get_status")
    (line,) = [line for line in server.log() if line.get("request_id") == mark]
    assert (line["method"], line["status"], line["caller"]) == ("recommend", "ok", "the key 'root'")
    text = server.log_path.read_text()
    assert "private-" not in text and "-secret" not in text
    assert all(line.startswith("{") for line in text.splitlines())


def test_only_listed_origins_get_cors_headers(http):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for origin, allowed in (
        ("https://shop.example", "https://shop.example"),
        ("https://other.example", None),
    ):
        preflight = http.options("/v1/recommend", headers=asking | {"origin": origin})
        assert preflight.headers.get("access-control-allow-origin") == allowed
        answer = http.post("/v1/recommend", headers={"origin": origin})
        assert answer.headers.get("access-control-allow-origin") == allowed


def test_with_no_keys_only_our_own_pages_can_write(open_server):
    def status(path, **headers):
        return httpx.post(open_server.url + path, content="{}", headers=headers).status_code

    assert status("/v1/items") == status("/v1/items", origin=open_server.url) == 200
    for headers in (
        {"origin": "https://other.example"},
        {"origin": "null"},
        {"origin": "http://[bad"},
        {"origin": "http://127.0.0.1:1"},
    ):
        for path in ("/v1/items", "/v1/events", "/v1/schema", "/v1/versions/rollback"):
            assert status(path, **headers) == 403
        assert status("/v1/recommend", **headers) == 200


def test_with_no_keys_only_a_loopback_name_is_answered(open_server, http):
    calls = [(route.method, route.path.format(**IN_PATH)) for route in ROUTES]
    with httpx.Client(base_url=open_server.url) as client:
        for host in ("rebound.example:8080", "localhost.example", "127.0.0.1.example", "[bad", ""):
            for method, path in [*calls, ("GET", "/metrics")]:
                assert client.request(method, path, headers={"host": host}).status_code == 403
        for host in ("localhost", "LocalHost:9", "127.0.0.2:8080", "[::1]:8080"):
            assert client.get("/v1/versions", headers={"host": host}).status_code == 200
    assert http.get("/v1/versions", headers={"host": "shop.example"}).status_code == 200  # It has keys.


def test_with_no_keys_a_page_can_only_query_over_grpc_too(open_server):
    page = [("origin", "https://other.example")]
    with closing(Grpc(open_server)) as api:
        assert api.stub.Recommend(espalier_pb2.RecommendRequest(), metadata=page).items
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            api.stub.ExportItems(espalier_pb2.ExportItemsRequest(), metadata=page)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_an_address_beyond_loopback_needs_keys(host):
    with pytest.raises(InvalidInput, match="needs --keys"):
        Ports(host).check(Keys())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[]", "no keys"),
        ("{", "not a JSON list"),
        ('[{"name": "a", "key": "", "scopes": []}]', r"\$\[0\].key"),
        ('[{"name": "a", "key": "s3cret", "scopes": ["all"]}]', "'all'"),
        ('[{"name": "a", "key": "s3cret", "scopes": [], "filters": "x"}]', "unknown field `filters`"),
        ('[{"name": "a", "key": "s3cret", "scopes": [], "filter": ""}]', "filter"),
        (
            '[{"name": "a", "key": "s3cret", "scopes": []}, {"name": "b", "key": "s3cret", "scopes": []}]',
            "same",
        ),
    ],
)
def test_a_bad_key_file_is_refused_without_showing_a_key(tmp_path, text, cause):
    (path := tmp_path / "keys.json").write_text(text)
    with pytest.raises(InvalidInput, match=cause) as raised:
        Keys.read(path)
    assert "s3cret" not in str(raised.value)


def test_a_key_file_may_have_a_byte_order_mark_and_an_empty_attribute_list_hides_all(tmp_path):
    text = '[{"name": "a", "key": "k", "scopes": ["query"], "attributes": []}]\r\n'
    (path := tmp_path / "keys.json").write_text(text, "utf-8-sig")
    keys = Keys.read(path)
    assert keys.identify({b"authorization": b"bearer k"}).attributes == ()
    with pytest.raises(Unauthenticated):
        keys.identify({b"authorization": b"Basic k"})
