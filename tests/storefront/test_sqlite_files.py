"""The two SQLite files on the disk: what they hold, who may read them, and a disk that is full."""

import os
import random
import re
import resource
import shutil
import sqlite3
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest

from espalier.catalog.values import now_micros
from espalier.errors import Damaged, StoreUnavailable
from espalier.events import records
from espalier.events.log import ShownPage
from espalier.events.messages import Event
from espalier.events.sqlite_store import SqliteHistories
from espalier.events.stores import HISTORY_FILE
from espalier.feed.base import START
from espalier.feed.sqlite_feed import SqliteFeed
from espalier.feed.sqlite_file import SqliteFile, format_of
from espalier.versions.store import FEED_FILE
from tests.support.server import Server
from tests.support.transports import Http, ids, refusal

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
FOREVER = 1e10
# No file may grow past this. It leaves room for a log's lines, and none for the 32 KiB of a -shm file.
FULL = (30_000, resource.RLIM_INFINITY)
ROOMY = resource.getrlimit(resource.RLIMIT_FSIZE)


@contextmanager
def full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, FULL)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, ROOMY)


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.glob(f"{HISTORY_FILE}*"))


def ids_on_disk(folder):
    """Each copy of each."""
    return sorted(id.decode() for id in re.findall(rb"shopper-[0-9]+\.", on_disk(folder)))


def format_at(path):
    with closing(sqlite3.connect(path)) as db:
        return format_of(db)


def test_an_erased_or_expired_history_is_gone_from_the_disk(connect, run, tmp_path):
    histories = connect()
    run(connect(seconds=0.001).append([Event("expired-user", "expired-item")]))
    histories.archiver.step()  # The log keeps it for longer.
    time.sleep(0.01)
    for _ in range(40):
        run(histories.append([Event("erased-user", "erased-item" * 20), Event("kept-user", "kept-item")]))
    run(histories.erase("erased-user"))
    stored = on_disk(tmp_path)
    assert b"kept-item" in stored and b"erased-" not in stored and b"expired-" not in stored


def test_the_users_of_a_format_1_file_are_listed_and_no_id_outlives_its_erasure(connect, run, read, tmp_path):
    """Among so many rows SQLite moves some, and its secure delete misses the copies."""
    users = [f"shopper-{number}." for number in random.Random(0).sample(range(10**6), 3000)]
    with closing(sqlite3.connect(shutil.copy(FORMAT_1 / HISTORY_FILE, tmp_path))) as db, db:
        db.executemany(
            "INSERT INTO histories SELECT ?, expires, record FROM histories WHERE user = 'u1'", zip(users)
        )
    histories = connect(seconds=FOREVER)
    run(histories.erase(users[0]))
    assert set(histories.users(None, 10_000)[0]) - {"u1"} >= set(users[1:])
    assert ids_on_disk(tmp_path) == sorted(users[1:])
    assert (read(histories, users[0]), read(histories, users[1])) == ([], ["item-3", "built-in"])


def test_no_copy_of_an_id_is_made_as_users_come_and_go(connect, run, tmp_path):
    histories, rng, users = connect(), random.Random(0), set()
    for round in range(6):
        new = [f"shopper-{rng.randrange(10 ** rng.randint(6, 30))}." for _ in range(400)]
        run(histories.append([Event(user, "A" * rng.randint(1, 300)) for user in new]))
        pages = [ShownPage("p", now_micros(), user, None, "s", [], [], None, None, "m") for user in new]
        histories.log.append_pages(str(round), pages)
        users.update(new)
        for user in (*rng.sample(sorted(users - set(new[:3])), 5), *new[:3]):
            run(histories.merge(user, "a visitor"))
            run(histories.erase(user))
            users.remove(user)
        assert set(ids_on_disk(tmp_path)) == users
        if round % 2:
            histories.archiver.step()
    run(histories.erase("nobody"))
    assert ids_on_disk(tmp_path) == sorted(users)


def test_an_erasure_is_not_acknowledged_while_a_reader_keeps_a_copy(connect, run, tmp_path, monkeypatch):
    monkeypatch.setattr("espalier.feed.sqlite_file.BUSY_SECONDS", 0.05)
    histories = connect()
    run(histories.append([Event("u", "erased-item")]))
    with closing(sqlite3.connect(tmp_path / HISTORY_FILE, isolation_level=None)) as backup:
        backup.execute("BEGIN").execute("SELECT * FROM histories").fetchall()
        with pytest.raises(StoreUnavailable, match="another program reads it"):
            run(histories.erase("u"))
    run(histories.erase("u"))
    assert b"erased-item" not in on_disk(tmp_path)


def test_a_format_2_file_knows_its_histories_and_erasures(connect, run, read, tmp_path):
    """It has `u1` with `item-3`, and the erasure of `u2`, who had `item-4` under the event ID `e2`."""
    shutil.copy(Path(__file__).with_name("histories-2.sqlite"), tmp_path / HISTORY_FILE)
    histories = connect(seconds=FOREVER)
    old = [Event("u2", "item-4", None, "e2"), Event("u2", "item-5", datetime(2020, 1, 1, tzinfo=UTC))]
    run(histories.append([*old, Event("u2", "item-6")]))
    assert (read(histories, "u1"), read(histories, "u2")) == (["item-3"], ["item-6"])
    assert format_at(tmp_path / HISTORY_FILE) == 4
    assert histories.users(None, 10) == (["u2"], None)  # The file had lost the ID of `u1`.


