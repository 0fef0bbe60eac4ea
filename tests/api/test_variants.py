"""Products with variants, through real servers: both transports, both feeds, and keys that see a part."""

import io
import json
from contextlib import ExitStack, closing

import pyarrow.parquet as pq
import pytest

from espalier import RecommendRequest
from tests.support.forked import espalier
from tests.support.redis import RedisServer
from tests.support.server import Server
from tests.support.shop import trained_shop
from tests.support.transports import Http, ids, refusal

SCOPES = ["query", "users", "write", "admin"]
KEYS = [
    {"name": "root", "key": "root", "scopes": SCOPES},
    {"name": "medium", "key": "medium", "scopes": SCOPES, "filter": "size = 'M'", "attributes": ["price"]},
    {"name": "titles", "key": "titles", "scopes": SCOPES, "attributes": ["title"]},
]
SMOCK, CAP, PLAIN = "item-1", "item-2", "item-3"
RANGE = [
    {"id": SMOCK, "available": True, "title": "Linen smock", "price": 42},
    {"id": CAP, "available": True, "price": 9},
    {"id": PLAIN, "available": True},
    {"id": "ZQ-L", "_parent": SMOCK, "available": True, "size": "L", "price": 20},
    {"id": "ZQ-M", "_parent": SMOCK, "available": True, "size": "M"},
    {"id": "CAP-S", "_parent": CAP, "available": True, "size": "S"},
]


@pytest.fixture(scope="module", params=["embedded", "redis"])
def server(request, shop, tmp_path_factory):
    """On Redis it has no builder, so whatever a page shows there needed no build."""
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "keys.json").write_text(json.dumps(KEYS))
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(folder / "redis")) if request.param == "redis" else None
        flags = "--keys", folder / "keys.json", *(["--redis", redis.url] if redis else [])
        server = stack.enter_context(Server.of(shop, folder, *flags))
        server.redis = redis
        with server.client("root") as client:
            client.change_schema({"size": "text"})
        yield server


@pytest.fixture
def api(transport, server):
    with closing(transport(server, "root")) as api:
        write(api, *RANGE)
        yield api


def write(api, *changes, **options):
    return api.call("write_items", items=list(changes), **options)


def offers(api, **asked):
    """Each product of the range that is on the page, with its variant."""
    page = api.call("recommend", k=300, **asked)
    assert len(set(ids(page))) == len(page["items"])
    return {item["id"]: item.get("variant_id") for item in page["items"] if item["id"] in (SMOCK, CAP, PLAIN)}


def told(api, id, **asked):
    answer = api.call("explain", item_id=id, **asked)
    return answer["reasons"], answer.get("variant_id")


def test_a_page_offers_one_variant_and_follows_its_stock_at_once(api):
    assert offers(api) == {SMOCK: "ZQ-L", CAP: "CAP-S", PLAIN: None}
    (item,) = api.call("recommend", filter="size = 'M'", fields=["title", "size", "price"])["items"]
    assert (item["variant_id"], item["fields"]) == (
        "ZQ-M",
        {"title": "Linen smock", "size": "M", "price": 42},
    )
    assert offers(api, filter="size = 'M' AND price < 30") == {}
    assert offers(api, filter=f"id = '{SMOCK}' AND variant_id != 'ZQ-L'") == {SMOCK: "ZQ-M"}
    assert told(api, SMOCK) == ([], "ZQ-L") and told(api, "ZQ-M") == ([], "ZQ-M")

    write(api, {"id": "ZQ-M", "available": False})
    assert offers(api, filter="size = 'M'") == {} and offers(api)[SMOCK] == "ZQ-L"
    assert told(api, "ZQ-M") == (["unavailable"], None)
    write(api, {"id": "ZQ-L", "available": False}, {"id": CAP, "available": False})
    assert offers(api) == {PLAIN: None}


def test_a_variant_stands_for_its_product_except_as_a_candidate(api):
    user = f"shopper-{api.name}"
    api.call("add_events", events=[{"user_id": user, "item_id": "ZQ-M"}])
    expected = api.call("recommend", history=[SMOCK])["items"]
    for asked in ({"history": ["ZQ-M"]}, {"user_id": user}):
        assert api.call("recommend", **asked)["items"] == expected
        assert told(api, "ZQ-L", **asked) == (["in_history"], None)
    assert SMOCK not in offers(api, exclude=["ZQ-M"])
    assert offers(api, candidates=["ZQ-M", CAP]) == {SMOCK: "ZQ-M", CAP: "CAP-S"}
    assert told(api, "ZQ-L", candidates=["ZQ-M"]) == (["not_a_candidate"], None)


