"""The event log: one contract, on both stores, before and after each row is archived."""

import asyncio
import os
import random
import resource
import shutil
import threading
import time
from collections import Counter
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest

from espalier.catalog.values import DAY, SECOND, now_micros
from espalier.errors import Conflict, Damaged, InvalidInput, StoreUnavailable
from espalier.events import archiver, draft, retention, stage
from espalier.events.archive import Archive
from espalier.events.export import write_events
from espalier.events.log import ShownPage
from espalier.events.messages import Event
from espalier.events.scratch import remove_abandoned, scratch
from espalier.events.stores import open_histories
from espalier.feed.lease import Busy, Fenced
from espalier.files.events import read_event_file
from tests.support.redis import RedisServer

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
        for module in ("histories", "archiver", "log"):
            monkeypatch.setattr(
                f"espalier.events.{module}.now_micros", lambda: now_micros() + seconds * SECOND
            )

    return shift


def page(id, user, time=None):
    return ShownPage(id, time or now_micros(), user, "home", "for_you", ["A", "B"], [], None, None, "model")


def logged(histories, since=0):
    """Each event's user and item, and each page's user and ID."""
    with histories.log.reading(since) as db:
        query = "SELECT user_id, item_id FROM events UNION ALL SELECT user_id, recommendation_id FROM pages"
        return sorted(db.execute(query).fetchall(), key=str)


def in_files(folder):
    """The same, as another tool reads the files."""
    rows = []
    for table, column in {"events": "item_id", "pages": "recommendation_id"}.items():
        if any(folder.glob(f"log/{table}/*/*")):
            rows += zip(
                *pq.read_table(folder / "log" / table).select(["user_id", column]).to_pydict().values(),
                strict=True,
            )
    return sorted(rows, key=str)


def archived(histories):
    """What the log holds, which a pass must not change."""
    before = logged(histories)
    while histories.archiver.step():
        pass
    assert logged(histories) == before
    return before


def test_every_column_is_read_back(worker, run, tmp_path):
    histories, now = worker(), now_micros()
    assert archived(histories) == []
    odd = "a\x00'\"\n{\\é😀"
    run(histories.append([Event(odd, odd, NOON, "1", "add_to_cart", 1.5, 2, "r1"), Event("v", "B")]))
    shown = ShownPage("r1", now, odd, "cart", "for_you", [odd, "B"], ["B-M"], "sale", "control", "m")
    histories.log.append_pages(
        "1", [shown, ShownPage("r2", now + 1, None, None, "s", [], [], None, None, "m")]
    )
    for _ in range(2):
        with histories.log.reading() as db:
            first, second = db.execute("FROM events ORDER BY time").fetchall()
            pages = db.execute(
                "SELECT * REPLACE (epoch_us(time) AS time) FROM pages ORDER BY time"
            ).fetchall()
        assert first[:3] + first[4:] == (odd, odd, NOON.replace(tzinfo=None), "cart", 1.5, 2, "r1")
        assert second[2] == second[3] and second[4:] == (None,) * 4
        assert pages == [shown, ("r2", now + 1, None, None, "s", [], [], None, None, "m")]
        histories.archiver.step()
    assert histories.log.store.stage.state().size == 0
    assert in_files(tmp_path) == logged(histories)


def test_a_retry_counts_once_though_the_history_is_too_short_to_know_it(worker, run, clock):
    histories = worker(items=2)
    events = [Event("u", f"item-{n}", None, str(n)) for n in range(9)]
    run(histories.append([*events, events[0], Event("v", "A", None, "0"), Event("v", "B"), Event("v", "B")]))
    run(histories.append(events))
    expected = [*(("u", event.item_id) for event in events), ("v", "A"), ("v", "B"), ("v", "B")]
    assert archived(histories) == expected
    clock(100 * 86_400)
    run(histories.append(events))
    assert logged(histories, since=now_micros() + DAY) == []
    assert archived(histories) == expected


def test_a_batch_of_pages_counts_once_and_only_so_many_are_remembered(worker, monkeypatch):
    monkeypatch.setattr(stage, "REMEMBERED_BATCHES", 3)
    histories = worker()
    for batch in "aabca":
        histories.log.append_pages(batch, [page(batch, "u")])
        histories.archiver.step()
    assert logged(histories) == [("u", "a"), ("u", "b"), ("u", "c")]
    for batch in "dba":
        histories.log.append_pages(batch, [page(batch, "u")])
    assert [id for _, id in logged(histories)] == list("aabcd")


