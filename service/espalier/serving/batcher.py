"""The queue before the engine, and the one thread on which the engine runs.

There is no timer: whenever the engine is free it takes what has queued up. There are no locks either: only
the event loop adds to a lane, and only one thread at a time takes the next batch. Usually that is the loop,
once it has the last batch's answers. Under a backlog the engine takes it, and does not wait for a busy loop.

A costly request waits in a lane of its own and runs alone. After it, ordinary requests go first for as
long as it took, so they wait for at most one such request and keep at least half of the engine's time.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

from espalier.engine.request import Request
from espalier.errors import Overloaded
from espalier.serving.calls import Call
from espalier.serving.limits import Limits
from espalier.serving.metrics import Metrics

T = TypeVar("T")

# Answers requests on the engine thread: a result or an error for each, and seconds by stage.
Answerer: TypeAlias = Callable[[list[Request]], tuple[list[Any], dict[str, float]]]

ORDINARY_BEAM = 32
COSTLY = 16  # In ordinary requests.


def cost_of(request: Request) -> float:
    """A rough forecast of a request's work, in ordinary requests."""
    asked = request.asked
    if asked.exact:
        return COSTLY
    searches = 1 + len(asked.slots) + len(asked.caps)
    events = len(request.stored_history) + len(asked.history) + len(asked.events)
    ids = events + len(asked.exclude) + len(asked.candidates or ())
    return max(1.0, searches * max(asked.k, asked.beam or ORDINARY_BEAM) / ORDINARY_BEAM, ids / 1000)


@dataclass(slots=True)
class _Job:
    work: Answerer
    request: Request
    cost: float
    call: Call
    queued: float
    future: asyncio.Future[Any]


class Batcher:
    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self._limits = limits
        self._metrics = metrics
        self._engine = ThreadPoolExecutor(1, "engine")
        self._ordinary: deque[_Job] = deque()
        self._costly: deque[_Job] = deque()
        self._costly_from = 0.0  # The time from which a costly request may go before ordinary ones.
        self._busy = False

    def __len__(self) -> int:
        return len(self._ordinary) + len(self._costly)

    @property
    def room(self) -> int:
        """For ordinary requests."""
        return self._limits.max_queue - len(self._ordinary)

    def submit(self, work: Answerer, request: Request, cost: float, call: Call) -> asyncio.Future[Any]:
        """Queue a request. Those under COSTLY share batches, so they must share `work` too.

        Cancelling the future withdraws the request, unless the engine has already taken it.
        """
        lane, room = self._ordinary, self._limits.max_queue
        if cost >= COSTLY:
            lane, room = self._costly, max(1, room // 4)
        if len(lane) >= room:
            raise Overloaded(f"{len(lane):,} requests like this one are waiting, all that max_queue allows")
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        lane.append(_Job(work, request, cost, call, perf_counter(), future))
        if not self._busy:
            self._busy = True
            loop.call_soon(self._dispatch)  # Not at once: requests that came together stay together.
        return future

    def on_engine(self, function: Callable[[], T]) -> T:
        """From another thread, run `function` between two batches and wait for it."""
        return self._engine.submit(function).result()

    def close(self) -> None:
        self._engine.shutdown()

    def _dispatch(self) -> None:
        batch = self._take()
        self._busy = bool(batch)
        if batch:
            self._engine.submit(self._run, batch)

    def _take(self) -> list[_Job]:
        if self._costly and perf_counter() >= self._costly_from:
            return _take_from(self._costly, 1) or _take_from(self._ordinary, self._limits.max_batch)
        return _take_from(self._ordinary, self._limits.max_batch) or _take_from(self._costly, 1)

    def _run(self, batch: list[_Job]) -> None:
        started = perf_counter()
        try:
            results, seconds = batch[0].work([job.request for job in batch])
        except Exception as error:
            results, seconds = [error] * len(batch), {}
        if batch[0].cost >= COSTLY:
            now = perf_counter()
            self._costly_from = now + (now - started)
        following = self._take() if len(self._ordinary) > 2 * self._limits.max_batch else []
        loop = batch[0].future.get_loop()
        loop.call_soon_threadsafe(self._finish, batch, results, seconds, started, not following)
        if following:
            self._engine.submit(self._run, following)  # Behind any stock change that is waiting.

    def _finish(
        self, batch: list[_Job], results: list[Any], seconds: dict[str, float], started: float, idle: bool
    ) -> None:
        for job, result in zip(batch, results, strict=True):
            if job.future.cancelled():
                continue
            job.call.seconds = {"queue": started - job.queued, **seconds}
            if isinstance(result, Exception):
                job.future.set_exception(result)
            else:
                job.future.set_result(result)
        self._metrics.record_batch([started - job.queued for job in batch], seconds)
        if idle:
            asyncio.get_running_loop().call_soon(self._dispatch)  # After the answers above have been sent.


def _take_from(lane: deque[_Job], budget: float) -> list[_Job]:
    batch = []
    while lane and budget > 0:
        job = lane.popleft()
        if not job.future.cancelled():
            batch.append(job)
            budget -= job.cost
    return batch
