"""A worker's part in `trending`: it adds its events to the counts that all workers share, and reads those."""

import asyncio
import hashlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from time import monotonic

import numpy as np

from espalier.catalog.event_types import NEGATIVE_TYPES, usual_name
from espalier.catalog.values import SECOND, now_micros
from espalier.engine.times import micros_of
from espalier.engine.trends import LEAST_COUNT, NO_TRENDS, Trends
from espalier.errors import EspalierError
from espalier.events.messages import Event
from espalier.events.periodic import repeat
from espalier.events.trend_stores import TrendStore

TICK_SECONDS = 0.5
_FADED = -math.log2(LEAST_COUNT)  # In half-lives: the age at which one user's event is forgotten.
_READ_SECONDS, _WANTED_SECONDS, _FIRST_WAIT_SECONDS = 1.0, 60.0, 0.25
_MOST_WAITING, _VISITS_A_WRITE = 200_000, 2000


class Trending:
    """It belongs to the event loop. While the store is down, requests get the last counts that were read."""

    def __init__(self, store: TrendStore, half_life: float) -> None:
        self._store, self._half_life = store, half_life * SECOND
        self._waiting: dict[bytes, tuple[str, float]] = {}  # By visit: its item, and its time in half-lives.
        self._levels: tuple[list[str], list[float]] = [], []
        self._trends, self._read_at, self._wanted_at = NO_TRENDS, -math.inf, -math.inf
        self._thread = ThreadPoolExecutor(1, "trends")
        self._prepare: Callable[[Trends], object] = id
        self._reading: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, prepare: Callable[[Trends], object]) -> None:
        """`prepare` is given each new set of counts on another thread, before any request is."""
        self._prepare = prepare
        self._tasks = [
            asyncio.create_task(repeat(self._write, TICK_SECONDS, "trends cannot be counted")),
            asyncio.create_task(repeat(self._read_if_due, TICK_SECONDS, "trends cannot be read")),
        ]

    def add(self, events: Sequence[Event], products: Sequence[str]) -> None:
        """Count events that have been stored. `products` has the product of each one's item."""
        now = now_micros() / self._half_life
        for event, product in zip(events, products, strict=True):
            time = now if event.time is None else min(micros_of(event.time) / self._half_life, now)
            negative = (event.type and usual_name(event.type) in NEGATIVE_TYPES) or (event.quantity or 0) < 0
            if negative or time <= now - _FADED or len(self._waiting) >= _MOST_WAITING:
                continue
            named = f"{len(product)} {product}{event.user_id}".encode(errors="surrogatepass")
            visit = hashlib.blake2s(named, digest_size=8).digest()
            self._waiting[visit] = max(self._waiting.get(visit, (product, time)), (product, time))

    async def read(self, seconds: float) -> Trends:
        """Counts are read only while requests want them, so the first of those waits a little."""
        was_wanted, self._wanted_at = monotonic() < self._wanted_at + _WANTED_SECONDS, monotonic()
        if not was_wanted and self._reading is None:
            self._reading = asyncio.create_task(self._read())
            self._reading.add_done_callback(lambda _: setattr(self, "_reading", None))
        if self._reading:
            await asyncio.wait([self._reading], timeout=min(seconds, _FIRST_WAIT_SECONDS))
        return self._trends

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        with suppress(EspalierError):
            await self._write()
        await asyncio.wrap_future(self._thread.submit(self._store.close))
        self._thread.shutdown()

    async def _read_if_due(self) -> None:
        if self._read_at + _READ_SECONDS <= monotonic() < self._wanted_at + _WANTED_SECONDS:
            await self._read()

    async def _write(self) -> None:
        for _ in range(math.ceil(len(self._waiting) / _VISITS_A_WRITE)):
            visits = dict(islice(self._waiting.items(), _VISITS_A_WRITE))
            await asyncio.wrap_future(self._thread.submit(self._count, visits))
            for visit, written in visits.items():
                if self._waiting.get(visit) == written:
                    del self._waiting[visit]

    def _count(self, visits: dict[bytes, tuple[str, float]]) -> None:
        """A visit adds only what it is worth beyond the user's last, so a retry adds nothing."""
        times = {visit: time for visit, (_, time) in visits.items()}
        before, levels = self._store.visit(times, now_micros() / self._half_life - _FADED), dict[str, float]()
        for (item, time), earlier in zip(visits.values(), before, strict=True):
            if (gained := 1 if earlier is None else 1 - 2 ** min(earlier - time, 0)) > 0:
                levels[item] = float(np.logaddexp2(levels.get(item, -math.inf), time + math.log2(gained)))
        if levels:
            self._store.add(levels)

    async def _read(self) -> None:
        self._read_at = monotonic()
        self._trends = await asyncio.wrap_future(self._thread.submit(self._decayed))

    def _decayed(self) -> Trends:
        with suppress(EspalierError):
            self._levels = self._store.top()
        items, levels = self._levels
        trends = Trends(items, np.exp2(np.array(levels) - now_micros() / self._half_life))
        self._prepare(trends)
        return trends
