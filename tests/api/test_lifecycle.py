"""Deadlines, overload, callers who leave, start-up and shutdown."""

import json
import os
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from espalier.api.keys import Keys
from espalier.api.ports import Ports
from espalier.errors import InvalidInput
from espalier.v1 import espalier_pb2, espalier_pb2_grpc
from tests.api.conftest import KEYS
from tests.support.forked import espalier
from tests.support.redis import RedisServer, free_port
from tests.support.server import Server
from tests.support.transports import Grpc, Http, ids, refusal

FAR_AHEAD = "99999999999999-0"


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def calls(server, transport, status):
    sought = {"event": "call", "transport": transport, "status": status}
    return sum(line.items() >= sought.items() for line in server.log())


def test_a_wait_for_the_feed_ends_at_the_deadline(api):
    refused = refusal(api, "recommend", min_feed_position=FAR_AHEAD, timeout_ms=30)
    assert refused.status in (504, "DEADLINE_EXCEEDED") and "30 ms" in refused.detail


def test_a_call_ends_when_its_caller_leaves(api, server):
    """The request would wait for an hour, so only the caller's leaving can end it."""
    before = calls(server, api.name, "cancelled")
    request = {"min_feed_position": FAR_AHEAD, "timeout_ms": 3_600_000}
    with pytest.raises((httpx.ReadTimeout, grpc.RpcError)):
        if api.name == "http":
            api.client.post(
                "/v1/recommend", json=request, headers={"authorization": "Bearer root-secret"}, timeout=1
            )
        else:
            metadata = [("authorization", "Bearer root-secret")]
            api.stub.Recommend(espalier_pb2.RecommendRequest(**request), metadata=metadata, timeout=1)
    eventually(lambda: calls(server, api.name, "cancelled") == before + 1)


def test_a_message_that_grpc_itself_refuses_counts_as_too_large(server):
    before = calls(server, "grpc", "too_large")
    with closing(Grpc(server, "root-secret")) as api:
        assert refusal(api, "recommend", history=["x" * (9 << 20)]).status == "RESOURCE_EXHAUSTED"
    eventually(lambda: calls(server, "grpc", "too_large") == before + 1)


def test_what_the_queue_cannot_hold_is_refused_and_the_rest_answered(open_api):
    responses = open_api.call("recommend_batch", requests=[{"timeout_ms": 60_000}] * 10)["responses"]
    assert [len(ids(page)) for page in responses[:4]] == [10] * 4
    assert [(each["error"]["code"], each["error"]["status"]) for each in responses[4:]] == [
        ("overloaded", 429)
    ] * 6


def test_calls_that_wait_for_the_feed_are_bounded_and_hold_up_no_others(open_api):
    def wait(_):
        return refusal(open_api, "recommend", min_feed_position=FAR_AHEAD, timeout_ms=1500)

    with ThreadPoolExecutor(5) as pool:
        waits = [pool.submit(wait, number) for number in range(5)]
        eventually(lambda: any(wait.done() for wait in waits))
        assert len(ids(open_api.call("recommend"))) == 10
    refusals = sorted((wait.result() for wait in waits), key=str)
    assert [refused.code for refused in refusals] == ["deadline_exceeded"] * 4 + ["overloaded"]
    assert refusals[-1].status in (429, "RESOURCE_EXHAUSTED") and "max_queue" in refusals[-1].detail


def health(channel):
    answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(answer.status)


def probe(url):
    """As a container runs it, with a proxy set that leads nowhere."""
    proxy = f"http://127.0.0.1:{free_port()}"
    variables = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "", "ESPALIER_HOST": "0.0.0.0"}
    variables["ESPALIER_HTTP_PORT"] = url.rpartition(":")[2]
    return espalier("probe", env=os.environ | variables).returncode


def test_only_an_operator_is_told_where_redis_is(shop, tmp_path):
    def told(key):
        answers = [http.client.get("/readyz", headers={"authorization": f"Bearer {key}"}).text]
        for api in (http, rpc):
            answers.append(refusal(api, "erase_user", key=key, id="u").detail)
            answers.append(refusal(api, "close_gap", key=key, since="0-0").detail)
        return [str(redis.port) in answer for answer in answers]

    shopkeeper = {"name": "shopkeeper", "key": "shopkeeper-secret", "scopes": ["query", "users", "write"]}
    (tmp_path / "keys.json").write_text(json.dumps([*KEYS, shopkeeper]))
    redis = RedisServer(tmp_path)  # It never starts.
    flags = "--redis", redis.url, "--keys", tmp_path / "keys.json", "--metrics-port", 0
    server = Server.of(shop, tmp_path, *flags).start(until="listening")
    try:
        server.wait_for("not ready")
        with closing(Http(server)) as http, closing(Grpc(server)) as rpc:
            assert not any(told("shopkeeper-secret") + told("children-secret") + told("unknown"))
            assert all(told("root-secret"))
            assert http.client.get("/readyz").status_code == 503
        assert str(redis.port) in httpx.get(f"http://127.0.0.1:{server.metrics_port}/readyz").text
        logged = next(line for line in server.log() if line.get("status") == "store_unavailable")
        assert "shopkeeper" in logged["caller"] and str(redis.port) in logged["cause"]
    finally:
        server.kill()


