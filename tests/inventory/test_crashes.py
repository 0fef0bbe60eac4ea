"""Real processes, killed or refused their writes in mid-work. Every acknowledged change is there after."""

import itertools
import os
import resource
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pyarrow.parquet as pq
import pytest

from espalier.errors import DeadlineExceeded, NotReady, StoreUnavailable
from espalier.feed.redis_feed import RedisFeed
from espalier.versions.folder import VersionFolder
from espalier.versions.settings import BuildPolicy
from tests.inventory.workers import ALL, CATALOG, Site, eventually, hide, new_item
from tests.support.forked import Forked
from tests.support.redis import free_port
from tests.support.server import Server


class Shopkeeper:
    """Adds items without a pause, each with an ID of its own, and notes which were acknowledged."""

    def __init__(self, write):
        self.acknowledged, self.refused = {}, 0
        self._write, self._done = write, threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def adds(self, count):
        wanted = len(self.acknowledged) + count
        eventually(lambda: len(self.acknowledged) >= wanted)

    def lost_in(self, worker):
        catalog = worker.catalog()
        return [id for id, price in self.acknowledged.items() if catalog.get(id, {}).get("price") != price]

    def _run(self):
        for number in itertools.count():
            if self._done.wait(0.005):
                return
            try:
                self._write([new_item(f"new-{number}", price=number)])
                self.acknowledged[f"new-{number}"] = number
            except (NotReady, StoreUnavailable):
                self.refused += 1
            except DeadlineExceeded:
                pass  # Redis died between storing this write and the worker's reading it back.


def unpublished(site):
    folder = site.versions()
    return set(folder.names()) - set(folder.published())


def kill_in_mid_build(process, site):
    def is_caught():
        if not unpublished(site):
            return False
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        caught = bool(unpublished(site))
        process.send_signal(signal.SIGKILL if caught else signal.SIGCONT)
        return caught

    eventually(is_caught)
    assert process.wait() == -signal.SIGKILL


@contextmanager
def file_size_limit(process, size):
    before = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, before)


