"""User tokens, on both transports: who is let in, what they may do, and how much."""

import json
import time
import uuid
from datetime import datetime

import httpx
import jwt
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from espalier.api.keys import KeyEntry, Keys
from espalier.api.routes import ROUTES
from espalier.catalog.schema import Schema
from espalier.errors import InvalidInput, LimitExceeded, RateLimited, Unauthenticated
from espalier.serving.allowance import Allowances
from espalier.serving.calls import view_of
from tests.support.server import Server
from tests.support.transports import ids, refusal

SECRET, OTHER_SECRET = "web-secret-" + "w" * 53, "slow-secret-" + "s" * 52
WEB = {"name": "web", "key": "web-key", "scopes": ["query", "users"], "token_secret": SECRET}
KEYS = [
    {"name": "root", "key": "root-secret", "scopes": ["query", "users", "write", "admin"]},
    WEB | {"scopes": ["query", "users", "write", "admin"]},  # None of which its tokens may inherit.
    WEB | {"name": "children", "key": "a.dotted.key", "filter": "age_rating = 0", "attributes": ["title"]},
    WEB
    | {"name": "slow", "key": "slow-key", "token_secret": OTHER_SECRET}
    | {"token_events": ["view_item", "wish"], "token_events_per_minute": 3},
]


def sign(user, kid="web", secret=SECRET, algorithm="HS256", **claims):
    claims = {"sub": user, "exp": int(time.time()) + 600, "jti": uuid.uuid4().hex} | claims
    given = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(given, secret, algorithm, {"kid": kid} if kid else {})


def identify(keys, token):
    return keys.identify({b"authorization": b"Bearer " + token.encode()})


@pytest.fixture(scope="module")
def server(shop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "keys.json").write_text(json.dumps(KEYS))
    with Server.of(shop, folder, "--keys", folder / "keys.json", "--log-level", "debug") as server:
        yield server


@pytest.fixture
def user():
    return f"private-{uuid.uuid4().hex}"


@pytest.fixture
def stored(server):
    with server.client("root-secret") as client:
        yield lambda user: client.user(user).events


def test_a_token_gets_its_users_page_whether_or_not_it_names_them(api, user):
    token, events = sign(user), [{"item_id": "item-3"}, {"item_id": "item-27", "user_id": user}]
    assert api.call("add_events", key=token, events=events) == {"accepted": 2}
    own = ids(api.call("recommend", user_id=user))
    assert own != ids(api.call("recommend"))
    assert ids(api.call("recommend", key=token)) == ids(api.call("recommend", key=token, user_id=user)) == own
    (answer,) = api.call("recommend_batch", key=token, requests=[{}])["responses"]
    assert ids(answer.get("page", answer)) == own


def test_a_token_gets_nothing_of_another_user(api, user, stored):
    token, other = sign(user), f"{user} "
    assert refusal(api, "recommend", key=token, user_id=other).code == "forbidden"
    refused, answered = api.call("recommend_batch", key=token, requests=[{"user_id": other}, {}])["responses"]
    assert refused["error"]["code"] == "forbidden" and "error" not in answered
    events = [{"item_id": "item-3"}, {"item_id": "item-3", "user_id": other}]
    assert refusal(api, "add_events", key=token, events=events).code == "forbidden"
    assert stored(user) == stored(other) == []


def test_every_other_route_is_closed_to_a_token(api, server, user):
    token, in_path = sign(user), {"id": user, "name": "x", "number": 1}
    for route in ROUTES:
        if route.name not in ("recommend", "recommend_batch", "get_item", "add_events"):
            fields = {name: value for name, value in in_path.items() if f"{{{name}}}" in route.path}
            refused = refusal(api, route.name, key=token, **fields)
            assert refused.code == "forbidden" and "user token" in refused.detail
    assert httpx.get(f"{server.url}/metrics", headers={"authorization": f"Bearer {token}"}).status_code == 403