def test_any_order_of_events_merges_erasures_and_passes(worker, run, read, tmp_path, clock, monkeypatch):
    """Pages wait in a buffer for a while, as a worker's do."""
    monkeypatch.setattr(draft, "FAN_IN", 3)
    histories, rng, users = worker(), random.Random(1), [f"user-{letter}" for letter in "abcd"]
    owner, erased_at, buffer = {}, {}, []  # A row's name is its step.
    visitors = {user: set() for user in users}
    for step in range(70):
        user, other, name = rng.choice(users), rng.choice(users), f"{step:02}"
        match rng.choice(["event"] * 3 + ["page"] * 3 + ["flush", "merge", "merge", "erase", "pass"]):
            case "event":
                run(histories.append([Event(user, f"e{name}", None, name)]))
                owner[f"e{name}"] = user
            case "page":
                buffer.append(page(f"p{name}", user))
                owner[f"p{name}"] = user
            case "flush":
                histories.log.append_pages(name, buffer)
                buffer = []
            case "merge" if user != other:
                run(histories.merge(user, other))
                visitors |= {user: (visitors[user] | visitors[other] | {other}) - {user}, other: set()}
                for row in [row for row, whose in owner.items() if whose == other]:
                    owner[row] = user if int(row[1:]) > erased_at.get(user, -1) else None
            case "erase":
                run(histories.erase(user))
                gone = {user, *(each for each in visitors[user] if not visitors[each])}
                owner |= {row: None for row, whose in owner.items() if whose in gone}
                erased_at, visitors[user] = erased_at | dict.fromkeys(gone, step), set()
            case "pass":
                waiting = {shown.recommendation_id for shown in buffer}
                assert archived(histories) == sorted(
                    (u, r) for r, u in owner.items() if u and r not in waiting
                )
    histories.log.append_pages("last", buffer)
    expected = sorted((user, row) for row, user in owner.items() if user)
    assert archived(histories) == expected
    assert [(user, item) for user in users for item in read(histories, user)] == [
        row for row in expected if row[1].startswith("e")
    ]
    clock(3700)
    assert archived(histories) == in_files(tmp_path) == expected


def test_an_erased_id_leaves_every_file_within_the_hour(worker, run, tmp_path, clock):
    def on_disk():
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        tables = [
            str(pq.read_table(path).to_pylist()).encode() for path in files if path.suffix == ".parquet"
        ]
        return b"".join([*tables, *map(Path.read_bytes, files)])

    histories = worker()
    run(histories.append([Event(user, "A") for user in ("first-gone", "second-gone", "visitor", "kept")]))
    histories.log.append_pages("1", [page("p1", "second-gone"), page("p2", "visitor"), page("p3", None)])
    histories.archiver.step()
    run(histories.erase("first-gone"))
    histories.archiver.step()
    assert b"first-gone" not in on_disk()
    buffered = [page("p4", "second-gone"), page("p5", "visitor")]
    run(histories.merge("second-gone", "visitor"))
    histories.archiver.step()
    run(histories.erase("second-gone"))
    histories.log.append_pages("2", buffered)
    assert archived(histories) == [("kept", "A"), (None, "p3")]
    assert b"second-gone" in on_disk()  # Files are not rewritten at every pass.
    clock(3601)
    while histories.archiver.step():  # A pass ends at its time limit, and says if work is left.
        pass
    assert b"-gone" not in on_disk() and b"visitor" not in on_disk() and b"kept" in on_disk()
    assert histories.log.archive.head("").moves == []
    histories.log.append_pages("3", buffered[:1])
    assert archived(histories) == [("kept", "A"), (None, "p3")]


def test_erasing_a_visitor_spares_what_was_merged_and_a_retry_moves_nothing_twice(worker, run, read):
    histories = worker()
    run(histories.append([Event("v", "A", NOON, "1"), Event("u", "B", None, "1"), Event("v", "C")]))
    histories.log.append_pages("1", [page("p", "v")])
    for _ in range(2):
        run(histories.merge("u", "v"))
    run(histories.merge("u", "u"))
    run(histories.append([Event("v", "A", NOON, "1"), Event("v", "D")]))
    assert logged(histories) == [("u", "A"), ("u", "B"), ("u", "C"), ("u", "p"), ("v", "D")]
    run(histories.erase("v"))
    assert (sorted(read(histories, "u")), read(histories, "v")) == (list("ABC"), [])
    assert archived(histories) == [("u", "A"), ("u", "B"), ("u", "C"), ("u", "p")]