def test_a_worker_is_unready_until_it_has_a_catalog_and_drains_both_transports(shop, tmp_path):
    """Its feed is a Redis that starts late, which holds it unready for as long as the test likes."""
    with RedisServer(tmp_path) as redis:
        redis.kill()
        server = Server.of(shop, tmp_path, "--redis", redis.url, "--linger", 1).start(until="listening")
        try:
            with closing(Http(server)) as http, closing(Grpc(server)) as rpc:
                assert (http.client.get("/healthz").status_code, http.client.get("/metrics").status_code) == (
                    200,
                    200,
                )
                assert (http.client.get("/readyz").status_code, health(rpc.channel)) == (503, "NOT_SERVING")
                assert [refusal(api, "recommend").status for api in (http, rpc)] == [503, "UNAVAILABLE"]
                assert probe(server.url) == 1
                redis.start()
                server.wait_for("ready")
                eventually(lambda: health(rpc.channel) == "SERVING")
                assert (http.client.get("/readyz").status_code, probe(server.url)) == (200, 0)
                assert_drains(server, redis, http, rpc)
        finally:
            server.kill()


def assert_drains(server, redis, http, rpc):
    """Two calls wait for a feed entry that comes only once the ports have closed."""
    with ThreadPoolExecutor(3) as pool:
        pages = [pool.submit(api.call, "recommend", min_feed_position=FAR_AHEAD) for api in (http, rpc)]
        time.sleep(0.5)
        status = pool.submit(server.stop)
        server.wait_for("draining")
        server.wait_for("closing")
        time.sleep(0.3)
        assert not any(page.done() for page in pages)
        redis.client().xadd("espalier:feed", {"id": "item-1", "price": 1}, id=FAR_AHEAD)
        assert [len(ids(page.result())) for page in pages] == [10, 10]
        assert status.result() == 0
    assert [line for line in server.log() if line["level"] == "error"] == []


@pytest.mark.parametrize("workers", [1, 2])
def test_tls_covers_both_ports(shop, tmp_path, workers):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    curve = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    subprocess.run(
        ["openssl", "req", "-x509", "-nodes", *curve, *subject, "-keyout", key, "-out", cert],
        check=True,
        capture_output=True,
    )
    with pytest.raises(InvalidInput, match="not a PEM certificate and its key"):
        Ports(tls_cert=key, tls_key=cert).check(Keys())
    with Server.of(
        shop, tmp_path, "--tls-cert", cert, "--tls-key", key, "--metrics-port", 0, "--workers", workers
    ) as server:
        assert probe(server.url) == 0
        assert httpx.get(f"http://127.0.0.1:{server.metrics_port}/readyz").status_code == 200
        trusting = ssl.create_default_context(cafile=cert)
        assert server.url.startswith("https://")
        assert len(ids(httpx.post(f"{server.url}/v1/recommend", verify=trusting).json())) == 10
        with grpc.secure_channel(server.grpc, grpc.ssl_channel_credentials(cert.read_bytes())) as channel:
            stub = espalier_pb2_grpc.EspalierServiceStub(channel)
            assert len(stub.Recommend(espalier_pb2.RecommendRequest(), timeout=30).items) == 10


def test_a_start_that_cannot_succeed_ends_with_one_line(open_server, tmp_path):
    taken = open_server.grpc.rpartition(":")[2]
    for flags, cause in (
        (["--grpc-port", taken], "cannot serve gRPC"),
        (["--metrics-port", taken], "cannot serve metrics"),
        ([], "--model"),
    ):
        server = Server(tmp_path, *flags)
        with pytest.raises(AssertionError, match="never logged"):
            server.start()
        log = server.log_path.read_text()
        assert server.process.returncode == 1 and "Traceback" not in log
        assert log.splitlines()[-1].startswith("error: ") and cause in log.splitlines()[-1]
