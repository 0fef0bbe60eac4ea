"""The stage in the SQLite file of the histories, so that one transaction writes both."""

import sqlite3
import time

from espalier.catalog.values import now_micros
from espalier.events import stage
from espalier.events.entries import mentions, without_id
from espalier.events.stage import PAGES, Entry, StageFull, StageState
from espalier.feed.base import Position
from espalier.feed.sqlite_file import SqliteFile, format_of

FIRST_FORMAT = 4  # Of the file. On a full disk it may still have an older one, with no stage.

_COLUMNS = "(position INTEGER PRIMARY KEY, kind TEXT NOT NULL, body BLOB NOT NULL)"


def create_tables(db: sqlite3.Connection) -> None:
    db.execute(f"CREATE TABLE stage {_COLUMNS}")
    db.execute("CREATE TABLE batches (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE)")
    db.execute(
        "CREATE TABLE log (pointer TEXT, size INTEGER, position INTEGER, holder TEXT, held_until REAL)"
    )
    db.execute("INSERT INTO log VALUES ('', 0, 0, '', 0)")


class SqliteStage:
    def __init__(self, file: SqliteFile) -> None:
        self._file = file

    def append_pages(self, batch_id: str, body: bytes) -> None:
        with self._file.writing() as db:
            added = db.execute("INSERT OR IGNORE INTO batches (id) VALUES (?)", (batch_id,))
            if not added.rowcount:
                return
            if not (full := is_full(db, PAGES)):
                forgotten = (added.lastrowid or 0) - stage.REMEMBERED_BATCHES
                db.execute("DELETE FROM batches WHERE number <= ?", (forgotten,))
                append(db, PAGES, body)
            else:
                db.rollback()
        if full:  # Inside the block, it would pass for a failing disk.
            raise StageFull(PAGES)

    def state(self) -> StageState:
        with self._file.reading() as db:
            if format_of(db) < FIRST_FORMAT:
                return StageState("", 0)
            return StageState(*db.execute("SELECT pointer, size FROM log").fetchone())

    def read(self, after: Position, most: int) -> list[Entry]:
        with self._file.reading() as db:
            if format_of(db) < FIRST_FORMAT:
                return []
            return _entries(db, "position > ? ORDER BY position LIMIT ?", _number(after), most)

    def acquire(self, holder: str, seconds: float) -> bool:
        now = time.time()
        with self._file.writing() as db:
            update = "UPDATE log SET holder = ?1, held_until = ?2 WHERE holder = ?1 OR held_until <= ?3"
            return bool(db.execute(update, (holder, now + seconds, now)).rowcount)

    def release(self, holder: str) -> None:
        with self._file.writing() as db:
            db.execute("UPDATE log SET held_until = 0 WHERE holder = ?", (holder,))

    def commit(self, holder: str, parent: str, pointer: str, through: Position, size: int) -> bool:
        with self._file.writing() as db:
            update = "UPDATE log SET pointer = ? WHERE holder = ? AND held_until > ? AND pointer = ?"
            if allowed := bool(db.execute(update, (pointer, holder, time.time(), parent)).rowcount):
                _rebuild(db, _number(through))
            return allowed


def is_full(db: sqlite3.Connection, kind: str) -> bool:
    (size,) = db.execute("SELECT size FROM log").fetchone()
    return kind in stage.MOST_BYTES and size >= stage.MOST_BYTES[kind]


def append(db: sqlite3.Connection, kind: str, body: bytes) -> None:
    """A position is a time, as in Redis, so it comes after the archived ones even in a new file."""
    db.execute("UPDATE log SET position = max(position + 1, ?), size = size + ?", (now_micros(), len(body)))
    db.execute("INSERT INTO stage SELECT position, ?, ? FROM log", (kind, body))


def remove_id(db: sqlite3.Connection, user: str) -> None:
    """Leave no trace of an erased user's ID among the entries."""
    entries = _entries(db, "instr(body, ?) OR instr(body, ?)", *mentions(user))
    if changed := [(entry.body, _number(entry.position)) for entry in without_id(user, entries)]:
        db.executemany("UPDATE stage SET body = ? WHERE position = ?", changed)
        _rebuild(db, 0)


def _rebuild(db: sqlite3.Connection, through: int) -> None:
    """Keep only the entries after `through`.

    Deleting or resizing a row moves others, and leaves copies of them that no later delete wipes. A table
    that is dropped is wiped whole.
    """
    db.execute(f"CREATE TABLE kept {_COLUMNS}")
    db.execute("INSERT INTO kept SELECT * FROM stage WHERE position > ? AND length(body)", (through,))
    db.execute("DROP TABLE stage")
    db.execute("ALTER TABLE kept RENAME TO stage")
    db.execute("UPDATE log SET size = (SELECT coalesce(sum(length(body)), 0) FROM stage)")


def _entries(db: sqlite3.Connection, clause: str, *parameters: object) -> list[Entry]:
    rows = db.execute(f"SELECT position, kind, body FROM stage WHERE {clause}", parameters).fetchall()
    return [Entry(Position(*divmod(number, 1000)), kind, body) for number, kind, body in rows]


def _number(position: Position) -> int:
    return 1000 * position.millis + position.sequence
