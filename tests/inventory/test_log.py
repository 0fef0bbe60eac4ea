"""The contract that both logs keep."""

import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import pytest

from espalier.errors import Damaged, InvalidInput
from espalier.feed.base import CHUNK_BYTES, CHUNK_ENTRIES, START, FeedState, Position
from espalier.feed.cursor import Cursor, Gap
from espalier.feed.sqlite_feed import SqliteFeed
from tests.inventory.workers import eventually

ONE, TWO = "0000000001-aaaaaaaa", "0000000002-bbbbbbbb"
NOTE = {"note": ""}


@pytest.fixture
def log(site):
    return site.store().feed


def read_all(log, cursor):
    pages = []
    while not pages or pages[-1].more:
        pages.append(log.read(cursor.position))
        cursor = cursor.after(pages[-1])
    return pages, cursor


def test_a_new_log_is_empty(log):
    chunk = log.read(START)
    assert chunk.state == FeedState("", "", START, 0, 0, START, START, START)
    assert (chunk.entries, chunk.more, chunk.anchored) == ([], False, False)


def test_entries_come_back_as_written_and_in_order(log):
    written = [{"id": "A", "title": "é\0\n\"'"}, {"id": "007", "empty": ""}, {"id": "A"}]
    positions = [log.append(fields) for fields in written]
    assert positions == sorted(set(positions))
    chunk = log.read(positions[0])
    assert chunk.anchored and (chunk.state.first, chunk.state.last) == (positions[0], positions[2])
    assert [entry.position for entry in chunk.entries] == positions[1:]
    found = [{k.decode(): v.decode() for k, v in entry.fields.items()} for entry in log.read(START).entries]
    assert found == written


