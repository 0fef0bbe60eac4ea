"""Shoppers and stock changes against one worker, with a record by which every answer is checked."""

import asyncio
import itertools
from bisect import bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import redis.asyncio

from benchmarks.harness import progress
from benchmarks.load import http_request
from espalier.feed.base import START, Position

CHANGES_PER_SECOND = 1000
PROBES_PER_SECOND = 10  # Of each of the two kinds of read-your-writes.
SOLD_OUT = 500  # Items that are out of stock at a time.
PATIENCE = 120  # Seconds.


class Item(msgspec.Struct):
    id: str


class Reply(msgspec.Struct):
    feed_position: str
    version: int = 0
    items: list[Item] = []


class Answer(NamedTuple):
    sent: float
    received: float
    position: Position


@dataclass
class Window:
    """What happened in one stretch of load."""

    answers: list[Answer] = field(default_factory=list)  # In order of arrival.
    changes: list[tuple[float, Position]] = field(default_factory=list)  # When each XADD was sent.
    seconds: float = 0.0

    @property
    def delays(self) -> list[float]:
        """From sending each XADD to the first ordinary answer that includes it."""
        reached = list(itertools.accumulate((answer.position for answer in self.answers), max))
        firsts = ((sent, bisect_right(reached, (at.millis, at.sequence - 1))) for sent, at in self.changes)
        return [self.answers[first].received - sent for sent, first in firsts if first < len(reached)]


def after(seconds: float) -> Callable[[], bool]:
    end = perf_counter() + seconds
    return lambda: perf_counter() >= end


