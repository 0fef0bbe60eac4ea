"""Where the counts behind `trending` are kept: beside the histories, in Redis or in a SQLite file.

Times are in half-lives since 1970. An item's *level* is log2 of the sum of 2^time over its users' newest
events, so its count is 2^(level - now), and the order of the levels never changes as time passes.
A *visit* is a hash of a user and an item, so neither store holds a user's ID.
"""

import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from espalier.feed.redis_client import RedisClient
from espalier.feed.sqlite_file import SqliteFile, format_of

TOP_LEVELS = 20_000


class TrendStore(Protocol):
    """Each half-life has its own counts. Calls block, and raise StoreUnavailable."""

    def visit(self, times: Mapping[bytes, float], oldest: float) -> list[float | None]:
        """Raise each visit's time, and return those that they had. Forget all that is before `oldest`."""

    def add(self, levels: Mapping[str, float]) -> None:
        """Add to each item's sum 2 to the power of its number."""

    def top(self) -> tuple[list[str], list[float]]:
        """The highest TOP_LEVELS items, and their levels."""

    def close(self) -> None: ...


# KEYS are the visits and the levels. Both expire once nothing adds to them.
_VISIT = """
local before = {}
for i = 3, #ARGV, 2 do
    before[#before + 1] = redis.call('ZSCORE', KEYS[1], ARGV[i])
    redis.call('ZADD', KEYS[1], 'GT', ARGV[i + 1], ARGV[i])
end
for _, key in ipairs(KEYS) do
    local faded = math.min(redis.call('ZCOUNT', key, '-inf', ARGV[1]), #ARGV)
    if faded > 0 then redis.call('ZREMRANGEBYRANK', key, 0, faded - 1) end
end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return before
"""
_ADD = """
for i = 2, #ARGV, 2 do
    local level, old = tonumber(ARGV[i + 1]), tonumber(redis.call('ZSCORE', KEYS[1], ARGV[i]))
    if old then level = math.max(level, old) + math.log(1 + 2 ^ -math.abs(level - old)) / math.log(2) end
    redis.call('ZADD', KEYS[1], string.format('%.17g', level), ARGV[i])
end
redis.call('PEXPIRE', KEYS[1], ARGV[1])
"""
_TOP = "return redis.call('ZREVRANGE', KEYS[1], 0, ARGV[1], 'WITHSCORES')"  # Flat, in either protocol.
_LIFE = 40  # In half-lives. A count of a billion has faded by then.


class RedisTrends:
    def __init__(self, client: RedisClient, namespace: str, half_life: float) -> None:
        prefix = f"{{{namespace}:feed}}:trends:1:{half_life:.0f}"  # The 1 is the format.
        self._client, self._visits, self._levels = client, f"{prefix}:visits", f"{prefix}:levels"
        self._life = round(1000 * _LIFE * half_life)

    def visit(self, times: Mapping[bytes, float], oldest: float) -> list[float | None]:
        pairs = [part for visit, time in times.items() for part in (visit, repr(time))]
        keys = self._visits, self._levels
        before = self._client.call("EVAL", _VISIT, 2, *keys, repr(oldest), self._life, *pairs)
        return [float(time) if time else None for time in before]

    def add(self, levels: Mapping[str, float]) -> None:
        pairs = [part for item, level in levels.items() for part in (item, repr(level))]
        self._client.call("EVAL", _ADD, 1, self._levels, self._life, *pairs)

    def top(self) -> tuple[list[str], list[float]]:
        found = self._client.call("EVAL", _TOP, 1, self._levels, TOP_LEVELS - 1)
        return list(map(bytes.decode, found[::2])), list(map(float, found[1::2]))

    def close(self) -> None:
        self._client.close()


def _create_tables(db: sqlite3.Connection) -> None:
    for table, key, number in (("visits", "visit BLOB", "time"), ("levels", "item TEXT", "level")):
        columns = (
            f"half_life INTEGER, {key}, {number} REAL NOT NULL, PRIMARY KEY (half_life, {key.split()[0]})"
        )
        db.execute(f"CREATE TABLE {table} ({columns}) WITHOUT ROWID")
        db.execute(f"CREATE INDEX by_{number} ON {table} (half_life, {number})")


class SqliteTrends:
    def __init__(self, path: Path, half_life: float) -> None:
        self._file = SqliteFile(path, "trend", [_create_tables], private=True)
        self._half_life = round(half_life)

    def visit(self, times: Mapping[bytes, float], oldest: float) -> list[float | None]:
        with self._file.writing() as db:
            before = [
                self._find(db, "SELECT time FROM visits WHERE half_life = ? AND visit = ?", key)
                for key in times
            ]
            db.executemany(
                "INSERT INTO visits VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET time = max(time, ?3)",
                [(self._half_life, *pair) for pair in times.items()],
            )
            for table, number in (("visits", "time"), ("levels", "level")):
                db.execute(
                    f"DELETE FROM {table} WHERE half_life = ? AND {number} < ?", (self._half_life, oldest)
                )
                db.execute(f"DELETE FROM {table} WHERE half_life < ?1 OR half_life > ?1", [self._half_life])
        return before

    def add(self, levels: Mapping[str, float]) -> None:
        with self._file.writing() as db:
            for item, level in levels.items():
                old = self._find(db, "SELECT level FROM levels WHERE half_life = ? AND item = ?", item)
                total = level if old is None else float(np.logaddexp2(level, old))
                db.execute("REPLACE INTO levels VALUES (?, ?, ?)", (self._half_life, item, total))

    def top(self) -> tuple[list[str], list[float]]:
        with self._file.reading() as db:
            query = (
                "SELECT item, level FROM levels WHERE half_life = ? ORDER BY level DESC, item DESC LIMIT ?"
            )
            rows = db.execute(query, (self._half_life, TOP_LEVELS)).fetchall() if format_of(db) else []
        return [item for item, _ in rows], [level for _, level in rows]

    def close(self) -> None:
        self._file.close()

    def _find(self, db: sqlite3.Connection, query: str, key: str | bytes) -> float | None:
        row = db.execute(query, (self._half_life, key)).fetchone()
        return None if row is None else float(row[0])
