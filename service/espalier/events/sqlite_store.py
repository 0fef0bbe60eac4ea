"""Histories in one SQLite file, for a service that runs on one machine with no Redis."""

import re
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

from espalier.errors import InvalidInput, StoreUnavailable
from espalier.events import sqlite_names, sqlite_stage
from espalier.events.stage import MOVE, StageFull
from espalier.events.store import Stored, Write, hash_of
from espalier.feed.sqlite_file import SqliteFile, format_of

# Each write deletes more expired rows than it can add, so they never pile up.
_EXPIRED = "SELECT user FROM histories WHERE expires < ? LIMIT 1024"


def _create_table(db: sqlite3.Connection) -> None:
    db.execute("CREATE TABLE histories (user TEXT PRIMARY KEY, expires REAL NOT NULL, record BLOB NOT NULL)")


def _hash_users(db: sqlite3.Connection) -> None:
    """From format 2 on, these rows hold no ID, for the reason that `sqlite_names` gives."""
    db.create_function("hash_of", 1, hash_of)
    db.execute("ALTER TABLE histories RENAME TO by_id")
    db.execute("CREATE TABLE histories (user BLOB PRIMARY KEY, expires REAL NOT NULL, record BLOB NOT NULL)")
    db.execute("INSERT INTO histories SELECT hash_of(user), expires, record FROM by_id")
    sqlite_names.create_tables(db)
    for (user,) in db.execute("SELECT user FROM by_id"):
        sqlite_names.remember(db, user)
    db.execute("DROP TABLE by_id")
    db.execute("CREATE INDEX by_expiry ON histories (expires)")
    db.execute("CREATE TABLE erasures (user BLOB PRIMARY KEY, record BLOB NOT NULL)")


def _allow_types(db: sqlite3.Connection) -> None:
    """Format 3 has the same tables. Its number keeps out a release that cannot read the records in them."""


def _add_log(db: sqlite3.Connection) -> None:
    """Format 4 has the stage, and users' IDs. Those that formats 2 and 3 dropped return with an event."""
    sqlite_names.create_tables(db)
    sqlite_stage.create_tables(db)


class SqliteHistories:
    def __init__(self, path: Path) -> None:
        migrations = _create_table, _hash_users, _allow_types, _add_log
        self._file = SqliteFile(path, "history", migrations, private=True)
        self.stage = sqlite_stage.SqliteStage(self._file)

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

    def compare_and_set(self, writes: Sequence[Write], seconds: float, kind: str) -> list[str]:
        now = time.time()
        with self._file.writing() as db:
            if not (writes and sqlite_stage.is_full(db, kind)):
                conflicts = [write.user for write in writes if _stored(db, hash_of(write.user)) != write.old]
                sound = [] if conflicts and kind == MOVE else [w for w in writes if w.user not in conflicts]
                for write in sound:
                    _apply(db, write, now + seconds)
                if sound:
                    sqlite_stage.append(db, kind, b"".join(write.logged for write in sound))
                for (key,) in db.execute(_EXPIRED, (now,)).fetchall():
                    _delete(db, key)
                return conflicts
        raise StageFull(kind)  # Inside the block, it would pass for a failing disk.

    def users(self, cursor: str | None, most: int) -> tuple[list[str], str | None]:
        if cursor and not re.fullmatch("[0-9a-f]{32}", cursor):
            raise InvalidInput("it is not one that this call gave").at("cursor")
        with self._file.reading() as db:
            if format_of(db) < sqlite_stage.FIRST_FORMAT:
                raise StoreUnavailable("users cannot be listed until there is room to upgrade their file")
            users = sqlite_names.listed(db, bytes.fromhex(cursor or ""), most + 1, time.time())
        return users[:most], hash_of(users[most - 1]).hex() if len(users) > most else None

    def purge(self) -> None:
        self._file.purge()

    def check(self) -> list[str]:
        return []

    def warnings(self) -> list[str]:
        return self._file.warnings()

    def close(self) -> None:
        self._file.close()


def _apply(db: sqlite3.Connection, write: Write, expires: float) -> None:
    user, old, new = write.user, write.old, write.new
    key = hash_of(user)
    if new.history is None:
        _delete(db, key)
    else:
        sqlite_names.remember(db, user)
        if new.history != old.history:
            db.execute("REPLACE INTO histories VALUES (?, ?, ?)", (key, expires, new.history))
    if new.erasure != old.erasure:
        db.execute("REPLACE INTO erasures VALUES (?, ?)", (key, new.erasure))
    if write.erases:
        sqlite_stage.remove_id(db, user)


def _delete(db: sqlite3.Connection, key: bytes) -> None:
    db.execute("DELETE FROM histories WHERE user = ?", (key,))
    sqlite_names.forget(db, key)


def _stored(db: sqlite3.Connection, key: bytes) -> Stored:
    return Stored(_record(db, "histories", key), _record(db, "erasures", key))


def _record(db: sqlite3.Connection, table: str, key: str | bytes) -> bytes | None:
    rows = db.execute(f"SELECT record FROM {table} WHERE user = ?", (key,)).fetchall()
    return rows[0][0] if rows else None
