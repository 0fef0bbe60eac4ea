"""The harness's faults take effect, and its checks fail on what is wrong and on nothing else."""

import random
import time
from contextlib import ExitStack, suppress
from itertools import chain, islice

import pytest
import redis

from benchmarks.faults.disk import Disk
from benchmarks.faults.history import History
from benchmarks.faults.node import Node
from benchmarks.faults.plan import OPENING, Fault, rounds
from benchmarks.faults.turns import LATE_SECONDS, Turns
from loadtest.stack import Container, free_ports, wait_until


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


def start_redis(folder, data, cleanup):
    """A node that can tell its time and write a file, and a client of it."""
    (port,) = free_ports(1)
    container = Container({"command": ["redis-server"], "volumes": []}, folder / "redis.log", {})
    node = Node(container, "--bind", "127.0.0.1", "--port", str(port), "--dir", str(data))
    cleanup.callback(container.kill)
    node.start()
    client = cleanup.enter_context(redis.Redis.from_url(f"redis://127.0.0.1:{port}"))

    def answers():
        with suppress(redis.ConnectionError):
            return client.ping()

    wait_until(answers, "Redis")
    return node, client


def test_a_skew_moves_the_clock_of_a_running_process(tmp_path, cleanup):
    node, client = start_redis(tmp_path, tmp_path, cleanup)

    def days_ahead():
        return round((client.time()[0] - time.time()) / 86_400)

    for days in (3, -2):
        with node.skewed(days * 86_400):
            assert days_ahead() == days
    assert days_ahead() == 0


@pytest.mark.parametrize("mount", [True, False], ids=["tmpfs", "size limit"])
def test_a_full_disk_takes_no_write(tmp_path, cleanup, mount):
    disk = Disk(tmp_path / "data", cleanup, mount)
    if disk.mounted != mount:
        pytest.skip("this user may not mount")
    node, client = start_redis(tmp_path, disk.folder, cleanup)
    with disk.full([node]):
        pass
    assert client.save()
    with disk.full([node]), pytest.raises(redis.RedisError):
        client.save()


def test_rounds_follow_from_the_seed_and_strike_nothing_twice_at_once():
    names = [name.partition(" ") for name in chain(*OPENING)]
    faults = [Fault(kind, target, 0.5, kind, None) for kind, _, target in names]
    first, again, other = (list(islice(rounds(faults, seed), len(OPENING), 20)) for seed in (1, 1, 2))
    assert first == again != other
    assert all(len({fault.holds for fault, _ in each}) == len(each) for each in first)


def kinds(history, found):
    return [kind for kind, _ in history.violations(f"marker-{name}" for name in found)]


def test_an_event_must_be_kept_once_it_is_acknowledged():
    sent, acknowledged = History().adding(["marker-a", "item-1"])
    assert kinds(sent, "") == kinds(sent, "a") == kinds(acknowledged, "a") == []
    assert kinds(acknowledged, "") == ["lost event"]


def test_events_must_be_gone_once_their_erasure_is_acknowledged():
    sent, acknowledged = History(frozenset({"marker-a"}), frozenset({"marker-b"})).erasing()
    assert kinds(sent, "ab") == kinds(sent, "") == kinds(acknowledged, "") == []
    assert kinds(acknowledged, "a") == kinds(acknowledged, "b") == ["lost erasure"]


def test_a_key_waits_for_an_audit_and_after_a_failure_until_its_write_cannot_land():
    turns, draws = Turns(["stored", "failed", "on its way"]), random.Random(0)
    assert turns.take(draws, ["stored"]) == "stored"
    assert {turns.take(draws), turns.take(draws)} == {"failed", "on its way"}
    turns.end("stored", acknowledged=True)
    turns.end("failed", acknowledged=False)
    assert turns.take(draws) is None
    assert turns.begin_audit(100) == {"stored"}
    assert turns.begin_audit(100 + LATE_SECONDS - 1) == set()
    turns.release(turns.begin_audit(100 + LATE_SECONDS))
    assert (turns.take(draws), turns.take(draws)) == ("failed", None)
