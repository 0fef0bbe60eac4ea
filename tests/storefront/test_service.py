"""Histories and rules in running services: both transports, both stores."""

import json
import math
import shutil
import time
import uuid
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

import pytest
from typer.testing import CliRunner

from espalier import Event, PastEvent, RecommendRequest
from espalier.cli.main import build_app
from espalier.errors import Forbidden, InvalidInput, LimitExceeded
from tests.inventory.workers import eventually
from tests.support.transports import Grpc, Http, ids, refusal

HISTORY = ["item-3", "item-40", "item-7"]


@pytest.fixture
def user():
    return f"shopper/{uuid.uuid4()} é"


@pytest.fixture
def http(embedded):
    with closing(Http(embedded, "root-secret")) as api:
        yield api


def add(api, user, items):
    return api.call("add_events", events=[{"user_id": user, "item_id": item} for item in items])


def by_user(api, user, **request):
    """The page once the stored history is in it. On a busy machine, a read can pass for a stalled one."""
    deadline = time.monotonic() + 60
    while (page := api.call("recommend", user_id=user, **request))["notices"]:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return page


def stored(api, user):
    """A history of distinct IDs that name no item comes back, in order, as `unknown_ids`."""
    return by_user(api, user, k=1)["unknown_ids"]


def test_the_next_request_reflects_each_event_and_then_its_own_history(api, user):
    pages = []
    for seen in range(3):
        assert add(api, user, HISTORY[seen : seen + 1]) == {"accepted": 1}
        pages.append(ids(by_user(api, user)))
        assert pages[-1] == ids(api.call("recommend", history=HISTORY[: seen + 1]))
    both = ids(by_user(api, user, history=["item-100"]))
    assert both == ids(api.call("recommend", history=[*HISTORY, "item-100"]))
    assert both != ids(api.call("recommend", history=["item-100", *HISTORY]))
    assert ids(by_user(api, user)) == pages[-1] != pages[0]
    assert api.call("explain", user_id=user, item_id="item-40")["reasons"][-1] == "in_history"

    api.call("erase_user", id=user)
    assert ids(by_user(api, user)) == ids(api.call("recommend"))


def test_times_event_ids_and_the_bound_hold_over_the_wire(api, user):
    events = [
        {"user_id": user, "item_id": "later", "time": "2020-01-01T11:30:00Z", "event_id": "1"},
        {"user_id": user, "item_id": "earlier", "time": "2020-01-01T12:00:00+01:00", "event_id": "2"},
    ]
    api.call("add_events", events=events)
    api.call("add_events", events=events)
    ahead = [{"user_id": user, "item_id": "x"}, {**events[0], "time": "2999-01-01T00:00:00Z"}]
    refused = refusal(api, "add_events", events=ahead)
    assert (refused.code, refused.field) == ("invalid", "events[1].time")
    assert stored(api, user) == ["earlier", "later"]
    add(api, user, map(str, range(49)))
    assert stored(api, user) == ["later", *map(str, range(49))]


def test_typed_events_give_one_page_whether_stored_or_in_the_request(api, user):
    past = [
        {"item_id": "item-3", "type": "view_item", "time": "2020-01-01T10:00:00Z"},
        {"item_id": "item-40", "type": "purchase", "time": "2020-01-02T10:00:00Z"},
        {"item_id": "item-7", "type": "dislike", "time": "2020-01-03T10:00:00Z"},
    ]
    api.call("add_events", events=[{"user_id": user, "value": 9.5, "quantity": 1, **each} for each in past])
    request = {"k": 1000, "exclude_types": ["purchase"], "at": "2020-01-04T00:00:00Z"}
    page = ids(by_user(api, user, **request))
    assert page == ids(api.call("recommend", events=past, **request))
    assert "item-3" in page and not {"item-40", "item-7"} & set(page)
    for source in {"user_id": user}, {"events": past}:
        told = api.call("explain", item_id="item-7", exclude_history=False, **source)
        assert told["reasons"] == ["disliked"]


def test_views_push_out_no_purchase_and_no_dislike(api, user):
    types = {"bought": "purchase", "item-7": "dislike"} | {f"seen-{n}": "view" for n in range(60)}
    api.call("add_events", events=[{"user_id": user, "item_id": id, "type": types[id]} for id in types])
    assert stored(api, user) == ["bought", *(f"seen-{n}" for n in range(10, 60))]
    assert ids(by_user(api, user, candidates=["item-7", "item-3"], exclude_history=False)) == ["item-3"]


