"""A worker's inventory: the snapshot that it serves, and every way to change the store behind it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import structlog

from espalier.catalog import masks
from espalier.catalog.apply import is_superseded, refuse_second_level
from espalier.catalog.changes import parse_changes, salvage_change
from espalier.catalog.schema import Schema
from espalier.catalog.stored import load_catalog
from espalier.catalog.values import is_text, now_micros
from espalier.engine.snapshot import Snapshot
from espalier.errors import Conflict, InvalidInput, NotFound, NotReady, StoreUnavailable
from espalier.feed import entries
from espalier.feed.base import Position
from espalier.feed.lease import Busy, Fenced
from espalier.search.gpu.device import device_named
from espalier.versions import messages
from espalier.versions.background import lower_priority, trim_allocators
from espalier.versions.build import Served, switch
from espalier.versions.builder import Builder
from espalier.versions.edits import take_edits
from espalier.versions.folder import Version, VersionFolder, in_front
from espalier.versions.follower import RETRY_SECONDS, Follower
from espalier.versions.replica import OnEngine
from espalier.versions.seed import seed
from espalier.versions.settings import Observer, StoreSettings
from espalier.versions.status import listed, status_of
from espalier.versions.store import Store

CATCH_UP_SECONDS = 1.0  # How long a write waits to learn of attributes that another worker has added.
SWAP_POLL_SECONDS = 0.02

logger = structlog.get_logger()


class Inventory:
    """Safe to use from any thread. Until `start` returns, calls raise NotReady.

    `snapshot`, `why_unready`, `has_applied`, `when_applied` and `status` never block. The others may.
    """

    def __init__(self, settings: StoreSettings, on_engine: OnEngine, on_event: Observer) -> None:
        self._settings, self._observe = settings, on_event
        self._store = Store(settings)
        self._stop = threading.Event()
        self._follower = Follower(self._store, on_engine, on_event, self._stop)
        self._threads: list[threading.Thread] = []
        self._starting = threading.Lock()
        self._not_started: str | None = "loading the active version"
        self._warnings: list[str] = []

    def start(self) -> None:
        """Seed the store if it is empty, load its version, catch up with the feed, and follow it."""
        with self._starting:
            masks.warm_up()
            while not self._try_to_begin():
                if self._stop.wait(RETRY_SECONDS):
                    raise NotReady("the worker is stopping")
            loops: dict[str, Callable[[], None]] = {
                "feed": self._follower.follow,
                "swaps": self._follower.swap_versions,
            }
            if self._settings.redis is not None:
                loops["confirms"] = self._follower.confirm_entries
            elif self._settings.embeds_builder:
                loops["builder"] = self._build
            for name, loop in loops.items():
                self._threads.append(threading.Thread(target=loop, name=name, daemon=True))
                self._threads[-1].start()
            trim_allocators()
            self._not_started = None

    def close(self) -> None:
        self._stop.set()
        with self._starting:
            self._follower.wake()
            for thread in self._threads:
                thread.join()
            self._store.feed.close()

    @property
    def snapshot(self) -> Snapshot:
        return self._follower.replica.snapshot

    @property
    def version(self) -> Version:
        return self._follower.replica.version

    @property
    def folder(self) -> VersionFolder:
        return self._store.folder

    def why_unready(self) -> str | None:
        if fault := device_named(self._settings.device).fault:
            return fault
        limit, lag = self._settings.max_staleness, self._follower.progress.lag
        if self._not_started is None and limit is not None and lag > limit:
            return f"the feed lag of {lag:.1f} s is past max_staleness"
        return self._not_started

    def status(self) -> messages.Status:
        # Asking Redis would block, so its warnings are those from the start. SQLite's are read afresh.
        warnings = self._warnings if self._settings.redis else self._store.feed.warnings()
        return status_of(self._follower, warnings)

    def has_applied(self, position: str) -> bool:
        return Position.parse(position) <= self._follower.progress.position

    def when_applied(self, position: str) -> Future[None]:
        return self._follower.progress.when_applied(Position.parse(position))

    def write(self, records: Sequence[object]) -> str:
        """Log all of these changes as one entry, or refuse them all. Returns the entry's position."""
        schema = self.snapshot.catalog.schema
        try:
            changes = parse_changes(records, schema, now_micros())
        except InvalidInput:
            if (newer := self._newest_schema()) == schema:
                raise
            changes = parse_changes(records, newer, now_micros())
        refuse_second_level(self.snapshot.catalog, changes)
        return self._append(entries.batch(records)) if records else str(self._follower.progress.position)

    def absent(self, records: Sequence[Mapping[str, Any]]) -> list[str]:
        """The IDs among `records` that the catalog lacks. Those that cannot be IDs are passed over."""
        catalog = self.snapshot.catalog
        ids = list(dict.fromkeys(record["id"] for record in records if is_text(record.get("id"))))
        return [
            id
            for id, row in zip(ids, catalog.rows(ids).tolist(), strict=True)
            if row < 0 or catalog.deleted[row]
        ]

    def superseded(self, records: Sequence[Mapping[str, Any]], position: str) -> list[str]:
        """The IDs whose changes, logged at `position` and applied, have lost to newer ones.

        A change with no `_as_of` is as new as its entry, so it never does.
        """
        catalog, logged_at, lost = self.snapshot.catalog, entries.time_of(Position.parse(position)), {}
        sid_map = self.snapshot.default.model.sid_map
        dated = [record for record in records if record.get("_as_of") is not None]
        for record, row in zip(dated, catalog.rows([record["id"] for record in dated]).tolist(), strict=True):
            change, _ = salvage_change(record, catalog.schema, logged_at)
            if row >= 0 and change and is_superseded(catalog, row, change, change.as_of or 0, sid_map):
                lost[change.id] = True
        return list(lost)

    def change_schema(
        self, attributes: Mapping[str, str], retype: bool = False, stock: str | None = None
    ) -> str:
        """Declare attributes and, unless it is None, the stock attribute. Empty means that there is none."""
        declared = Schema(attributes)
        Schema(entries.with_attributes(self._newest_schema(), declared, retype), stock or None)
        position = self._append(entries.declared(declared, retype))
        return position if stock is None else self._append(entries.stock_declared(stock))

    def close_gap(self, since: str) -> str:
        """Record that the whole catalog has been written again since that position."""
        position = Position.parse(since)
        if position > self._store.feed.state().last:
            raise InvalidInput(f"the feed has not reached {position}")
        return self._append(entries.replaced(position))

    def export(self, number: int | None = None) -> bytes:
        """The catalog as Parquet, in order of ID: as it is now, or as it was at a version."""
        if number is None:
            catalog = self.snapshot.catalog
        else:
            with self._store.folder.reading(self._find(number).name) as (_, path):
                catalog = load_catalog(path)
        sink = pa.BufferOutputStream()
        pq.write_table(catalog.export(), sink)
        return bytes(sink.getvalue())

    def versions(self) -> list[messages.Version]:
        """Newest first."""
        history = self._store.folder.history()
        active = max([self._follower.replica.active, *(version.name for version in history)])
        return [listed(version, active) for version in reversed(history)]

    def publish(self, model: str, force: bool = False) -> messages.Version:
        """Serve a model that is in the store, over today's catalog."""
        self._store.folder.require_model(model)
        return self._switch(lambda active: in_front(model, active), "publish", force)

    def activate(self, number: int, force: bool = False) -> messages.Version:
        model = self._find(number).model
        return self._switch(lambda active: in_front(model, active), f"activate {number}", force)

    def rollback(self, force: bool = False) -> messages.Version:
        return self._switch(_earlier_models, "rollback", force)

    def experiments(self) -> tuple[messages.Experiment, ...]:
        """Those of the newest version, which this worker may not serve yet."""
        newest = max([self.version, *self._store.folder.history()], key=lambda version: version.name)
        return newest.experiments

    def switch(self, choose: Callable[[Version], Served], reason: str, force: bool = False) -> Version:
        """Build a version as soon as no other is being built, and wait until this worker serves it."""
        if self._not_started:
            raise NotReady(self._not_started)
        while True:
            try:
                version = switch(self._store, self._observe, choose, reason, force)
                break
            except (Busy, Fenced):
                self._pause()
        while self._follower.replica.version.name < version.name:
            if (refusal := self._follower.refusal) and refusal.name >= version.name:
                raise Conflict(refusal.message)
            if error := self._follower.progress.error:
                raise StoreUnavailable(f"version {version.number} is published, but not served yet: {error}")
            self._pause()
        return version

    def _build(self) -> None:
        lower_priority()
        Builder(self._store, self._observe, in_worker=True).run(self._stop)

    def _try_to_begin(self) -> bool:
        store, settings = self._store, self._settings
        try:
            active = store.reconcile()
            if not active and settings.model is None and settings.redis is not None:
                return self._wait_for("the store is empty: waiting for a worker with --model to seed it")
            if not active:
                seed(store, self._observe)
            else:
                take_edits(store, self._observe)
            self._warnings = store.feed.warnings()
            if not self._follower.begin(store.reconcile()):
                return False
        except (Busy, Fenced):
            return self._wait_for("waiting for another process to finish a build")
        except StoreUnavailable as error:
            if settings.redis is None:  # A local disk does not come back by itself.
                raise
            return self._wait_for(str(error))
        for warning in self._warnings:
            logger.warning(warning)
        return True

    def _wait_for(self, cause: str) -> bool:
        if cause != self._not_started:
            logger.warning("not ready", cause=cause)
        self._not_started = cause
        return False

    def _append(self, fields: Mapping[str, str]) -> str:
        if self._not_started:
            raise NotReady(self._not_started)
        return str(self._store.append(fields))

    def _newest_schema(self) -> Schema:
        with suppress(StoreUnavailable, TimeoutError):
            caught_up = self._follower.progress.when_applied(self._store.feed.state().last)
            caught_up.result(CATCH_UP_SECONDS)
        return self.snapshot.catalog.schema

    def _find(self, number: int) -> Version:
        for version in self._store.folder.history():
            if version.number == number:
                return version
        raise NotFound(f"the store keeps no version {number}")

    def _switch(
        self, choose: Callable[[Version], tuple[str, ...]], reason: str, force: bool
    ) -> messages.Version:
        version = self.switch(lambda active: Served(choose(active), active.experiments), reason, force)
        return listed(version, version.name)

    def _pause(self) -> None:
        if self._stop.wait(SWAP_POLL_SECONDS):
            raise NotReady("the worker is stopping")


def _earlier_models(active: Version) -> tuple[str, ...]:
    if len(active.models) < 2:
        raise Conflict("there is no earlier model to return to; `feed export --version` undoes a bad feed")
    return active.models[1:]
