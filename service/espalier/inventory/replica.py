"""A version plus the changes since. A worker serves that, and a builder makes the next version of it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import structlog

from espalier.catalog.apply import apply_changes
from espalier.catalog.table import ItemTable
from espalier.engine.index import Index
from espalier.errors import Damaged
from espalier.inventory.cursor import Cursor
from espalier.inventory.entries import EPOCH, Update, parse_page
from espalier.inventory.log import PAGE_ENTRIES, START, Entry, Position
from espalier.inventory.store import Store
from espalier.inventory.versions import Version
from espalier.models.base import Model

TRAIL_ENTRIES = 10_000  # How far back a reader can find the place where a failover cut the log.

logger = structlog.get_logger()


@dataclass
class Reader:
    """An item table, and the place in the log that it reflects."""

    store: Store
    items: ItemTable
    cursor: Cursor
    active: str = ""  # The newest version that this reader has seen active.
    trail: deque[Position] = field(default_factory=deque)  # Where it began, then its latest entries.

    def __post_init__(self) -> None:
        self.trail = deque(self.trail or [self.cursor.position], TRAIL_ENTRIES)

    def read(self, most: int = PAGE_ENTRIES) -> Update:
        """The next page of the log. If the log has lost its pointer or its end, that is mended first."""
        log, cursor, schema = self.store.log, self.cursor, self.items.schema
        while True:
            page = log.read(cursor.position, most)
            if not self.store.is_in_step(page.head) or page.head.active < self.active:
                self.store.reconcile(self.active)
            elif page.head.restarted or cursor.is_past_the_end(page):
                logger.error("the log may have lost its end", position=str(cursor.position))
                log.begin_epoch(page.head.epoch, cursor.position, EPOCH)
            else:
                self.active = page.head.active
                if cursor.is_lost(page) and START < page.head.first < cursor.position:
                    page = replace(page, entries=self._passed_over() + page.entries)
                return parse_page(page, cursor, schema)

    def apply(self, update: Update) -> None:
        for schema, sid_map, changes in update.runs:
            if schema is not self.items.schema and schema != self.items.schema:
                self.items.declare(schema)
            if changes:
                # Every parsed change has its own time.
                update.superseded += apply_changes(self.items, changes, 0, sid_map).dropped
        self.cursor = update.cursor
        self.trail.extend(entry.position for entry in update.page.entries)

    def catch_up(self, each: Callable[[Update], None] = lambda _: None) -> Update:
        """Apply the log to its end, and return the last page."""
        while True:
            update = self.read()
            self.apply(update)
            each(update)
            if not update.page.more:
                return update

    def copy(self) -> Self:
        return replace(self, items=self.items.take(np.arange(len(self.items))))

    def _passed_over(self) -> list[Entry]:
        """What a new primary has logged at positions that this reader had passed on the old one.

        They come back as if logged at the cursor, so that they win over the entries that were lost.
        """
        end, seen, after = self.cursor.position, set(self.trail), self.trail[0]
        found: list[Entry] = []
        while after < end and (entries := self.store.log.read(after).entries):
            found += [Entry(end, fields) for at, fields in entries if at < end and at not in seen]
            after = entries[-1].position
        return found


@dataclass
class Replica:
    """A version in memory. Its `reader` keeps the index's items up to date."""

    store: Store
    version: Version
    model: Model
    index: Index
    reader: Reader = field(init=False)

    def __post_init__(self) -> None:
        self.reader = Reader(self.store, self.index.items, self.version.cursor, self.version.name)

    @classmethod
    def load(cls, store: Store, name: str) -> Self:
        with store.folder.reading(name) as (version, path):
            index = Index.load(path)
        model = store.model(version.model)
        if model.sid_map != version.sid_map:
            raise Damaged(f"version {version.number} was built for another SID map than its model has")
        return cls(store, version, model, index)

    @classmethod
    def load_sound(cls, store: Store, active: str) -> Self:
        """The active version or, if that is damaged, the newest earlier one that is not."""
        try:
            return cls.load(store, active)
        except Damaged as error:
            logger.error("the active version is damaged", cause=str(error))
            for name in reversed(store.folder.published()):
                try:
                    if name < active:
                        return cls.load(store, name)
                except Damaged as earlier:
                    logger.error("an earlier version is damaged", cause=str(earlier))
            raise
