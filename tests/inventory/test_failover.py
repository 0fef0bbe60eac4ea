"""A primary and its replicas: what is acknowledged, and what workers do when the primary changes."""

import socket
import threading
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress

import pytest

from espalier.errors import StoreUnavailable
from espalier.feed import redis_client, redis_sentinel
from espalier.feed.base import START
from espalier.feed.lease import Fenced
from espalier.feed.redis_client import RedisClient
from espalier.feed.redis_sentinel import Sentinels
from espalier.versions.folder import VersionFolder
from espalier.versions.settings import BuildPolicy
from tests.inventory.test_crashes import Shopkeeper
from tests.inventory.workers import ALL, PATIENCE, Site, eventually, hide
from tests.support.redis import RedisServer, SentinelServer, free_port

USUAL_ACL = "ACL SETUSER shop on >secret ~* +@all -@dangerous"


class Address(ExitStack):
    """Like a name in DNS: new connections go to `server`, and those that are open stay where they are."""

    def __init__(self, server):
        super().__init__()
        self.server = server
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=self._listener.accept()[:1], daemon=True).start()

    def _join(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self.server.port)) as far:
            threading.Thread(target=self._copy, args=(far, near), daemon=True).start()
            self._copy(near, far)

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def pair(tmp_path):
    with (
        RedisServer(tmp_path / "old", durable=False) as old,
        RedisServer(tmp_path / "new", durable=False) as new,
    ):
        new.follow(old)
        yield old, new


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(redis_client, "CONFIRM_MILLIS", 300)


def run(server, command):
    with server.client() as client:
        return client.execute_command(*command.split())


def connect(url):
    return closing(RedisClient(url, "--redis", False, "shop"))


def acknowledged(write):
    def attempt():
        with suppress(StoreUnavailable):
            return write()

    return eventually(attempt)


def ahead(server):
    """A position from a clock that is a minute fast."""
    return f"{run(server, 'TIME')[0] + 60}000-0"


def claims(worker):
    """The positions that a worker gives as its own."""
    return {worker.page().feed_position, worker.status().feed_position, worker.write([])}


def is_unconfirmed(worker):
    return any("not confirmed" in warning for warning in worker.status().warnings)


@contextmanager
def watched(folder, primary, replicas=1):
    """A Sentinel, and a URL that names a dead one before it."""
    with SentinelServer(folder / "sentinel", primary, replicas) as sentinel:
        yield sentinel, f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/shop/0"


@pytest.mark.parametrize("login", ["", "shop:secret@"])
def test_only_what_a_replica_has_is_acknowledged_and_a_promoted_one_works_alone(pair, impatient, login):
    old, new = pair
    for server in pair:
        run(server, USUAL_ACL)
    url = old.url.replace("//", f"//{login}")
    with connect(url) as client:
        acknowledged(lambda: client.write("SET", "key", 1))
        with new.stalled():
            for _ in range(2):  # The second changes nothing, and is no safer than the first.
                with pytest.raises(StoreUnavailable, match="no replica"):
                    client.write("DEL", "key")
        acknowledged(lambda: client.write("SET", "key", 2))
    new.promote()
    old.kill()
    old.start()
    run(old, USUAL_ACL)
    with connect(url) as client:  # Neither this client nor this process of Redis has seen a replica.
        with pytest.raises(StoreUnavailable, match=r"delete the key \{shop:feed\}:replicated"):
            client.write("SET", "key", 3)
        run(old, "DEL {shop:feed}:replicated")
        assert client.write("SET", "key", 3)
    old.kill()
    with connect(new.url.replace("//", f"//{login}")) as client:
        assert client.write("INCR", "key") == 3


def test_a_replica_that_joins_a_marked_primary_can_be_promoted_with_no_write_between(pair, tmp_path):
    old, _ = pair
    with connect(old.url) as client, RedisServer(tmp_path / "late", durable=False) as late:
        client.write("SET", "key", 1)
        late.follow(old)
        eventually(lambda: not run(late, "EXISTS {shop:feed}:replicated"))
        late.promote()
        with connect(late.url) as promoted:
            assert promoted.write("INCR", "key") == 2


