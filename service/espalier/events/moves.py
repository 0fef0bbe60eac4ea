"""Merges and erasures, as the event log holds them. Each moves a user's rows: to another user, or to nobody.

Moves are numbered in the order of the stage. One covers the user's rows that were staged before it, and
also their pages that were shown before it and still lay in a worker's buffer. Readers apply the moves
that a file lacks, so a move holds at once, and the files are rewritten later.
"""

import hashlib
from collections.abc import Sequence

import msgspec
import pyarrow as pa

# `key_of` in SQL.
KEY_OF_USER = "(md5_number_lower(user_id) >> 1)::BIGINT"

_MOVE = pa.struct(
    [
        ("number", pa.int64()),
        ("time", pa.timestamp("us")),
        ("floor", pa.timestamp("us")),
        ("to_key", pa.int64()),
        ("to_id", pa.string()),
    ]
)


class Move(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Times are microseconds since 1970."""

    user_key: int
    time: int
    to_key: int | None = None  # None in an erasure.
    to_id: str | None = None  # Also None once that user has been erased.
    floor: int | None = None  # The time of that user's erasure, if any. Rows up to it do not come along.


def key_of(user: str) -> int:
    """What stands for a user in the log where the ID must not be kept."""
    return int.from_bytes(hashlib.md5(user.encode(), usedforsecurity=False).digest()[8:], "little") >> 1


def followed(moves: Sequence[Move]) -> list[Move]:
    """Each move with the end of its chain as its target: rows that go to a user share their later fate."""
    ends: list[Move] = []
    later: dict[int | None, Move] = {}  # By user, their next move.
    for move in reversed(moves):
        if (then := later.get(move.to_key)) is not None:
            floor = max((each.floor for each in (move, then) if each.floor is not None), default=None)
            move = Move(move.user_key, move.time, then.to_key, then.to_id, floor)
        later[move.user_key] = move
        ends.append(move)
    return ends[::-1]


def table_of(moves: Sequence[Move], first: int) -> pa.Table:
    """A row for each user, with their moves in order. The first of `moves` has the number `first`."""
    by_user: dict[int, list[tuple[object, ...]]] = {}
    for number, move in enumerate(followed(moves), first):
        by_user.setdefault(move.user_key, []).append((number, move.time, move.floor, move.to_key, move.to_id))
    keys, lists = pa.array(by_user, pa.int64()), pa.array(by_user.values(), pa.list_(_MOVE))
    return pa.table({"user_key": keys, "own_moves": lists})


def moved(rows: str, covers: str) -> str:
    """SQL for `rows` as the table `moves` leaves them. A row takes the first move `m` that `covers` it."""
    return f"""
        SELECT * EXCLUDE (own_moves, move) REPLACE (
            CASE WHEN move IS NULL THEN user_id ELSE move.to_id END AS user_id,
            coalesce(move.to_key, user_key) AS user_key)
        FROM (
            SELECT *, list_filter(own_moves, lambda m: {covers})[1] AS move
            FROM ({rows}) LEFT JOIN moves USING (user_key))
        WHERE move IS NULL OR move.to_key IS NOT NULL AND (move.floor IS NULL OR time > move.floor)"""