@pytest.mark.parametrize(("count", "size"), [(CHUNK_ENTRIES + 16, 1), (5, CHUNK_BYTES // 2)])
def test_pages_are_bounded_and_leave_nothing_out(log, count, size):
    positions = [log.append({"x": "y" * size}) for _ in range(count)]
    pages, cursor = read_all(log, Cursor())
    assert len(pages[0].entries) < count
    assert [entry.position for chunk in pages for entry in chunk.entries] == positions
    assert cursor == Cursor(positions[-1], count)


def test_writers_side_by_side_lose_nothing(site, log):
    logs = [log, site.store().feed]
    with ThreadPoolExecutor(4) as pool:
        positions = list(pool.map(lambda n: logs[n % 2].append({"n": str(n)}), range(40)))
    assert {entry.position: int(entry.fields[b"n"]) for entry in log.read(START).entries} == dict(
        zip(positions, range(40), strict=True)
    )


def test_a_wait_ends_with_an_entry_or_with_its_time(site, log):
    first, start = log.append(NOTE), time.monotonic()
    log.wait(first, 0.05)
    assert time.monotonic() - start >= 0.04
    waiter = threading.Thread(target=log.wait, args=(first, 600), daemon=True)
    waiter.start()
    site.store().feed.append(NOTE)
    eventually(lambda: not waiter.is_alive())


def test_a_trim_is_a_gap_only_for_a_reader_who_was_behind_it(log):
    positions = [log.append(NOTE) for _ in range(5)]
    log.trim(positions[3])
    state = log.state()
    assert (state.added, state.removed, state.first) == (5, 3, positions[3])
    assert read_all(log, Cursor(positions[2], 3))[1] == Cursor(positions[4], 5)
    assert read_all(log, Cursor(positions[1], 2))[1].gaps == (Gap(positions[1], positions[3]),)


def test_a_log_that_is_trimmed_to_nothing_keeps_its_counts(log):
    first, last = log.append(NOTE), log.append(NOTE)
    log.trim(Position(last.millis + 1))
    assert not Cursor(last, 2).is_past_the_end(log.read(last))
    assert read_all(log, Cursor(last, 2))[1] == Cursor(last, 2)
    assert read_all(log, Cursor(first, 1))[1].gaps == (Gap(first, last),)


def test_the_lease_has_one_holder_until_it_is_released_or_expires(log):
    assert log.acquire("a", 600) and log.acquire("a", 600)
    log.release("b")
    assert not log.acquire("b", 600)
    log.release("a")
    assert log.acquire("b", 0.02)
    eventually(lambda: log.acquire("a", 600))


def test_publishing_needs_the_lease_and_the_parent(log):
    assert not log.publish("a", "", "store", ONE, NOTE)
    log.acquire("a", 600)
    assert not log.publish("b", "", "store", ONE, NOTE)
    assert log.publish("a", "", "store", ONE, NOTE)
    assert not log.publish("a", "", "store", TWO, NOTE)
    log.acquire("a", 0.001)
    time.sleep(0.01)
    assert not log.publish("a", ONE, "store", TWO, NOTE)
    state = log.state()
    assert (state.store_id, state.active, state.added) == ("store", ONE, 1)


def test_a_restored_pointer_never_goes_back_nor_to_another_store(log):
    log.restore("store", ONE)
    log.restore("other", TWO)
    assert log.state().active == ONE
    log.restore("store", TWO)
    log.restore("store", ONE)
    assert (log.state().store_id, log.state().active) == ("store", TWO)


def test_an_epoch_begins_once_and_after_all_that_a_reader_saw(log):
    ahead = Position(time.time_ns() // 10**6 + 60_000, 7)
    assert Cursor(ahead, 9).is_past_the_end(log.read(ahead))
    log.begin_epoch(START, ahead, NOTE)
    state = log.state()
    log.begin_epoch(START, ahead, NOTE)
    assert log.state() == state and state.epoch > ahead
    assert not Cursor(ahead, 9).is_past_the_end(log.read(ahead))
    assert read_all(log, Cursor(ahead, 9))[1].gaps == (Gap(ahead, state.epoch),)
    assert log.append(NOTE) > state.epoch


def test_namespaces_share_no_key(on_redis):
    log = on_redis.store().feed
    log.acquire("a", 600)
    log.publish("a", "", "store", ONE, NOTE)
    feed = on_redis.feed
    assert set(on_redis.client.keys(f"*{feed}*")) == {feed, f"{{{feed}}}:state", f"{{{feed}}}:lease"}
    assert on_redis.store(namespace="another").feed.state().added == 0


def test_redis_copies_no_entry_for_an_idle_poll_and_none_beyond_a_page(own_redis):
    log, client = own_redis.store().feed, own_redis.client
    positions = [log.append({"x": "y" * CHUNK_BYTES}) for _ in range(4)]

    def commands(after):
        with client.monitor() as monitor:
            chunk = log.read(after)
            client.echo("end")
            seen = takewhile(lambda line: line != "ECHO end", (each["command"] for each in monitor.listen()))
            return chunk, [line for line in seen if line.startswith(("XINFO", "XRANGE"))]

    chunk, asked = commands(positions[0])
    assert [entry.position for entry in chunk.entries] == positions[1:2] and chunk.more
    assert [line for line in asked if " + " in line] == [f"XRANGE {own_redis.feed} ({positions[0]} + COUNT 1"]
    end = log.read(positions[-1])
    assert commands(positions[-1]) == (end, [f"XRANGE {own_redis.feed} ({positions[-1]} + COUNT 1"])
    client.xdel(own_redis.feed, str(positions[1]))
    assert log.read(positions[-1]).state.deleted == positions[1]


def test_a_file_that_is_no_log_of_ours_is_refused(tmp_path):
    (tmp_path / "text").write_text("not a database " * 100)
    with pytest.raises(Damaged, match="is damaged"):
        SqliteFeed(tmp_path / "text")
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(Damaged, match="log format 99"):
        SqliteFeed(tmp_path / "newer")


@pytest.mark.parametrize("text", ["", "$", "1-", "-1", "1-2-3", "1e3", "\u0661-0", "1" * 21])
def test_a_position_is_an_entry_id(text):
    with pytest.raises(InvalidInput, match="not a feed position"):
        Position.parse(text)
