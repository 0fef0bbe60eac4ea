"""Which URLs and servers are taken, and which are refused with the remedy."""

import asyncio
import re
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from espalier.errors import InvalidInput, StoreUnavailable
from espalier.events.messages import Event
from espalier.events.stores import open_histories
from espalier.feed.redis_client import RedisClient
from espalier.feed.redis_url import open_pool
from tests.inventory.workers import ALL, PATIENCE, Site, hide
from tests.support.forked import Forked, espalier
from tests.support.redis import RedisServer, SentinelServer, free_port


def connect(url):
    return closing(RedisClient(url, "--redis", False, "shop"))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://:hunter2@127.0.0.1?ssl=true", "the scheme rediss"),
        ("redis://:hunter2@127.0.0.1?ssl_cert_reqs=none", "the scheme rediss"),
        ("redis://127.0.0.1?hunter2=1", "not one of client_name"),
        ("redis://:hunter2@127.0.0.1?decode_responses=true", "not one of"),
        ("rediss://:hunter2@127.0.0.1?ssl_cert_reqs=perhaps", "valid options"),
        ("redis://:hunter2@127.0.0.1?socket_timeout=soon", "valid options"),
        ("redis://:hunter2@127.0.0.1/shop", "takes a URL"),
        ("redis+sentinel://:hunter2@127.0.0.1:26379", "takes a URL"),
        ("redis+sentinel://:hunter2@127.0.0.1:1,/shop", "takes a URL"),
        ("redis+cluster://:hunter2@127.0.0.1", "Cluster"),
        ("127.0.0.1:6379", "takes a URL"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url, message):
    with pytest.raises(InvalidInput, match=message) as refusal:
        open_pool(url, "--redis")
    assert "hunter2" not in str(refusal.value)


def test_a_sentinel_url_gives_each_server_its_own_login():
    url = "rediss+sentinel://me:p%40ss@127.0.0.1:1,[::1]/Shop/3?sentinel_password=other&ssl_cert_reqs=none"
    pool = open_pool(url, "--redis")
    primary = pool.make_connection()
    assert (pool.service_name, primary.username, primary.password, primary.db) == ("Shop", "me", "p@ss", 3)
    sentinels = [client.connection_pool.make_connection() for client in pool.sentinel_manager.sentinels]
    assert [(each.host, each.port, each.password) for each in sentinels] == [
        ("127.0.0.1", 1, "other"),
        ("::1", 26379, "other"),
    ]
    assert [each.cert_reqs for each in (primary, *sentinels)] == [0, 0, 0]


def test_a_cluster_and_a_sentinel_are_not_taken_for_a_primary(tmp_path):
    with (
        RedisServer(tmp_path / "node", cluster_enabled="yes", cluster_port=free_port()) as node,
        SentinelServer(tmp_path / "sentinel", node, replicas=0) as sentinel,
    ):
        for server, message in [(node, "Cluster, which is not supported"), (sentinel, r"redis\+sentinel://")]:
            with connect(server.url) as client, pytest.raises(InvalidInput, match=message):
                client.check()
        url = f"redis+sentinel://127.0.0.1:{sentinel.port}/other"
        with connect(url) as client, pytest.raises(StoreUnavailable, match="primary for 'other'"):
            client.check()


@pytest.mark.parametrize("setting", [{"appendonly": "no"}, {"maxmemory_policy": "allkeys-lru"}])
def test_a_volatile_redis_is_refused_before_anything_is_written(tmp_path, setting):
    with RedisServer(tmp_path / "redis", **setting) as server, Site(tmp_path, server) as site:
        for start in (site.worker, site.builder().step):
            with pytest.raises(InvalidInput, match="--allow-volatile-redis"):
                start()
        with connect(server.url) as client, pytest.raises(StoreUnavailable, match="--allow-volatile-redis"):
            client.write("SET", "key", 1)
        assert site.client.keys() == [] and not (tmp_path / "data").exists()
        (warning,) = site.worker(allow_volatile_redis=True).status().warnings
        assert "appendonly off" in warning or "allkeys-lru" in warning


def test_the_builder_refuses_a_volatile_redis_unless_it_is_allowed(tmp_path):
    with RedisServer(tmp_path / "redis", appendonly="no") as server:
        command = ["builder", "--redis", server.url, "--data-dir", tmp_path]
        refused = espalier(*command, timeout=PATIENCE)
        assert refused.returncode and "--allow-volatile-redis" in refused.stderr
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with Forked(["espalier", *command, "--allow-volatile-redis"], **output) as allowed:
            assert any("ready" in line for line in allowed.stdout)


def test_a_redis_that_comes_back_volatile_gets_no_more_writes(own_redis):
    log = own_redis.store().feed
    assert log.warnings() == []
    own_redis.client.config_set("appendfsync", "everysec")
    assert "everysec" in log.warnings()[0]
    own_redis.redis.kill()
    own_redis.redis.settings["appendonly"] = "no"
    own_redis.redis.start()
    with pytest.raises(StoreUnavailable, match="appendonly off"):
        log.append({"id": "A"})


def test_a_worker_runs_under_the_usual_acl(own_redis):
    own_redis.client.execute_command("ACL SETUSER", "shop", "on", ">secret", "~*", "+@all", "-@dangerous")
    worker = own_redis.worker(redis=own_redis.redis.url.replace("//", "//shop:secret@"))
    worker.change(hide("A"))
    assert worker.activate(1).number == 2 and worker.served() == ALL - {"A"}
    assert "forbids INFO" in worker.status().warnings[0]


def test_the_documented_acl_is_enough_for_the_feed_and_for_histories(own_redis, tmp_path, monkeypatch):
    monkeypatch.setattr("espalier.events.reader.STALL_SECONDS", 60)
    page = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    own_redis.client.execute_command(*re.search(r"ACL SETUSER[^`]+", page)[0].split())
    url = f"redis://espalier:PASSWORD@127.0.0.1:{own_redis.redis.port}/1"
    own_redis.settings = own_redis.store(redis=url, namespace="espalier").settings

    async def remember_and_erase():
        histories = open_histories("", url, "espalier", 200, 600)
        await histories.append([Event("u1", "A", None, None)])
        found = list((await histories.read("u1")).items)
        await histories.erase("u1")
        found += (await histories.read("u1")).items
        await histories.close()
        return found

    with RedisServer(tmp_path / "replica", durable=False) as replica:
        replica.follow(own_redis.redis)
        assert asyncio.run(remember_and_erase()) == ["A"]
        worker = own_redis.worker()
        worker.change(hide("A"))
        own_redis.builder().step()
        own_redis.client.flushall()
        worker.reach_version(3)
        assert worker.served() == ALL - {"A"}
    refused = {entry["object"] for entry in own_redis.client.acl_log(100)}
    assert refused <= {"config|get", "client|setinfo"}


def test_a_worker_refuses_a_volatile_redis_for_its_histories(tmp_path):
    with RedisServer(tmp_path / "redis", appendonly="no") as server:
        command = ["serve", "--history-redis", server.url, "--data-dir", tmp_path]
        ports = ["--http-port", "0", "--grpc-port", "0"]
        refused = espalier(*command, *ports, timeout=PATIENCE)
    assert refused.returncode and "--allow-volatile-redis" in refused.stderr
