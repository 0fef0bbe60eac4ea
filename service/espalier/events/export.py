"""The logged events as one file, for training and for other tools."""

from pathlib import Path

from espalier.catalog.changes import MOST_AHEAD
from espalier.events.log import Log
from espalier.events.scratch import private_file
from espalier.events.workspace import literal


def in_sequence(events: str) -> str:
    """A subquery with the rows of the query `events`, and each one's time as `micros`.

    Rows that were pushed with no time share one, which training would take for a single order. So they are
    numbered as they came.
    """
    return f"""(
        WITH chosen AS NOT MATERIALIZED ({events})
        SELECT *, epoch_us(time) AS micros FROM chosen WHERE epoch_us(time) <> 0
        UNION ALL
        SELECT *, row_number() OVER (PARTITION BY user_id ORDER BY received) - 1
        FROM chosen WHERE epoch_us(time) = 0)"""


def write_events(log: Log, path: Path, since: int = 0, user: str | None = None) -> int:
    """Write the events with a time from `since` on, oldest first, and return their number.

    `since` is in microseconds since 1970, and 0 takes all. Only its owner can read the file, and
    `espalier train` reads it with no flags.
    """
    chosen = """FROM events WHERE ($since = 0 OR epoch_us(time) >= $since)
        AND ($user::VARCHAR IS NULL OR user_id = $user)"""
    query = f"""
        SELECT user_id, item_id, make_timestamptz(micros) AS time, type, value, quantity, recommendation_id,
            make_timestamptz(epoch_us(received)) AS received
        FROM {in_sequence(chosen)} ORDER BY micros, received"""
    with private_file(path) as draft, log.reading(since - MOST_AHEAD) as db:
        copy = f"COPY ({query}) TO {literal(draft)} (FORMAT parquet, COMPRESSION zstd, USE_TMP_FILE false)"
        ((count,),) = db.execute(copy, {"since": since, "user": user}).fetchall()
        draft.chmod(0o600)
    return int(count)