class Traffic:
    """The items that it sells out are ones that it has just been shown, so a lost change would show."""

    def __init__(self, port: int, redis_url: str, requests: Sequence[dict[str, Any]], k: int) -> None:
        self.version, self.errors = 0, 0
        self._port, self._k = port, k
        # After a pause, a connection for each change that is due would keep the driver from catching up.
        pool = redis.asyncio.BlockingConnectionPool.from_url(
            redis_url, decode_responses=True, max_connections=8
        )
        self._redis = redis.asyncio.Redis.from_pool(pool)
        self._requests = itertools.cycle(requests)
        self._rng = np.random.default_rng(0)
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._shown: deque[str] = deque(maxlen=10 * k)
        self._sold_out: dict[str, None] = {}
        self._acknowledged = START
        self._stock: dict[str, list[tuple[Position, bool]]] = defaultdict(list)
        self._pages: list[tuple[Position, tuple[str, ...]]] = []  # With the position that each must reflect.

    @property
    def pages(self) -> int:
        return len(self._pages)

    def stale_items(self) -> int:
        stale = 0
        for position, ids in self._pages:
            for changes in filter(None, map(self._stock.get, ids)):
                earlier = bisect_right(changes, (position, True))
                stale += earlier > 0 and not changes[earlier - 1][1]
        return stale

    async def close(self) -> None:
        await self._redis.aclose()
        for _, writer in self._idle:
            writer.close()

    async def closed_loop(self, callers: int, seconds: float, changing: bool) -> Window:
        window, done = Window(), after(seconds)

        async def caller() -> None:
            while not done():
                await self._shop(window)

        streams = {self._change: CHANGES_PER_SECOND} if changing else {}
        arriving = self._arrivals(window, streams, done)
        await asyncio.gather(arriving, *(caller() for _ in range(callers)))
        return window

    async def steady(self, per_second: float, done: Callable[[], bool]) -> Window:
        """Requests and changes that wait for no answer, until `done`."""
        window = Window()
        streams = {
            self._shop: per_second,
            self._change: CHANGES_PER_SECOND,
            self._sell_out_over_http: PROBES_PER_SECOND,
            self._sell_out_and_wait: PROBES_PER_SECOND,
        }
        await self._arrivals(window, streams, done)
        return window

    async def until_shown(self, fields: dict[str, str]) -> float:
        """Log a new item, and return the seconds until a page has it."""
        start = perf_counter()
        await self._xadd(fields)
        while not (reply := await self._post("/v1/recommend", {"candidates": [fields["id"]]})).items:
            if perf_counter() > start + PATIENCE:
                raise TimeoutError(f"version {reply.version} still lacks the new item")
            await asyncio.sleep(0.001)
        return perf_counter() - start

    async def _arrivals(
        self,
        window: Window,
        streams: dict[Callable[[Window], Awaitable[None]], float],
        done: Callable[[], bool],
    ) -> None:
        """Poisson arrivals for each stream, at its rate a second, on a tick of a millisecond."""
        start = last = perf_counter()
        async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as running:
            while not done():
                await asyncio.sleep(0.001)
                elapsed, last = (now := perf_counter()) - last, now
                for action, rate in streams.items():
                    for _ in range(self._rng.poisson(rate * elapsed)):
                        running.create_task(action(window))
        window.seconds = perf_counter() - start

    async def _shop(self, window: Window) -> None:
        sent = perf_counter()
        if (position := await self._ask(next(self._requests), START)) is not None:
            window.answers.append(Answer(sent, perf_counter(), position))

    async def _change(self, window: Window) -> None:
        """A third each: a sale of the last one, a restock, and a price that may cross the filter's."""
        turn, sent = len(window.changes) % 3, perf_counter()
        if turn == 0:
            position = await self._set_stock(self._next_to_sell(), False)
        elif turn == 1 and len(self._sold_out) > SOLD_OUT:
            del self._sold_out[id := next(iter(self._sold_out))]
            position = await self._set_stock(id, True)
        else:
            position = await self._xadd({"id": self._shown[0], "price": f"{80 * self._rng.random():.2f}"})
        window.changes.append((sent, position))

    async def _sell_out_over_http(self, _: Window) -> None:
        id = self._next_to_sell()
        try:
            reply = await self._post("/v1/items", {"items": [{"id": id, "available": False}]})
        except OSError as error:
            self._fail(f"a write failed: {error}")
            return
        position = Position.parse(reply.feed_position)
        insort(self._stock[id], (position, False))
        self._acknowledged = max(self._acknowledged, position)
        await self._ask({"candidates": [id]}, START)

    async def _sell_out_and_wait(self, _: Window) -> None:
        position = await self._set_stock(id := self._next_to_sell(), False)
        await self._ask({"candidates": [id], "min_feed_position": str(position)}, position)

    def _next_to_sell(self) -> str:
        id = self._shown[self._rng.integers(len(self._shown))]
        self._sold_out[id] = None
        return id

    async def _set_stock(self, id: str, available: bool) -> Position:
        position = await self._xadd({"id": id, "available": str(available)})
        insort(self._stock[id], (position, available))
        return position

    async def _xadd(self, fields: dict[str, str]) -> Position:
        return Position.parse(await self._redis.xadd("espalier:feed", fields))

    async def _ask(self, request: dict[str, Any], least: Position) -> Position | None:
        """Anything but a full page, at or after `least` and the last acknowledgement, is an error."""
        least = max(least, self._acknowledged)
        try:
            reply = await self._post("/v1/recommend", request)
        except OSError as error:
            self._fail(f"a request failed: {error}")
            return None
        position, ids = Position.parse(reply.feed_position), tuple(item.id for item in reply.items)
        if position < least or ("candidates" not in request and len(set(ids)) != self._k):
            self._fail(f"a page of {len(set(ids))} items is as of {position}, and {least} was acknowledged")
        self.version = max(self.version, reply.version)
        self._pages.append((max(position, least), ids))
        self._shown.extend(ids)
        return position

    def _fail(self, cause: str) -> None:
        self.errors += 1
        progress(cause)

    async def _post(self, path: str, body: object) -> Reply:
        while self._idle and self._idle[-1][0].at_eof():  # The worker closes a connection that is long idle.
            self._idle.pop()[1].close()
        link = self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self._port)
        reader, writer = link
        writer.write(http_request(path, msgspec.json.encode(body)))
        try:
            head = await reader.readuntil(b"\r\n\r\n")
            content = await reader.readexactly(int(head.partition(b"content-length:")[2].partition(b"\r")[0]))
        except EOFError:
            raise ConnectionError("the worker closed a connection") from None
        self._idle.append(link)
        if head[9:12] != b"200":
            raise ConnectionError(content.decode())
        return msgspec.json.decode(content, type=Reply)
