"""How a worker is keeping up with the feed, and who is waiting for it."""

import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

import structlog

from espalier.errors import NotReady
from espalier.feed.base import START, Position
from espalier.feed.entries import Update
from espalier.feed.messages import Rejection
from espalier.versions.settings import Observer

IDLE_SECONDS = 0.25  # The longest wait on a quiet feed. A new entry ends the wait at once.
KEPT_REJECTIONS = 100

logger = structlog.get_logger()


class Progress:
    """Safe to use from any thread."""

    def __init__(self, observe: Observer) -> None:
        self.position = START  # Every entry up to here is applied, and a failover would keep it.
        self.error: str | None = None  # Why the feed cannot be followed just now.
        self.unconfirmed: str | None = None  # Why `position` cannot follow the entries that are applied.
        self.rejected = 0
        self.wanted = threading.Event()  # Set when someone begins to wait.
        self._observe = observe
        self._current_at = time.monotonic()  # When the worker last had every entry.
        self._rejections: deque[Rejection] = deque(maxlen=KEPT_REJECTIONS)
        self._counted = START  # A new version rereads the entries up to here, which must not count twice.
        self._waiting: dict[Future[None], Position] = {}
        self._lock = threading.Lock()

    @property
    def lag(self) -> float:
        """Seconds for which the worker may have been missing changes."""
        return max(0.0, time.monotonic() - self._current_at - IDLE_SECONDS)

    @property
    def rejections(self) -> list[Rejection]:
        with self._lock:
            return list(self._rejections)

    def when_applied(self, position: Position) -> Future[None]:
        future: Future[None] = Future()
        with self._lock:
            if position <= self.position:
                future.set_result(None)
                return future
            self._waiting[future] = position
        future.add_done_callback(self._forget)
        self.wanted.set()
        return future

    def note_read(self, current_at: float | None) -> None:
        """A read has been applied. If it reached the feed's end, `current_at` says when."""
        self._current_at = current_at or self._current_at
        if self.error is not None:
            logger.info("following the feed again")
            self.error = None

    def advance(self, position: Position) -> None:
        """Pages now claim `position`."""
        with self._lock:
            self.position = position
            served = [future for future, wanted in self._waiting.items() if wanted <= position]
        for future in served:
            with suppress(InvalidStateError):  # Its caller has cancelled it.
                future.set_result(None)

    def fail(self, error: Exception) -> None:
        if self.error is None:
            logger.error("cannot follow the feed; serving the last state", cause=str(error))
            self._observe("feed", "unreachable", 0)
        self.error = str(error)

    def note_rejections(self, update: Update) -> None:
        with self._lock:
            unseen = bool(update.chunk.entries) and update.chunk.entries[0].position > self._counted
            new = [found for found in update.rejections if Position.parse(found.position) > self._counted]
            self._counted = max(self._counted, update.cursor.position)
            self._rejections.extend(new)
            self.rejected += len(new)
        for _ in range(update.superseded if unseen else 0):
            self._observe("change", "superseded", 0)
        for _ in new:
            self._observe("entry", "rejected", 0)
        if new:
            logger.warning(
                "unreadable feed entries", count=len(new), at=new[0].position, first=new[0].problem
            )

    def close(self) -> None:
        with self._lock:
            waiting = list(self._waiting)
        for future in waiting:
            with suppress(InvalidStateError):
                future.set_exception(NotReady("the worker is stopping"))

    def _forget(self, future: Future[None]) -> None:
        with self._lock:
            del self._waiting[future]
