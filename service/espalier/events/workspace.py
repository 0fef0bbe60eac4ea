"""One state of the event log, archived and staged, as tables of a private DuckDB database."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from espalier.catalog.values import DAY
from espalier.errors import Damaged, StoreUnavailable
from espalier.events.archive import Archive, File, Manifest, Table
from espalier.events.entries import move_of, numbered
from espalier.events.moves import KEY_OF_USER, Move, moved, table_of
from espalier.events.scratch import scratch
from espalier.events.stage import EVENTS, MOVE, PAGES, Stage, chunks
from espalier.feed.base import START

MEMORY = "512MiB"  # Beyond this, DuckDB spills to the disk.

# The columns that readers see. A file also has `user_key` and, for events, `event_key`.
COLUMNS: dict[Table, str] = {
    "events": "user_id, item_id, time, received, type, value, quantity, recommendation_id",
    "pages": "recommendation_id, time, user_id, placement, shelf, items, variants, experiment, arm, model",
}

_EVENT_LINE = {
    **dict.fromkeys(("user_id", "item_id", "type", "recommendation_id"), "VARCHAR"),
    **dict.fromkeys(("moves", "user_key", "event_key", "time", "received"), "BIGINT"),
    **dict.fromkeys(("value", "quantity"), "DOUBLE"),
}
_PAGE_LISTS = {
    **dict.fromkeys(("recommendation_id", "user_id", "placement", "shelf"), "VARCHAR[]"),
    **dict.fromkeys(("experiment", "arm", "model"), "VARCHAR[]"),
    **dict.fromkeys(("items", "variants"), "VARCHAR[][]"),
    **dict.fromkeys(("time", "user_key"), "BIGINT[]"),
}


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


class Workspace:
    """Call `take`, then `load`. The table `new_events` and the view `new_pages` then hold the stage."""

    def __init__(self, archive: Archive, folder: Path, db: duckdb.DuckDBPyConnection) -> None:
        self.folder, self.db = folder, db
        self._archive = archive
        self.head: Manifest
        self.moves: list[Move] = []  # Those of `head`, and then the staged ones.
        self.through, self.size = START, 0  # The last entry that was read, and the bytes of all.
        self._longest = 0

    @property
    def move_count(self) -> int:
        return self.head.first_move + len(self.moves)

    def take(self, stage: Stage, pointer: str) -> None:
        """Copy the stage. The copy fits the manifest only if the stage has that `pointer` throughout."""
        self.head = head = self._archive.head(pointer)
        self.moves, self.through, self.size = list(head.moves), START, 0
        archived = START if head.name == pointer else head.through
        with (self.folder / EVENTS).open("wb") as events, (self.folder / PAGES).open("wb") as pages:
            for entries in chunks(stage):
                for self.through, kind, body in entries:
                    self.size += len(body)
                    if self.through <= archived:
                        continue
                    if kind == MOVE:
                        self.moves.append(move_of(body))
                    elif kind in (EVENTS, PAGES):
                        (events if kind == EVENTS else pages).write(numbered(body, self.move_count))
                        self._longest = max(self._longest, len(body))
                    else:
                        raise Damaged(f"the event log holds {kind} entries, which this release cannot read")

    def load(self) -> None:
        self.db.from_arrow(table_of(self.moves, self.head.first_move)).create("moves")
        events = f"""
            SELECT * REPLACE (
                make_timestamp(coalesce(time, received)) AS time, make_timestamp(received) AS received)
            FROM {self._lines(EVENTS, _EVENT_LINE)}"""
        self.db.execute(f"""
            CREATE TABLE new_events AS
            SELECT {COLUMNS["events"]}, user_key, event_key FROM ({moved(events, "m.number >= moves")})""")
        self._drop_retries()

        lists = ", ".join(f"unnest({name}) AS {name}" for name in _PAGE_LISTS)
        lines = self._lines(PAGES, _PAGE_LISTS | {"moves": "BIGINT"})
        self.db.execute(f"CREATE VIEW page_lines AS FROM {lines}")
        pages = f"""
            SELECT * REPLACE (make_timestamp(time) AS time, coalesce(user_key, {KEY_OF_USER}) AS user_key)
            FROM (SELECT moves, {lists} FROM page_lines)"""
        if self.moves:
            pages = moved(pages, "m.number >= moves OR time <= m.time")
        self.db.execute(f"CREATE VIEW new_pages AS SELECT {COLUMNS['pages']}, user_key FROM ({pages})")

    def days(self, table: Table) -> list[tuple[int, int]]:
        """Each day that has staged rows, with their number. Pages are counted before any is erased."""
        times = {"events": "epoch_us(received) FROM new_events", "pages": "unnest(time) FROM page_lines"}
        query = f"SELECT micros // {DAY}, count(*) FROM (SELECT {times[table]}) AS _(micros) GROUP BY ALL"
        return self.db.execute(query).fetchall()

    def selects(self, files: Iterable[File], keys_only: bool = False) -> list[str]:
        """Queries that together give the files' rows, with all moves applied."""
        paths = defaultdict(list)
        for file in files:
            paths[file.moves].append(self._archive.pin(file, self.folder, keys_only))
        columns = "user_key, time, event_key, NULL::VARCHAR AS user_id" if keys_only else "*"
        selects = {had: f"SELECT {columns} FROM {_parquet(each)}" for had, each in paths.items()}
        return [
            select if had == self.move_count else moved(select, f"m.number >= {had}")
            for had, select in selects.items()
        ]

    def is_moved(self, file: File) -> bool:
        """Whether a move that the file has not had covers any of its rows."""
        rows = _parquet([self._archive.pin(file, self.folder, keys_only=True)])
        users = f"SELECT user_key FROM moves WHERE own_moves[-1].number >= {file.moves}"
        return bool(self.db.execute(f"SELECT 1 FROM {rows} WHERE user_key IN ({users}) LIMIT 1").fetchall())

    def _drop_retries(self) -> None:
        """The first event with a key stays. It may be on the stage too, or in any day's file."""
        if not self.db.execute("SELECT 1 FROM new_events WHERE event_key IS NOT NULL LIMIT 1").fetchall():
            return
        self.db.execute("""
            DELETE FROM new_events WHERE rowid IN (
                SELECT rowid FROM new_events WHERE event_key IS NOT NULL
                QUALIFY row_number() OVER (PARTITION BY event_key ORDER BY received) > 1)""")
        files = [file for file in self.head.files if file.table == "events"]
        for select in self.selects(files, keys_only=True):
            self.db.execute(f"""
                CREATE OR REPLACE TABLE retried AS
                SELECT event_key FROM ({select}) SEMI JOIN new_events USING (event_key);
                DELETE FROM new_events WHERE event_key IN (FROM retried)""")

    def _lines(self, kind: str, columns: dict[str, str]) -> str:
        return (
            f"read_json({_path(self.folder / kind)}, format = 'newline_delimited', columns = {columns}, "
            f"hive_partitioning = false, maximum_object_size = {self._longest + 1024})"
        )


@contextmanager
def workspace(archive: Archive, threads: int) -> Iterator[Workspace]:
    """With one thread, DuckDB works only in the caller's, and so at its priority."""
    with scratch(archive.work) as folder:
        settings: dict[str, str | bool | int | float | list[str]] = {
            "threads": threads,
            "memory_limit": MEMORY,
            "temp_directory": str(folder / "spilled"),
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=settings) as db:
            db.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield Workspace(archive, folder, db)


@contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, duckdb.IOException, duckdb.OutOfMemoryException) as error:
        raise StoreUnavailable(f"the event log is unavailable: {error}".partition("\n")[0]) from None


def _parquet(paths: list[Path]) -> str:
    return f"read_parquet([{', '.join(map(_path, paths))}], hive_partitioning = false)"


def _path(path: Path) -> str:
    """DuckDB reads a path as a pattern."""
    return literal("".join(f"[{letter}]" if letter in "*?[" else letter for letter in str(path)))
