"""A worker's loops: they apply the feed to the snapshot being served, confirm it, and swap versions in."""

import itertools
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import structlog

from espalier.engine.snapshot import Snapshot
from espalier.errors import EspalierError, InvalidFilter, NotReady, StoreUnavailable
from espalier.feed.base import CHUNK_ENTRIES, START, Chunk, FeedState
from espalier.feed.entries import Update
from espalier.feed.lease import Busy, Fenced
from espalier.versions.background import in_background, release_when, when_dropped
from espalier.versions.build import BuildPlan, build, building
from espalier.versions.folder import Version, number_of
from espalier.versions.progress import IDLE_SECONDS, Progress
from espalier.versions.replica import OnEngine, Replica
from espalier.versions.settings import Observer
from espalier.versions.store import Store

GATHER_SECONDS = 0.002  # Under a steady feed, changes gather for this long and are applied together.
SMALL_CHUNK, PAUSE_SECONDS = 16, 0.001  # How a new version catches up while the old one serves.
RETRY_SECONDS = 0.25
REFUSED_SECONDS = 30.0  # A refused version is tried again this often, in case its files were repaired.
WARM_FILTERS = 64

logger = structlog.get_logger()


@dataclass(frozen=True)
class RefusedVersion:
    name: str
    message: str
    at: float


