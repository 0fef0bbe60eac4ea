import asyncio
import json
import re
import shutil
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from espalier.events.stores import open_histories
from tests.support.forked import espalier
from tests.support.redis import RedisServer
from tests.support.server import Server
from tests.support.shop import trained_shop
from tests.support.transports import Grpc, Http

DOCS = Path(__file__).parents[2] / "docs"
KEYS = [
    {"name": "root", "key": "root-secret", "scopes": ["query", "users", "write", "admin"]},
    {"name": "query", "key": "query-secret", "scopes": ["query"]},
    {"name": "users", "key": "users-secret", "scopes": ["users"]},
    {"name": "bags", "key": "bags-secret", "scopes": ["query", "users"], "filter": "category = 'bags'"},
]


@pytest.fixture(scope="session")
def blocks():
    """`blocks(section, language)` is the code in one section of docs/storefront.md."""

    def blocks(section, language):
        text = (DOCS / "storefront.md").read_text().split(f"\n## {section}\n")[1].split("\n## ")[0]
        return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)

    return blocks


@pytest.fixture(scope="module")
def browser():
    # The whole browser draws its own menus for each new visitor, which takes a second of CPU time.
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if program is None:
        pytest.fail("These tests need chromium on PATH: run scripts/test-tools.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def read(run):
    """`read(histories, user)` is the item IDs of that user's stored events."""
    return lambda histories, user: list(run(histories.read(user)).items)


@pytest.fixture
def connect(run, tmp_path, monkeypatch):
    """Opens a worker's view of this test's store. A busy machine must not pass for a stalled store."""
    monkeypatch.setattr("espalier.events.reader.STALL_SECONDS", 30)
    opened, own = [], uuid.uuid4().hex

    def connect(redis=None, items=200, seconds=86_400, namespace=own, purchases=1000):
        url = redis and redis.url
        opened.append(open_histories(str(tmp_path), url, namespace, items, seconds, max_purchases=purchases))
        return opened[-1]

    yield connect
    for histories in opened:
        run(histories.close())


@pytest.fixture(scope="session")
def flags(blocks, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.json"
    keys.write_text(json.dumps([*KEYS, *map(json.loads, blocks("Recipes", "json"))]))
    return "--keys", keys, "--history-items", 50


@pytest.fixture(scope="session")
def embedded(flags, tmp_path_factory):
    """Tests share it and change it, so each reads the catalog as it then is."""
    with Server.of(trained_shop(), tmp_path_factory.mktemp("embedded"), *flags) as server:
        yield server


@pytest.fixture(scope="session")
def on_redis(flags, tmp_path_factory):
    """With one Redis for the feed, `feed`, and another for histories, `histories`."""
    folder = tmp_path_factory.mktemp("on_redis")
    with RedisServer(folder / "feed") as feed, RedisServer(folder / "histories") as histories:
        flags = *flags, "--redis", feed.url, "--history-redis", histories.url
        with Server.of(trained_shop(), folder, *flags) as server:
            server.feed, server.histories = feed, histories
            yield server


@pytest.fixture(params=["embedded", "on_redis"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[Http, Grpc], ids=["http", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def api(transport, server):
    with closing(transport(server, "root-secret")) as api:
        yield api


@pytest.fixture
def client(embedded):
    with embedded.client("root-secret") as client:
        yield client


@pytest.fixture
def swap_model(embedded, client):
    """Publish whichever of two models is not being served, and return the new version's number."""

    def swap():
        before = client.status()
        others = {version.model for version in client.versions().versions} - {before.model}
        if others:
            return client.publish(others.pop()).number
        model, service = trained_shop(seed=1).model_path, ["--url", embedded.url, "--key", "root-secret"]
        espalier("versions", "publish", "--model", model, *service, check=True)
        assert client.status().model != before.model
        return client.status().version

    return swap
