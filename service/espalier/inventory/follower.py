"""A worker's two loops: one applies the feed to the snapshot being served, and one swaps versions in."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import structlog

from espalier.engine.snapshot import Snapshot
from espalier.errors import Conflict, EspalierError, InvalidFilter, NotReady, StoreUnavailable
from espalier.inventory.background import in_background, release_once, when_dropped
from espalier.inventory.build import Plan, build, building
from espalier.inventory.entries import Update
from espalier.inventory.lease import Busy, Fenced
from espalier.inventory.log import PAGE_ENTRIES, Head, Page
from espalier.inventory.progress import IDLE_SECONDS, Progress
from espalier.inventory.replica import Reader, Replica
from espalier.inventory.settings import Observer
from espalier.inventory.store import Store
from espalier.inventory.versions import Version, number_of

OnEngine = Callable[[Callable[[], None]], object]
"""Runs a function on the engine's thread, between two batches, and returns when it has."""

GATHER_SECONDS = 0.002  # Under a steady feed, changes gather for this long and are applied together.
SMALL_PAGE, PAUSE_SECONDS = 16, 0.001  # How a new version catches up while the old one serves.
RETRY_SECONDS = 0.25
REFUSED_SECONDS = 30.0  # A refused version is tried again this often, in case its files were mended.
WARM_FILTERS = 64

logger = structlog.get_logger()


@dataclass(frozen=True)
class Serving:
    replica: Replica
    snapshot: Snapshot


@dataclass(frozen=True)
class Refusal:
    name: str
    message: str
    at: float