@pytest.mark.filterwarnings("ignore::jwt.InsecureKeyLengthWarning")
def test_a_token_that_is_not_sound_gets_nothing(api, user, stored):
    head, body, signature = (sound := sign(user)).split(".")
    api.call("recommend", key=sound)  # Its parts must not pass for having been seen.
    now, unsigned = int(time.time()), "not signed HS256"
    faults = {
        sign(user, exp=now - 1): "expired",
        sign(user, exp=now - 86_400): "expired",
        sign(user, exp=now * 1000): "milliseconds",
        sign(user, exp=float("inf")): "exp",
        sign(user, exp=None): '"exp"',
        sign(user, nbf=now + 3600): "not yet valid",
        sign(user, aud="another service"): "audience",
        sign(None): '"sub"',
        sign(7): "must be a string",
        sign(""): "`sub`",
        sign("u" * 1025): "`sub`",
        sign("\ud800"): "`sub`",
        f"{head}.{sign('other').split('.')[1]}.{signature}": unsigned,
        f"{sign(user, 'children').split('.')[0]}.{body}.{signature}": unsigned,
        f"{head}.{body}.{sign('other').split('.')[2]}": unsigned,
        f"{head}.{body}.": unsigned,
        sign(user, secret=None, algorithm="none"): unsigned,
        sign(user, algorithm="HS512"): unsigned,
        sign(user, secret=OTHER_SECRET): unsigned,
        sign(user, secret="web-key"): unsigned,
        sign(user, "root", "root-secret"): unsigned,
        sign(user, "unknown"): unsigned,
        sign(user, None): unsigned,
        "not.a.token": unsigned,
        f"{head}.{body}": "not known",
        SECRET: "not known",
    }
    for token, cause in faults.items():
        for name, fields in ("recommend", {}), ("add_events", {"events": [{"item_id": "item-3"}]}):
            refused = refusal(api, name, key=token, **fields)
            assert refused.code == "unauthenticated" and cause in refused.detail, cause
    assert stored(user) == []
    assert api.call("recommend", key=sign(user, iat=now + 20, nbf=now + 20))["items"]  # A clock runs ahead.
    assert api.call("get_status", key="a.dotted.key")["scopes"] == ["query", "users"]


def test_a_token_that_has_been_accepted_still_expires(monkeypatch):
    keys, token, later = Keys([KeyEntry(**WEB)]), sign("u"), time.time() + 601
    assert identify(keys, token) is identify(keys, token)
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(Unauthenticated, match="expired"):
        identify(keys, token)


def test_all_of_a_keys_tokens_share_one_view():
    keys, schema = Keys([KeyEntry(**WEB)]), Schema({})
    first, second = (identify(keys, sign(user)).token for user in ("private-1", "private-2"))
    assert view_of(first.key, schema) is view_of(second.key, schema)
    assert "private" not in repr(first)


def test_a_tokens_events_take_the_servers_time_and_a_usual_type(api, user, stored):
    events = [
        {"item_id": "item-3", "time": "2001-01-01T00:00:00Z"},
        {"item_id": "item-4", "time": "2999-01-01T00:00:00Z", "type": "add_to_cart", "quantity": 2},
        {"item_id": "item-5", "quantity": 1},  # With no type, a key's would count as a sale.
        {"item_id": "item-6", "type": "dislike"},
    ]
    before = time.time() - 1
    api.call("add_events", key=sign(user), events=events)
    kept = stored(user)
    assert [event.type for event in kept] == ["view", "cart", "view", "dislike"]
    assert all(before < datetime.fromisoformat(event.time).timestamp() <= time.time() for event in kept)


def test_a_token_reports_no_purchase_value_or_return(api, user, stored):
    token = sign(user)
    for fault in (
        *({"type": type} for type in ("purchase", " Purchase", "return", "refund", "wish")),
        *({"value": value} for value in (9.5, 0)),
        {"quantity": -1},
    ):
        events = [{"item_id": "item-3"}, {"item_id": "item-4"} | fault]
        refused = refusal(api, "add_events", key=token, events=events)
        assert refused.code == "forbidden" and f"events[1].{next(iter(fault))}" in refused.detail
    assert stored(user) == []


def test_a_key_chooses_the_types_of_its_tokens_events(api, user, stored):
    token = sign(user, "slow", OTHER_SECRET)
    api.call("add_events", key=token, events=[{"item_id": "item-3"}, {"item_id": "item-3", "type": "wish"}])
    refused = refusal(api, "add_events", key=token, events=[{"item_id": "item-3", "type": "cart"}])
    assert "view, wish" in refused.detail
    assert [event.type for event in stored(user)] == ["view", "wish"]


def test_a_tokens_event_ids_stop_its_own_retries_and_none_of_the_shops_events(api, server, user, stored):
    view = {"item_id": "item-3", "event_id": "order-1"}
    for _ in range(2):
        api.call("add_events", key=sign(user), events=[view])
    api.call("add_events", events=[view | {"user_id": user, "type": "purchase", "value": 5}])
    assert [event.type for event in stored(user)] == ["view", "purchase"]
    log = pq.read_table(pa.BufferReader(api.call("export_events", user=user)["parquet"]))
    assert sorted(log["type"].to_pylist()) == ["purchase", "view"]


