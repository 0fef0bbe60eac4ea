"""Users' IDs in the SQLite file, for listing them, kept so that an erasure leaves no copy.

SQLite leaves copies of the rows that it moves, which no delete wipes. So a row of `names` never moves:
rows are added only at the end, and are never deleted or resized. An ID is overwritten where it lies, and
its row then waits for another ID of that size.
"""

import sqlite3

from espalier.events.store import hash_of


def create_tables(db: sqlite3.Connection) -> None:
    db.execute("CREATE TABLE IF NOT EXISTS names (slot INTEGER PRIMARY KEY, id BLOB NOT NULL)")
    db.execute(
        "CREATE TABLE IF NOT EXISTS slots (slot INTEGER PRIMARY KEY, user BLOB, size INTEGER NOT NULL)"
    )
    db.execute("CREATE INDEX IF NOT EXISTS by_user ON slots (user, size)")


def remember(db: sqlite3.Connection, user: str) -> None:
    key, id = hash_of(user), user.encode()
    if db.execute("SELECT 1 FROM slots WHERE user = ?", (key,)).fetchall():
        return
    if free := db.execute("SELECT slot FROM slots WHERE user IS NULL AND size = ?", (len(id),)).fetchone():
        _overwrite(db, slot := free[0], id)
    else:
        slot = db.execute("INSERT INTO names (id) VALUES (?)", (id,)).lastrowid
    db.execute("REPLACE INTO slots VALUES (?, ?, ?)", (slot, key, len(id)))


def forget(db: sqlite3.Connection, key: bytes) -> None:
    for slot, size in db.execute("SELECT slot, size FROM slots WHERE user = ?", (key,)).fetchall():
        _overwrite(db, slot, bytes(size))
        db.execute("UPDATE slots SET user = NULL WHERE slot = ?", (slot,))


def listed(db: sqlite3.Connection, after: bytes, most: int, now: float) -> list[str]:
    """The users whose histories have not expired, in the order of their hashes."""
    query = """SELECT id FROM slots JOIN histories USING (user) JOIN names USING (slot)
        WHERE slots.user > ? AND expires >= ? ORDER BY slots.user LIMIT ?"""
    return [id.decode() for (id,) in db.execute(query, (after, now, most)).fetchall()]


def _overwrite(db: sqlite3.Connection, slot: int, content: bytes) -> None:
    with db.blobopen("names", "id", slot) as blob:
        blob.write(content)