class Follower:
    def __init__(self, store: Store, on_engine: OnEngine, observe: Observer, stop: threading.Event) -> None:
        self.progress = Progress(observe)
        self.refusal: Refusal | None = None
        self._store, self._on_engine, self._observe, self._stop = store, on_engine, observe, stop
        self._serving: Serving | None = None
        self._head: Head | None = None
        self._changing = threading.Lock()  # Held while the served items change, or are swapped or copied.
        self._news = threading.Event()  # Tells the swapping loop to look at `_head`.

    @property
    def serving(self) -> Serving:
        if self._serving is None:
            raise NotReady("the worker is still loading its version")
        return self._serving

    @contextmanager
    def paused(self) -> Iterator[Reader]:
        """Hold changes back, so that another thread can read the whole catalog. Requests go on."""
        with self._changing:
            yield self.serving.replica.reader

    def begin(self, active: str) -> bool:
        """Load the first version. False means that a later one has overtaken it meanwhile."""
        replica = Replica.load_sound(self._store, active)
        replica.reader.catch_up(self.progress.note_rejections)
        return self._swap_in(Serving(replica, self._warm_snapshot(replica)), active)

    def follow(self) -> None:
        while not self._stop.is_set():
            try:
                if (page := self._follow_once()) is not None:
                    self._await_more(page)
            except Exception as error:
                if not isinstance(error, EspalierError):
                    logger.exception("a change could not be applied")
                self.progress.fail(error)
                self._stop.wait(RETRY_SECONDS)

    def keep_current(self) -> None:
        pause = RETRY_SECONDS
        while self._news.wait() and not self._stop.is_set():
            self._news.clear()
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
        self._news.set()
        self.progress.close()

    def _follow_once(self) -> Page | None:
        """Read the next page, and return it if it was applied."""
        serving, started = self.serving, time.monotonic()
        reader = serving.replica.reader
        update = reader.read()
        head = self._head = update.page.head
        version = serving.replica.version
        if head.active > version.name or version.cursor.is_cut_off(head):
            self._news.set()
        new_gaps = set(update.cursor.gaps) - set(reader.cursor.gaps)
        if new_gaps and head.active > version.name and not self._is_refused(head.active):
            # That version may hold the missing entries. To go on would claim that they were applied.
            self._stop.wait(RETRY_SECONDS / 10)
            return None
        with self._changing:
            if serving is not self._serving:
                return None
            if update.cursor != reader.cursor:
                self._on_engine(lambda: _apply(serving, update))
            self.progress.note_rejections(update)
            self.progress.advance(update.cursor.position, None if update.page.more else started)
        for gap in new_gaps:
            logger.error("entries are missing from the feed; run `feed push --replace`", gap=str(gap))
            self._observe("feed", "gap", 0)
        return update.page

    def _await_more(self, page: Page) -> None:
        """This holds no version, so a swap meanwhile frees the old one at once."""
        if not page.entries:
            self._store.log.wait(page.head.last, IDLE_SECONDS)
        elif not page.more and self.progress.wanted.wait(GATHER_SECONDS):
            self.progress.wanted.clear()

    def _swap_or_repair(self) -> None:
        head, version = self._head, self.serving.replica.version
        if head is None or head.active < version.name:
            return
        if head.active == version.name:
            if version.cursor.is_cut_off(head):
                self._repair(version)
        elif not self._is_refused(head.active):
            dropped = when_dropped(self.serving.replica.index)
            self._try_version(head.active)
            if self.serving.replica.version is version:
                dropped.set()  # It serves on, and the new one is what was dropped.
            release_once(dropped)

    def _try_version(self, name: str) -> None:
        start = time.monotonic()
        try:
            replica = in_background(lambda: Replica.load(self._store, name))
            self._catch_up_gently(replica.reader)
            snapshot = in_background(lambda: self._warm_snapshot(replica))
            if self._swap_in(Serving(replica, snapshot), name):
                self._observe("swap", "ok", time.monotonic() - start)
        except (StoreUnavailable, Busy, Fenced):
            raise
        except Exception as error:
            self.refusal = Refusal(name, f"version {number_of(name)} was refused: {error}", time.monotonic())
            logger.error(self.refusal.message, exc_info=not isinstance(error, EspalierError))
            self._observe("swap", "refused", time.monotonic() - start)

    def _catch_up_gently(self, reader: Reader) -> None:
        """Parsing holds the GIL, so pages are small. They grow, so that even a fast feed is overtaken."""
        for turn in itertools.count():
            reader.apply(update := reader.read(min(SMALL_PAGE + turn // SMALL_PAGE, PAGE_ENTRIES)))
            self.progress.note_rejections(update)
            if not update.page.more:
                return
            self._stop.wait(PAUSE_SECONDS)

    def _swap_in(self, new: Serving, active: str) -> bool:
        """Catch `new` up off the engine's thread, which then only sets a reference."""
        replica, reader, old = new.replica, new.replica.reader, self._serving
        self._catch_up_gently(reader)
        with self._changing:
            started = time.monotonic()
            reader.catch_up(self.progress.note_rejections)
            if reader.active > active and set(reader.cursor.gaps) - set(replica.version.cursor.gaps):
                return False  # The log was trimmed for a later version, which is the one to load.
            if old is None or reader.cursor.covers(old.replica.reader.cursor):
                new.snapshot.feed_position = str(reader.cursor.position)
                self._on_engine(lambda: setattr(self, "_serving", new))
                self.refusal = None
                self.progress.advance(reader.cursor.position, started)
                logger.info("serving", version=replica.version.number, position=str(reader.cursor.position))
                return True
        if not old.replica.reader.cursor.covers(reader.cursor):
            raise Conflict("it lacks changes that this worker has applied; run `feed push --replace`")
        self._repair(replica.version)
        return False

    def _warm_snapshot(self, replica: Replica) -> Snapshot:
        settings = self._store.settings
        snapshot = Snapshot(
            replica.model,
            replica.index,
            version=replica.version.number,
            device=settings.device,
            mask_bytes=settings.mask_bytes,
            eager=settings.eager,
        )
        snapshot.warm_up()
        for filter in reversed(self._serving.snapshot.masks.recent(WARM_FILTERS)) if self._serving else ():
            with suppress(InvalidFilter):  # An attribute has been retyped since.
                snapshot.masks.prepare(filter)
        return snapshot

    def _repair(self, parent: Version) -> None:
        """Save this worker's catalog as a version, since the log has lost entries that it has applied."""
        with building(self._store, self._observe) as holder:
            if self._store.reconcile() != parent.name:
                raise Fenced("another builder has published a version")
            with self.paused() as reader:
                copy = reader.copy()
            copy.catch_up()
            build(self._store, holder, Plan(copy, parent.name, parent.models, "repair", self.serving.replica))
        self._head = None  # It still names the parent.

    def _is_refused(self, name: str) -> bool:
        refusal = self.refusal
        return (
            refusal is not None and refusal.name == name and time.monotonic() < refusal.at + REFUSED_SECONDS
        )


def _apply(serving: Serving, update: Update) -> None:
    serving.replica.reader.apply(update)
    serving.snapshot.feed_position = str(update.cursor.position)