def test_an_erasure_reaches_what_came_under_a_visitors_id_after_its_merge(worker, run, read):
    histories = worker()
    for user, visitor in ("old", "phone"), ("u", "old"), ("u", "laptop"), ("u", "spouse"), ("spouse", "tv"):
        run(histories.merge(user, visitor))
    run(histories.append([Event(id, "A") for id in ("phone", "old", "laptop", "spouse", "u")]))
    assert b"laptop" not in histories.log.store.get(["u"])[0].erasure
    run(histories.erase("u"))
    assert (histories.users(None, 10)[0], archived(histories)) == (["spouse"], [("spouse", "A")])
    run(histories.append([Event("laptop", "late", NOON), Event("laptop", "someone else's")]))
    run(histories.erase("u"))
    assert read(histories, "laptop") == ["someone else's"]


def test_a_merge_that_overtakes_a_write_is_not_taken_for_an_erasure(worker, run, read, monkeypatch):
    histories, other = worker(), worker()

    def merge_meanwhile(*arguments):
        monkeypatch.setattr("espalier.events.histories.extended", retention.extended)
        asyncio.run(other.merge("u", "v"))
        return retention.extended(*arguments)

    monkeypatch.setattr("espalier.events.histories.extended", merge_meanwhile)
    run(histories.append([Event("u", "A")]))
    assert read(histories, "u") == ["A"]


@pytest.mark.parametrize("erased", ["u", "v"])
def test_an_erasure_that_overtakes_a_merge_wins(worker, run, read, monkeypatch, erased):
    histories, other = worker(), worker()
    run(histories.append([Event("v", "A")]))

    def erase_meanwhile(*arguments):
        monkeypatch.setattr("espalier.events.histories.merged", retention.merged)
        asyncio.run(other.erase(erased))
        return retention.merged(*arguments)

    monkeypatch.setattr("espalier.events.histories.merged", erase_meanwhile)
    run(histories.merge("u", "v"))
    assert read(histories, "u") == read(histories, "v") == archived(histories) == []


class Killed(BaseException):
    pass


@pytest.mark.parametrize("step", ["store", "publish", "delete"])
def test_a_pass_that_dies_at_any_step_loses_and_repeats_nothing(worker, run, tmp_path, monkeypatch, step):
    monkeypatch.setattr(draft, "FAN_IN", 2)
    histories, real = worker(), getattr(Archive, step)
    run(histories.append([Event("u", "A")]))
    histories.archiver.step()
    run(histories.append([Event("u", "B")]))

    def die(*arguments):
        real(*arguments)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Archive, step, die)
        histories.archiver.step()
    assert archived(worker()) == in_files(tmp_path) == [("u", "A"), ("u", "B")]
    assert len(list(tmp_path.glob("log/_manifests/*"))) == 2


@pytest.mark.parametrize("step", ["keys", "pin", "store", "publish", "delete"])
def test_a_paused_holder_does_no_harm(worker, run, tmp_path, monkeypatch, step):
    monkeypatch.setattr(draft, "FAN_IN", 2)
    histories, other, real = worker(), worker(), getattr(Archive, step)
    run(histories.append([Event("u", "A"), Event("erased", "A")]))
    histories.archiver.step()
    run(histories.append([Event("u", "B")]))
    monkeypatch.setattr("espalier.feed.lease.secrets", type("", (), {"token_hex": lambda _: holder}))

    def pause(*arguments):
        nonlocal holder
        monkeypatch.setattr(Archive, step, real)
        holder = "other"
        with pytest.raises(Busy):
            other.archiver.step()
        other.log.store.stage.release("paused")  # As when it expires.
        asyncio.run(other.erase("erased"))
        for item in "CD":
            asyncio.run(other.append([Event("u", item)]))
            other.archiver.step()
        return real(*arguments)

    holder = "paused"
    monkeypatch.setattr(Archive, step, pause)
    try:
        histories.archiver.step()
    except Fenced:
        assert step not in ("publish", "delete")
    assert archived(other) == in_files(tmp_path) == [("u", item) for item in "ABCD"]