def test_a_request_s_events_and_goal_are_checked(api):
    assert api.call("recommend", goal="wish")["notices"] == ["goal_not_learned"]
    assert refusal(api, "recommend", goal="dislike").field == "goal"
    assert refusal(api, "recommend", history=["item-3"], events=[{"item_id": "item-7"}]).field == "events"
    assert refusal(api, "recommend", events=[{"item_id": "item-7", "type": "x" * 65}]).code == "invalid"
    assert refusal(api, "recommend", events=[{"item_id": "item-7"}] * 10_001).code == "limit_exceeded"


def test_a_time_may_be_unix_seconds_but_not_milliseconds(http, user):
    times = {"later": 1_577_880_000.5, "earlier": 1_577_880_000, "first": "2020-01-01T11:59:59Z"}
    http.call("add_events", events=[{"user_id": user, "item_id": id, "time": times[id]} for id in times])
    assert stored(http, user) == ["first", "earlier", "later"]
    event = {"item_id": "item-3", "time": 1_577_880_000_000}
    for refused in (
        refusal(http, "add_events", events=[{"user_id": user, **event}]),
        refusal(http, "recommend", events=[event]),
    ):
        assert (refused.status, refused.field) == (422, "events[0].time") and "milliseconds" in refused.detail


def test_a_value_that_is_not_finite_is_refused_by_grpc_and_by_the_client(embedded, client, user):
    with closing(Grpc(embedded, "root-secret")) as api:
        event = {"user_id": user, "item_id": "x", "value": "NaN"}
        assert refusal(api, "add_events", events=[event]).field == "events[0].value"
    with pytest.raises(InvalidInput, match=r"events\[1\].quantity: expected a finite number"):
        client.add_events([Event(user, "x"), Event(user, "y", quantity=math.inf)])
    with pytest.raises(InvalidInput, match=r"events\[0\].time: expected a finite number"):
        client.recommend(RecommendRequest(events=[PastEvent("x", time=math.nan)]))


def test_each_request_of_a_batch_reads_its_own_user(api, user):
    add(api, user, ["one"])
    add(api, f"{user}2", ["other"])
    requests = [{"user_id": f"{user}2"}, {}, {"user_id": user}]
    pages = api.call("recommend_batch", requests=requests)["responses"]
    while any(page["notices"] for page in pages):
        by_user(api, user)
        pages = api.call("recommend_batch", requests=requests)["responses"]
    assert [page["unknown_ids"] for page in pages] == [["other"], [], ["one"]]


def test_without_the_users_scope_a_history_is_neither_read_nor_changed(api, user):
    add(api, user, ["kept"])
    calls = {
        "recommend": {"user_id": user},
        "explain": {"user_id": user, "item_id": "item-1"},
        "add_events": {"events": [{"user_id": user, "item_id": "added"}]},
        "erase_user": {"id": user},
    }
    for name, fields in calls.items():
        assert refusal(api, name, key="query-secret", **fields).code == "forbidden"
    assert stored(api, user) == ["kept"]


def test_a_stored_history_does_not_name_items_to_a_key_that_cannot_see_them(http, user):
    hidden = ids(http.call("list_items", filter="category != 'bags'", limit=2))
    add(http, user, hidden)
    assert by_user(http, user, key="bags-secret", exclude=hidden[1:])["unknown_ids"] == hidden[1:]


def test_histories_keep_off_the_feeds_redis(on_redis, user):
    with closing(Http(on_redis, "root-secret")) as api:
        add(api, user, HISTORY)
    with on_redis.feed.client() as feed, on_redis.histories.client() as histories:
        assert feed.keys("*history*") == []
        assert histories.exists(f"{{espalier:feed}}:history:{user}") and not histories.exists("espalier:feed")


@pytest.mark.parametrize("fault", ["down", "stalled"])
def test_without_its_store_a_request_is_answered_from_its_own_history(on_redis, transport, user, fault):
    def unreadable():
        return any("histories cannot be read" in each for each in api.call("get_status")["warnings"])

    def check_outage():
        assert unreadable()  # Before any request has found out.
        page = api.call("recommend", user_id=user, history=HISTORY[2:])
        assert page["notices"] == ["history_unavailable"]
        assert ids(page) == ids(api.call("recommend", history=HISTORY[2:]))
        assert api.call("write_items", items=[{"id": "item-1", "price": 5}])["feed_position"]

    with closing(transport(on_redis, "root-secret")) as api:
        add(api, user, HISTORY[:2])
        if fault == "stalled":
            with on_redis.histories.stalled():
                check_outage()
        else:
            on_redis.histories.kill()
            try:
                check_outage()
                assert refusal(api, "erase_user", id=user).code == "store_unavailable"
                event = {"user_id": user, "item_id": "lost"}
                assert refusal(api, "add_events", events=[event]).code == "store_unavailable"
            finally:
                on_redis.histories.start()
        assert ids(by_user(api, user, history=HISTORY[2:])) == ids(api.call("recommend", history=HISTORY))
        eventually(lambda: not unreadable())


