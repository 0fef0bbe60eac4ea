"""Two replicas on a real local Ray, following one feed."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import Mock
from urllib.request import urlopen

import httpx
import psutil
import pytest

from espalier import Client, EspalierError, RecommendRequest
from espalier.errors import InvalidInput, NotReady, Unauthenticated
from espalier.ray_serve import METRICS_PORTS, RayWorker, build
from loadtest.stack import ROOT, free_ports, program, wait_until
from tests.support.redis import RedisServer
from tests.support.shop import trained_shop

KEY = "a-key-for-this-test"
CALLERS = 4
HOST = "127.0.0.2"  # It stands for an outward address: Ray's default is not this one.
KILL_AT = 50  # The call of a burst at which a replica dies.


@contextmanager
def ray_node():
    """Yields the node's process and address, and the environment that keeps Ray on loopback."""
    with tempfile.TemporaryDirectory(
        prefix="ray"
    ) as home:  # pytest's folders are too long for a socket's name.
        # Without this file Ray asks cloud metadata services where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = os.environ | {
            "HOME": home,
            "RAY_worker_niceness": "0",  # Or on a busy machine the replicas starve.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it trades 127.0.0.1 for an outward address.
        }
        command = [sys.executable, Path(__file__).with_name("ray_node.py"), home]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as node:
            address = next(line.split()[1] for line in node.stdout if line.startswith("address "))
            yield psutil.Process(node.pid), address, environment


class Deployment:
    def __init__(self, node, url, first_metrics_port, redis):
        self.url, self.redis = url, redis
        self._node, self._metrics_ports = node, range(first_metrics_port, first_metrics_port + METRICS_PORTS)

    def replicas(self):
        """Each ready replica's process, and whether its own metrics show an answered request."""
        found = {}
        for process in self._node.children(recursive=True):
            with suppress(psutil.Error, OSError):
                for link in process.net_connections() if "ServeReplica" in str(process.cmdline()) else ():
                    if link.status == psutil.CONN_LISTEN and link.laddr.port in self._metrics_ports:
                        with urlopen(f"http://127.0.0.1:{link.laddr.port}/metrics") as metrics:
                            found[process] = b'"recommend",status="ok"' in metrics.read()
        return found


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    folder, shop = tmp_path_factory.mktemp("ray"), trained_shop()
    (folder / "keys.json").write_text(
        json.dumps([{"name": "test", "key": KEY, "scopes": ["query", "write"]}])
    )
    port, metrics_port = free_ports(2)
    with RedisServer(folder / "redis") as redis, ray_node() as (node, address, environment):
        settings = {
            "ESPALIER_REDIS": redis.url,
            "ESPALIER_DATA_DIR": str(folder / "data"),
            "ESPALIER_KEYS": str(folder / "keys.json"),
            "ESPALIER_MODEL": str(shop.model_path),
            "ESPALIER_ITEMS": str(shop.items_path),
            "ESPALIER_MAX_K": "300",
            "ESPALIER_MAX_STALENESS": "10",
        }
        here = {"auto": address, "0.0.0.0": HOST, "8000": str(port)}
        start, run = (
            [program("serve"), *(here.get(word, word) for word in line.split())]
            for line in re.findall(r"^serve (.*)", (ROOT / "docs/operations.md").read_text(), re.MULTILINE)
        )
        for command in (start, [*run, f"metrics_port={metrics_port}"]):
            subprocess.run(command, env=environment | settings, check=True, timeout=600)
        yield Deployment(node, f"http://{HOST}:{port}", metrics_port, redis)


def test_it_is_the_same_app_with_the_same_settings(deployment):
    with Client(deployment.url) as stranger, pytest.raises(Unauthenticated):
        stranger.recommend(RecommendRequest())
    with Client(deployment.url, KEY) as client:
        assert client.recommend(RecommendRequest(history=["item-3"])).certified
        with pytest.raises(InvalidInput, match="max_k"):
            client.recommend(RecommendRequest(k=301))
    assert "<html" in httpx.get(deployment.url).text
    for path in ("/metrics", "/v1/export"):
        assert httpx.get(deployment.url + path, headers={"host": "rebound.example"}).status_code == 401


def test_a_replica_is_killed_under_load(deployment):
    pages, failures = [], []
    with Client(deployment.url, KEY) as client, ThreadPoolExecutor(CALLERS) as pool:
        best = client.recommend(RecommendRequest()).items[0].id
        position = client.write_items([{"id": best, "available": False}])

        def call(number):
            if number == KILL_AT:
                victim.kill()
            try:
                pages.append(client.recommend(RecommendRequest(min_feed_position=position)))
            except EspalierError as error:
                failures.append(error)

        def two_have_answered():
            if len(ready := deployment.replicas()) < 2:
                return False
            list(pool.map(call, range(2 * CALLERS)))
            return all(ready.values()) and set(ready)

        victim, survivor = wait_until(two_have_answered, "both replicas to answer")
        assert failures == []
        list(pool.map(call, range(3 * KILL_AT)))
        after = wait_until(two_have_answered, "a new replica to answer", 600)
    assert survivor in after and victim not in after
    assert len(failures) <= CALLERS  # Only a call that the victim had accepted is lost.
    assert {len(page.items) for page in pages} == {10}
    assert best not in {item.id for page in pages for item in page.items}


def test_a_replica_that_is_past_max_staleness_refuses_queries(deployment):
    def is_refused():
        return httpx.post(f"{deployment.url}/v1/recommend", headers=key, timeout=60).status_code == 503

    key = {"authorization": f"Bearer {KEY}"}
    with deployment.redis.stalled():
        wait_until(is_refused, "a stale replica to refuse")
    wait_until(lambda: not is_refused(), "a replica to catch up")


@pytest.fixture
def settings(monkeypatch):
    monkeypatch.setenv("ESPALIER_REDIS", "redis://127.0.0.1:1")
    monkeypatch.setenv("ESPALIER_KEYS", "keys.json")
    return monkeypatch


def test_each_gpu_gets_one_replica(settings):
    bound = build({"gpus": "3"})._bound_deployment
    assert (bound.num_replicas, bound.ray_actor_options["num_gpus"]) == (3, 1)
    assert bound.max_ongoing_requests > 1024


@pytest.mark.parametrize("arguments", [{"gpu": "1"}, {"replicas": "0"}, {"gpus": "2", "replicas": "4"}])
def test_bad_arguments_are_refused(settings, arguments):
    with pytest.raises(InvalidInput, match="gpus or replicas"):
        build(arguments)


@pytest.mark.parametrize("variable", ["ESPALIER_TLS_CERT", "ESPALIER_TRAIN_EVERY"])
def test_a_setting_that_would_be_ignored_is_refused(settings, variable):
    settings.setenv(variable, "1h")
    with pytest.raises(InvalidInput, match=variable):
        build({})


@pytest.mark.parametrize("variable", ["ESPALIER_REDIS", "ESPALIER_KEYS"])
def test_replicas_need_a_feed_and_keys(settings, variable):
    settings.delenv(variable)
    with pytest.raises(InvalidInput, match=variable):
        build({})


def test_a_replica_whose_device_has_failed_is_unhealthy():
    replica = Mock()
    replica._service.inventory.snapshot.device_fault.side_effect = [None, "an illegal memory access"]
    asyncio.run(RayWorker.check_health(replica))
    with pytest.raises(NotReady, match="illegal"):
        asyncio.run(RayWorker.check_health(replica))
