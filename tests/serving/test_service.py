"""What a real process gives a test no hold on: a service in this one, whose threads the test can stop."""

import asyncio
import contextlib
import socket
import threading

import httpx
import pytest

from espalier.api.keys import Keys
from espalier.api.ports import Ports
from espalier.api.server import create_http_server
from espalier.catalog.masks import MaskCache
from espalier.events.stores import open_histories, open_trending
from espalier.serving import queries
from espalier.serving.calls import ANYONE, Call
from espalier.serving.limits import Limits
from espalier.serving.service import Service
from espalier.versions.settings import StoreSettings
from tests.support.shop import trained_shop


@pytest.fixture
def in_service(tmp_path):
    async def run(test):
        shop = trained_shop()
        settings = StoreSettings(str(tmp_path), model=shop.model_path, items=shop.items_path)
        service = Service(
            settings,
            open_histories(str(tmp_path), None, "espalier", 10, 60),
            open_trending(str(tmp_path), None, "espalier", False, 60),
            Limits(max_queue=2),
        )
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(service.close)
            await service.start()
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            server = create_http_server(service, Keys(), Ports(cors_origins=["*"]))
            stack.push_async_callback(asyncio.wait, [asyncio.create_task(server.serve([listener]))])
            stack.callback(setattr, server, "should_exit", True)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/recommend"
            async with httpx.AsyncClient(timeout=120) as client, asyncio.timeout(120):

                def recommend(headers=None, **fields):
                    return asyncio.create_task(client.post(url, json=fields, headers=headers))

                await test(service, recommend)

    return lambda test: asyncio.run(run(test))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def test_while_the_engine_is_stuck_deadlines_hold_and_a_full_queue_sheds(in_service):
    async def test(service, recommend):
        stuck, go = threading.Event(), threading.Event()
        holding = asyncio.create_task(
            asyncio.to_thread(service.batcher.on_engine, lambda: stuck.set() or go.wait(60))
        )
        await until(stuck.is_set)
        assert (await recommend(timeout_ms=20)).status_code == 504
        queued = [recommend(), recommend()]
        await until(lambda: not service.batcher.ordinary.room)
        # At the socket, on a new connection and on one just refused, then by the application, for a browser.
        for fields in ({}, {"history": ["a"] * 200_000}, {}, {"headers": {"origin": "https://shop.example"}}):
            shed = await recommend(**fields)
            assert (shed.status_code, shed.json()["code"], shed.headers["retry-after"]) == (
                429,
                "overloaded",
                "1",
            )
        assert shed.headers["access-control-allow-origin"] == "*"
        go.set()
        assert [response.status_code for response in await asyncio.gather(*queued)] == [200, 200]
        assert service.metrics.registry.get_sample_value("espalier_shed_requests_total") == 4
        assert (await recommend()).status_code == 200
        await holding

    in_service(test)


def test_a_filters_first_use_in_a_large_catalog_holds_up_no_other_request(in_service, monkeypatch):
    scanning, go, build = threading.Event(), threading.Event(), MaskCache._build

    def slow_build(masks, filter):
        if filter is not None and "price" in filter.key:
            scanning.set()
            assert go.wait(60)
        return build(masks, filter)

    async def test(service, recommend):
        first_use = recommend(filter="price < 31")
        await until(scanning.is_set)
        assert (await recommend()).status_code == 200 and not first_use.done()
        go.set()
        assert len((await first_use).json()["items"]) == 10

    monkeypatch.setattr(queries, "_QUICK_SCAN", 100)
    monkeypatch.setattr(MaskCache, "_build", slow_build)
    in_service(test)


def test_an_unforeseen_error_keeps_its_text_from_the_caller(in_service, monkeypatch):
    async def test(service, recommend):
        monkeypatch.setattr(service, "run_batch", lambda requests: {}["secret"])
        response = await recommend()
        assert (response.status_code, response.json()["code"]) == (500, "internal")
        assert "secret" not in response.text

    in_service(test)


def test_a_batch_that_fails_is_counted_and_its_requests_are_answered(in_service, monkeypatch, reruns):
    async def test(service, _):
        encode = (model := service.inventory.snapshot.default.model).encode
        monkeypatch.setattr(model, "encode", lambda *given: encode(*given) if len(given[-1]) == 1 else 1 / 0)
        pages = await queries.recommend_each(service, Call(ANYONE), [{"k": 1}, {"k": 2}])
        assert [len(page.items) for page in pages] == [1, 2]
        assert service.metrics.registry.get_sample_value("espalier_batch_reruns_total") == 1
        assert reruns.pop().exc_info[0] is ZeroDivisionError

    in_service(test)