def test_a_token_sees_what_its_key_sees(api, catalog, user, stored):
    token = sign(user, "children")
    harmless = {id for id, item in catalog.items() if item["age_rating"] == 0 and item["available"]}
    adult = next(id for id, item in catalog.items() if item["age_rating"] == 18)
    assert set(ids(api.call("recommend", key=token, k=400))) == harmless
    assert list(api.call("get_item", key=token, id=min(harmless))["fields"]) == ["title"]
    assert refusal(api, "recommend", key=token, fields=["price"]).code == "invalid"
    api.call("write_items", items=[{"id": "withdrawn", "age_rating": 0}])
    api.call("write_items", items=[{"id": "withdrawn", "_delete": True}])

    def outcomes(id):
        events = [{"item_id": min(harmless)}, {"item_id": id}]
        refusals = (
            refusal(api, "add_events", key=token, events=events),
            refusal(api, "get_item", key=token, id=id),
        )
        return [str(vars(refused)).replace(id, "ID") for refused in refusals]

    assert outcomes(adult) == outcomes("never-made") == outcomes("withdrawn")
    assert stored(user) == []


def test_a_users_events_are_limited_whatever_the_token(api, user, stored):
    def send(user, count):
        return {"key": sign(user, "slow", OTHER_SECRET), "events": [{"item_id": "item-3"}] * count}

    assert refusal(api, "add_events", **send(user, 4)).code == "limit_exceeded"
    assert api.call("add_events", **send(user, 0)) == {"accepted": 0}
    api.call("add_events", **send(user, 3))
    refused = refusal(api, "add_events", **send(user, 3))
    assert refused.status in (429, "RESOURCE_EXHAUSTED") and "token_events_per_minute of 3" in refused.detail
    assert len(stored(user)) == 3
    api.call("add_events", **send(f"{user}-2", 3))
    api.call("add_events", key="slow-key", events=[{"user_id": user, "item_id": "item-3"}] * 4)
    assert api.call("recommend", key=sign(user, "slow", OTHER_SECRET))["items"]
    events = [{"item_id": "item-3"}] * 121
    assert "of 120" in refusal(api, "add_events", key=sign(user), events=events).detail


def test_an_allowance_refills_evenly_and_its_memory_is_bounded():
    now = [1e6 + 0.1]
    allowances = Allowances(most_users=10, clock=lambda: now[0])

    def taken():
        for count in range(1000):
            try:
                allowances.spend("u", 1, 7)
            except RateLimited:
                return count
        raise AssertionError("there is no limit")

    assert taken() == 7
    now[0] += 30
    assert taken() == 3
    now[0] += 3600
    with pytest.raises(LimitExceeded):
        allowances.spend("u", 8, 7)
    assert taken() == 7
    for number in range(100):
        allowances.spend(str(number), 1, 7)
        assert taken() == 0  # A user who keeps trying is not the one forgotten.
    assert len(allowances) == 10
    now[0] += 61
    assert len(allowances) == 0


def test_no_log_line_holds_a_token_or_its_user(api, server, user):
    token, expired = sign(user), sign(user, exp=1)
    api.call("add_events", key=token, events=[{"item_id": "item-3"}], request_id=f"trace-{api.name}")
    refusal(api, "recommend", key=token, user_id="private-other")
    refusal(api, "get_user", key=token, id=user)
    refusal(api, "recommend", key=expired)
    refusal(api, "recommend", key=sign(user, kid="private-kid"))
    api.call("get_status")
    (line,) = [line for line in server.log() if line.get("request_id") == f"trace-{api.name}"]
    assert (line["method"], line["caller"]) == ("add_events", "a user token of the key 'web'")
    text = server.log_path.read_text()
    assert not [part for part in ("private-", "-secret", "eyJ", *token.split(".")) if part in text]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ([WEB | {"token_secret": "web-secret".ljust(31, "w")}], "fewer than 32 bytes"),
        ([WEB | {"scopes": ["query"]}], "needs the scopes"),
        ([WEB | {"key": SECRET}], "also a key"),
        ([WEB, {"name": "other", "key": SECRET, "scopes": []}], "also a key"),
        ([{"name": "web", "key": "old", "scopes": []}, WEB], "its name"),
        ([WEB | {"token_secret": f"ssh-rsa {SECRET}"}], "random text"),
        ([WEB | {"token_secret": None, "token_events": []}], "no token_secret"),
        ([WEB | {"token_events_per_minute": 0}], "token_events_per_minute"),
    ],
)
def test_unsafe_settings_are_refused_without_showing_a_secret(tmp_path, keys, cause):
    (path := tmp_path / "keys.json").write_text(json.dumps(keys))
    with pytest.raises(InvalidInput, match=cause) as raised:
        Keys.read(path)
    assert "web-secret" not in str(raised.value)