def test_rules_read_variants(api):
    slots, boosts = [{"filter": "size = 'M'", "positions": [2]}], [{"filter": "size = 'M'", "factor": 2}]
    item = api.call("recommend", slots=slots, boosts=boosts)["items"][1]
    assert (item["variant_id"], item["source"], item["boost"]) == ("ZQ-M", "slot", 2)
    (item,) = api.call("recommend", filter="size = 'L'", boosts=boosts)["items"]
    assert item["boost"] == 1

    caps = [{"attribute": "size", "max": 1}]
    assert "only variants have 'size'" in refusal(api, "recommend", caps=caps).detail
    write(api, *({"id": id, "available": False} for id in (SMOCK, CAP)))
    assert "only variants have 'size'" in refusal(api, "recommend", caps=caps).detail


def test_the_catalog_lists_variants_under_what_they_show(api):
    item = api.call("get_item", id="ZQ-M")
    assert (item["parent"], item["state"], item["fields"]["title"]) == (SMOCK, "indexed", "Linen smock")
    assert api.call("get_item", id=SMOCK).get("parent") is None
    assert ids(api.call("list_items", filter="size = 'M'")) == ["ZQ-M", SMOCK]
    assert ids(api.call("list_items", q="linen smock")) == ["ZQ-L", "ZQ-M", SMOCK]
    assert ids(api.call("list_items", q=f"{SMOCK} zq-m")) == ["ZQ-M"]
    status = api.call("get_status")
    assert [int(status[name]) for name in ("items", "indexed", "pending", "unplaced")] == [300, 300, 0, 0]


def test_a_variant_without_its_product_is_never_offered(api):
    write(api, {"id": "stray", "_parent": "missing", "available": True, "size": "XXL"})
    assert ids(api.call("recommend", filter="size = 'XXL'")) == []
    assert told(api, "stray")[0] and refusal(api, "get_item", id="missing").code == "not_found"
    write(api, {"id": "stray", "_delete": True})


def test_a_key_sees_only_the_variants_that_pass_and_their_products(api):
    user, hidden = f"guest-{api.name}", ["ZQ-L", "CAP-S", CAP, PLAIN]
    api.call("add_events", events=[{"user_id": user, "item_id": id} for id in ("ZQ-L", "CAP-S")])
    assert api.call("get_item", id="ZQ-M", key="titles")["fields"] == {"title": "Linen smock"}
    assert "unknown attribute" in refusal(api, "recommend", filter="size = 'M'", key="titles").detail

    api.key = "medium"
    page = api.call("recommend", fields=["price"])
    assert [(item["variant_id"], item["fields"]) for item in page["items"]] == [("ZQ-M", {"price": 42})]
    own = api.call("recommend", user_id=user, fields=["price"])
    assert own | {"recommendation_id": page["recommendation_id"]} == page
    for name in ("history", "exclude", "candidates"):
        assert api.call("recommend", **{name: [*hidden, "ZQ-M", SMOCK]})["unknown_ids"] == hidden
    assert ids(api.call("list_items")) == ["ZQ-M", SMOCK] and ids(api.call("list_items", q="zq-l")) == []
    for filter in ("variant_id = 'ZQ-L'", "price = 20"):  # Only the hidden variant would pass.
        assert offers(api, filter=filter) == {} and ids(api.call("list_items", filter=filter)) == []
        assert told(api, SMOCK, filter=filter) == (["filtered"], None)
        assert api.call("explain", item_id=SMOCK, boosts=[{"filter": filter, "factor": 2}])["boost"] == 1
    assert told(api, SMOCK) == ([], "ZQ-M")
    for id in hidden:
        assert told(api, id) == (["unknown"], None) and refusal(api, "get_item", id=id).code == "not_found"
    write(api, {"id": "ZQ-M", "available": False})
    assert offers(api) == {} and told(api, SMOCK) == (["unavailable"], None)