class Follower:
    def __init__(self, store: Store, on_engine: OnEngine, observe: Observer, stop: threading.Event) -> None:
        self.progress = Progress(observe)
        self.refusal: RefusedVersion | None = None
        self._store, self._on_engine, self._observe, self._stop = store, on_engine, observe, stop
        self._replica: Replica | None = None
        self._feed_state: FeedState | None = None
        self._changing = threading.Lock()  # Held while the served items change, or are swapped or copied.
        self._check_version = threading.Event()  # Tells the swapping loop to look at `_feed_state`.
        self._last_read = "", START  # Its source, and the position that it brought the replica to.
        self._check_read = threading.Event()  # Tells the confirming loop to look at `_last_read`.

    @property
    def replica(self) -> Replica:
        """The one being served."""
        if self._replica is None:
            raise NotReady("the worker is still loading its version")
        return self._replica

    def begin(self, active: str) -> bool:
        """Load the first version. False means that a later one has overtaken it meanwhile."""
        replica = Replica.load_sound(self._store, active)
        replica.catch_up(self.progress.note_rejections)
        self._warm_up(replica.snapshot)
        return self._swap_in(replica, active)

    def follow(self) -> None:
        while not self._stop.is_set():
            try:
                if (chunk := self._follow_once()) is not None:
                    self._await_more(chunk)
            except Exception as error:
                if not isinstance(error, EspalierError):
                    logger.exception("a change could not be applied")
                self.progress.fail(error)
                self._stop.wait(RETRY_SECONDS)

    def confirm_entries(self) -> None:
        """Claim what a replica of Redis has too. This waits in its own thread, so that no entry does.

        Each poll of the feed asks for another try, until all that is applied is claimed.
        """
        while not self._stop.is_set() and self._check_read.wait():
            self._check_read.clear()
            try:
                self._confirm_once()
            except Exception as error:
                if not isinstance(error, EspalierError):
                    logger.exception("entries could not be confirmed")
                self.progress.unconfirmed = str(error)

    def swap_versions(self) -> None:
        pause = RETRY_SECONDS
        while self._check_version.wait() and not self._stop.is_set():
            self._check_version.clear()
            try:
                self._swap_or_repair()
                pause = RETRY_SECONDS
            except (Busy, Fenced):
                self._stop.wait(RETRY_SECONDS)
            except Exception as error:
                expected = isinstance(error, EspalierError)
                logger.error("cannot change versions", cause=str(error), exc_info=not expected)
                self._stop.wait(pause)
                pause = min(2 * pause, REFUSED_SECONDS)

    def wake(self) -> None:
        """Make the loops notice that `stop` is set."""
        self._check_version.set()
        self._check_read.set()
        self.progress.close()

    def _follow_once(self) -> Chunk | None:
        """Read the next chunk, and return it if it was applied."""
        replica, started = self.replica, time.monotonic()
        update = replica.read()
        state = self._feed_state = update.chunk.state
        version = replica.version
        if state.active > version.name or version.cursor.is_cut_off(state):
            self._check_version.set()
        new_gaps = set(update.cursor.gaps) - set(replica.cursor.gaps)
        if new_gaps and state.active > version.name and not self._is_refused(state.active):
            # The newer version may hold the missing entries. Moving past them would report them as applied.
            self._stop.wait(RETRY_SECONDS / 10)
            return None
        with self._changing:
            if replica is not self._replica:
                return None
            if update.cursor != replica.cursor:
                replica.apply(update, self._on_engine)
            self.progress.note_rejections(update)
            self._note_applied(update, started)
        for gap in new_gaps:
            logger.error("entries are missing from the feed; run `feed push --replace`", gap=str(gap))
            self._observe("feed", "gap", 0)
        return update.chunk

    def _note_applied(self, update: Update, started: float) -> None:
        """The served replica holds `update`, which was read after `started`. The caller holds `_changing`."""
        self._last_read, claimed = (update.chunk.source, update.cursor.position), self.replica.claimed
        if claimed < update.cursor.position:
            self._check_read.set()
        else:
            self.progress.unconfirmed = None
        self.progress.note_read(None if update.chunk.more else started)
        self.progress.advance(claimed)

    def _confirm_once(self) -> None:
        source, position = self._last_read
        if self.progress.position < position and self._store.feed.confirm_read(source, position):
            with self._changing:
                if self.replica.claimed < position <= self.replica.cursor.position:
                    self.replica.claim(position)
                    self.progress.unconfirmed = None
                    self.progress.advance(position)

    def _await_more(self, chunk: Chunk) -> None:
        """Wait for new entries. No replica is held here, so a swap meanwhile frees the old one at once."""
        if not chunk.entries:
            self._store.feed.wait(chunk.state.last, IDLE_SECONDS)
        elif not chunk.more and self.progress.wanted.wait(GATHER_SECONDS):
            self.progress.wanted.clear()

    def _swap_or_repair(self) -> None:
        state, version = self._feed_state, self.replica.version
        if state is None or state.active < version.name:
            return
        if state.active == version.name:
            if version.cursor.is_cut_off(state):
                self._repair(version)
        elif not self._is_refused(state.active):
            dropped = when_dropped(self.replica.snapshot.catalog)
            self._try_version(state.active)
            if self.replica.version is version:
                dropped.set()  # The old version still serves, so there is nothing to wait for.
            release_when(dropped)

    def _try_version(self, name: str) -> None:
        start = time.monotonic()
        try:
            replica = in_background(lambda: Replica.load(self._store, name))
            self._catch_up_in_small_chunks(replica)
            in_background(lambda: self._warm_up(replica.snapshot))
            if self._swap_in(replica, name):
                self._observe("swap", "ok", time.monotonic() - start)
        except (StoreUnavailable, Busy, Fenced):
            raise
        except Exception as error:
            self.refusal = RefusedVersion(
                name, f"version {number_of(name)} was refused: {error}", time.monotonic()
            )
            logger.error(self.refusal.message, exc_info=not isinstance(error, EspalierError))
            self._observe("swap", "refused", time.monotonic() - start)

    def _catch_up_in_small_chunks(self, replica: Replica) -> None:
        """Parsing holds the GIL, so chunks are small. They grow, so that even a fast feed is overtaken."""
        for chunks_read in itertools.count():
            update = replica.read(min(SMALL_CHUNK + chunks_read // SMALL_CHUNK, CHUNK_ENTRIES))
            replica.apply(update)
            self.progress.note_rejections(update)
            if not update.chunk.more:
                return
            self._stop.wait(PAUSE_SECONDS)

    def _swap_in(self, new: Replica, active: str) -> bool:
        """Catch `new` up off the engine's thread, which then only sets a reference."""
        old, new.serves = self._replica, True
        self._catch_up_in_small_chunks(new)
        with self._changing:
            started = time.monotonic()
            update = new.catch_up(self.progress.note_rejections)
            if new.active > active and set(new.cursor.gaps) - set(new.version.cursor.gaps):
                return False  # The feed was trimmed for a later version, which is the one to load.
            if old is not None and old.has_parted_from(new):
                old.hand_over(new)
                update = new.catch_up(self.progress.note_rejections)
                old = None  # It now holds nothing that `new` lacks.
            if old is None or new.cursor.covers(old.cursor):
                if new.claimed < self.progress.position:  # What was confirmed before the swap still is.
                    new.claim(min(self.progress.position, new.cursor.position))
                self._on_engine(lambda: setattr(self, "_replica", new))
                self.refusal = None
                self._note_applied(update, started)
                logger.info("serving", version=new.version.number, position=str(new.cursor.position))
                return True
        self._repair(new.version)
        return False

    def _warm_up(self, snapshot: Snapshot) -> None:
        snapshot.warm_up()
        for filter in reversed(self._replica.snapshot.masks.recent(WARM_FILTERS)) if self._replica else ():
            with suppress(InvalidFilter):  # An attribute has been retyped since.
                snapshot.masks.prepare(filter)

    def _repair(self, parent: Version) -> None:
        """Save this worker's catalog as a version, since the feed has lost entries that it has applied."""
        with building(self._store, self._observe) as holder:
            if self._store.reconcile() != parent.name:
                raise Fenced("another builder has published a version")
            with self._changing:  # Changes are held back for the copy, while requests go on.
                copy = self.replica.copy()
            copy.catch_up()
            build(
                self._store, holder, BuildPlan(copy, parent.name, parent.models, "repair", parent.experiments)
            )
        self._feed_state = None  # That state is stale: it has the parent as the active version.

    def _is_refused(self, name: str) -> bool:
        refusal = self.refusal
        return (
            refusal is not None and refusal.name == name and time.monotonic() < refusal.at + REFUSED_SECONDS
        )