def test_a_format_3_file_knows_its_events_and_erasures(connect, run, read, tmp_path):
    """It has five events of `u1`, and the erasure of `u2`, who had `item-4` under the event ID `e2`."""
    shutil.copy(Path(__file__).with_name("histories-3.sqlite"), tmp_path / HISTORY_FILE)
    histories = connect(seconds=FOREVER)
    run(histories.append([Event("u1", "a repeat", None, "e1"), Event("u2", "item-4", None, "e2")]))
    assert read(histories, "u2") == []
    with closing(SqliteHistories(tmp_path / HISTORY_FILE)) as store:
        events = records.events_of(*store.histories(["u1"]))
    assert [(e.item, e.time // 10**6 - 1_740_830_400, e.type, e.value, e.quantity) for e in events] == [
        ("item-3", 0, "view", None, None),
        ("item-6", 60, "purchase", 19.5, 2),
        ("item-7", 60, "purchase", None, None),
        ("item-9", 120, "dislike", None, None),
        ("item-8", 180, None, None, None),
    ]


def test_a_file_from_a_later_release_is_refused_even_on_a_full_disk(connect, tmp_path):
    with closing(sqlite3.connect(shutil.copy(FORMAT_1 / HISTORY_FILE, tmp_path))) as db:
        db.execute("PRAGMA user_version = 5")
    with full_disk(), pytest.raises(Damaged, match="history format 5"):
        connect()
    with pytest.raises(Damaged, match="history format 5"):
        connect()


@pytest.mark.parametrize("left_open", [False, True])
def test_only_its_owner_may_read_a_history(connect, run, tmp_path, request, left_open):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    if left_open:
        db = sqlite3.connect(shutil.copyfile(FORMAT_1 / HISTORY_FILE, tmp_path / HISTORY_FILE))
        request.addfinalizer(db.close)
        with db:
            db.execute("DELETE FROM histories")
    run(connect().append([Event("u", "A")]))
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == {HISTORY_FILE + suffix: 0o600 for suffix in ("", "-wal", "-shm")}


def test_a_commit_is_synced(tmp_path):
    with closing(SqliteFile(tmp_path / "a ?#% name", "test", [], private=True)) as file, file.writing() as db:
        assert db.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL.


def test_histories_are_read_on_a_full_disk_and_written_once_there_is_room(connect, run, read, tmp_path):
    shutil.copy(FORMAT_1 / HISTORY_FILE, tmp_path)
    with full_disk():
        histories = connect(seconds=FOREVER)
        assert "writes are failing" in histories.warnings()[0]
        for call in (histories.append([Event("u1", "refused")]), histories.erase("u1")):
            with pytest.raises(StoreUnavailable):
                run(call)
            assert read(histories, "u1") == ["item-3", "built-in"]
    run(histories.append([Event("u1", "A")]))
    assert histories.warnings() == []
    with full_disk():
        with pytest.raises(StoreUnavailable):
            run(histories.append([Event("u1", "refused")]))
        assert len(histories.warnings()) == 1
        assert read(histories, "u1") == ["item-3", "built-in", "A"]


def test_histories_open_empty_on_a_disk_that_was_full_from_the_start(connect, run, read):
    with full_disk():
        histories = connect()
        assert read(histories, "u") == []
    run(histories.append([Event("u", "A")]))
    assert read(histories, "u") == ["A"]


def test_a_format_1_feed_is_read_on_a_full_disk_and_upgraded_by_its_first_write(tmp_path):
    path = Path(shutil.copy(FORMAT_1 / FEED_FILE, tmp_path))
    with full_disk():
        log = SqliteFeed(path)
        before = log.read(START)
        with pytest.raises(StoreUnavailable):
            log.append({"id": "refused"})
        assert before.entries and log.read(START) == before and "writes are failing" in log.warnings()[0]
    with closing(log):
        position = log.append({"id": "A"})
        assert log.read(START).entries == [*before.entries, (position, {b"id": b"A"})]
        assert log.warnings() == []
    assert format_at(path) == 2


def test_a_killed_worker_restarts_on_a_full_disk_with_all_that_it_acknowledged(tmp_path):
    def history():
        while (page := api.call("recommend", user_id="u"))["notices"]:
            time.sleep(0.02)
        return page["unknown_ids"]

    sell_out, event = {"id": "item-9", "available": False}, {"user_id": "u", "item_id": "seen"}
    shutil.copytree(FORMAT_1, tmp_path / "data")
    with Server(tmp_path) as server, closing(Http(server)) as api:
        api.call("write_items", items=[sell_out])
        api.call("add_events", events=[event])
    limited = Server(tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, FULL))
    with limited as server, closing(Http(server)) as api:
        served = ids(api.call("recommend", k=30))
        assert "item-8" in served and "item-9" not in served and history() == ["seen"]
        assert "writes are failing" in api.call("get_status")["warnings"][0]
        assert refusal(api, "write_items", items=[sell_out]).code == "store_unavailable"
        assert refusal(api, "add_events", events=[event]).code == "store_unavailable"
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, ROOMY)
        api.call("write_items", items=[sell_out | {"available": True}])
        api.call("add_events", events=[event | {"item_id": "later"}])
        assert "item-9" in ids(api.call("recommend", k=30)) and history() == ["seen", "later"]
