"""One queue before the engine, and the rule by which it sheds load.

A long wait alone is no overload. A burst, a large batch call and a pause all leave a backlog that shrinks,
and all of it is answered. So a lane is in one of three states:

- *Open.* The queue would clear within `max_wait_ms`. Requests are answered in order.
- *Watched.* It would not. While it grows, the newest go first in short batches, so that some are on time.
- *Shedding.* It has stood: it did not shrink while it was watched. The backlog is refused, and only one short
  batch at a time is admitted, for as long as many calls have to be refused.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeAlias

from espalier.engine.request import Request
from espalier.errors import Overloaded
from espalier.serving.calls import Call

# Answers requests on the engine thread: a result or an error for each, and seconds by stage.
Answerer: TypeAlias = Callable[[list[Request]], tuple[list[Any], dict[str, float]]]

# Chance alone makes a short queue grow for a while, even at light load. So a standing one holds this many
# calls, and is watched for this long and while this many requests are answered.
LEAST_CALLS, WATCHED_SECONDS, WATCHED_REQUESTS = 100, 0.2, 64
# A short batch takes as long as this many lone requests. Its fixed cost is then a small part.
SHORT_BATCH = 8
# Callers who retry at once could fill all of the loop's time with refusals, so more refusals admit more.
REFUSALS_FOR_AN_ADMISSION = 8
# Shedding goes on while one request is refused for every ten that could be answered, and this long after.
ANSWERS_FOR_A_REFUSAL, HOLD_SECONDS = 10, 0.1
# Those retries would also keep it going for good. So it is cut off after both of these. If the queue then
# fills within a second, it begins again with no watch.
LONGEST_SECONDS, LONGEST_REQUESTS, RELAPSE_SECONDS = 10.0, 5_000, 1.0


@dataclass(slots=True)
class Job:
    work: Answerer
    request: Request
    cost: float
    call: Call
    queued: float
    future: asyncio.Future[Any]


@dataclass
class _Watch:
    """A backlog that is over the limit, as it was first seen."""

    since: float
    length: int
    taken: int
    refused: int = 0  # Since then, for lack of room.


class Lane:
    """Only the event loop adds and refuses. One thread at a time takes."""

    def __init__(self, most: int, max_batch: int, max_wait: float) -> None:
        self._most, self._max_batch, self._max_wait = most, max_batch, max_wait
        self._jobs: deque[Job] = deque()
        # Seconds for a request in the latest batches, and in the latest that held only one. The least of
        # each is used, which one slow batch cannot raise.
        self._paces: deque[float] = deque([0.0], 3)
        self._lone: deque[float] = deque(maxlen=32)
        self._pace = 1e-9
        self._taken = self._length = 0  # Requests taken so far, and those that waited before the last batch.
        self._watch: _Watch | None = None
        self._refused = 0  # Since the last batch was taken.
        self._allowed = 0  # The length of the queue while shedding.
        self._until = self._latest_end = -math.inf  # When shedding ends, and how late it can.

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def shedding(self) -> bool:
        return perf_counter() < self._until

    @property
    def room(self) -> int:
        """How many more calls would be admitted now."""
        return max(0, (self._allowed if self.shedding else self._most) - len(self._jobs))

    def add(self, job: Job) -> None:
        """Once one request of a batch call is in, only the bound on memory keeps the others out."""
        if len(self._jobs) >= self._most or not (job.call.admitted or self.room):
            raise self.refuse()
        job.call.admitted = True
        self._jobs.append(job)

    def refuse(self, calls: int = 1) -> Overloaded:
        """Count calls for which there is no room, and give their error."""
        self._refused += calls
        if self._allowed:
            now, credit = perf_counter(), ANSWERS_FOR_A_REFUSAL * calls * self._pace
            self._until = min(max(self._until, now) + credit, now + self._hold, self._latest_end)
        if self.shedding:
            return Overloaded("more requests are coming than can be answered within max_wait_ms")
        return Overloaded("the queue holds all that max_queue allows")

    def note_batch(self, size: int, seconds: float) -> None:
        self._paces.append(seconds / size)
        self._pace = max(min(self._paces), 1e-9)
        if size == 1:
            self._lone.append(seconds)

    def take(self) -> list[Job]:
        """The next batch. A backlog that has come to stand is refused."""
        if not (length := len(self._jobs)):
            return []
        now, growing = perf_counter(), length >= self._length
        if self.shedding:
            self._allowed, stands = self._allowance(), False
        else:
            self._allowed, stands = 0, self._stands(now, length, growing)
        self._length, self._refused = length, 0
        watch = self._watch
        if stands or (watch and growing and length + watch.refused > watch.length + self._max_batch):
            batch = self._batch(self._jobs.pop, self._short_batch())[::-1]
        else:
            batch = self._batch(self._jobs.popleft, self._max_batch)
        if stands:
            self._watch = None
            self._latest_end = now + max(LONGEST_SECONDS, LONGEST_REQUESTS * self._pace)
            self._allowed = self._allowance()
            self._until = now + self._hold
            if backlog := [self._jobs.popleft() for _ in range(len(self._jobs))]:
                backlog[0].future.get_loop().call_soon_threadsafe(self._refuse_backlog, backlog)
        return batch

    def _batch(self, next_job: Callable[[], Job], budget: float) -> list[Job]:
        batch = []
        while self._jobs and budget > 0:
            if not (job := next_job()).future.cancelled():
                batch.append(job)
                budget -= job.cost
        self._taken += len(batch)
        return batch

    def _stands(self, now: float, length: int, growing: bool) -> bool:
        """Whether the backlog did not shrink while watched. It also begins, renews or ends the watch."""
        behind, watch = length - self._max_batch, self._watch
        if watch:
            watch.refused += self._refused
        if behind < LEAST_CALLS or max(behind * self._pace, now - self._jobs[0].queued) <= self._max_wait:
            self._watch = None
        elif self._until == self._latest_end and now < self._until + RELAPSE_SECONDS:
            return True
        elif watch is None:
            self._watch = _Watch(now, length, self._taken)
        elif now >= watch.since + WATCHED_SECONDS and self._taken >= watch.taken + WATCHED_REQUESTS:
            self._watch = _Watch(now, length, self._taken)
            # A burst that has ended may have left it longer than it was, but no longer growing.
            if length + watch.refused >= watch.length and (growing or watch.refused):
                return len({id(job.call) for job in self._jobs.copy()}) >= LEAST_CALLS
        return False

    def _short_batch(self) -> int:
        """Where a batch costs little more than one request, as on a GPU, this is a full one."""
        return min(round(SHORT_BATCH * max(min(self._lone, default=0) / self._pace, 1)), self._max_batch)

    def _allowance(self) -> int:
        wanted = max(self._short_batch(), self._refused // REFUSALS_FOR_AN_ADMISSION)
        return min(wanted, self._max_batch, self._most)

    @property
    def _hold(self) -> float:
        return max(HOLD_SECONDS, 4 * self._allowed * self._pace)

    def _refuse_backlog(self, jobs: list[Job]) -> None:
        for job in jobs:
            if not job.future.cancelled():
                job.future.set_exception(self.refuse())