def test_readers_and_writers_go_on_while_two_workers_archive(worker, run, tmp_path, monkeypatch):
    monkeypatch.setattr(archiver, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(archiver, "PASS_SECONDS", 0)
    monkeypatch.setattr(draft, "FAN_IN", 2)
    one, other, outcomes, passed = worker(), worker(), Counter(), threading.Event()

    def observe(name, outcome, seconds):
        outcomes[name, outcome] += 1
        passed.set()

    one.start(observe), other.start(observe)
    for count in range(1, 9):
        run((one, other)[count % 2].append([Event("u", str(count))]))
        with one.log.reading() as db:
            passed.clear()
            assert passed.wait(30)  # Its files may be deleted meanwhile.
            assert db.execute("SELECT count(*), count(DISTINCT item_id) FROM events").fetchone() == (
                count,
                count,
            )
    assert set(outcomes) == {("archive", "ok")}


def test_files_are_joined_seldom_and_expire_by_the_day(worker, run, tmp_path, clock):
    def files():
        return {path.name for path in tmp_path.glob("log/events/*/*")}

    clock(morning := 86_400 - int(time.time()) % 86_400)
    histories = worker()
    for count in range(8):
        run(histories.append([Event("u", str(count))]))
        histories.archiver.step()
    (joined,) = files()
    run(histories.append([Event("u", "8")]))
    histories.archiver.step()
    assert len(files()) == 2 and joined in files()
    clock(morning + 86_400)
    run(histories.append([Event("u", "next day")]))
    assert len(archived(histories)) == 10 and len(files()) == 2
    clock(morning + 401 * 86_400)
    histories.archiver.step()
    assert logged(histories) == in_files(tmp_path) == [("u", "next day")]
    assert len(list(tmp_path.glob("log/events/*"))) == 1


def test_a_stage_that_cannot_be_archived_refuses_pages_before_events(
    worker, run, read, tmp_path, monkeypatch
):
    monkeypatch.setattr(stage, "MOST_BYTES", {stage.PAGES: 100, stage.EVENTS: 600})
    histories = worker()
    (tmp_path / "log").write_text("not a folder")
    histories.log.append_pages("1", [page("p1", "u")])
    with pytest.raises(StoreUnavailable):
        histories.archiver.step()
    histories.log.append_pages("1", [page("p1", "u")])
    with pytest.raises(StoreUnavailable, match="pages are refused"):
        histories.log.append_pages("2", [page("p2", "u")])
    run(histories.append([Event("u", item) for item in "ABCDEF"]))
    with pytest.raises(StoreUnavailable, match="events are refused"):
        run(histories.append([Event("u", "refused")]))
    run(histories.erase("v"))
    (tmp_path / "log").unlink()
    histories.archiver.step()
    histories.log.append_pages("2", [page("p2", "u")])
    assert read(histories, "u") == list("ABCDEF")
    assert [row for _, row in logged(histories)] == [*"ABCDEF", "p1", "p2"]


def test_the_archive_outlives_redis_and_an_older_copy_of_it_repeats_nothing(connect, run, tmp_path):
    with RedisServer(tmp_path / "redis") as redis, redis.client() as client:
        histories = connect(redis)
        run(histories.append([Event("u", "A"), Event("u", "B", None, "1")]))
        copy = {key: client.dump(key) for key in client.scan_iter()}
        client.config_set("maxmemory", 1)
        histories.archiver.step()
        client.config_set("maxmemory", 0)
        for key, value in copy.items():
            client.restore(key, 0, value, replace=True)
        assert archived(histories) == [("u", "A"), ("u", "B")]
        client.flushall()
        run(histories.append([Event("u", "B", None, "1"), Event("u", "C")]))
        assert archived(histories) == in_files(tmp_path) == [("u", "A"), ("u", "B"), ("u", "C")]
        with pytest.raises(Conflict, match="namespace"):
            connect(redis, namespace="other").archiver.step()


def test_a_file_that_was_removed_is_left_out_but_lost_manifests_delete_nothing(connect, run, tmp_path):
    histories = connect()
    for item in "AB":
        run(histories.append([Event("u", item)]))
        histories.archiver.step()
    min(tmp_path.glob("log/events/*/*")).unlink()
    with pytest.raises(StoreUnavailable, match="parquet"):
        logged(histories)
    histories.archiver.step()
    assert logged(histories) == [("u", "B")]
    shutil.rmtree(tmp_path / "log/_manifests")
    with pytest.raises(Damaged, match="no manifest"):
        histories.archiver.step()
    assert in_files(tmp_path) == [("u", "B")]


def test_the_files_are_private_in_a_folder_of_any_name(run, tmp_path):
    folder = tmp_path / "it's [a] *?" / "day=1"
    histories = open_histories(str(folder), None, "shop", 200, 600)
    run(histories.append([Event("u", "A", None, "1")]))
    assert archived(histories) == [("u", "A")]
    run(histories.close())
    (file,) = (folder / "log/events").glob("*/*")
    assert [path.stat().st_mode & 0o777 for path in (folder / "log", file)] == [0o700, 0o600]
    assert list((folder / "log/_work").iterdir()) == []


def test_a_full_disk_fails_a_pass_and_loses_nothing(connect, shared_redis, run, tmp_path):
    histories = connect(shared_redis)
    run(histories.append([Event("u", "A")]))
    for most in (0, 500):  # Bytes in a file: too few for the stage's copy, and then for Parquet.
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, usual[1]))
        try:
            with pytest.raises(StoreUnavailable, match="too large"):
                histories.archiver.step()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    assert archived(histories) == in_files(tmp_path) == [("u", "A")]


