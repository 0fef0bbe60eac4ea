"""Histories in one SQLite file, for a service that runs on one machine with no Redis."""

import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

from espalier.events.store import Stored, Write, hash_of
from espalier.feed.sqlite_file import SqliteFile, format_of

# Each write deletes more expired rows than it can add, so they never pile up.
_SWEEP = "DELETE FROM histories WHERE rowid IN (SELECT rowid FROM histories WHERE expires < ? LIMIT 1024)"


def _create_table(db: sqlite3.Connection) -> None:
    db.execute("CREATE TABLE histories (user TEXT PRIMARY KEY, expires REAL NOT NULL, record BLOB NOT NULL)")


def _hash_users(db: sqlite3.Connection) -> None:
    """Format 2 holds no user's ID: SQLite leaves copies of the rows that it moves, which no delete wipes."""
    db.create_function("hash_of", 1, hash_of)
    db.execute("ALTER TABLE histories RENAME TO by_id")
    db.execute("CREATE TABLE histories (user BLOB PRIMARY KEY, expires REAL NOT NULL, record BLOB NOT NULL)")
    db.execute("INSERT INTO histories SELECT hash_of(user), expires, record FROM by_id")
    db.execute("DROP TABLE by_id")
    db.execute("CREATE INDEX by_expiry ON histories (expires)")
    db.execute("CREATE TABLE erasures (user BLOB PRIMARY KEY, record BLOB NOT NULL)")


def _allow_types(db: sqlite3.Connection) -> None:
    """Format 3 has the same tables. Its number keeps out a release that cannot read the records in them."""


class SqliteHistories:
    def __init__(self, path: Path) -> None:
        self._file = SqliteFile(path, "history", (_create_table, _hash_users, _allow_types), private=True)

    def histories(self, users: Sequence[str]) -> list[bytes | None]:
        return [stored.history for stored in self.get(users)]

    def get(self, users: Sequence[str]) -> list[Stored]:
        with self._file.reading() as db:
            match format_of(db):  # On a full disk, the file stays in the format that it had.
                case 0:
                    return [Stored(None, None) for _ in users]
                case 1:
                    return [Stored(_record(db, "histories", user), None) for user in users]
                case _:
                    return [_stored(db, hash_of(user)) for user in users]

    def compare_and_set(self, writes: Sequence[Write], seconds: float) -> list[str]:
        conflicts, now = [], time.time()
        with self._file.writing() as db:
            for user, old, new in writes:
                if _stored(db, key := hash_of(user)) != old:
                    conflicts.append(user)
                    continue
                if new.history is None:
                    db.execute("DELETE FROM histories WHERE user = ?", (key,))
                else:
                    db.execute("REPLACE INTO histories VALUES (?, ?, ?)", (key, now + seconds, new.history))
                if new.erasure != old.erasure:
                    db.execute("REPLACE INTO erasures VALUES (?, ?)", (key, new.erasure))
            db.execute(_SWEEP, (now,))
        return conflicts

    def purge(self) -> None:
        self._file.purge()

    def check(self) -> list[str]:
        return []

    def warnings(self) -> list[str]:
        return self._file.warnings()

    def close(self) -> None:
        self._file.close()


def _stored(db: sqlite3.Connection, key: bytes) -> Stored:
    return Stored(_record(db, "histories", key), _record(db, "erasures", key))


def _record(db: sqlite3.Connection, table: str, key: str | bytes) -> bytes | None:
    rows = db.execute(f"SELECT record FROM {table} WHERE user = ?", (key,)).fetchall()
    return rows[0][0] if rows else None
