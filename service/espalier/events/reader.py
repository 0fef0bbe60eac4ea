"""Reads histories for requests. A request goes on without its history rather than wait long for it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import structlog

from espalier.errors import Damaged, StoreUnavailable
from espalier.events.store import HistoryStore

STALL_SECONDS = 0.25  # Seconds without an answer after which the store counts as stalled.

_PROBE_SECONDS = 0.1


class HistoryReader:
    """One read is in flight at a time, and takes every user that was asked for during the one before.

    While the store is stalled, callers are refused at once, and probe reads find out when it is back.
    """

    def __init__(self, store: HistoryStore) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "history-reads")
        self._wanted: list[tuple[str, asyncio.Future[bytes | None]]] = []
        self._reading: asyncio.Task[None] | None = None
        self._silent_since: float | None = None
        self._failing = False

    async def get(self, user: str, seconds: float) -> bytes | None:
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_all())
        if not self._stalled():
            record: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()
            self._wanted.append((user, record))
            try:
                async with asyncio.timeout(min(seconds, STALL_SECONDS)):
                    return await record
            except TimeoutError:
                pass
        raise StoreUnavailable("the store of histories did not answer in time")

    def answered(self) -> None:
        """The store has just answered some call, so it is not stalled."""
        self._silent_since = None

    def close(self) -> None:
        if self._reading is not None:
            self._reading.cancel()
        self._thread.shutdown(wait=False)

    def _stalled(self) -> bool:
        return self._silent_since is not None and monotonic() - self._silent_since >= STALL_SECONDS

    async def _read_all(self) -> None:
        while self._wanted or self._stalled():
            wanted, self._wanted = self._wanted, []
            self._silent_since = self._silent_since or monotonic()
            try:
                records = await self._read([user for user, _ in wanted] or [""])
            except StoreUnavailable as error:
                for _, future in wanted:
                    if not future.done():
                        future.set_exception(StoreUnavailable(str(error)))
                if self._stalled():
                    await asyncio.sleep(_PROBE_SECONDS)
                    continue
            else:
                for (_, future), record in zip(wanted, records, strict=False):
                    if not future.done():
                        future.set_result(record)
            self.answered()  # A quick error is no stall, so the next callers may try too.

    async def _read(self, users: list[str]) -> list[bytes | None]:
        """Log when reads begin to fail, and when they work again."""
        try:
            records = await asyncio.wrap_future(self._thread.submit(self._store.histories, users))
        except (StoreUnavailable, Damaged) as error:
            if not self._failing:
                structlog.get_logger().warning("histories unavailable", cause=str(error))
            self._failing = True
            raise StoreUnavailable(str(error)) from None
        if self._failing:
            structlog.get_logger().info("histories available")
        self._failing = False
        return records
