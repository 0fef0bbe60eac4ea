import json
from contextlib import closing

import pytest

from espalier.serving.local import Recommender
from tests.support.server import Server
from tests.support.shop import trained_shop
from tests.support.transports import Grpc, Http

EVERY_SCOPE = ["query", "users", "write", "admin"]
KEYS = [
    {"name": "root", "key": "root-secret", "scopes": EVERY_SCOPE},
    *({"name": scope, "key": f"{scope}-secret", "scopes": [scope]} for scope in EVERY_SCOPE),
    {
        "name": "children",
        "key": "children-secret",
        "scopes": EVERY_SCOPE,
        "filter": "age_rating = 0",
        "attributes": ["title", "category", "on_sale"],
    },
    {"name": "stale", "key": "stale-secret", "scopes": ["query"], "filter": "certificate = 'U'"},
]


@pytest.fixture(scope="session")
def shop():
    return trained_shop()


@pytest.fixture(scope="session")
def catalog(shop):
    return {item["id"]: item for item in shop.items.to_pylist()}


@pytest.fixture(scope="session")
def local(shop):
    return Recommender(shop.model_path, shop.items_path)


@pytest.fixture(scope="session")
def server(shop, tmp_path_factory):
    """With keys. Tests share it, so each leaves the catalog as it found it."""
    folder = tmp_path_factory.mktemp("keyed")
    (folder / "keys.json").write_text(json.dumps(KEYS))
    flags = "--keys", folder / "keys.json", "--cors-origin", "https://shop.example", "--log-level", "debug"
    with Server.of(shop, folder, *flags, "--metrics-port", 0) as server:
        yield server


@pytest.fixture(scope="session")
def open_server(shop, tmp_path_factory):
    """With no keys and a short queue. Tests may do anything to its catalog but take `item-1` out."""
    with Server.of(shop, tmp_path_factory.mktemp("open"), "--max-queue", 4, "--timeout-ms", 2000) as server:
        yield server


@pytest.fixture(params=[Http, Grpc], ids=["http", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def api(transport, server):
    with closing(transport(server, "root-secret")) as api:
        yield api


@pytest.fixture
def open_api(transport, open_server):
    with closing(transport(open_server)) as api:
        yield api


@pytest.fixture
def http(server):
    with closing(Http(server)) as api:
        api.client.headers["authorization"] = "Bearer root-secret"
        yield api.client