@contextmanager
def builder_process(site):
    """`espalier builder`, and a function that counts its builds by outcome."""
    settings, port = site.settings, free_port()
    store = ["--data-dir", settings.data_dir, "--redis", settings.redis, "--namespace", settings.namespace]
    pace = ["--debounce", "0", "--lease", "1", "--metrics-port", str(port)]

    def builds(outcome):
        with suppress(httpx.TransportError):
            metrics = httpx.get(f"http://127.0.0.1:{port}/metrics").text
            return float(metrics.partition(f'espalier_builds_total{{outcome="{outcome}"}} ')[2].split()[0])

    command = ["espalier", "builder", *store, *pace]
    with Forked(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        yield process, builds


def worker_process(site):
    settings = site.settings
    pq.write_table(CATALOG, items := site.folder / "items.parquet")
    flags = ["--model", settings.model, "--items", items, "--namespace", settings.namespace]
    return Server(site.folder, *flags, *(["--redis", settings.redis] if settings.redis else []))


def test_a_builder_that_cannot_write_and_is_then_killed_in_mid_build_loses_nothing(on_redis):
    worker = on_redis.worker()
    with builder_process(on_redis) as (process, builds):
        worker.change(new_item("G"))
        worker.reach_version(2)
        removed = on_redis.store().feed.state().removed
        with file_size_limit(process, 20_000):
            worker.change(new_item("H", kind="x" * 50_000), hide("A"))
            eventually(lambda: builds("failed") >= 2)
            assert worker.versions()[0].number == 2 and worker.served() == set("BCDEFGH")
            assert worker.status().newcomers == 1 and on_redis.store().feed.state().removed == removed
            eventually(lambda: not unpublished(on_redis))
        worker.reach_version(3)
        assert worker.served() == set("BCDEFGH") and worker.status().newcomers == 0

        with Shopkeeper(worker.write) as shopkeeper:
            shopkeeper.adds(20)
            kill_in_mid_build(process, on_redis)
            shopkeeper.adds(20)
    rival = on_redis.store().feed
    eventually(lambda: rival.acquire("rival", 600))  # The dead builder's lease runs out.
    rival.release("rival")
    on_redis.builder().step()
    late = on_redis.worker()
    assert not shopkeeper.lost_in(late) and not unpublished(on_redis)
    assert (
        late.status().pending == late.status().newcomers == 0
        and not late.status().feed_gap
        and late.served("id = 'A'") == set()
    )


def test_redis_and_then_the_worker_are_killed_in_mid_write(own_redis):
    with worker_process(own_redis) as server, server.client() as client:
        client.write_items([hide("A")])
        builder = own_redis.builder()
        with Shopkeeper(client.write_items) as shopkeeper:
            for _ in range(2):
                shopkeeper.adds(15)
                builder.step()
                shopkeeper.adds(5)
                own_redis.redis.kill()
                refused = shopkeeper.refused
                eventually(lambda: shopkeeper.refused > refused)  # noqa: B023
                assert not client.item("A").available
                own_redis.redis.start()
            shopkeeper.adds(15)
            assert not client.status().feed_gap
            server.kill()
    late = own_redis.worker()
    assert not shopkeeper.lost_in(late) and not late.status().feed_gap
    assert late.served("price < 7 AND kind IS NOT NULL") == ALL - {"A"}


def test_an_embedded_worker_refuses_what_it_cannot_store_and_is_killed_in_mid_build(tmp_path):
    with Site(tmp_path) as site:
        with worker_process(site) as server, server.client() as client:
            client.write_items([hide("A")])
            with file_size_limit(server.process, 500_000):
                with pytest.raises(StoreUnavailable, match=r"feed\.sqlite is unavailable"):
                    client.write_items([hide("B"), {"id": "C", "kind": "x" * 1_000_000}])
                assert client.item("B").available

            def keep_building():
                with suppress(NotReady):
                    while True:
                        client.activate(1)

            building = threading.Thread(target=keep_building)
            building.start()
            with Shopkeeper(client.write_items) as shopkeeper:
                shopkeeper.adds(20)
                kill_in_mid_build(server.process, site)
            building.join()
        late = site.worker(build=BuildPolicy(debounce=600, max_delay=600))
        assert not shopkeeper.lost_in(late) and not late.status().feed_gap
        assert late.served("kind IS NOT NULL") == ALL - {"A"}


def test_a_builder_that_died_just_after_publishing_has_its_version_served(site):
    worker = site.worker()
    worker.change(hide("A"))
    worker.activate(1)
    worker.close()
    site.version_path(2).with_suffix(".published").unlink()
    late = site.worker()
    assert [version.number for version in late.versions()] == [2, 1]
    assert (late.snapshot.version, late.served()) == (2, ALL - {"A"})


def test_a_version_and_all_that_lists_it_are_synced_before_the_feed_is_trimmed(on_redis, monkeypatch):
    synced, fsync, data = [], os.fsync, Path(on_redis.settings.data_dir)
    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), synced.append(os.fstat(file).st_ino)))
    worker = on_redis.worker()
    for path in (data.parent, data, data / "store.json", data / "models"):
        assert path.stat().st_ino in synced
    worker.change(hide("A"))
    synced.clear()
    monkeypatch.setattr(RedisFeed, "trim", lambda *_: synced.append("trim"))
    on_redis.builder().step()
    version = on_redis.version_path(2)
    before = synced[: synced.index("trim")]
    assert {path.stat().st_ino for path in (version, *version.iterdir())} <= set(before)
    assert before[-2:] == [version.with_suffix(".published").stat().st_ino, version.parent.stat().st_ino]


def test_a_file_that_cannot_be_written_keeps_its_old_content(tmp_path):
    folder = VersionFolder(str(tmp_path))
    folder.write_file("store.json", b"old")
    with pytest.raises(StoreUnavailable), file_size_limit(psutil.Process(), 5):
        folder.write_file("store.json", b"new and longer")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
