"""A version plus the changes since. A worker serves that, and a builder makes the next version of it."""

import operator
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import structlog

from espalier.catalog.ahead import changes_ahead
from espalier.catalog.apply import apply_changes
from espalier.catalog.stored import load_catalog
from espalier.engine.index import Index
from espalier.engine.retriever import Runtime
from espalier.engine.snapshot import Snapshot
from espalier.errors import Damaged
from espalier.feed.base import CHUNK_ENTRIES, START, Chunk, Entry, Mark, Position
from espalier.feed.cursor import Cursor
from espalier.feed.entries import CHANGES_AN_ENTRY, EPOCH, Update, batch, parse_chunk
from espalier.versions.folder import Version, pinned
from espalier.versions.messages import Experiment
from espalier.versions.store import Store

OnEngine = Callable[[Callable[[], None]], object]
"""Runs a function on the engine's thread, between two batches, and returns when it has."""

KEPT_MARKS = 10_000  # How far back a replica can find the place where a failover cut the feed.

logger = structlog.get_logger()


@dataclass
class Replica:
    """A version in memory, and the place in the feed up to which its snapshot's catalog has been changed."""

    store: Store
    version: Version
    snapshot: Snapshot
    cursor: Cursor
    active: str  # The newest version that it has seen active.
    marks: deque[Mark] = field(default_factory=deque)  # Of its start, then of its latest entries.
    source: str = ""  # Where those entries were last found.
    serves: bool = False  # Whether requests are about to read it, so that it needs its newcomers.
    claimed: Position = field(init=False)  # What pages give as their position. It may trail the cursor.

    def __post_init__(self) -> None:
        self.marks = deque(self.marks or [(self.cursor.position, 0)], KEPT_MARKS)
        self.claim(self.version.cursor.position)  # A version is confirmed before it is published.

    @classmethod
    def load(cls, store: Store, name: str) -> Self:
        with store.folder.reading(name) as (version, path):
            return cls.mapped(store, version, path)

    @classmethod
    def mapped(cls, store: Store, version: Version, path: Path) -> Self:
        """From a local folder that holds the version's files. They stay mapped if it is removed."""
        catalog, indexes, settings = load_catalog(path), {}, store.settings
        for name, sid_map in version.served.items():
            if (model := store.model(name)).sid_map != sid_map:
                raise Damaged(f"version {version.number} was built for another SID map than its model has")
            indexes[name] = Index.read(version.index_folder(path, name), model, len(catalog))
        runtime = Runtime(settings.device, settings.mask_bytes, settings.eager)
        return cls(
            store, version, Snapshot(catalog, indexes, runtime, version.number), version.cursor, version.name
        )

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

    def newest_experiments(self, active: str) -> tuple[Experiment, ...]:
        """If this stands in for a damaged active version, that one's manifest still says what is running."""
        for version in reversed(self.store.folder.history()) if self.version.name < active else ():
            with suppress(Damaged):
                for name in pinned(version.experiments):
                    self.store.model(name)
                return version.experiments
        return self.version.experiments

    def read(self, most: int = CHUNK_ENTRIES) -> Update:
        """The next chunk of the feed. If the feed has lost its pointer or its end, that is repaired first."""
        feed, cursor, schema = self.store.feed, self.cursor, self.snapshot.catalog.schema
        while True:
            chunk = feed.read(cursor.position, most)
            if not self.store.is_in_step(chunk.state) or chunk.state.active < self.active:
                self.store.reconcile(self.active)
                continue
            missed = self.missed_in_failover(chunk)
            unrecorded = bool(missed) and chunk.state.epoch <= cursor.position
            if chunk.state.restarted or cursor.is_past_the_end(chunk) or unrecorded:
                logger.error("the feed may have lost its end", position=str(cursor.position))
                feed.begin_epoch(chunk.state.epoch, cursor.position, EPOCH)
                continue
            self.active = chunk.state.active
            # They take the cursor's position, so that they win over the entries that were lost.
            late = [Entry(cursor.position, entry.fields) for entry in missed]
            update = parse_chunk(replace(chunk, entries=late + chunk.entries), cursor, schema)
            update.marks = [entry.mark for entry in (*missed, *chunk.entries)]
            return update

    def apply(self, update: Update, on_engine: OnEngine = operator.call) -> None:
        """`on_engine` changes the catalog. Newcomers are placed on this thread, while batches go on."""
        on_engine(lambda: self._change(update))
        if self._awaits_newcomers():
            try:
                self.snapshot.admit_newcomers()
            finally:  # A fault in placing an item must not hold back a change of stock.
                if update.chunk.confirmed:
                    self.claim(self.cursor.position)

    def _awaits_newcomers(self) -> bool:
        return self.serves and self.snapshot.awaits_newcomers()

    def _change(self, update: Update) -> None:
        catalog = self.snapshot.catalog
        for schema, sid_map, changes in update.runs:
            if schema is not catalog.schema and schema != catalog.schema:
                catalog.declare(schema)
            if changes:
                # Every parsed change has its own time.
                update.superseded += apply_changes(catalog, changes, 0, sid_map).dropped
        self.cursor = update.cursor
        self.marks.extend(update.marks)
        self.source = update.chunk.source
        if update.chunk.confirmed and not self._awaits_newcomers():
            self.claim(self.cursor.position)

    def claim(self, position: Position) -> None:
        """Let pages say that they hold every change up to `position`, which must be applied and confirmed.

        If a failover lost that entry, the next primary could acknowledge others at or below its position.
        This is safe during a batch, which has read the position before anything else.
        """
        self.claimed, self.snapshot.feed_position = position, str(position)

    def catch_up(self, each: Callable[[Update], None] = lambda _: None) -> Update:
        """Apply the feed to its end, and return the last update."""
        while True:
            update = self.read()
            self.apply(update)
            each(update)
            if not update.chunk.more:
                return update

    def has_parted_from(self, other: "Replica") -> bool:
        """Whether each has applied entries that the other cannot read, as after two failovers in a row.

        `other` has caught up. This replica may learn of its own gap only with its next read.
        """
        return not other.cursor.covers(self.cursor) and not self.read().cursor.covers(other.cursor)

    def hand_over(self, other: "Replica") -> None:
        """Add to the feed what only this replica knows, so that `other` can take its place."""
        changes = list(changes_ahead(self.snapshot.catalog, other.snapshot.catalog))
        for start in range(0, len(changes), CHANGES_AN_ENTRY):
            self.store.append(batch(changes[start : start + CHANGES_AN_ENTRY]))
        logger.warning("sent again what a version lacks", version=other.version.number, changes=len(changes))

    def copy(self) -> Self:
        catalog = self.snapshot.catalog
        snapshot = Snapshot(catalog.take(np.arange(len(catalog))), self.snapshot.indexes)
        return replace(self, snapshot=snapshot, serves=False)

    def missed_in_failover(self, chunk: Chunk) -> list[Entry]:
        """The entries that a new primary has at positions which this replica had passed on the old one.

        `chunk` was read from the cursor. Two primaries can give one position to different entries, since
        each counts on from the last that they shared while its clock is behind that. So contents count too.
        """
        end, found = self.cursor.position, list[Entry]()
        if (chunk.source != self.source or self.cursor.is_lost(chunk)) and START < chunk.state.first <= end:
            seen, after = set(self.marks), self.marks[0][0]
            while after < end and (entries := self.store.feed.read(after).entries):
                found += [entry for entry in entries if entry.position <= end and entry.mark not in seen]
                after = entries[-1].position
        if not found:
            self.source = chunk.source
        return found