def test_a_worker_leaves_a_primary_that_became_a_replica_and_is_unwell_until_it_can(pair, tmp_path):
    old, new = pair
    with Address(old) as address, Site(tmp_path, old) as site:
        worker = site.worker(redis=address.url)
        worker.change(hide("A"))
        new.promote()
        old.follow(new)
        eventually(lambda: any("replica" in warning for warning in worker.status().warnings))
        eventually(lambda: worker.status().feed_lag_seconds > 1)
        assert not worker.status().feed_connected
        with pytest.raises(StoreUnavailable, match="replica"):
            site.store().reconcile()
        address.server = new
        worker.change(hide("B"))
        assert worker.served() == set("CDEF") and not worker.status().feed_gap


def test_a_worker_that_applied_a_lost_entry_passes_over_none_that_was_acknowledged(pair, tmp_path, impatient):
    old, new = pair
    with Address(old) as address, Site(tmp_path, old) as site:
        worker = site.worker(redis=address.url)
        acknowledged(lambda: worker.write([hide("A")]))
        new.promote()
        site.client.xadd(site.feed, {"id": "B", "available": "true", "price": 7}, ahead(old))
        eventually(lambda: worker.served("price = 7"))
        other = site.worker(redis=new.url)
        other.change(hide("B"), hide("C"))
        address.server = new
        old.kill()
        eventually(lambda: worker.served() == set("DEF"))
        late = site.worker(redis=new.url)
        eventually(
            lambda: worker.snapshot.version > 1 and worker.catalog() == other.catalog() == late.catalog()
        )
        assert worker.served() == other.served() == set("DEF") and worker.status().feed_gap


@pytest.mark.parametrize("lost", [1, 2, 4])
def test_two_primaries_may_give_one_position_to_different_entries(pair, tmp_path, impatient, lost):
    old, new = pair
    with Address(old) as address, Site(tmp_path, old) as site:
        worker = site.worker(redis=address.url)
        site.client.xadd(site.feed, {"id": "F", "price": 1}, ahead(old))
        acknowledged(lambda: worker.write([hide("A")]))
        new.promote()
        for price in range(lost):
            site.xadd(id="F", price=10 + price)
        eventually(lambda: worker.served(f"price = {9 + lost}"))
        site.worker(redis=new.url).change(hide("B"))
        site.worker(redis=new.url).change(hide("C"))
        address.server = new
        old.kill()
        eventually(lambda: worker.served() == set("DEF"))
        assert worker.status().feed_gap
        worker.change({"id": "B", "available": True})
        run(new, "CLIENT KILL TYPE normal")  # What it had missed is not applied a second time.
        worker.reach(acknowledged(lambda: worker.write([hide("D")])))
        assert worker.served() == set("BEF")


@pytest.mark.parametrize("way", ["following", "starting", "swapping"])
def test_a_worker_applies_an_entry_that_a_failover_could_lose_but_does_not_claim_it(
    pair, tmp_path, impatient, way
):
    old, new = pair
    with Address(old) as address, Site(tmp_path, old) as site:
        worker = site.worker(redis=address.url)
        worker.reach(acknowledged(lambda: worker.write([hide("A")])))
        loading, load = threading.Event(), worker._follower._try_version
        worker._follower._try_version = lambda name: loading.wait() and load(name)
        site.callback(loading.set)
        site.builder().step()
        safe = worker.reach(acknowledged(lambda: worker.write([hide("B")])))
        new.promote()
        lost = site.client.xadd(site.feed, {"id": "C", "available": "false"}, ahead(old))
        eventually(lambda: worker.served() == set("DEF"))
        if way == "starting":
            loading.set()
            worker.close()
            worker = site.worker(redis=address.url)
            safe = worker.versions()[0].feed_position
        elif way == "swapping":
            loading.set()
            worker.reach_version(2)
        assert worker.served() == set("DEF") and claims(worker) == {safe}

        kept = str(site.store(redis=new.url).feed.append({"id": "D", "available": "false"}))
        waiting = worker.when_applied(kept)
        eventually(lambda: is_unconfirmed(worker))
        assert not (waiting.done() or worker.has_applied(kept) or worker.has_applied(lost))
        loading.set()
        address.server = new
        old.kill()
        waiting.result(PATIENCE)
        assert "D" not in worker.served()


