"""Histories in one SQLite file, for a service that runs on one machine with no Redis."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from espalier.errors import Damaged, StoreUnavailable
from espalier.serving.histories.store import Swap

FORMAT = 1

_TABLES = (
    "CREATE TABLE histories (user TEXT PRIMARY KEY, expires REAL NOT NULL, record BLOB NOT NULL)",
    "CREATE INDEX by_expiry ON histories (expires)",
    f"PRAGMA user_version = {FORMAT}",
)
_GET = "SELECT record FROM histories WHERE user = ?"
# More rows than a write can add, so that expired ones never pile up.
_SWEEP = "DELETE FROM histories WHERE rowid IN (SELECT rowid FROM histories WHERE expires < ? LIMIT 1024)"


class _Connection:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        try:
            self._db = sqlite3.connect(path, timeout=2, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise StoreUnavailable(f"{path} is unavailable: {error}") from None

    @contextmanager
    def held(self) -> Iterator[sqlite3.Connection]:
        """A transaction that the block begins is committed at its end."""
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.Error as error:
            raise StoreUnavailable(f"{self._path} is unavailable: {error}") from None

    def close(self) -> None:
        with self._lock:
            self._db.close()


class SqliteStore:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Two connections, so that a read never waits for a write to reach the disk.
        self._reader, self._writer = _Connection(path), _Connection(path)
        with self._writer.held() as db:
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = NORMAL")  # A commit outlives the process, if not the power.
            db.execute("PRAGMA secure_delete = ON")
            db.execute("BEGIN IMMEDIATE")
            (found,) = db.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise Damaged(f"{path} has history format {found}; this release reads up to {FORMAT}")
            for statement in () if found else _TABLES:
                db.execute(statement)

    def get(self, users: Sequence[str]) -> list[bytes | None]:
        with self._reader.held() as db:
            return [_record(db, user) for user in users]

    def swap(self, swaps: Sequence[Swap], seconds: float) -> list[str]:
        lost, now = [], time.time()
        with self._writer.held() as db:
            db.execute("BEGIN IMMEDIATE")
            for user, old, new in swaps:
                if _record(db, user) == old:
                    db.execute("REPLACE INTO histories VALUES (?, ?, ?)", (user, now + seconds, new))
                else:
                    lost.append(user)
            db.execute(_SWEEP, (now,))
        return lost

    def delete(self, user: str) -> None:
        with self._writer.held() as db:
            db.execute("DELETE FROM histories WHERE user = ?", (user,))
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # The write-ahead log holds earlier copies.

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


def _record(db: sqlite3.Connection, user: str) -> bytes | None:
    rows = db.execute(_GET, (user,)).fetchall()
    return rows[0][0] if rows else None
