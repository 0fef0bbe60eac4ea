"""Redis down, stalled, restarted, flushed, restored or trimmed by someone else."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from espalier.errors import Damaged, InvalidInput, StoreUnavailable
from espalier.feed import redis_url
from espalier.versions.settings import BuildPolicy
from tests.inventory.workers import ALL, Site, eventually, hide, new_item
from tests.support.redis import RedisServer


def at_once(site, *commands):
    """Run Redis commands as one, so that no worker reads between them."""
    with site.client.pipeline() as pipeline:
        for command in commands:
            pipeline.execute_command(*command.format(feed=site.feed).split())
        return pipeline.execute()


def test_a_worker_serves_through_a_killed_redis_and_loses_nothing(own_redis):
    worker, strict = own_redis.worker(), own_redis.worker(max_staleness=0.5)
    worker.change(hide("A"))
    own_redis.redis.kill()
    with pytest.raises(StoreUnavailable, match="Redis is unavailable"):
        worker.write([hide("F")])
    eventually(lambda: worker.status().feed_lag_seconds > 0.5 and not worker.status().feed_connected)
    assert "max_staleness" in eventually(strict.why_unready)
    assert worker.served() == ALL - {"A"} and worker.why_unready() is None
    late = own_redis.unstarted()
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(late.start)
        try:
            eventually(lambda: "Redis is unavailable" in late.why_unready())
        finally:
            own_redis.redis.start()
        starting.result()
    position = worker.change(hide("B"))
    for each in (worker, strict, late):
        each.reach(position)
        assert each.served() == set("CDEF") and not each.status().feed_gap
    eventually(lambda: strict.why_unready() is None and worker.status().feed_connected)


def test_a_stalled_link_raises_the_lag_and_is_caught_up_with(own_redis, monkeypatch):
    worker = own_redis.worker()
    monkeypatch.setattr(redis_url, "TIMEOUT_SECONDS", 0.2)
    impatient = own_redis.store().feed
    monkeypatch.undo()
    with own_redis.redis.stalled():
        with pytest.raises(StoreUnavailable, match="Timeout"):
            impatient.append({"id": "F", "price": "0"})
        eventually(lambda: not worker.status().feed_connected)
        assert worker.status().feed_lag_seconds > 2 and worker.served() == ALL
    worker.reach(own_redis.xadd(id="A", available="false"))
    assert worker.served() == ALL - {"A"} and not worker.status().feed_gap
    eventually(lambda: worker.status().feed_lag_seconds < 1)


def test_a_redis_that_is_out_of_memory_refuses_writes_and_is_still_followed(own_redis):
    worker = own_redis.worker()
    own_redis.client.config_set("maxmemory", 1)
    with pytest.raises(StoreUnavailable, match="maxmemory"):
        worker.write([hide("A")])
    assert own_redis.worker().served() == ALL


@pytest.mark.parametrize("size", [20_000, 1_000_000])
def test_a_build_and_its_trim_make_room_in_a_full_redis(own_redis, size):
    worker, builder, client = own_redis.worker(), own_redis.builder(BuildPolicy()), own_redis.client
    builder.step()
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 6_000_000)
    for version, id in enumerate("AB", 2):
        worker.change(hide(id))
        with pytest.raises(StoreUnavailable, match="maxmemory"):
            for _ in range(1000):
                worker.change({"id": "F", "kind": "x" * size})
        builder.step()
        assert client.xlen(own_redis.feed) == 1
        worker.reach_version(version)
    worker.change(hide("C"))
    for each in (worker, own_redis.worker()):
        assert each.served() == set("DEF") and not each.status().feed_gap


def test_a_redis_that_others_have_filled_is_built_from_once(own_redis):
    worker, builder = own_redis.worker(), own_redis.builder(BuildPolicy())
    worker.change(hide("A"))
    own_redis.client.config_set("maxmemory", 1)
    for _ in range(3):
        builder.step()
    assert len(worker.versions()) == 2 and own_redis.client.xlen(own_redis.feed) == 1


def test_a_full_redis_is_not_trimmed_to_a_damaged_version(own_redis):
    worker, builder = own_redis.worker(), own_redis.builder()
    worker.change(hide("A"))
    builder.step()
    worker.close()
    (own_redis.version_path(2) / "items.arrow").write_bytes(b"")
    own_redis.client.config_set("maxmemory", 1)
    with pytest.raises(Damaged):
        builder.step()
    builder.step()
    late = own_redis.worker()
    assert (late.snapshot.version, late.served(), late.status().feed_gap) == (3, ALL - {"A"}, False)


@pytest.mark.parametrize("snapshot", [True, False])
@pytest.mark.parametrize("running", [True, False])
def test_a_volatile_redis_that_restarts_is_a_gap_though_nobody_read_the_lost_entry(
    tmp_path, snapshot, running
):
    with RedisServer(tmp_path / "redis", appendonly="no") as redis, Site(tmp_path, redis) as site:
        worker = site.worker(allow_volatile_redis=True)
        with worker.held_back():
            if snapshot:
                site.client.save()
            worker.write([hide("A")])
            redis.kill()
        if not running:
            worker.close()
        redis.start()
        if not running:
            worker = site.worker(allow_volatile_redis=True)
        eventually(lambda: worker.status().feed_gap)
        worker.reach_version(2)
        worker.reach(worker.close_gap(worker.change(hide("A"))))
        assert not site.worker(allow_volatile_redis=True).status().feed_gap


@pytest.mark.parametrize(
    "loss", [["FLUSHALL"], ["DEL {feed}"], ["FLUSHALL", *["XADD {feed} * id F price 6"] * 9]]
)
def test_a_flush_is_reported_and_never_brings_back_the_seed(own_redis, loss):
    worker = own_redis.worker()
    worker.change(hide("A"))
    at_once(own_redis, *loss)
    worker.reach_version(2)  # It saves what only it still knows.
    worker.change(hide("B"))
    assert worker.events.count(("feed", "gap")) == 1
    worker.close()
    worker = own_redis.worker()
    status = worker.status()
    assert worker.served() == set("CDEF") and status.feed_gap and "--replace" in status.warnings[0]
    worker.reach(worker.close_gap("0-0"))
    assert worker.status().feed_gap
    worker.reach(worker.close_gap(status.feed_position))
    assert not worker.status().feed_gap and not own_redis.worker().status().feed_gap
    with pytest.raises(InvalidInput, match="has not reached"):
        worker.close_gap("99999999999999-0")


def test_a_flush_with_nothing_running_restores_the_pointer_from_the_folder(own_redis):
    worker = own_redis.worker()
    worker.change(hide("A"))
    worker.activate(1)
    worker.close()
    own_redis.client.flushall()
    worker = own_redis.worker()
    assert worker.served() == ALL - {"A"} and worker.status().feed_gap


def test_a_lost_embedded_log_is_a_gap_too(tmp_path):
    with Site(tmp_path) as site:
        worker = site.worker()
        worker.change(hide("A"))
        worker.activate(1)
        worker.close()
        (tmp_path / "data/feed.sqlite").unlink()
        worker = site.worker()
        worker.change(hide("B"))
        assert worker.served() == set("CDEF") and worker.status().feed_gap


def test_a_redis_restored_from_an_older_copy_takes_nothing_back(own_redis, tmp_path):
    worker, redis = own_redis.worker(), own_redis.redis
    shutil.copytree(redis.folder, tmp_path / "backup")
    worker.change(hide("A"))
    worker.activate(1)
    worker.change(hide("B"))
    redis.kill()
    shutil.copytree(tmp_path / "backup", redis.folder, dirs_exist_ok=True)
    redis.start()
    worker.reach_version(3)
    for each in (worker, own_redis.worker()):
        assert each.served() == set("CDEF") and each.status().feed_gap


def test_a_builder_that_knows_less_than_a_worker_does_not_undo_its_changes(own_redis):
    worker, rival = own_redis.worker(), own_redis.store()
    worker.change(hide("A"))
    with worker.held_back():
        own_redis.client.flushall()
        own_redis.builder().step()
        assert len(rival.folder.published()) == 2
    eventually(lambda: "A" in worker.served() or worker.snapshot.version == 3)
    assert worker.served() == own_redis.worker().served() == ALL - {"A"}


def test_a_trim_of_entries_that_were_applied_heals_unaided(on_redis):
    worker = on_redis.worker()
    worker.change(hide("A"))
    on_redis.client.xtrim(on_redis.feed, maxlen=0, approximate=False)
    worker.reach_version(2)
    for each in (worker, on_redis.worker()):
        assert each.served() == ALL - {"A"} and not each.status().feed_gap


@pytest.mark.parametrize("loss", ["XTRIM {feed} MAXLEN 1", "XDEL {feed} 9999999999999-1"])
def test_an_entry_that_nobody_read_is_a_gap_and_later_ones_apply(on_redis, loss):
    worker = on_redis.worker()
    adds = [f"XADD {{feed}} 9999999999999-{n} id {id} available false" for n, id in enumerate("ABC")]
    worker.reach(at_once(on_redis, *adds, loss)[2])
    assert worker.status().feed_gap and "B" in worker.served() and "C" not in worker.served()
    assert on_redis.worker().status().feed_gap


def test_a_worker_that_falls_behind_the_builders_trim_loads_a_newer_version(on_redis):
    worker, builder = on_redis.worker(), on_redis.builder(BuildPolicy(debounce=0))
    with worker.held_back():
        for id in "GHIJ":
            on_redis.store().feed.append({"id": id, "available": "true", "_sid": str(new_item(id)["_sid"])})
            last = on_redis.xadd(id="A", price=ord(id))
            builder.step()
    worker.reach(last)
    worker.reach_version(5)
    assert worker.served() == ALL | set("GHIJ")
    assert not worker.status().feed_gap and ("feed", "gap") not in worker.events
