"""The loop that follows the feed, and builds a version when one is due."""

import math
import threading
import time
from dataclasses import dataclass, field

import numpy as np
import structlog

from espalier.arrays import Ints
from espalier.catalog.table import Catalog
from espalier.engine.index import Index, place
from espalier.errors import Damaged, EspalierError
from espalier.feed.base import FeedState, Position
from espalier.feed.entries import Update
from espalier.feed.lease import Busy, Fenced
from espalier.versions.build import BuildPlan, build, building
from espalier.versions.folder import Version
from espalier.versions.messages import Experiment
from espalier.versions.replica import Replica
from espalier.versions.settings import Observer
from espalier.versions.store import Store

POLL_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 10.0

logger = structlog.get_logger()


@dataclass
class _Backlog:
    """What a replica has applied since its version. Times are monotonic."""

    changes: int = 0
    first_change: float = math.inf
    arrivals: set[int] = field(default_factory=set)  # Changed rows that are outside some trie.
    first_arrival: float = math.inf
    last_arrival: float = math.inf


class Builder:
    """Any number can run. All follow the feed, and whichever gets the lease builds."""

    def __init__(self, store: Store, observe: Observer, *, in_worker: bool = False) -> None:
        """It needs no device. In a worker's process it shares the models, wherever those are loaded."""
        self._store, self._observe = store if in_worker else store.without_device(), observe
        self._replica: Replica | None = None
        self._backlog = _Backlog()
        self._parent = ""  # The active version, which the replica is unless that is damaged or knows less.
        self._models: tuple[str, ...] = ()
        self._experiments: tuple[Experiment, ...] = ()

    def run(self, stop: threading.Event) -> None:
        """Build until `stop` is set. A failure loses nothing, since the feed is trimmed only on success."""
        pause = POLL_SECONDS
        while not stop.wait(pause):
            try:
                self.step()
                pause = POLL_SECONDS
            except (Busy, Fenced):
                pause = POLL_SECONDS
            except Exception as error:
                pause = min(2 * pause, LONGEST_RETRY_SECONDS)
                expected = isinstance(error, EspalierError)
                logger.error("cannot build", cause=str(error), retry_in=pause, exc_info=not expected)

    def step(self) -> None:
        """Catch up with the feed, and build if a version is due."""
        replica = self._replica
        if replica is None or (state := self._catch_up(replica, self._backlog)).active > self._parent:
            if not (active := self._store.reconcile()):
                return  # A worker has yet to seed the store.
            replica = self._adopt(active)
            state = self._catch_up(replica, self._backlog)
        if state.active != self._parent:
            return
        full = self._store.feed.is_full()
        if reason := self._due(replica, state, full):
            with building(self._store, self._observe) as holder:
                if self._catch_up(replica, self._backlog).active != self._parent:
                    raise Fenced("another builder has published a version")
                plan = BuildPlan(replica, self._parent, self._models, reason, self._experiments)
                self._replica = replica = build(self._store, holder, plan)
                self._parent, self._backlog = replica.version.name, _Backlog()
        if full and (reason or state.first <= replica.version.cursor.position):
            self._make_room(replica.version)

    def _make_room(self, active: Version) -> None:
        """Drop every entry that the active version holds. No earlier one can stand in for it after that."""
        self._store.reconcile()
        try:
            with self._store.folder.reading(active.name):  # Which verifies it.
                millis, sequence = active.cursor.position
                self._store.feed.trim(Position(millis, sequence + 1))
        except Damaged:
            self._parent = ""  # The next step loads it again, and so repairs it.
            raise
        logger.warning("Redis is at its maxmemory, so the feed was trimmed to the active version")

    def _adopt(self, active: str) -> Replica:
        """Go on from the active version, unless it lacks entries that only this builder still has."""
        loaded, backlog = Replica.load_sound(self._store, active), _Backlog()
        self._catch_up(loaded, backlog)
        own = self._replica
        if own is not None and own.has_parted_from(loaded):
            own.hand_over(loaded)
            own = None
        if own is None or loaded.cursor.covers(own.cursor):
            own, self._backlog = loaded, backlog
        self._experiments = loaded.newest_experiments(active)
        self._parent, self._models = active, loaded.version.models
        self._replica = own
        return own

    def _catch_up(self, replica: Replica, backlog: _Backlog) -> FeedState:
        def note(update: Update) -> None:
            ids = [change.id for run in update.runs for change in run.changes]
            if not ids and update.runs[-1].schema == update.runs[0].schema:
                return
            now = time.monotonic()
            backlog.changes += max(1, len(ids))
            backlog.first_change = min(backlog.first_change, now)
            rows = replica.snapshot.catalog.rows(ids)
            rows = rows[replica.snapshot.catalog.is_product(rows)]  # A variant needs no build.
            orders = [index.order for index in replica.snapshot.indexes.values()]
            if outside := [row for order in orders for row in rows[~order.holds(rows)].tolist()]:
                backlog.arrivals.update(outside)
                backlog.first_arrival, backlog.last_arrival = min(backlog.first_arrival, now), now

        return replica.catch_up(note).chunk.state

    def _due(self, replica: Replica, state: FeedState, full: bool) -> str | None:
        """Why a version should be built now, if it should."""
        policy, backlog, now = self._store.settings.build, self._backlog, time.monotonic()
        checkpoint = replica.version.cursor
        if replica.version.name != self._parent or checkpoint.is_cut_off(state):
            return "repair"  # Only this process's memory can still give today's catalog.
        if checkpoint.gaps != replica.cursor.gaps:
            return "gap closed"
        if full and state.added - (checkpoint.count or 0) > 1:  # One entry is the version's own activation.
            return "Redis is full"
        if now >= min(backlog.last_arrival + policy.debounce, backlog.first_arrival + policy.max_delay):
            rows, snapshot = np.array(sorted(backlog.arrivals), np.int64), replica.snapshot
            if any(_any_placeable(snapshot.catalog, index, rows) for index in snapshot.indexes.values()):
                return "new items"
            self._backlog = _Backlog(backlog.changes, backlog.first_change)
        if backlog.changes >= policy.max_changes or now >= backlog.first_change + policy.max_age:
            return "checkpoint"
        return None


def _any_placeable(catalog: Catalog, index: Index, arrivals: Ints) -> bool:
    """Whether a build would do anything for these rows. A new price for an unplaced item is no reason."""
    known, rows = index.placement, arrivals[~catalog.deleted[arrivals] & ~index.order.holds(arrivals)]
    if not len(rows):
        return False
    if rows[-1] >= len(known.sids) or (known.sids[rows, 0] >= 0).any():
        return True
    return bool(place(index.model, catalog, rows).placed.any())
