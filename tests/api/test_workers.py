"""`serve --workers 2` on the embedded store. The tests share one server, and the last ones end it."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import grpc
import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from espalier.api.ports import Ports, reserved
from espalier.errors import InvalidInput
from espalier.serving.devices import choose_workers
from espalier.v1 import espalier_pb2, espalier_pb2_grpc
from tests.api.test_lifecycle import eventually
from tests.support.server import Server
from tests.support.transports import Http, ids

ANSWERED = "espalier_request_duration_seconds_count", "recommend", "ok", "http"


@pytest.fixture(scope="module")
def host(shop, tmp_path_factory):
    with Server.of(shop, tmp_path_factory.mktemp("workers"), "--workers", 2, "--metrics-port", 0) as server:
        yield server


@contextmanager
def one_for_each_worker(host):
    """A connection stays with one worker, and each worker's request IDs have a prefix of their own."""
    found = {}
    with ExitStack() as stack:
        for _ in range(100):
            api = stack.enter_context(closing(Http(host)))
            api.call("get_status")
            found[api.request_id.partition("-")[0]] = api
            if len(found) == 2:
                break
        yield list(found.values())


def scraped(url):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", timeout=60).text)
    samples = [sample for family in families for sample in family.samples]
    values = {
        (each.name, *(each.labels[name] for name in sorted(each.labels))): each.value for each in samples
    }
    assert len(values) == len(samples)
    return values


def ports_of(host):
    return int(host.url.rpartition(":")[2]), int(host.grpc.rpartition(":")[2])


def test_both_workers_answer_on_the_grpc_port(host):
    prefixes = set()
    for _ in range(40):
        with grpc.insecure_channel(host.grpc, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            stub = espalier_pb2_grpc.EspalierServiceStub(channel)
            page, call = stub.Recommend.with_call(espalier_pb2.RecommendRequest(), timeout=60)
        assert len(page.items) == 10
        prefixes.add(dict(call.trailing_metadata())["x-request-id"].partition("-")[0])
    assert len(prefixes) == 2


def test_a_write_shows_on_the_other_worker_and_one_builder_builds_for_both(host):
    with one_for_each_worker(host) as (one, other):
        best = ids(other.call("recommend"))[0]
        position = one.call("write_items", items=[{"id": best, "available": False}])["feed_position"]
        assert best not in ids(other.call("recommend", min_feed_position=position))
        like = one.call("get_item", id=best)["fields"]
        one.call("write_items", items=[{"id": "newcomer", **like}])
        eventually(lambda: [api.call("get_status")["version"] for api in (one, other)] == [2, 2])
    builds = [line["pid"] for line in host.log() if line["event"] == "published"]
    assert builds[1:] == host.pids("builder")
    eventually(lambda: scraped(host.url)["espalier_builds_total", "ok"] == 2)


def test_erasures_reach_the_files_while_both_workers_read_write_and_erase(host):
    def churn(api, name):
        for number in range(15):
            user, item = f"{name}-{number}", f"secret-{name}-{number}"
            api.call("add_events", events=[{"user_id": user, "item_id": item}])
            assert api.call("recommend", user_id=user)["unknown_ids"] == [item]
            api.call("erase_user", id=user)

    with one_for_each_worker(host) as apis, ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, apis * 2, "abcd"))
        apis[0].call("add_events", events=[{"user_id": "stays", "item_id": "plain-to-see"}])
    stored = b"".join(path.read_bytes() for path in (host.folder / "data").glob("histories.sqlite*"))
    assert b"plain-to-see" in stored and b"secret-" not in stored


def test_a_taken_port_is_refused_though_its_owner_shares_it(host):
    http_port, grpc_port = ports_of(host)
    for ports, what in (
        (Ports(http_port=http_port), "HTTP"),
        (Ports(http_port=0, grpc_port=grpc_port), "gRPC"),
    ):
        with pytest.raises(InvalidInput, match=f"cannot serve {what}"), reserved(ports):
            pass
    with reserved(Ports(http_port=0, grpc_port=0)) as held, pytest.raises(InvalidInput), reserved(held):
        pass  # Before any worker listens.


def test_a_killed_process_is_replaced_and_no_count_falls(host):
    before = scraped(host.url)
    with one_for_each_worker(host) as apis:
        for api in apis * 3:
            api.call("recommend")
    counted = scraped(f"http://127.0.0.1:{host.metrics_port}")
    assert counted[ANSWERED] == before.get(ANSWERED, 0) + 6 and counted["espalier_workers",] == 2
    victims = [psutil.Process(host.pids(role)[0]) for role in ("worker", "builder")]
    for victim in victims:
        victim.kill()
    eventually(lambda: not any(victim.is_running() for victim in victims))
    answered = 0
    while len(host.pids()) < 3 or len(host.pids("builder")) < 2:
        assert len(ids(httpx.post(f"{host.url}/v1/recommend", timeout=60).json())) == 10
        answered += 1
    after = scraped(host.url)
    assert after.keys() == counted.keys() and after[ANSWERED] == counted[ANSWERED] + answered
    assert all(
        after[key] >= value for key, value in counted.items() if key[0].endswith(("_total", "_bucket"))
    )
    assert (after["espalier_workers",], after["espalier_replaced_processes_total", "worker"]) == (2, 1)


def test_a_stalled_worker_does_not_hold_up_the_metrics(host):
    with one_for_each_worker(host) as apis, ThreadPoolExecutor(2) as pool:
        os.kill(stalled := host.pids()[-1], signal.SIGSTOP)
        try:
            scrapes = [pool.submit(api.client.get, "/metrics") for api in apis]
            eventually(lambda: any(scrape.done() for scrape in scrapes))
        finally:
            os.kill(stalled, signal.SIGCONT)
        assert all("espalier_workers 2" in scrape.result().text for scrape in scrapes)


def test_sigterm_drains_every_worker_and_a_killed_parent_leaves_no_child(host):
    children = psutil.Process(host.process.pid).children()
    with one_for_each_worker(host) as apis, ThreadPoolExecutor(2) as pool:
        waiting = {"min_feed_position": "99999999999999-0", "timeout_ms": 2000}
        calls = [pool.submit(api.client.post, "/v1/recommend", json=waiting) for api in apis]
        time.sleep(0.5)
        assert host.stop() == 0
        assert [call.result().json()["code"] for call in calls] == ["deadline_exceeded"] * 2
    assert len(children) == 3 and not any(child.is_running() for child in children)

    ports = ports_of(host)  # Their closed connections must not keep it from starting again.
    host.flags += ["--http-port", ports[0], "--grpc-port", ports[1]]
    children = psutil.Process(host.start().process.pid).children()
    assert ports_of(host) == ports and len(children) == 3
    host.kill()
    eventually(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_failed_start_ends_the_command_with_its_cause(tmp_path):
    server = Server(tmp_path, "--workers", 2)
    with pytest.raises(AssertionError, match="never logged"):
        server.start()
    log = server.log_path.read_text()
    assert server.process.returncode == 1 and "Traceback" not in log
    assert log.splitlines()[-1].startswith("error: ") and "--model" in log.splitlines()[-1]


def test_a_gpu_has_one_worker():
    assert (choose_workers(4, "cuda:1"), choose_workers(4, "cpu")) == (1, 4)
