"""The queue's rules, with an engine that the test holds and lets go."""

import asyncio
import functools
import threading
import time

import pytest

from espalier.catalog.filters.parser import parse
from espalier.catalog.schema import Schema
from espalier.errors import Overloaded
from espalier.serving import batcher as batching
from espalier.serving.batcher import COSTLY, Batcher, cost_of
from espalier.serving.calls import ANYONE, Call
from espalier.serving.limits import Limits
from espalier.serving.metrics import Metrics
from tests.support.engine import ask


class Rig:
    """A request's k is its name and its answer."""

    def __init__(self, **limits):
        self.batcher = Batcher(Limits(**limits), Metrics())
        self.batches = []
        self.gate = threading.Event()
        self.during = lambda names: None

    def work(self, requests):
        self.batches.append(names := [request.asked.k for request in requests])
        assert self.gate.wait(30)
        self.during(names)
        return [ValueError(name) if name < 0 else name for name in names], {"search": 0.5}

    def submit(self, *names, cost=1, call=None):
        return [self.batcher.submit(self.work, ask(k=k), cost, call or Call(ANYONE)) for k in names]

    async def occupy(self, cost=1):
        self.submit(0, cost=cost)
        while not self.batches:
            await asyncio.sleep(0.001)

    async def finish(self, futures):
        self.gate.set()
        return await asyncio.gather(*futures, return_exceptions=True)


def in_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@in_loop
async def test_what_queues_while_the_engine_is_busy_forms_the_next_batches():
    rig, call = Rig(max_batch=4), Call(ANYONE)
    await rig.occupy()
    futures = rig.submit(1, 2, 3, 4, 5) + rig.submit(6, 7, cost=3, call=call)
    assert await rig.finish(futures) == [1, 2, 3, 4, 5, 6, 7]
    assert rig.batches == [[0], [1, 2, 3, 4], [5, 6], [7]]
    assert call.seconds["search"] == 0.5 and call.seconds["queue"] > 0


@in_loop
async def test_an_engine_that_is_behind_goes_on_while_the_loop_is_busy():
    rig, reached = Rig(max_batch=1), threading.Event()
    rig.during = lambda names: names == [4] and reached.set()
    await rig.occupy()
    futures = rig.submit(1, 2, 3, 4, 5, 6)
    rig.gate.set()
    assert reached.wait(30)  # This blocks the loop.
    assert await rig.finish(futures) == [1, 2, 3, 4, 5, 6]


@in_loop
async def test_a_full_lane_refuses_at_once_and_leaves_the_other_open():
    rig = Rig(max_queue=4)
    await rig.occupy()
    futures = rig.submit(9, cost=COSTLY)
    with pytest.raises(Overloaded, match="max_queue"):
        rig.submit(8, cost=COSTLY)
    futures += rig.submit(1, 2, 3, 4)
    assert not rig.batcher.ordinary.room
    with pytest.raises(Overloaded):
        rig.submit(5)
    assert await rig.finish(futures) == [9, 1, 2, 3, 4]
    assert len(rig.batcher) == 0


@in_loop
async def test_a_withdrawn_request_never_reaches_the_engine():
    rig = Rig()
    await rig.occupy()
    first, second, third = rig.submit(1, 2, 3)
    second.cancel()
    rig.submit(4, cost=COSTLY)[0].cancel()
    assert await rig.finish([first, third]) == [1, 3]
    assert rig.batches == [[0], [1, 3]]


@in_loop
async def test_a_failure_reaches_only_its_own_request_and_the_engine_goes_on():
    rig = Rig()
    one, failed, two = await rig.finish(rig.submit(1, -1, 2))
    assert (one, type(failed), two) == (1, ValueError, 2)
    rig.during = lambda names: 1 / 0
    assert isinstance((await rig.finish(rig.submit(3)))[0], ZeroDivisionError)
    rig.during = lambda names: None
    assert await rig.finish(rig.submit(4)) == [4]


@in_loop
async def test_costly_and_ordinary_requests_share_the_engines_time(monkeypatch):
    rig, clock = Rig(max_batch=1), [0.0]
    monkeypatch.setattr(batching, "perf_counter", lambda: clock[0])
    rig.during = lambda names: clock.__setitem__(0, clock[0] + (3 if names[0] >= 100 else 1))
    await rig.finish(rig.submit(100, 101, 102, cost=COSTLY) + rig.submit(1, 2, 3, 4))
    assert [names[0] for names in rig.batches] == [100, 1, 2, 3, 101, 4, 102]


@in_loop
async def test_other_work_waits_for_the_batch_in_progress():
    rig = Rig()
    await rig.occupy()
    futures = rig.submit(1)
    change = asyncio.create_task(
        asyncio.to_thread(rig.batcher.on_engine, lambda: rig.batches.append("change"))
    )
    await asyncio.to_thread(time.sleep, 0.2)
    assert rig.batches == [[0]]
    await rig.finish([change, *futures])
    assert rig.batches.index("change") in (1, 2)


def test_wide_exact_and_long_requests_are_costly_and_usual_ones_are_not():
    for request in (ask(), ask(k=100), ask(beam=200), ask(caps=[("brand", 1)] * 3)):
        assert cost_of(request) < COSTLY
    for request in (
        ask(exact=True),
        ask(k=1000),
        ask(beam=4096),
        ask(exclude=["a"] * 50_000),
    ):
        assert cost_of(request) >= COSTLY


@in_loop
async def test_a_costly_request_pauses_for_changes_and_ordinary_requests():
    rig, done = Rig(), []

    def during(names):
        if names == [0]:
            while not done:
                rig.batcher.pause()
        else:
            assert (rig.batcher.pause is None) == (names != [3])

    rig.during = during
    await rig.occupy(cost=COSTLY)
    assert await rig.finish(rig.submit(1, 2)) == [1, 2]
    with pytest.raises(ZeroDivisionError):
        await asyncio.to_thread(rig.batcher.on_engine, lambda: 1 / 0)
    await asyncio.to_thread(rig.batcher.on_engine, lambda: done.append(True))
    assert await rig.finish(rig.submit(3, cost=COSTLY)) == [3]


def test_large_filters_make_a_request_costly():
    def filter_of(size):
        return parse(" OR ".join(f"price = {n}" for n in range(size)), None, Schema({"price": "number"}))

    assert cost_of(ask(filter=filter_of(10), boosts=[(filter_of(2), 2.0)])) < 2
    assert cost_of(ask(filter=filter_of(440))) >= COSTLY
    assert cost_of(ask(boosts=[(filter_of(20), 2.0)] * 16)) >= COSTLY
