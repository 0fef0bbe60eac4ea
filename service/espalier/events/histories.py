"""Reading and changing histories, and staging each change for the log, whatever the store."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from espalier.catalog.values import now_micros
from espalier.engine.timeline import Timeline
from espalier.errors import Damaged, StoreUnavailable
from espalier.events import erasures
from espalier.events.archiver import Archiver
from espalier.events.entries import events_body, move_body
from espalier.events.incoming import NewEvent, by_user
from espalier.events.log import Log
from espalier.events.messages import Event
from espalier.events.moves import Move, key_of
from espalier.events.reader import HistoryReader
from espalier.events.records import StoredEvent
from espalier.events.retention import Retention, extended, kept, kept_timeline, merged
from espalier.events.stage import EVENTS, MOVE
from espalier.events.store import Stored, Write
from espalier.versions.settings import Observer

WRITE_SECONDS = 5.0

_USERS_AT_ONCE = 256  # A long write goes in parts, so that other calls, and the feed's, get their turn.


class Histories:
    """One event loop makes all calls. Each raises StoreUnavailable soon if the store is down or stalled."""

    def __init__(self, log: Log, retention: Retention, log_days: float) -> None:
        self.log, self.archiver = log, Archiver(log, log_days)
        self._store = log.store
        self._retention = retention
        self._reader = HistoryReader(log.store)
        self._writers = ThreadPoolExecutor(4, "history-writes")
        self._risks: list[str] = []
        self._failure: str | None = None  # Of the last write.

    def start(self, observe: Observer) -> None:
        """Archive the log in the background, until `close`."""
        self.archiver.start(observe)

    def check(self) -> None:
        """Refuse a store that is known to lose acknowledged writes. It blocks, so any thread may call it."""
        self._risks = [f"histories: {risk}" for risk in self._store.check()]

    def warnings(self) -> list[str]:
        """Why writes are failing, if they are, and the lesser risks that `check` found. It never blocks."""
        failing = [f"writes to histories are failing: {self._failure}"] if self._failure else []
        stuck = [f"the event log cannot be archived: {cause}"] if (cause := self.archiver.failure) else []
        return [*(self._store.warnings() or failing), *stuck, *self._risks]

    async def probe(self) -> list[str]:
        """A warning if a request's read would fail now. It tries one, since an idle worker would not know."""
        try:
            await self._reader.get("", math.inf)  # No user has this ID.
        except StoreUnavailable as error:
            return [f"histories cannot be read: {error}"]
        return []

    async def read(self, user_id: str, seconds: float = math.inf) -> Timeline:
        """The events, oldest first. `seconds` can shorten the wait, for a request with a near deadline."""
        record = await self._reader.get(user_id, seconds)
        try:
            return kept_timeline(record, self._retention, now_micros())
        except Damaged as error:
            raise StoreUnavailable(str(error)) from None

    def events(self, user_id: str) -> list[StoredEvent]:
        """All that is kept of each event. It blocks, so any thread may call it."""
        return kept(self._store.histories([user_id])[0], self._retention, now_micros())

    def users(self, cursor: str | None, most: int) -> tuple[list[str], str | None]:
        """As `HistoryStore.users`. It blocks, so any thread may call it."""
        return self._store.users(cursor, most)

    async def append(self, events: Sequence[Event]) -> None:
        """An invalid event refuses them all. If the store fails midway, each user has all theirs or none."""
        incoming = by_user(events, now_micros())
        users = list(incoming)
        for start in range(0, len(users), _USERS_AT_ONCE):
            await self._write(partial(self._extend, users[start : start + _USERS_AT_ONCE], incoming))

    async def erase(self, user_id: str) -> None:
        """Also the visitors that were merged into the user. Earlier events are dropped if they still come."""
        await self._write(partial(self._erase, user_id))

    async def merge(self, user_id: str, visitor: str) -> None:
        """Move all that `visitor` has so far to the user, but for what an erasure of the user covers."""
        if user_id != visitor:
            await self._write(partial(self._merge, user_id, visitor))

    async def close(self) -> None:
        self._reader.close()
        self._writers.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self.archiver.close)
        await asyncio.to_thread(self.log.close)

    def _extend(self, users: list[str], incoming: Mapping[str, list[NewEvent]]) -> None:
        erased_at: dict[str, int | None] = {}  # As it was first read.
        while users:  # Those whose records another write changed in the meantime go round again.
            writes = []
            for user, old in zip(users, self._store.get(users), strict=True):
                if erased_at.setdefault(user, time := erasures.time_of(old.erasure)) != time:
                    continue  # These events arrived before an erasure that has overtaken them.
                if newer := erasures.newer(user, incoming[user], old.erasure, self._retention):
                    # All are staged, since a history cannot tell a retry. The log drops those itself.
                    now = now_micros()
                    new = Stored(extended(old.history, newer, self._retention, now), old.erasure)
                    writes.append(Write(user, old, new, events_body(user, newer, now)))
            # Even with no writes: this may be the retry of a write that no replica has confirmed yet.
            users = self._store.compare_and_set(writes, self._retention.seconds, EVENTS)

    def _erase(self, user: str) -> None:
        def erasure(id: str, old: Stored) -> list[Write]:
            new = Stored(None, erasures.record_of(id, *old, now := now_micros()))
            return [Write(id, old, new, move_body(Move(key_of(id), now)), erases=True)]

        def of_visitor(id: str, old: Stored) -> list[Write]:
            """One that others have since been merged into is a user again, and is spared."""
            return [] if erasures.visitors_of(id, old.erasure) else erasure(id, old)

        def of_user(old: Stored) -> list[Write]:
            for visitor in erasures.visitors_of(
                user, old.erasure
            ):  # First, so that a retry still finds them.
                self._move([visitor], partial(of_visitor, visitor))
            return erasure(user, old)

        self._move([user], of_user)
        self._store.purge()

    def _merge(self, user: str, visitor: str) -> None:
        def writes(own: Stored, other: Stored) -> list[Write]:
            floor, now, history = erasures.time_of(own.erasure), now_micros(), own.history
            if other.history is not None:
                history = merged(history, other.history, floor, self._retention, now)
            move = Move(key_of(visitor), now, key_of(user), user, floor)
            visitors = erasures.visitors_of(user, own.erasure) + erasures.visitors_of(visitor, other.erasure)
            erasure = erasures.with_visitors(user, own.erasure, [*visitors, visitor])
            return [
                Write(user, own, Stored(history, erasure), move_body(move)),
                Write(visitor, other, Stored(None, erasures.with_visitors(visitor, other.erasure, []))),
            ]

        self._move([user, visitor], writes)

    def _move(self, users: list[str], writes: Callable[..., list[Write]]) -> None:
        while self._store.compare_and_set(writes(*self._store.get(users)), self._retention.seconds, MOVE):
            pass  # Another write came in between.

    async def _write(self, work: Callable[[], None]) -> None:
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                await asyncio.wrap_future(self._writers.submit(work))
        except TimeoutError:
            self._failure = f"the store of histories gave no answer in {WRITE_SECONDS:g} s"
            raise StoreUnavailable(self._failure) from None
        except StoreUnavailable as error:
            self._failure = str(error)
            raise
        self._failure = None
        self._reader.answered()
