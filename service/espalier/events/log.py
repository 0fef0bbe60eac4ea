"""The event log: every acknowledged event, and the pages that were shown.

Rows are first staged beside the histories, and the archiver moves them to Parquet files. A reader sees both.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import duckdb

from espalier.catalog.values import DAY, SECOND, now_micros
from espalier.errors import Damaged, StoreUnavailable
from espalier.events import erasures
from espalier.events.archive import Archive
from espalier.events.entries import ShownPage, pages_body
from espalier.events.store import HistoryStore
from espalier.events.workspace import COLUMNS, Workspace, translating_errors, workspace

__all__ = ["Log", "ShownPage"]

# A page that reaches the stage within this long still meets the merges and erasures since it was shown.
LATE_SECONDS = 1800
THREADS = 2

_ATTEMPTS = 20


class Log:
    """Any thread may call. Calls block, and raise StoreUnavailable."""

    def __init__(self, store: HistoryStore, archive: Archive) -> None:
        self.store, self.archive = store, archive

    def append_pages(self, batch_id: str, pages: Sequence[ShownPage]) -> None:
        """A retry with the same `batch_id` adds nothing."""
        late = now_micros() - LATE_SECONDS * SECOND
        if users := list({page.user_id for page in pages if page.time < late and page.user_id}):
            pages = self._without_erased(pages, users)
        if pages:
            self.store.stage.append_pages(batch_id, pages_body(pages))

    @contextmanager
    def reading(self, since: int = 0) -> Iterator[duckdb.DuckDBPyConnection]:
        """A database with the views `events` and `pages`, as of one moment.

        It may leave out the days before `since`, which is in microseconds since 1970.
        """
        with translating_errors(), workspace(self.archive, THREADS) as work:
            self._take(work, since // DAY)
            work.load()
            work.db.execute("CREATE TABLE parsed_pages AS FROM new_pages")
            staged = {"events": "FROM new_events", "pages": "FROM parsed_pages"}
            for table, columns in COLUMNS.items():
                files = [file for file in work.head.files if file.table == table and file.day >= since // DAY]
                selects = [*work.selects(files), staged[table]]
                rows = " UNION ALL ".join(f"SELECT {columns} FROM ({select})" for select in selects)
                work.db.execute(f"CREATE VIEW {table} AS {rows}")
            yield work.db

    def close(self) -> None:
        self.store.close()
        self.archive.drop_copies()

    def _take(self, work: Workspace, first_day: int) -> None:
        """Copy the stage and pin the files. If an archiver commits meanwhile, start again."""
        stage = self.store.stage
        for _ in range(_ATTEMPTS):
            pointer = stage.state().pointer
            try:
                work.take(stage, pointer)
                if stage.state().pointer != pointer:
                    continue
                for file in work.head.files:
                    if file.day >= first_day:
                        self.archive.pin(file, work.folder)
                    if file.table == "events":
                        self.archive.pin(file, work.folder, keys_only=True)
            except (FileNotFoundError, StoreUnavailable):
                if stage.state().pointer == pointer:
                    raise
            else:
                self.archive.drop_copies(work.head)
                return
        raise StoreUnavailable("the event log changed faster than it could be read")

    def _without_erased(self, pages: Sequence[ShownPage], users: list[str]) -> list[ShownPage]:
        """The log forgets a move after a while, but the record of an erasure stays."""
        erased: dict[str | None, int] = {}
        for user, stored in zip(users, self.store.get(users), strict=True):
            with suppress(Damaged):
                if (time := erasures.time_of(stored.erasure)) is not None:
                    erased[user] = time
        return [page for page in pages if page.user_id not in erased or page.time > erased[page.user_id]]