def ranking(api):
    """Every eligible item, best first, with no rules."""
    page = api.call("recommend", history=HISTORY, k=1000, fields=["brand", "category", "on_sale"])
    return [item | item["fields"] for item in page["items"]]


def test_a_page_with_every_rule_and_a_stored_history_is_the_reference_page(api, user):
    items = sorted(ranking(api), key=lambda item: -item["score"] - math.log(5) * bool(item["on_sale"]))
    taken, counts = [], Counter()
    for wanted in ["games", "games", *[None] * 6]:
        item = next(
            item
            for item in items
            if item not in taken and counts[item["category"]] < 2 and wanted in (None, item["category"])
        )
        taken.append(item)
        counts[item["category"]] += 1
    expected = [taken[turn] for turn in (2, 0, 3, 4, 1, 5, 6, 7)]

    add(api, user, HISTORY)
    page = by_user(
        api,
        user,
        k=8,
        boosts=[{"filter": "on_sale", "factor": 5}],
        slots=[{"filter": "category = :kind", "positions": [2, 5]}],
        caps=[{"attribute": "category", "max": 2}],
        params={"kind": "games"},
    )
    assert page["certified"] and ids(page) == [item["id"] for item in expected]
    for position, (got, item) in enumerate(zip(page["items"], expected, strict=True), 1):
        assert got["source"] == ("slot" if position in (2, 5) else "model")
        assert got["boost"] == (5 if item["on_sale"] else 1)
        assert got["score"] == pytest.approx(item["score"], abs=1e-4)


def test_a_boost_finds_an_item_far_outside_the_beam(api):
    worst = ranking(api)[-1]["id"]
    boosts = [{"filter": f"id = '{worst}'", "factor": 1e30}]
    assert ids(api.call("recommend", history=HISTORY, k=3, beam=3, boosts=boosts))[0] == worst


def test_a_pin_gives_way_when_it_is_sold_out_seen_or_filtered(api, user):
    items = [item["id"] for item in ranking(api)]
    pin = items[-1]
    request = {"history": HISTORY, "k": 3, "slots": [{"filter": f"id = '{pin}'", "positions": [1, 3]}]}
    assert ids(api.call("recommend", **request)) == [pin, *items[:2]]
    assert ids(api.call("recommend", **request, filter=f"id != '{pin}'")) == items[:3]
    add(api, user, [pin])
    assert pin not in ids(by_user(api, user, **request))
    api.call("write_items", items=[{"id": pin, "available": False}])
    assert ids(api.call("recommend", **request)) == items[:3]
    api.call("write_items", items=[{"id": pin, "available": True}])
    assert ids(api.call("recommend", **request))[0] == pin


def test_a_cap_fills_the_page_from_beyond_one_beam(api):
    request = {"history": HISTORY, "beam": 6, "caps": [{"attribute": "category", "max": 1}]}
    page = api.call("recommend", **request, k=6, fields=["category"])
    assert len({item["fields"]["category"] for item in page["items"]}) == 6 and not page["exhausted"]
    page = api.call("recommend", **request, k=7)
    assert len(page["items"]) == 6 and page["exhausted"]


def test_the_requests_in_the_docs_are_answered(http, blocks):
    requests = [json.loads(block) for block in blocks("Merchandising rules", "json")]
    assert requests and all(len(ids(http.call("recommend", **request))) == 10 for request in requests)


def events(server, *arguments, key="users-secret"):
    command = ["events", *map(str, arguments), "--url", server.url, "--key", key]
    return CliRunner().invoke(build_app(command), command, catch_exceptions=False)


def test_a_file_is_pushed_in_time_order_and_overlapping_exports_add_nothing_twice(server, user, tmp_path):
    first, second = tmp_path / "first.csv", tmp_path / "second.csv"
    rows = [f"{user},{item},2020-01-0{day}\n" for item, day in zip("BACD", (2, 1, 3, 4), strict=True)]
    first.write_text("".join(["user,sku,date\n", *rows[:3], f"{user}2,007,2020-01-01\n"]))
    second.write_text("".join(["user,sku,date\n", *rows[1:]]))
    assert events(server, "push", first, "--batch-size", 2).stdout == "Pushed 4 events for 2 users.\n"
    events(server, "push", second)
    with closing(Http(server, "root-secret")) as api:
        assert (stored(api, user), stored(api, f"{user}2")) == (list("ABCD"), ["007"])
        add(api, user, map(str, range(46)))  # A repeat would push A out of the 50.
        assert stored(api, user)[0] == "A"
        events(server, "erase", user)
        assert (stored(api, user), stored(api, f"{user}2")) == ([], ["007"])


