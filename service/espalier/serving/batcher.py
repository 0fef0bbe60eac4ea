"""The queue before the engine, and the one thread on which the engine runs.

There is no timer: whenever the engine is free it takes what has queued up. There are no locks either: only
the event loop adds to a lane, and only one thread at a time takes the next batch. Usually that is the loop,
once it has the last batch's answers. Under a backlog the engine takes it, and does not wait for a busy loop.

A costly request waits in a lane of its own and runs alone. It pauses between its steps, for stock changes and
for a batch of ordinary requests. One step of a large model can be long, so after it, too, ordinary requests
go first for as long as it took.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any, TypeVar

from espalier.engine.request import Pause, Request
from espalier.serving.calls import Call
from espalier.serving.lane import Answerer, Job, Lane
from espalier.serving.limits import Limits
from espalier.serving.metrics import Metrics

T = TypeVar("T")

ORDINARY_BEAM = 32
ORDINARY_COMPARISONS = 16  # Testing a changed item against this many costs as much as a search.
COSTLY = 16  # In ordinary requests.
# While shedding, the loop sleeps through a batch for up to this long, and then refuses many calls in one go.
# Woken for each, it would take the GIL and the core from the engine, which costs more than the refusal.
HUSH_SECONDS = 0.02


def cost_of(request: Request) -> float:
    """A rough forecast of a request's work, in ordinary requests."""
    asked = request.asked
    if asked.exact:
        return COSTLY
    searches = 1 + len(asked.slots) + len(asked.caps) + len(asked.boosts) / 4 + len(request.terms) / 4
    events = len(request.stored_history) + len(asked.history) + len(asked.events)
    ids = events + 20 * len(asked.anchors) + len(asked.exclude) + len(asked.candidates or ())
    width = max(asked.k, asked.beam or ORDINARY_BEAM) / ORDINARY_BEAM
    return max(1.0, searches * width, ids / 1000, request.comparisons / ORDINARY_COMPARISONS)


class Batcher:
    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self._limits = limits
        self._metrics = metrics
        self._engine = ThreadPoolExecutor(1, "engine")
        max_wait = limits.max_wait_ms / 1e3
        self.ordinary = Lane(limits.max_queue, limits.max_batch, max_wait)
        self._costly = Lane(max(1, limits.max_queue // 4), 1, max_wait)
        self._costly_from = 0.0  # The time from which a costly request may go before ordinary ones.
        self._busy = False
        self._chores: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self.pause: Pause | None = None  # For the work that the engine is doing now, if that is costly.

    def __len__(self) -> int:
        return len(self.ordinary) + len(self._costly)

    def submit(self, work: Answerer, request: Request, cost: float, call: Call) -> asyncio.Future[Any]:
        """Queue a request. Those under COSTLY share batches, so they must share `work` too.

        Cancelling the future withdraws the request, unless the engine has already taken it.
        """
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._lane(cost).add(Job(work, request, cost, call, perf_counter(), future))
        if not self._busy:
            self._busy = True
            loop.call_soon(self._dispatch)  # Not at once: requests that came together stay together.
        return future

    def on_engine(self, function: Callable[[], T]) -> T:
        """From another thread, run `function` between two batches or in a pause, and wait for it."""
        future: Future[T] = Future()
        self._chores.append((function, future))
        self._engine.submit(self._do_chores)
        return future.result()

    def close(self) -> None:
        self._engine.shutdown()

    def _lane(self, cost: float) -> Lane:
        return self._costly if cost >= COSTLY else self.ordinary

    def _dispatch(self) -> None:
        batch = self._take()
        self._busy = bool(batch)
        if batch:
            running = self._engine.submit(self._run, batch)
            if self.ordinary.shedding:
                wait([running], HUSH_SECONDS)

    def _take(self) -> list[Job]:
        if self._costly and perf_counter() >= self._costly_from:
            return self._costly.take() or self.ordinary.take()
        return self.ordinary.take() or self._costly.take()

    def _run(self, batch: list[Job]) -> None:
        outcome = self._answer(batch)
        following = self._take() if len(self.ordinary) > 2 * self._limits.max_batch else []
        batch[0].future.get_loop().call_soon_threadsafe(self._finish, batch, *outcome, not following)
        if following:
            self._engine.submit(self._run, following)  # Behind any stock change that is waiting.

    def _answer(self, batch: list[Job]) -> tuple[list[Any], dict[str, float], float]:
        """The results, the seconds by stage, and when it began."""
        started, costly, outer = perf_counter(), batch[0].cost >= COSTLY, self.pause
        self.pause = self._pause if costly else None
        try:
            results, seconds = batch[0].work([job.request for job in batch])
        except Exception as error:
            results, seconds = [error] * len(batch), {}
        now, self.pause = perf_counter(), outer
        self._lane(batch[0].cost).note_batch(len(batch), now - started)
        if costly:
            self._costly_from = now + (now - started)
        return results, seconds, started

    def _pause(self, changes: bool = True) -> None:
        if changes:
            self._do_chores()
        if batch := self.ordinary.take():
            batch[0].future.get_loop().call_soon_threadsafe(self._finish, batch, *self._answer(batch), False)

    def _do_chores(self) -> None:
        for _ in range(len(self._chores)):
            function, future = self._chores.popleft()
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    def _finish(
        self, batch: list[Job], results: list[Any], seconds: dict[str, float], started: float, idle: bool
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