def test_the_stage_drains_while_deletes_are_refused(connect, run, tmp_path, monkeypatch):
    def refuse(*_):
        raise StoreUnavailable("access denied")

    histories = connect()
    with monkeypatch.context() as patch:
        for item in "ABC":
            run(histories.append([Event("u", item)]))
            with pytest.raises(StoreUnavailable, match="denied") if item > "A" else nullcontext():
                histories.archiver.step()
            patch.setattr(Archive, "delete", refuse)
    assert histories.log.store.stage.state().size == 0
    assert archived(histories) == in_files(tmp_path) == [("u", item) for item in "ABC"]


def test_only_the_work_of_a_dead_process_is_removed(tmp_path):
    with scratch(tmp_path) as live:
        dead = shutil.copytree(live, f"{live}-dead")
        for folder in (live, dead):
            os.utime(folder, (0, 0))
        remove_abandoned(tmp_path)
        assert list(tmp_path.iterdir()) == [live]


def test_the_sample_of_format_1_is_read(run, tmp_path):
    """`u1` has `A` in a file and `C` on the stage. `v` was merged into `u1`, and `u2` erased, twice each."""
    shutil.copytree(Path(__file__).with_name("log-1"), tmp_path, dirs_exist_ok=True)
    histories = open_histories(str(tmp_path), None, "espalier", 200, 1e10, log_days=1e9)
    run(histories.append([Event("u1", "a retry", None, "e1")]))
    assert archived(histories) == [("u1", row) for row in ("A", "B", "C", "D", "p1", "p3")]
    assert histories.users(None, 10) == (["u1"], None)
    manifest = max(tmp_path.glob("log/_manifests/*.json"))
    manifest.write_text('{"format": 2}')
    with pytest.raises(Damaged, match="has format 2"):
        logged(histories)
    run(histories.close())


def test_an_export_is_read_as_training_reads_it(connect, run, tmp_path):
    histories, out = connect(), tmp_path / "it's.parquet"
    run(histories.append([Event("u", item, 0, item) for item in "ZYX"]))
    histories.archiver.step()
    since = now_micros()
    live = [("C", "view"), ("B", "purchase"), ("A", "purchase"), ("D", "dislike")]
    run(histories.append([Event("u", item, type=type, value=2.5) for item, type in live]))
    run(histories.append([Event("007", "E", NOON)]))
    assert write_events(histories.log, out) == 8 and out.stat().st_mode & 0o777 == 0o600
    events = read_event_file(out).events.to_pydict()
    assert events["item"] == list("ZYXECBAD") and events["user"][3] == "007"
    assert events["type"][4:] == [type for _, type in live] and events["value"][5] == 2.5
    assert len(set(events["time"])) == 7 and events["time"][5] == events["time"][6]
    assert write_events(histories.log, out, since) == 4
    assert write_events(histories.log, out, user="' OR true --") == 0
    assert write_events(histories.log, out, user="007") == 1
    assert duckdb.execute("SELECT item_id FROM read_parquet(?)", [str(out)]).fetchall() == [("E",)]


def test_users_are_listed_in_pages(worker, run):
    histories, users = worker(), {f"user {n}:*" for n in range(300)} | {"\x00", "é" * 1024}
    run(histories.append([Event(user, "A") for user in (*users, "erased", "visitor")]))
    run(histories.erase("erased"))
    run(histories.merge("new", "visitor"))
    found, cursor = histories.users(None, 50)
    while cursor:
        more, cursor = histories.users(cursor, 50)
        assert len(more) <= 50
        found += more
    assert set(found) == users | {"new"}
    with pytest.raises(InvalidInput, match="cursor"):
        histories.users("-1", 50)
