"""The log in one SQLite file, for a service that runs on one machine with no Redis."""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from espalier.errors import Damaged, StoreUnavailable
from espalier.inventory.log import PAGE_BYTES, PAGE_ENTRIES, START, Entry, Head, Log, Page, Position

FORMAT = 1
POLL_SECONDS = 0.02  # How soon an entry from another process is seen. This one's are seen at once.

_TABLES = (
    """CREATE TABLE entries (
        millis INTEGER, sequence INTEGER, fields TEXT NOT NULL, UNIQUE (millis, sequence))""",
    """CREATE TABLE state (
        store TEXT, active TEXT, epoch TEXT, last TEXT, added INTEGER, removed INTEGER,
        holder TEXT, held_until REAL)""",
    "INSERT INTO state VALUES ('', '', '0-0', '0-0', 0, 0, '', 0)",
    f"PRAGMA user_version = {FORMAT}",
)


class SqliteLog(Log):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Condition()  # Guards the connection, and announces new entries.
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._connected():
            self._db = sqlite3.connect(path, timeout=3, isolation_level=None, check_same_thread=False)
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")  # An acknowledged entry is on the disk.
        with self._transaction():
            (found,) = self._db.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise Damaged(f"{path} has log format {found}; this release reads up to {FORMAT}")
            for statement in () if found else _TABLES:
                self._db.execute(statement)

    def append(self, fields: Mapping[str, str]) -> Position:
        with self._transaction():
            return self._insert(fields)

    def read(self, after: Position, most: int = PAGE_ENTRIES) -> Page:
        with self._transaction("DEFERRED"):
            query = self._db.execute
            state = query("SELECT store, active, epoch, last, added, removed FROM state")
            store_id, active, epoch, last, added, removed = state.fetchone()
            first = query("SELECT millis, sequence FROM entries ORDER BY 1, 2 LIMIT 1").fetchone() or START
            epoch, last = Position.parse(epoch), Position.parse(last)
            head = Head(store_id, active, epoch, added, removed, Position(*first), last, START)
            anchor = query("SELECT 1 FROM entries WHERE (millis, sequence) = (?, ?)", after).fetchone()
            entries: list[Entry] = []
            size = 0
            rows = query("SELECT * FROM entries WHERE (millis, sequence) > (?, ?) ORDER BY 1, 2", after)
            for millis, sequence, text in rows:
                fields = {name.encode(): value.encode() for name, value in json.loads(text).items()}
                entries.append(Entry(Position(millis, sequence), fields))
                size += len(text)
                if len(entries) == most or size >= PAGE_BYTES:
                    break
            rows.close()
        return Page(head, anchor is not None, entries, bool(entries) and entries[-1].position < last)

    def wait(self, after: Position, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with self._connected():
            while self._last() <= after and (left := deadline - time.monotonic()) > 0:
                self._lock.wait(min(left, POLL_SECONDS))

    def trim(self, before: Position) -> None:
        with self._transaction():
            gone = self._db.execute("DELETE FROM entries WHERE (millis, sequence) < (?, ?)", before)
            self._db.execute("UPDATE state SET removed = removed + ?", (gone.rowcount,))

    def acquire(self, holder: str, seconds: float) -> bool:
        now = time.time()
        with self._transaction():
            return self._update(
                "holder = ?, held_until = ? WHERE holder = ? OR held_until <= ?",
                (holder, now + seconds, holder, now),
            )

    def release(self, holder: str) -> None:
        with self._transaction():
            self._update("held_until = 0 WHERE holder = ?", (holder,))

    def publish(self, holder: str, parent: str, store_id: str, name: str, fields: Mapping[str, str]) -> bool:
        with self._transaction():
            allowed = self._update(
                "store = ?, active = ? WHERE holder = ? AND held_until > ? AND active = ?",
                (store_id, name, holder, time.time(), parent),
            )
            if allowed:
                self._insert(fields)
            return allowed

    def restore(self, store_id: str, name: str) -> None:
        with self._transaction():
            self._update("store = ?, active = ? WHERE store IN ('', ?) AND active < ?", (store_id, name) * 2)

    def begin_epoch(self, seen: Position, after: Position, fields: Mapping[str, str]) -> None:
        with self._transaction():
            if self._db.execute("SELECT epoch FROM state").fetchone() == (str(seen),):
                self._update("epoch = ?", (str(self._insert(fields, after)),))

    def warnings(self) -> list[str]:
        return []

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _insert(self, fields: Mapping[str, str], after: Position = START) -> Position:
        newest = max(self._last(), after)  # Positions rise even if the clock goes back.
        position = max(Position(time.time_ns() // 10**6), Position(newest.millis, newest.sequence + 1))
        self._db.execute("INSERT INTO entries VALUES (?, ?, ?)", (*position, json.dumps(fields)))
        self._update("last = ?, added = added + 1", (str(position),))
        self._lock.notify_all()
        return position

    def _last(self) -> Position:
        return Position.parse(self._db.execute("SELECT last FROM state").fetchall()[0][0])

    def _update(self, clause: str, values: tuple[str | float, ...]) -> bool:
        return self._db.execute(f"UPDATE state SET {clause}", values).rowcount == 1

    @contextmanager
    def _transaction(self, mode: str = "IMMEDIATE") -> Iterator[None]:
        with self._connected(), self._db:
            self._db.execute(f"BEGIN {mode}")
            yield

    @contextmanager
    def _connected(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (sqlite3.OperationalError, sqlite3.ProgrammingError) as error:
                raise StoreUnavailable(f"{self._path} is unavailable: {error}") from None
            except sqlite3.DatabaseError as error:
                raise Damaged(f"{self._path} is damaged: {error}") from None
