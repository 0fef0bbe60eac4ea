"""The feed in one SQLite file, for a service that runs on one machine with no Redis."""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from espalier.errors import StoreUnavailable
from espalier.feed.base import CHUNK_BYTES, CHUNK_ENTRIES, START, Chunk, Entry, Feed, FeedState, Position
from espalier.feed.sqlite_file import SqliteFile, format_of

POLL_SECONDS = 0.02  # How soon an entry from another process is seen. This one's are seen at once.


def _create_tables(db: sqlite3.Connection) -> None:
    db.execute(
        """CREATE TABLE entries (
        millis INTEGER, sequence INTEGER, fields TEXT NOT NULL, UNIQUE (millis, sequence))"""
    )
    db.execute(
        """CREATE TABLE state (
        store TEXT, active TEXT, epoch TEXT, last TEXT, added INTEGER, removed INTEGER,
        holder TEXT, held_until REAL)"""
    )
    db.execute("INSERT INTO state VALUES ('', '', '0-0', '0-0', 0, 0, '', 0)")


def _admit_new_entries(_: sqlite3.Connection) -> None:
    """Format 2 changes no table. Its number keeps out older releases, which would misread its entries."""


class SqliteFeed(Feed):
    def __init__(self, path: Path) -> None:
        self._file = SqliteFile(path, "log", (_create_tables, _admit_new_entries))
        self._written = threading.Condition()
        with self._file.reading() as db:
            created = format_of(db) > 0
        if not created:
            self.close()
            raise StoreUnavailable(" ".join([f"{path} cannot be created:", *self.warnings()]))

    def append(self, fields: Mapping[str, str]) -> Position:
        with self._appending() as db:
            return _insert(db, fields)

    def read(self, after: Position, most: int = CHUNK_ENTRIES) -> Chunk:
        with self._file.reading() as db:
            query = db.execute
            row = query("SELECT store, active, epoch, last, added, removed FROM state").fetchone()
            store_id, pointer, epoch, last, added, removed = row
            first = query("SELECT millis, sequence FROM entries ORDER BY 1, 2 LIMIT 1").fetchone() or START
            epoch, last = Position.parse(epoch), Position.parse(last)
            state = FeedState(store_id, pointer, epoch, added, removed, Position(*first), last, START)
            anchor = query("SELECT 1 FROM entries WHERE (millis, sequence) = (?, ?)", after).fetchone()
            entries: list[Entry] = []
            size = 0
            rows = query("SELECT * FROM entries WHERE (millis, sequence) > (?, ?) ORDER BY 1, 2", after)
            with closing(rows):
                for millis, sequence, text in rows:
                    fields = {name.encode(): value.encode() for name, value in json.loads(text).items()}
                    entries.append(Entry(Position(millis, sequence), fields))
                    size += len(text)
                    if len(entries) == most or size >= CHUNK_BYTES:
                        break
        return Chunk(state, anchor is not None, entries, bool(entries) and entries[-1].position < last)

    def wait(self, after: Position, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with self._written:
            while self._newest() <= after and (left := deadline - time.monotonic()) > 0:
                self._written.wait(min(left, POLL_SECONDS))

    def trim(self, before: Position) -> None:
        with self._file.writing() as db:
            if gone := db.execute("DELETE FROM entries WHERE (millis, sequence) < (?, ?)", before).rowcount:
                _update(db, "removed = removed + ?", gone)

    def acquire(self, holder: str, seconds: float) -> bool:
        now = time.time()
        with self._file.writing() as db:
            clause = "holder = ?, held_until = ? WHERE holder = ? OR held_until <= ?"
            return _update(db, clause, holder, now + seconds, holder, now)

    def release(self, holder: str) -> None:
        with self._file.writing() as db:
            _update(db, "held_until = 0 WHERE holder = ?", holder)

    def publish(self, holder: str, parent: str, store_id: str, name: str, fields: Mapping[str, str]) -> bool:
        with self._appending() as db:
            clause = "store = ?, active = ? WHERE holder = ? AND held_until > ? AND active = ?"
            if allowed := _update(db, clause, store_id, name, holder, time.time(), parent):
                _insert(db, fields)
            return allowed

    def restore(self, store_id: str, name: str) -> None:
        with self._file.writing() as db:
            _update(db, "store = ?, active = ? WHERE store IN ('', ?) AND active < ?", *(store_id, name) * 2)

    def begin_epoch(self, seen: Position, after: Position, fields: Mapping[str, str]) -> None:
        with self._appending() as db:
            if db.execute("SELECT epoch FROM state").fetchone() == (str(seen),):
                _update(db, "epoch = ?", str(_insert(db, fields, after)))

    def warnings(self) -> list[str]:
        return self._file.warnings()

    def close(self) -> None:
        self._file.close()

    def _newest(self) -> Position:
        with self._file.reading() as db:
            return _last(db)

    @contextmanager
    def _appending(self) -> Iterator[sqlite3.Connection]:
        with self._file.writing() as db:
            yield db
        with self._written:
            self._written.notify_all()


def _insert(db: sqlite3.Connection, fields: Mapping[str, str], after: Position = START) -> Position:
    newest = max(_last(db), after)  # Positions rise even if the clock goes back.
    position = max(Position(time.time_ns() // 10**6), Position(newest.millis, newest.sequence + 1))
    db.execute("INSERT INTO entries VALUES (?, ?, ?)", (*position, json.dumps(fields)))
    _update(db, "last = ?, added = added + 1", str(position))
    return position


def _last(db: sqlite3.Connection) -> Position:
    return Position.parse(db.execute("SELECT last FROM state").fetchall()[0][0])


def _update(db: sqlite3.Connection, clause: str, *values: str | float) -> bool:
    return db.execute(f"UPDATE state SET {clause}", values).rowcount == 1
