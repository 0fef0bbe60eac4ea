"""Users and the event log in running services: both transports, both stores, and the commands."""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from espalier import Event
from espalier.api.client import Client
from espalier.cli.main import build_app
from espalier.errors import Forbidden, InvalidInput, NotReady, Overloaded, StoreUnavailable
from espalier.files.events import read_events
from tests.support.transports import Http, refusal


@pytest.fixture
def user():
    return f"shopper/{uuid.uuid4()} é"


def espalier(server, *arguments, key="root-secret"):
    command = [*map(str, arguments), "--url", server.url, "--key", key]
    return CliRunner().invoke(build_app(command), command, catch_exceptions=False)


def items_of(api, user, **options):
    return [event["item_id"] for event in api.call("get_user", id=user, **options)["events"]]


def exported(api, **query):
    return pq.read_table(pa.BufferReader(api.call("export_events", **query)["parquet"]))


def test_a_visitor_is_merged_listed_read_exported_and_erased(api, user):
    visitor, bought = f"visitor {user}", {"type": "purchase", "value": 9.5, "quantity": 2.0}
    event = {"item_id": "item-3", "time": "2020-05-01T12:00:00Z", **bought}
    api.call("add_events", events=[event | {"user_id": visitor}, {"user_id": user, "item_id": "item-4"}])
    for _ in range(2):
        api.call("merge_user", id=user, **{"from": visitor})
    assert api.call("get_user", id=user)["events"][0] == event
    assert (items_of(api, user), items_of(api, visitor)) == (["item-3", "item-4"], [])
    users, listed = set(), {}
    while not users or listed:
        answer = api.call("list_users", limit=20, **listed)
        users.update(answer["users"])
        listed = {"cursor": cursor} if (cursor := answer.get("next_cursor")) else {}
    assert user in users and visitor not in users
    assert exported(api, user=user)["item_id"].to_pylist() == ["item-3", "item-4"]
    api.call("erase_user", id=user)
    assert {user, visitor}.isdisjoint(exported(api)["user_id"].to_pylist())
    assert refusal(api, "list_users", cursor="nonsense").field == "cursor"
    assert refusal(api, "merge_user", id=user, **{"from": ""}).code == "invalid"


def test_a_key_gets_only_what_it_may_see(embedded, user):
    with closing(Http(embedded, "root-secret")) as api:
        bag, other = (
            api.call("list_items", filter=f"category {is_} 'bags'")["items"][0]["id"] for is_ in ("=", "!=")
        )
        api.call("add_events", events=[{"user_id": user, "item_id": id} for id in (other, bag, "unknown")])
        assert items_of(api, user, key="bags-secret") == [bag]
        assert items_of(api, user, key="users-secret") == [other, bag, "unknown"]
        for key, name, fields in [
            ("users-secret", "list_users", {}),
            ("users-secret", "export_events", {}),
            ("query-secret", "get_user", {"id": user}),
            ("query-secret", "merge_user", {"id": "thief", "from": user}),
        ]:
            assert refusal(api, name, key=key, **fields).code == "forbidden"


def test_a_push_that_is_longer_than_a_history_is_exported_once(server, user, tmp_path):
    items, out = [f"item-{n}" for n in range(80)], tmp_path / "log.parquet"
    (tmp_path / "events.csv").write_text("user,item\n" + "".join(f"{user},{item}\n" for item in items))
    for _ in range(2):
        espalier(server, "events", "push", tmp_path / "events.csv", "--batch-size", 30)
    assert "80 events" in espalier(server, "events", "export", "--out", out, "--user", user).output
    assert read_events(out)["item"].to_pylist() == items and out.stat().st_mode & 0o777 == 0o600
    for since, count in {0: 80, "20200101": 0, "2200-01-01T00:00:00+01:00": 0, time.time() + 60: 0}.items():
        result = espalier(server, "events", "export", "--out", out, "--user", user, "--since", since)
        assert f"Wrote {count} events" in result.output
    with pytest.raises(InvalidInput, match="--since"):
        espalier(server, "events", "export", "--out", out, "--since", "yesterday")
    with pytest.raises(Forbidden):
        espalier(server, "events", "export", "--out", out, key="users-secret")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["events.csv", "log.parquet"]


def test_each_stored_user_gets_one_page_though_the_service_is_busy(server, user, tmp_path, monkeypatch):
    out, real, calls = tmp_path / "pages.jsonl", Client.recommend_batch, []

    def busy_at_first(client, requests):
        calls.append(requests)
        return [Overloaded("busy")] * len(requests) if len(calls) == 1 else real(client, requests)

    monkeypatch.setattr(Client, "recommend_batch", busy_at_first)
    with server.client("root-secret") as client:
        client.add_events([Event(f"{user}{n}", f"only-{n}") for n in range(70)])
    espalier(server, "recommend", "--all-users", "--out", out, "--request", '{"k": 3}')
    lines = [json.loads(line) for line in out.read_bytes().splitlines()]
    pages = {line["user_id"]: line for line in lines}
    assert len(pages) == len(lines) and len(pages[f"{user}0"]["items"]) == 3
    assert [pages[f"{user}{n}"]["unknown_ids"] for n in range(70)] == [[f"only-{n}"] for n in range(70)]
    before = out.read_bytes()
    with pytest.raises(InvalidInput):
        espalier(server, "recommend", "--all-users", "--out", out, "--request", '{"filter": "nope > 1"}')
    assert out.read_bytes() == before
    assert espalier(server, "recommend", "--all-users").exit_code == 2


def test_acknowledged_events_are_logged_once_through_a_kill_of_redis(on_redis, user):
    def send(number):
        deadline = time.monotonic() + 60
        while True:
            try:
                return client.add_events(
                    [Event(user, f"{number}-{n}", None, f"{number}-{n}") for n in range(5)]
                )
            except (NotReady, StoreUnavailable):
                assert time.monotonic() < deadline
                time.sleep(0.02)

    with on_redis.client("root-secret") as client, ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(send, number) for number in range(60)]
        calls[20].result()
        on_redis.histories.kill()
        on_redis.histories.start()
        assert [call.result() for call in calls]
        logged = pq.read_table(pa.BufferReader(client.export_events(user=user)))["item_id"].to_pylist()
    assert len(logged) == len(set(logged)) == 300
