"""What a long-lived gRPC channel meets: a worker that stops, connections that age, and its own pings."""

import asyncio
import re
import signal
from collections import Counter
from pathlib import Path

import grpc
import pytest

from espalier.api import rpc
from espalier.api.keys import Keys
from espalier.events.stores import open_histories, open_trending
from espalier.serving.limits import Limits
from espalier.serving.service import Service
from espalier.v1.espalier_pb2 import EraseUserRequest, RecommendRequest
from espalier.v1.espalier_pb2_grpc import EspalierServiceStub
from espalier.versions.settings import StoreSettings
from tests.support.redis import RedisServer
from tests.support.server import Server

DOCS = Path(__file__).parents[2] / "docs/serving.md"
(SERVICE_CONFIG,) = re.findall(r'^\{"loadBalancingConfig.*', DOCS.read_text(), re.MULTILINE)
CALLERS = 32


async def call_until(done, call):
    """How the calls ended, and the workers' processes that answered."""
    outcomes = Counter()

    async def caller():
        while not done(outcomes):
            try:
                await (made := call())
                outcomes[(await made.trailing_metadata())["x-request-id"].partition("-")[0]] += 1
            except grpc.RpcError as error:
                outcomes[error.code()] += 1

    await asyncio.wait_for(asyncio.gather(*(caller() for _ in range(CALLERS))), 120)
    return outcomes


def failures(outcomes):
    return {code: count for code, count in outcomes.items() if isinstance(code, grpc.StatusCode)}


def test_stopping_one_of_two_workers_fails_no_call(shop, tmp_path):
    async def roll():
        target = f"ipv4:{leaving.grpc},{staying.grpc}"
        async with grpc.aio.insecure_channel(target, [("grpc.service_config", SERVICE_CONFIG)]) as channel:
            stub, signalled = EspalierServiceStub(channel), []

            def stopped(outcomes):
                if not signalled and len(outcomes) > 1 and outcomes.total() > 10 * CALLERS:
                    signalled.append(leaving.process.send_signal(signal.SIGTERM))
                return leaving.process.poll() is not None

            return await call_until(stopped, lambda: stub.Recommend(RecommendRequest()))

    with RedisServer(tmp_path / "redis") as redis:
        # A drain that waited for the client's health watch would outlast the test.
        store = "--redis", redis.url, "--data-dir", tmp_path / "data", "--drain", 600
        with Server.of(shop, tmp_path / "a", *store) as leaving, Server(tmp_path / "b", *store) as staying:
            outcomes = asyncio.run(roll())
    assert failures(outcomes) == {} and len(outcomes) == 2 and leaving.process.returncode == 0
    assert [line for line in leaving.log() if line["level"] == "error"] == []


@pytest.fixture
def with_channel(tmp_path):
    """Runs `use(channel)` against a server in this process, whose constants a test can shorten."""

    async def run(use, options):
        histories = open_histories(str(tmp_path), None, "espalier", 200, 60)
        service = Service(
            StoreSettings(str(tmp_path)),
            histories,
            open_trending(str(tmp_path), None, "test", False, 60),
            Limits(),
        )
        server = rpc.Server(service, Keys())
        port = server.core.bind("127.0.0.1:0")
        server.core.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", list(options.items())) as channel:
                await channel.channel_ready()
                return await use(channel)
        finally:
            await server.core.stop(0)
            await service.close()

    return lambda use, options: asyncio.run(run(use, options))


def test_an_old_connection_is_renewed_and_fails_no_call(with_channel, monkeypatch):
    async def through_renewals(channel):
        async def count_renewals():
            for _ in range(3):
                await channel.channel_ready()
                await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)

        stub, renewed = EspalierServiceStub(channel), asyncio.create_task(count_renewals())
        return await call_until(lambda _: renewed.done(), lambda: stub.EraseUser(EraseUserRequest(id="u")))

    monkeypatch.setattr(rpc, "CONNECTION_SECONDS", 0.3)
    outcomes = with_channel(through_renewals, {"grpc.service_config": SERVICE_CONFIG})
    assert failures(outcomes) == {} and outcomes.total() > 0


@pytest.mark.parametrize(("allowed_seconds", "kept"), [(0.001, True), (300, False)])
def test_pings_between_calls_keep_a_connection(with_channel, monkeypatch, allowed_seconds, kept):
    async def stays_ready(channel):
        try:
            changed = channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
            await asyncio.wait_for(changed, 1.5 if kept else 60)
        except TimeoutError:
            return True
        return False

    monkeypatch.setattr(rpc, "PING_SECONDS", allowed_seconds)
    pinging = {
        "grpc.keepalive_time_ms": 100,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_pings_without_data": 0,
    }
    assert with_channel(stays_ready, pinging) == kept
