"""One contract, on both stores."""

import asyncio
import shutil
import sqlite3
import time
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espalier.errors import Damaged, InvalidInput, StoreUnavailable
from espalier.events import erasures, retention
from espalier.events.messages import Event
from espalier.events.stores import open_histories
from tests.support.redis import RedisServer

DAY = 86_400
NOON = datetime(2020, 5, 1, 12, tzinfo=UTC)


@pytest.fixture(scope="module")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(params=["sqlite", "redis"])
def worker(request, connect):
    redis = request.getfixturevalue("shared_redis") if request.param == "redis" else None
    return lambda **retention: connect(redis, **retention)


@pytest.fixture
def clock(monkeypatch):
    """`clock(seconds)` sets the workers' clock that far from the real one."""

    def shift(seconds):
        now = lambda: int((time.time() + seconds) * 1e6)  # noqa: E731
        monkeypatch.setattr("espalier.events.histories.now_micros", now)

    return shift


def at(minutes):
    return NOON + timedelta(minutes=minutes)


def untimed(items, user="u"):
    return [Event(user, item) for item in items]


def test_another_worker_reads_what_one_appended(worker, run, read):
    one, other = worker(), worker()
    assert read(other, "u") == []
    run(one.append([*untimed("CAB"), Event("v", "Z"), Event("u", "A")]))
    run(one.append([]))
    assert (read(other, "u"), read(other, "v")) == (list("CABA"), ["Z"])


def test_events_are_in_order_of_time_and_then_of_arrival(worker, run, read):
    histories = worker()
    run(histories.append([Event("u", "now"), Event("u", "z", at(5)), Event("u", "y", at(5))]))
    berlin, zoneless = at(3).astimezone(timezone(timedelta(hours=2))), at(4).replace(tzinfo=None)
    run(histories.append([Event("u", "x", at(5)), Event("u", "utc", zoneless), Event("u", "berlin", berlin)]))
    run(histories.append([Event("u", "ancient", datetime(1, 1, 1, tzinfo=UTC))]))
    assert read(histories, "u") == ["ancient", "berlin", "utc", "z", "y", "x", "now"]


def test_an_event_with_no_time_comes_last_on_a_worker_whose_clock_is_behind(worker, run, read, clock):
    histories = worker()
    run(histories.append(untimed("A")))
    clock(-60)
    run(histories.append(untimed("B")))
    assert read(histories, "u") == ["A", "B"]


def test_only_the_newest_are_kept(worker, run, read):
    histories = worker(items=3)
    run(histories.append([Event("u", item, at(minute)) for minute, item in enumerate("ABCDE")]))
    run(histories.append([Event("u", "late", at(1))]))
    assert read(histories, "u") == list("CDE")
    assert read(worker(items=2), "u") == list("DE")
    assert read(worker(items=9), "u") == list("CDE")