def test_a_file_with_no_times_keeps_its_order_and_its_repeats(embedded, http, user, tmp_path):
    file = tmp_path / "events.csv"
    file.write_text("who,what\n" + "".join(f"{user},{item}\n" for item in ["Z", "Y", *"A" * 49]))
    events(embedded, "push", file, "--user-column", "who", "--item-column", "what")
    assert stored(http, user) == ["Y", "A"]
    add(http, user, ["new"])
    assert stored(http, user) == ["A", "new"]


@pytest.mark.parametrize("timed", [True, False], ids=["timed", "untimed"])
def test_a_push_does_not_bring_back_an_erased_user(server, user, tmp_path, timed):
    def saved(name, items, when):
        header, end = ("user,item,time", f",{when}") if timed else ("user,item", "")
        (tmp_path / name).write_text("\n".join([header, *(f"{user},{item}{end}" for item in items)]))
        return tmp_path / name

    pushed = saved("pushed.csv", [f"i{number}" for number in range(60)], "2020-01-01")
    waiting = saved("waiting.csv", "AB", "2020-01-02")
    events(server, "push", pushed)
    events(server, "erase", user)
    with closing(Http(server, "root-secret")) as api:
        for file in (pushed, waiting, shutil.copy(pushed, tmp_path / "copy.csv")):
            events(server, "push", file)
            assert stored(api, user) == []
        later = saved("later.csv", "CD", datetime.now(UTC).isoformat())
        events(server, "push", later)
        assert stored(api, user) == (["C", "D"] if timed else [])


def test_a_file_with_no_times_that_has_grown_adds_only_its_new_rows(server, user, tmp_path):
    file, erased = tmp_path / "events.csv", f"{user}2"
    file.write_text(f"user,item\n{erased},A\n" + "".join(f"{user},i{number}\n" for number in range(30)))
    events(server, "push", file)
    events(server, "erase", erased)
    with closing(Http(server, "root-secret")) as api:
        add(api, user, ["live"])
        file.write_text(f"{file.read_text()}{user},new\n")
        events(server, "push", file)
        assert stored(api, erased) == []
        assert stored(api, user) == [*(f"i{number}" for number in range(30)), "new", "live"]


def test_a_push_stops_when_the_files_items_are_not_the_catalogs(embedded, http, user, tmp_path):
    file = tmp_path / "events.csv"
    file.write_text(f"user,item,sku,date\n{user},Boots,item-1,2020-01-02\n{user},Tent,item-2,2020-01-01\n")
    push = partial(events, embedded, "push", file, "--item-column", key="root-secret")
    with pytest.raises(InvalidInput, match=r"'Boots'.*--allow-unknown-items"):
        push("item")
    assert push("sku").stderr == "" and stored(http, user) == []
    push("item", "--allow-unknown-items")
    assert stored(http, user) == ["Tent", "Boots"]


@pytest.mark.parametrize(
    ("last_row", "options", "error", "message"),
    [
        ("v,B,2999-01-01", {}, InvalidInput, "more than five minutes ahead"),
        (f"v,{'B' * 1025},2020-01-01", {}, InvalidInput, "over 1,024 characters"),
        ("v,B,soon", {}, InvalidInput, "'soon'"),
        ("v,B,2020-01-01", {"key": "query-secret"}, Forbidden, "users"),
    ],
    ids=["future", "long", "unreadable", "scope"],
)
def test_a_refused_file_adds_nothing(embedded, http, user, tmp_path, last_row, options, error, message):
    file = tmp_path / "events.csv"
    file.write_text(f"user,item,time\n{user},A,2020-01-01\n{last_row}\n")
    with pytest.raises(error, match=message):
        events(embedded, "push", file, "--batch-size", 1, **options)
    assert stored(http, user) == []


def test_a_push_that_fails_says_how_far_it_got(embedded, tmp_path):
    file = tmp_path / "events.csv"
    file.write_text("user,item\n" + "u,A\n" * 10_001)
    with pytest.raises(LimitExceeded, match=r"max_changes .* \(0 of 10,001 events are in"):
        events(embedded, "push", file, "--batch-size", 10_001)