@pytest.mark.parametrize("login", ["", "shop:secret@"])
@pytest.mark.parametrize("reused", [False, True])
def test_only_the_server_that_was_read_can_confirm_it(pair, tmp_path, impatient, login, reused):
    old, new = pair
    for server in pair:
        run(server, USUAL_ACL)
    with Address(old) as address, Site(tmp_path, old) as site:
        feed = site.store(redis=address.url.replace("//", f"//{login}")).feed
        first = acknowledged(lambda: feed.append({"id": "A"}))
        acknowledged(lambda: feed.confirm_read(feed.read(START).source, first))
        new.promote()
        site.client.xadd(site.feed, {"id": "B"}, lost := ahead(old))
        if reused:
            run(new, f"XADD {site.feed} {lost} id C")
        chunk = feed.read(first)
        assert not chunk.confirmed
        with pytest.raises(StoreUnavailable, match="no replica"):
            feed.confirm_read(chunk.source, chunk.state.last)
        address.server = new
        old.kill()
        assert acknowledged(lambda: [feed.confirm_read(chunk.source, chunk.state.last)]) == [False]
        assert feed.read(first).confirmed  # A primary that never had a replica needs no second call.


def test_with_its_replica_down_a_worker_stays_current_and_claims_once_it_is_back(pair, tmp_path):
    old, new = pair
    with Site(tmp_path, old) as site:
        worker = site.worker()
        safe = worker.reach(acknowledged(lambda: worker.write([hide("A")])))
        feed, asked, answer = worker._store.feed, threading.Event(), threading.Event()
        confirm_read = feed.confirm_read
        feed.confirm_read = lambda *read: asked.set() or (answer.wait() and confirm_read(*read))
        site.callback(answer.set)
        with new.stalled():
            site.xadd(id="B", available="false")
            assert asked.wait(PATIENCE)
            last = site.xadd(id="C", available="false")
            eventually(lambda: worker.served() == set("DEF"))  # However long the confirmation takes.
            answer.set()
            eventually(lambda: is_unconfirmed(worker))
            assert claims(worker) == {safe} and worker.status().feed_connected
            site.client.config_set("maxmemory", 1)
        worker.reach(last)
        assert claims(worker) == {last} and ("feed", "unreachable") not in worker.events
        eventually(lambda: not is_unconfirmed(worker))


def test_a_worker_claims_nothing_from_a_primary_that_the_sentinels_are_replacing(pair, tmp_path, monkeypatch):
    old, _ = pair
    with watched(tmp_path, old) as (_, url), Site(tmp_path, old) as site:
        worker = site.worker(redis=url)
        safe = worker.change(hide("A"))
        with monkeypatch.context() as patch:
            patch.setattr(Sentinels, "is_replacing", lambda *_: True)
            last = site.xadd(id="B", available="false")
            eventually(lambda: is_unconfirmed(worker) or worker.has_applied(last))
            assert worker.served() == set("CDEF") and claims(worker) == {safe}
        worker.reach(last)


@pytest.mark.parametrize("holder", ["worker", "builder"])
def test_a_replica_and_a_version_that_each_hold_lost_entries_come_together(tmp_path, holder):
    with RedisServer(tmp_path / "redis", durable=True) as redis, Site(tmp_path, redis) as site:
        worker, publisher, other = site.worker(), site.builder(), site.builder(BuildPolicy())
        publisher.step()
        unseen = worker.change(
            hide("A"),
            {"id": "B", "_delete": True},
            {"id": "C/M", "_parent": "C", "available": True, "price": 7},
        )
        other.step()
        if holder == "builder":
            worker.close()
        with worker.held_back() if holder == "worker" else nullcontext():
            site.client.xdel(site.feed, str(unseen))
            published = site.xadd(id="D", available="false")
            publisher.step()
            site.client.xdel(site.feed, published)
        if holder == "builder":
            other.step()
        for each in [site.worker(), worker][: 1 + (holder == "worker")]:
            eventually(lambda each=each: each.snapshot.version > 1 and each.served() == set("CEF"))
            assert "B" not in each.catalog() and each.served("price = 7") == {"C"}
            assert each.status().feed_gap and not each.status().refused_version


