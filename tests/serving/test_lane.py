"""When a queue is shed, on a clock that the test moves. A simulated engine takes one batch after another."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import pytest

from espalier.errors import Overloaded
from espalier.serving import lane as lanes
from espalier.serving.calls import ANYONE, Call
from espalier.serving.lane import Job, Lane

FAST, SLOW, GPU = (0.0002, 0.0002), (0.01, 0.2), (0.004, 0.00001)  # Seconds for a batch, and for a request.


def peak(engine):
    return 64 / (engine[0] + 64 * engine[1])


def poisson(rate, start, end):
    times = start + np.random.default_rng(0).exponential(1 / rate, round(1.2 * rate * (end - start))).cumsum()
    return times[times < end].tolist()


@dataclass
class Outcome:
    answered: list = field(default_factory=list)  # When each came, and how long it took.
    refused: list = field(default_factory=list)  # When each came.

    def waits(self, start, end=np.inf):
        return [wait for came, wait in self.answered if start <= came < end]


@pytest.fixture
def simulate(monkeypatch):
    async def run(arrivals, engine, size=1, pause=(np.inf, 0), max_batch=64, again_until=0):
        """Each arrival is a call of `size` requests. Until `again_until`, each outcome brings another."""
        now, due, jobs, outcome = 0.0, deque(sorted(arrivals)), [], Outcome()
        monkeypatch.setattr(lanes, "perf_counter", lambda: now)
        lane, loop = Lane(1024, max_batch, 0.1), asyncio.get_running_loop()
        while due or len(lane):
            now, ended = now if len(lane) else max(now, due[0]), 0
            while due and due[0] <= now:
                came, call = due.popleft(), Call(ANYONE)
                for _ in range(size):
                    try:
                        lane.add(job := Job(None, None, 1, call, came, loop.create_future()))
                        jobs.append(job)
                    except Overloaded:
                        outcome.refused.append(came)
                        ended += 1
            waiting, batch = len(lane), lane.take()
            ended += waiting - len(lane)
            seconds = engine[0] + engine[1] * len(batch)
            if now >= pause[0]:
                seconds, pause = seconds + pause[1], (np.inf, 0)
            now += seconds
            lane.note_batch(len(batch), seconds)
            outcome.answered += [(job.queued, now - job.queued) for job in batch]
            if now < again_until:
                due.extendleft([now] * (ended // size))
            await asyncio.sleep(0)
        outcome.refused += [job.queued for job in jobs if job.future.done() and job.future.exception()]
        return outcome

    return lambda *given, **options: asyncio.run(run(*given, **options))


@pytest.mark.parametrize(
    ("arrivals", "engine", "options"),
    [
        ([1.0] * 1000 + poisson(500, 0, 2), FAST, {}),
        (poisson(10_000, 1, 1.12), FAST, {}),
        (poisson(peak(FAST) / 2, 0, 2), FAST, {"pause": (0.5, 0.35)}),
        ([0.0] * 4, FAST, {"size": 256, "again_until": 2}),
        ([0.0] * 256, FAST, {"again_until": 2, "pause": (0.5, 0.5)}),
        (poisson(0.7 * peak(SLOW), 0, 600), SLOW, {"max_batch": 1}),
        ([5.0] * 500 + poisson(0.3 * peak(SLOW), 0, 200), SLOW, {}),
    ],
    ids=["burst", "spread burst", "pause", "batch calls", "steady callers", "slow model", "slow burst"],
)
def test_a_queue_that_does_not_stand_is_answered_whole(simulate, arrivals, engine, options):
    outcome = simulate(arrivals, engine, **options)
    assert not outcome.refused and len(outcome.answered) >= len(arrivals)


@pytest.mark.parametrize(
    ("engine", "seconds"), [(FAST, 2), (SLOW, 400), (GPU, 2)], ids=["fast", "slow", "gpu"]
)
def test_a_standing_queue_is_shed_and_the_engine_stays_busy(simulate, engine, seconds):
    outcome = simulate(poisson(3 * peak(engine), 0, seconds), engine, max_batch=64)
    waits = outcome.waits(seconds / 2)
    assert len(waits) > 0.85 * peak(engine) * seconds / 2
    assert np.quantile(waits, 0.99) < 20 * sum(engine)


def test_the_stalest_of_a_backlog_are_refused_and_not_answered(simulate):
    assert max(simulate(poisson(3 * peak(FAST), 0, 1), FAST).waits(0)) < 0.2


def test_shedding_ends_with_the_overload(simulate):
    after = poisson(0.8 * peak(FAST), 1, 2) + [2.5] * 1000
    outcome = simulate(poisson(3 * peak(FAST), 0, 1) + after, FAST)
    assert 0.9 < max(outcome.refused) < 1.5


def test_retries_alone_do_not_keep_it_going_and_a_lasting_overload_is_not_watched_again(
    simulate, monkeypatch
):
    monkeypatch.setattr(lanes, "LONGEST_SECONDS", 1.0)
    monkeypatch.setattr(lanes, "LONGEST_REQUESTS", 1)
    waits = simulate(poisson(3 * peak(FAST), 0, 3), FAST).waits(0.5)
    assert max(waits) < 0.15

    async def callers_retry():
        monkeypatch.setattr(lanes, "perf_counter", lambda: now)
        lane, loop, refused_at = Lane(1024, 64, 0.1), asyncio.get_running_loop(), []
        for step in range(300):
            now = step / 100
            for _ in range((1000 if now < 0.5 else 128) - len(lane)):
                try:
                    lane.add(Job(None, None, 1, Call(ANYONE), now, future := loop.create_future()))
                    future.add_done_callback(lambda done: done.exception())
                except Overloaded:
                    refused_at.append(now)
            lane.note_batch(size := len(lane.take()), size * FAST[1])
            await asyncio.sleep(0)
        return refused_at

    assert 1 < max(asyncio.run(callers_retry())) < 1.5
