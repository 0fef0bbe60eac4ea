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
from benchmarks.faults.variants import VariantLedger
from loadtest.ledger import Item
from loadtest.stack import Container, free_ports, wait_until
from loadtest.traffic import Ask, Filter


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


@pytest.fixture
def ledger():
    """Under a price of 10, A offers A/M at its own price and then A/S at the product's. B has no variants."""
    ledger = VariantLedger({id: Item({"price": 5}, available=True) for id in "AB"}, ["A"])
    prices = {"A/L": 50, "A/M": 7, "A/S": None}
    changes = [{"id": id, "_parent": "A", "available": True, "price": price} for id, price in prices.items()]
    ledger.sending(changes)
    ledger.acknowledge(changes, "1-0", now=1)
    ledger.split_at = 1
    return ledger


def judged(ledger, *offers, k=1, as_of=9):
    items = [{"id": id, "variant_id": variant, "fields": {"price": price}} for id, variant, price in offers]
    ask = Ask([], k, Filter("price < 10", {}, lambda item: item["price"] < 10))
    return [kind for kind, _ in ledger.violations(ask, {"items": items, "exhausted": len(items) < k}, as_of)]


def test_a_page_must_offer_the_first_variant_that_passes(ledger):
    assert judged(ledger, ("A", "A/M", 7), ("B", None, 5), k=9) == []
    assert judged(ledger, ("A", None, 5), as_of=0) == []
    for offer in [("A", "A/S", 5), ("A", None, 5), ("B", "A/M", 7)]:
        assert judged(ledger, offer) == ["wrong variant"]
    assert judged(ledger, ("A", "A/L", 50)) == ["item outside the filter"]
    assert judged(ledger, ("A", "A/M", 5)) == ["stale item"]
    assert judged(ledger, ("A/M", None, 7)) == ["variant as an item"]
    assert judged(ledger, ("B", None, 5), k=9) == ["short page"]


def test_a_variants_stock_binds_once_it_is_acknowledged(ledger):
    ledger.sending(changes := [{"id": "A/M", "available": False}])
    assert judged(ledger, ("A", "A/M", 7)) == judged(ledger, ("A", "A/S", 5)) == []
    ledger.acknowledge(changes, "2-0", now=2)
    assert (judged(ledger, ("A", "A/M", 7)), judged(ledger, ("A", "A/S", 5))) == (["sold-out item"], [])
    ledger.sending([{"id": "A", "price": 6}])
    assert judged(ledger, ("A", "A/M", 7)) == ["sold-out item"]


def test_a_listing_must_keep_a_variant_with_its_product(ledger):
    prices = {"A": 5, "B": 5, "A/L": 50, "A/M": 7, "A/S": 5}
    listed = {
        id: {"available": True, "fields": {"price": price}, "parent": "A" if "/" in id else None}
        for id, price in prices.items()
    }
    assert list(ledger.lost_changes(listed, 9)) == []
    for wrong in ({"parent": None}, {"available": False}, {"fields": {"price": None}}):
        assert len(list(ledger.lost_changes(listed | {"A/S": listed["A/S"] | wrong}, 9))) == 1
