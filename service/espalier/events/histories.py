"""Reading, extending and erasing histories. The rules are here and in `retention`, whatever the store."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from espalier.catalog.values import now_micros
from espalier.engine.timeline import Timeline
from espalier.errors import Damaged, StoreUnavailable
from espalier.events import erasures
from espalier.events.incoming import NewEvent, by_user
from espalier.events.log import Log
from espalier.events.messages import Event
from espalier.events.reader import HistoryReader
from espalier.events.retention import Retention, extended, kept_timeline
from espalier.events.store import HistoryStore, Stored, Write

WRITE_SECONDS = 5.0

_USERS_AT_ONCE = 256  # A long write goes in parts, so that other calls, and the feed's, get their turn.


class Histories:
    """One event loop makes all calls. Each raises StoreUnavailable soon if the store is down or stalled."""

    def __init__(self, store: HistoryStore, retention: Retention) -> None:
        self._store = store
        self._retention = retention
        self._reader = HistoryReader(store)
        self._writers = ThreadPoolExecutor(4, "history-writes")
        self._risks: list[str] = []
        self.log = Log()
        self._failure: str | None = None  # Of the last write.

    def start(self, observe: Callable[[str, str, float], None]) -> None:
        pass

    def check(self) -> None:
        """Refuse a store that is known to lose acknowledged writes. It blocks, so any thread may call it."""
        self._risks = [f"histories: {risk}" for risk in self._store.check()]

    def warnings(self) -> list[str]:
        """Why writes are failing, if they are, and the lesser risks that `check` found. It never blocks."""
        failing = [f"writes to histories are failing: {self._failure}"] if self._failure else []
        return [*(self._store.warnings() or failing), *self._risks]

    async def read(self, user_id: str, seconds: float = math.inf) -> Timeline:
        """The events, oldest first. `seconds` can shorten the wait, for a request with a near deadline."""
        record = await self._reader.get(user_id, seconds)
        try:
            return kept_timeline(record, self._retention, now_micros())
        except Damaged as error:
            raise StoreUnavailable(str(error)) from None

    async def append(self, events: Sequence[Event]) -> None:
        """An invalid event refuses them all. If the store fails midway, each user has all theirs or none."""
        incoming = by_user(events, now_micros())
        users = list(incoming)
        for start in range(0, len(users), _USERS_AT_ONCE):
            await self._write(partial(self._extend, users[start : start + _USERS_AT_ONCE], incoming))

    async def erase(self, user_id: str) -> None:
        """Events from before this moment are dropped from now on, whenever they arrive."""
        await self._write(partial(self._erase, user_id))

    async def close(self) -> None:
        self._reader.close()
        self._writers.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self._store.close)

    def _extend(self, users: list[str], incoming: Mapping[str, list[NewEvent]]) -> None:
        first_seen: dict[str, bytes | None] = {}

        def appended(user: str, old: Stored) -> Stored:
            if first_seen.setdefault(user, old.erasure) != old.erasure:
                return old  # These events arrived before an erasure that has overtaken them.
            if not (newer := erasures.newer(user, incoming[user], old.erasure, self._retention)):
                return old
            return Stored(extended(old.history, newer, self._retention, now_micros()), old.erasure)

        self._change(users, appended)

    def _erase(self, user_id: str) -> None:
        self._change([user_id], lambda user, old: Stored(None, erasures.record_of(user, *old, now_micros())))
        self._store.purge()

    def _change(self, users: list[str], changed: Callable[[str, Stored], Stored]) -> None:
        while users:  # Those whose records another write changed in the meantime go round again.
            writes = [
                Write(user, old, new)
                for user, old in zip(users, self._store.get(users), strict=True)
                if (new := changed(user, old)) != old
            ]
            # Even with no writes: this may be the retry of a write that no replica has confirmed yet.
            users = self._store.compare_and_set(writes, self._retention.seconds)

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