def test_types_and_times_are_read_back_and_a_grocery_shopper_outlasts_views(worker, run):
    histories = worker()
    run(histories.append([Event("u", f"p{n}", at(n // 20), None, "purchase") for n in range(600)]))
    run(
        histories.append(
            [Event("u", f"v{n}", at(100 + n).timestamp(), None, "view_item") for n in range(250)]
        )
    )
    timeline = run(worker().read("u"))
    assert timeline.types == ["purchase"] * 600 + ["view"] * 200
    assert (timeline.items[600], timeline.times[600]) == ("v50", at(150).timestamp() * 1e6)


def test_a_format_1_record_in_redis_is_read_and_extended(connect, shared_redis, run, read):
    histories, now = connect(shared_redis, namespace="old"), int(time.time() * 1e6)
    with shared_redis.client() as client:
        client.set(
            "{old:feed}:history:u", b"\x01" + msgspec.msgpack.encode([[id, now, None, now] for id in "BA"])
        )
    assert read(histories, "u") == ["B", "A"]
    run(histories.append([Event("u", "C", type="cart")]))
    timeline = run(histories.read("u"))
    assert (timeline.items, timeline.types) == (list("BAC"), [None, None, "cart"])
    assert len(set(timeline.times.tolist())) == 3


@pytest.mark.parametrize(
    ("sample", "types"),
    [
        ("histories-2.sqlite", [None]),
        ("histories-3.sqlite", ["view", "purchase", "purchase", "dislike", None]),
    ],
)
def test_redis_reads_the_sample_record_of_each_format(connect, shared_redis, run, tmp_path, sample, types):
    with closing(sqlite3.connect(shutil.copy(Path(__file__).with_name(sample), tmp_path))) as db:
        ((record,),) = db.execute("SELECT record FROM histories")
    with shared_redis.client() as client:
        client.set("{samples:feed}:history:u", record)
    histories = connect(shared_redis, seconds=1e10, namespace="samples")
    run(histories.append([Event("u", "new", type="cart")]))
    timeline = run(histories.read("u"))
    assert (timeline.items[0], timeline.types) == ("item-3", [*types, "cart"])


def test_each_event_expires_by_when_it_was_received(worker, run, read, clock):
    histories = worker(seconds=100)
    run(histories.append([Event("u", "A", at(9), "a")]))
    clock(60)
    run(histories.append([Event("u", "B", at(0)), Event("u", "A", at(9), "a")]))
    assert read(histories, "u") == ["B", "A"]
    clock(120)
    assert read(histories, "u") == ["B"]
    clock(180)
    assert read(histories, "u") == []


def test_an_event_id_counts_once_for_each_user(worker, run, read):
    histories = worker()
    events = [Event("u", "A", None, "1"), Event("u", "B", None, "2"), Event("v", "A", None, "1")]
    run(histories.append([*events, events[0]]))
    run(worker().append([*events, Event("u", "other", None, "1")]))
    assert (read(histories, "u"), read(histories, "v")) == (["A", "B"], ["A"])


def test_erasing_leaves_other_users(worker, run, read):
    histories = worker()
    run(histories.append([Event("u", "A", None, "1"), Event("v", "B")]))
    for user in ("u", "u", "never seen"):
        run(histories.erase(user))
    assert (read(worker(), "u"), read(histories, "v")) == ([], ["B"])


def test_no_event_from_before_an_erasure_brings_the_user_back(worker, run, read, clock):
    histories, soon = worker(), datetime.now(UTC) + timedelta(minutes=4)
    old = [Event("u", "timed", at(0)), Event("u", "untimed", None, "1"), Event("u", "ahead", soon, "2")]
    run(histories.append(old))
    for _ in range(2):  # The second erasure finds no history, and must not forget the first.
        run(histories.erase("u"))
        run(worker().append([*old, Event("u", "never sent before", at(1))]))
        assert read(histories, "u") == []
    clock(1000 * DAY)
    run(histories.append(old))
    assert read(histories, "u") == []


def test_a_retry_of_an_event_from_a_fast_clock_stays_erased(worker, run, read):
    histories, soon = worker(), datetime.now(UTC) + timedelta(minutes=1)
    run(histories.append([Event("u", "ahead", soon)]))
    run(histories.erase("u"))
    run(histories.append([Event("u", "ahead", soon), Event("u", "later", soon + timedelta(seconds=1))]))
    assert read(histories, "u") == ["later"]


def test_events_from_after_an_erasure_are_kept(worker, run, read, clock):
    histories, retried = worker(), Event("u", "old", None, "1")
    run(histories.append([retried]))
    run(histories.erase("u"))
    new = [Event("u", "A", datetime.now(UTC)), Event("u", "B"), Event("u", "old", None, "2")]
    run(histories.append([*new, retried, Event("u", "C", None, "1")]))
    clock(-60)
    run(histories.append(untimed("D")))
    assert read(histories, "u") == ["A", "B", "old", "C", "D"]


def test_a_retry_of_more_events_than_a_history_keeps_stays_erased(worker, run, read):
    histories, events = worker(items=3), [Event("u", item, None, item) for item in "ABCDEF"]
    run(histories.append(events[:5]))
    run(histories.erase("u"))
    run(histories.append(events))
    assert read(histories, "u") == ["F"]


@pytest.mark.parametrize("before", ["", "A"])
def test_an_erasure_that_overtakes_an_append_wins(worker, run, read, monkeypatch, before):
    histories, other, extended = worker(), worker(), retention.extended
    run(histories.append(untimed(before)))

    def erase_meanwhile(*arguments):
        monkeypatch.setattr("espalier.events.histories.extended", extended)
        asyncio.run(other.erase("u"))
        return extended(*arguments)

    monkeypatch.setattr("espalier.events.histories.extended", erase_meanwhile)
    run(histories.append([Event("u", "B", at(0)), Event("u", "C")]))
    assert read(histories, "u") == []


def test_an_erasure_covers_an_append_that_overtakes_it(worker, run, read, monkeypatch):
    histories, other, record_of = worker(), worker(), erasures.record_of
    events = [Event("u", "A", None, "1")]

    def append_meanwhile(*arguments):
        monkeypatch.setattr(erasures, "record_of", record_of)
        asyncio.run(other.append(events))
        return record_of(*arguments)

    monkeypatch.setattr(erasures, "record_of", append_meanwhile)
    run(histories.erase("u"))
    run(histories.append(events))
    assert read(histories, "u") == []


def test_redis_erases_even_when_it_is_full_and_keeps_no_id(connect, run, tmp_path):
    with RedisServer(tmp_path / "redis") as redis, redis.client() as client:
        histories = connect(redis, namespace="shop")
        run(histories.append([Event("alice", "boots", None, "1")]))
        client.config_set("maxmemory", 1)
        run(histories.erase("alice"))
        histories.archiver.step()
        assert client.xlen("{shop:feed}:log") == 0
        (key,) = (key for key in client.scan_iter() if ":log" not in key)
        assert key == "{shop:feed}:erasure:4c460f066828290d754d840d5ad00e2b" and client.ttl(key) == -1
        record = client.execute_command("GET", key, NEVER_DECODE=True)
        assert b"alice" not in record and b"boots" not in record


def test_ids_are_kept_byte_for_byte(worker, run, read):
    ids = [
        "7",
        "007",
        "7.0",
        "u",
        "U",
        "u ",
        "u\0",
        "u\0v",
        "*",
        "{x}",
        "a/b",
        "é",
        "e\u0301",
        "'; --",
        "😀" * 1024,
    ]
    histories = worker()
    run(histories.append([Event(id, id, None, id) for id in ids]))
    assert [read(histories, id) for id in ids] == [[id] for id in ids]


@pytest.mark.parametrize("when", [datetime.now(UTC) + timedelta(days=1), datetime.max.replace(tzinfo=UTC)])
def test_a_time_in_the_future_refuses_the_whole_call(worker, run, read, when):
    histories = worker()
    with pytest.raises(InvalidInput, match=r"events\[1\].time: .* more than five minutes ahead"):
        run(histories.append([Event("u", "A"), Event("v", "B", when)]))
    assert read(histories, "u") == []


def test_workers_that_write_at_once_lose_nothing(worker, run, read):
    workers = [worker(), worker(), worker()]

    async def click(number):
        for step in range(10):
            await workers[number % 3].append(untimed([f"{number}:{step}"]))

    async def all_at_once():
        await asyncio.gather(*map(click, range(12)))

    run(all_at_once())
    history = read(workers[0], "u")
    for number in range(12):
        assert [item for item in history if item.startswith(f"{number}:")] == [
            f"{number}:{n}" for n in range(10)
        ]


def test_many_users_in_one_call_are_each_read_back(worker, run):
    histories, users = worker(), [f"u{number}" for number in range(700)]
    run(histories.append([Event(user, f"for {user}") for user in users]))

    async def read_all():
        return await asyncio.gather(*(histories.read(user, 30) for user in users))

    assert [timeline.items for timeline in run(read_all())] == [[f"for {user}"] for user in users]


@settings(max_examples=40)
@given(minutes=st.lists(st.integers(0, 3), max_size=12), timed=st.booleans(), size=st.integers(1, 12))
def test_neither_a_replay_nor_the_size_of_calls_changes_a_history(worker, run, read, minutes, timed, size):
    histories, user = worker(items=4), uuid.uuid4().hex
    events = [Event(user, f"i{n}", at(minute) if timed else None, str(n)) for n, minute in enumerate(minutes)]
    in_order = sorted(events, key=lambda event: event.time or NOON)
    # The newest four, and the rest of the oldest one's order, up to twice four.
    whole = (
        [event for event in in_order if event.time >= in_order[-4:][0].time][-8:] if timed else in_order[-4:]
    )
    expected = [event.item_id for event in whole]
    for step in (size, 5):
        for start in range(0, len(events), step):
            run(histories.append(events[start : start + step]))
        assert read(histories, user) == expected


def test_redis_keys_expire_and_keep_to_their_namespace(connect, shared_redis, run, read):
    run(connect(shared_redis, seconds=500, namespace="shop").append(untimed("A")))
    assert read(connect(shared_redis, namespace="other"), "u") == []
    with shared_redis.client() as client:
        assert 400 < client.ttl("{shop:feed}:history:u") <= 500


@pytest.mark.parametrize(
    "record", [b"\x03from a later release", b"\x01\x93cut short", b"\x01\x91\x94\xa1\xff\x00\xc0\x00"]
)
def test_an_unreadable_record_costs_only_its_user_and_is_not_overwritten(
    connect, shared_redis, run, read, record
):
    histories = connect(shared_redis, namespace="damaged")
    with shared_redis.client() as client:
        client.set("{damaged:feed}:history:u", record)
    with pytest.raises(Damaged):
        run(histories.append(untimed("A")))
    with pytest.raises(StoreUnavailable, match="a stored history"):
        read(histories, "u")
    assert read(histories, "v") == []
    run(histories.erase("u"))
    assert read(histories, "u") == []


def test_a_redis_that_is_down_refuses_every_call_until_it_is_back(connect, run, read, tmp_path):
    with RedisServer(tmp_path / "redis") as redis:
        histories = connect(redis)
        run(histories.append(untimed("A")))
        redis.kill()
        for call in (histories.read("u"), histories.append(untimed("B")), histories.erase("u")):
            with pytest.raises(StoreUnavailable, match="Redis is unavailable"):
                run(call)
        (warning,) = histories.warnings()
        assert "writes to histories are failing" in warning
        redis.start()
        assert read(histories, "u") == ["A"]
        run(histories.append(untimed("B")))
        assert histories.warnings() == []


def test_a_redis_that_syncs_only_now_and_then_is_reported(connect, tmp_path):
    with RedisServer(tmp_path / "redis") as redis, redis.client() as client:
        histories = connect(redis)
        histories.check()
        assert histories.warnings() == []
        client.config_set("appendfsync", "everysec")
        histories.check()
        assert "everysec" in histories.warnings()[0]


def test_a_volatile_redis_is_refused(connect, tmp_path):
    with (
        RedisServer(tmp_path / "redis", appendonly="no") as redis,
        pytest.raises(InvalidInput, match="appendonly"),
    ):
        connect(redis).check()


def test_a_retry_is_not_acknowledged_until_a_replica_has_the_event(connect, run, tmp_path):
    with RedisServer(tmp_path / "redis") as redis, redis.client() as client:
        histories = connect(redis, namespace="shop")
        client.set("{shop:feed}:replicated", "")  # It has had a replica, and is now cut off from it.
        for _ in range(2):
            with pytest.raises(StoreUnavailable, match="no replica"):
                run(histories.append([Event("u", "A", None, "1")]))


def test_a_stalled_redis_is_waited_for_once_and_then_not_at_all(
    connect, shared_redis, run, read, monkeypatch
):
    monkeypatch.setattr("espalier.feed.redis_url.TIMEOUT_SECONDS", 0.4)
    histories = connect(shared_redis)
    run(histories.append(untimed("A")))
    monkeypatch.setattr("espalier.events.reader.STALL_SECONDS", 0.1)
    with shared_redis.stalled():
        with pytest.raises(StoreUnavailable):
            read(histories, "u")
        with pytest.raises(StoreUnavailable):
            run(histories.append(untimed("B", "v")))
        for _ in range(8):  # Past the socket's own timeout, too.
            run(asyncio.sleep(0.1))
            with pytest.raises(StoreUnavailable):
                histories.read("u").send(None)  # It fails without yielding to the loop.

    async def recovered():
        while True:
            try:
                return await histories.read("u")
            except StoreUnavailable:
                await asyncio.sleep(0.02)

    assert run(asyncio.wait_for(recovered(), 30)).items == ["A"]


def test_a_bad_url_is_refused_without_its_password(tmp_path):
    with pytest.raises(InvalidInput, match="--history-redis") as refused:
        open_histories(str(tmp_path), "http://me:secret@localhost", "shop", 200, DAY)
    assert "secret" not in str(refused.value)
