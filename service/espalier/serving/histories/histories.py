"""Reading, extending and erasing histories. The rules are here and in `records`, whatever the store."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from espalier.catalog.values import now_micros
from espalier.errors import Damaged, StoreUnavailable
from espalier.serving.histories import records
from espalier.serving.histories.reader import Reader
from espalier.serving.histories.store import Store, Swap
from espalier.serving.messages import Event

WRITE_SECONDS = 5.0

_USERS_AT_ONCE = 256  # A long write goes in parts, so that other calls, and the feed's, get their turn.


class Histories:
    """One event loop makes all calls. Each raises StoreUnavailable soon if the store is down or stalled."""

    def __init__(self, store: Store, retention: records.Retention) -> None:
        self._store = store
        self._retention = retention
        self._reader = Reader(store)
        self._writers = ThreadPoolExecutor(4, "history-writes")

    async def read(self, user_id: str, seconds: float = math.inf) -> list[str]:
        """Item IDs, oldest first. `seconds` can shorten the wait, for a request with a near deadline."""
        record = await self._reader.get(user_id, seconds)
        try:
            return records.items_of(record, self._retention, now_micros())
        except Damaged as error:
            raise StoreUnavailable(str(error)) from None

    async def append(self, events: Sequence[Event]) -> None:
        """An invalid event refuses them all. If the store fails midway, each user has all theirs or none."""
        arrivals = records.by_user(events, now_micros())
        users = list(arrivals)
        for start in range(0, len(users), _USERS_AT_ONCE):
            await self._write(partial(self._extend, users[start : start + _USERS_AT_ONCE], arrivals))

    async def erase(self, user_id: str) -> None:
        await self._write(partial(self._store.delete, user_id))

    async def close(self) -> None:
        self._reader.close()
        self._writers.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self._store.close)

    def _extend(self, users: list[str], arrivals: Mapping[str, list[records.Arrival]]) -> None:
        while users:  # Those whose record another write changed in the meantime go round again.
            now = now_micros()
            swaps = [
                Swap(user, old, new)
                for user, old in zip(users, self._store.get(users), strict=True)
                if (new := records.extended(old, arrivals[user], self._retention, now)) != old
            ]
            users = self._store.swap(swaps, self._retention.seconds) if swaps else []

    async def _write(self, work: Callable[[], None]) -> None:
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                await asyncio.wrap_future(self._writers.submit(work))
        except TimeoutError:
            raise StoreUnavailable(f"the store of histories gave no answer in {WRITE_SECONDS:g} s") from None
        self._reader.answered()