@pytest.mark.parametrize("refusal", [StoreUnavailable, Fenced])
def test_no_version_holds_an_entry_that_a_failover_loses(pair, tmp_path, impatient, monkeypatch, refusal):
    old, new = pair
    with Address(old) as address, Site(tmp_path, old) as site:
        site.worker().close()
        site.settings = site.store(redis=address.url).settings
        new.promote()
        site.xadd(id="A", price=7)
        if refusal is Fenced:  # The builder reads from the old primary, and would publish on the new one.
            next_name = VersionFolder.next_name

            def fail_over(*arguments):
                address.server = new
                old.follow(new)
                run(old, "CLIENT KILL TYPE normal")
                return next_name(*arguments)

            monkeypatch.setattr(VersionFolder, "next_name", fail_over)
        with pytest.raises(refusal, match=r"no replica|lost entries"):
            site.builder().step()
        assert len(site.versions().names()) == 1


def test_sentinel_fails_over_under_writes_and_nothing_acknowledged_is_lost(pair, tmp_path):
    old, new = pair
    with watched(tmp_path, old) as (sentinel, url), Site(tmp_path, old) as site:
        worker = site.worker(redis=url)
        with Shopkeeper(worker.write) as shopkeeper:
            shopkeeper.adds(20)
            old.kill()
            eventually(lambda: sentinel.primary_port() == new.port)
            shopkeeper.adds(20)
        worker.change(hide("A"))
        assert shopkeeper.refused and not shopkeeper.lost_in(worker)
        assert not shopkeeper.lost_in(site.worker(redis=url)) and worker.served() >= ALL - {"A"}


def test_a_planned_failover_loses_nothing_although_a_second_replica_still_confirms(pair, tmp_path):
    old, _ = pair
    with RedisServer(tmp_path / "third", durable=False) as third:
        third.follow(old)
        with watched(tmp_path, old, 2) as (sentinel, url), connect(url) as client, connect(url) as idle:
            idle.call("PING")
            with Shopkeeper(lambda items: client.write("SADD", "ids", items[0]["id"])) as shopkeeper:
                shopkeeper.adds(20)
                run(sentinel, "SENTINEL FAILOVER shop")
                eventually(lambda: sentinel.primary_port() != old.port)
                shopkeeper.adds(20)
            eventually(lambda: idle.call_unchecked("INFO", "server")["tcp_port"] != old.port)
            assert {id.decode() for id in idle.call("SMEMBERS", "ids")} >= shopkeeper.acknowledged.keys()


def test_no_read_comes_from_a_primary_that_the_sentinels_have_replaced(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(redis_client, "WATCH_SECONDS", PATIENCE)
    old, new = pair
    with watched(tmp_path, old) as (sentinel, url), connect(url) as reader, connect(url) as writer:
        reader.write("SET", "key", 1)
        run(sentinel, "SENTINEL FAILOVER shop")
        eventually(lambda: sentinel.primary_port() == new.port)
        acknowledged(lambda: writer.write("SET", "key", 2))
        assert acknowledged(lambda: reader.call("GET", "key")) == b"2"


@pytest.mark.parametrize(("flags", "asks"), [("master", 1), ("s_down,master", 3)])
def test_reads_ask_the_sentinels_each_time_only_while_a_failover_may_be_near(flags, asks, monkeypatch):
    monkeypatch.setattr(redis_sentinel, "CALM_SECONDS", PATIENCE)
    state, asked = {"ip": "127.0.0.1", "port": 1, "config-epoch": 1, "flags": flags}, []
    sentinels = Sentinels([], "shop", {})
    monkeypatch.setattr(sentinels, "_ask", lambda each: asked.append(each) or ({"one": state}, []))
    assert not any(sentinels.has_replaced(("127.0.0.1", 1)) for _ in range(3)) and len(asked) == asks
    assert sentinels.has_replaced(("127.0.0.1", 2))


@pytest.mark.parametrize("flag", ["s_down", "o_down", "failover_in_progress"])
def test_no_write_counts_from_a_primary_that_the_sentinels_may_be_about_to_replace(flag, monkeypatch):
    """A primary that is back before they notice has a replica, but perhaps not the one that they pick."""
    state = {
        "ip": "127.0.0.1",
        "port": 1,
        "config-epoch": 1,
        "num-slaves": 2,
        "is_sdown": False,
        "flags": "master",
    }
    sentinels = Sentinels([], "shop", {})
    monkeypatch.setattr(sentinels, "_ask", lambda _: ({"one": state}, []))
    assert not sentinels.is_replacing(primary := sentinels.discover_master("shop"))
    state["flags"] = f"{flag},master"
    assert sentinels.is_replacing(primary)