def test_a_key_names_only_a_product_that_it_sees_and_is_told_of_no_other_variant(api):
    write(api, {"id": "CAP-M", "_parent": CAP, "available": True, "size": "M"})
    api.key = "medium"
    for id in (PLAIN, "ZQ-L", "no-such-item"):
        for change in ({"id": "ZQ-M", "_parent": id}, {"id": id, "_parent": SMOCK}):
            assert refusal(api, "write_items", items=[change]).detail == f"no item has the ID '{id}'"
    moves = [{"id": id, "_parent": CAP} for id in ("ZQ-M", SMOCK)]
    refused = refusal(api, "write_items", items=moves)
    assert "cannot" in refused.detail and "ZQ-L" not in refused.detail
    write(api, moves[0])
    assert offers(api) == {CAP: "CAP-M"}
    write(api, {"id": "CAP-M", "_delete": True})
    assert offers(api) == {CAP: "ZQ-M"}


def test_a_key_still_reads_a_deleted_product_in_a_history(api):
    """`item-4` is the one to be ranked, so its score shows what the model read."""
    write(api, {"id": "other-M", "_parent": "item-4", "available": True, "size": "M"})
    asked = {"item_id": "item-4", "history": [SMOCK], "key": "medium"}
    before = api.call("explain", **asked)["score"]
    write(api, *({"id": id, "_delete": True} for id in (SMOCK, "ZQ-L", "ZQ-M")))
    after = api.call("explain", **asked)["score"]
    write(api, {"id": "other-M", "_delete": True})
    assert after == before


@pytest.mark.parametrize("server", ["redis"], indirect=True)
def test_raw_entries_make_variants_and_change_their_stock(api, server):
    with server.redis.client() as redis:

        def after(**entry):
            position = redis.xadd("espalier:feed", entry)
            return offers(api, min_feed_position=position).get(SMOCK)

        new = f"ZQ-A-{api.name}"
        assert after(id=new, _parent=SMOCK, available="true", size="XS") == new
        assert after(id=new, available="false") == "ZQ-L"
        assert after(id="ZQ-L", _parent="ZQ-L") == "ZQ-M"  # An unreadable parent takes it off sale.
        assert after(id="ZQ-M", _parent="CAP-S") is None  # There is one level.
        assert offers(api, filter="size = 'M'") == {}
        assert after(id=new, _delete="true") is None


def test_variants_last_through_builds_a_rollback_an_export_and_a_restart(server):
    def state():
        with closing(Http(server, "root")) as api:
            table = pq.read_table(io.BytesIO(api.call("export_items")["parquet"]))
            exported = {
                row["id"]: (row["_parent"], row["available"], row["price"]) for row in table.to_pylist()
            }
            shown = {id: exported[id] for id in (SMOCK, "ZQ-L", "ZQ-M")}
            return offers(api), offers(api, key="medium"), shown

    expected = (
        {SMOCK: "ZQ-M", CAP: "CAP-S", PLAIN: None},
        {SMOCK: "ZQ-M"},
        {SMOCK: (None, True, 42), "ZQ-L": (SMOCK, False, 20), "ZQ-M": (SMOCK, True, None)},
    )
    with server.client("root") as client:
        client.write_items([*RANGE, {"id": "ZQ-L", "available": False}])
        first = client.status().model
        publish = "versions", "publish", "--model", trained_shop(seed=1).model_path
        espalier(*publish, "--url", server.url, "--key", "root", check=True)
        assert client.status().model != first and state() == expected
        version = client.rollback()
        assert (version.model, version.items, version.unplaced) == (first, 300, 0) and state() == expected
        client.write_items([{"id": "CAP-A", "_parent": CAP, "available": True}])  # Only the feed has this.
    server.kill()
    server.start()
    assert state() == (expected[0] | {CAP: "CAP-A"}, *expected[1:])
    with server.client("root") as client:
        client.write_items([{"id": "CAP-A", "_delete": True}])


def test_a_variant_that_becomes_a_product_is_served_at_once(server):
    with server.client("root") as client:
        client.write_items([{"id": "loose", "_parent": CAP, "available": True, "title": "rugged red tent"}])
        client.publish(client.status().model)
        client.write_items([{"id": "loose", "_parent": None}])
        assert [item.id for item in client.recommend(RecommendRequest(candidates=["loose"])).items] == [
            "loose"
        ]
        client.write_items([{"id": "loose", "_delete": True}])
