"""Crowds at a real server's ports: every call is answered or refused as `overloaded`, and counted."""

import resource
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.grpc_load import GrpcDriver
from benchmarks.load import HttpDriver, http_request
from tests.support.server import Server
from tests.support.transports import Http, ids

CROWD = 2000


@pytest.fixture(scope="module")
def plain_server(shop, tmp_path_factory):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * CROWD), hard))
    with Server.of(shop, tmp_path_factory.mktemp("crowds")) as server:
        yield server


def recorded(api, transport, part):
    return {
        sample.labels["status"]: sample.value
        for family in text_string_to_metric_families(api.client.get("/metrics").text)
        for sample in family.samples
        if sample.name == f"espalier_request_duration_seconds_{part}"
        and (sample.labels["transport"], sample.labels["method"]) == (transport, "recommend")
    }


@pytest.mark.parametrize("name", ["http", "grpc"])
def test_a_crowd_is_answered_or_refused_and_all_of_it_is_counted(plain_server, name):
    if name == "http":
        port = int(plain_server.url.rpartition(":")[2])
        driver = HttpDriver(port, [http_request("/v1/recommend", b"{}")], bool, CROWD)
    else:
        driver = GrpcDriver(int(plain_server.grpc.rpartition(":")[2]), [b""], bool, CROWD)
    with closing(driver), closing(Http(plain_server)) as api:
        statuses = driver.burst(6000 if name == "grpc" else CROWD).statuses
        statuses += driver.closed_loop(CROWD, 1).statuses
        assert statuses.keys() == {"ok", "overloaded"}
        assert recorded(api, name, "count") == statuses
        assert all(seconds > 0 for seconds in recorded(api, name, "sum").values())
        pages = api.call("recommend_batch", requests=[{}] * 256)["responses"]
        assert [len(ids(page)) for page in pages] == [10] * 256
