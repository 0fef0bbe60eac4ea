import pytest

from tests.inventory.workers import Site
from tests.support.redis import RedisServer


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), durable=False) as server:
        yield server


@pytest.fixture(params=["embedded", "redis"])
def site(request, tmp_path):
    with Site(
        tmp_path, request.getfixturevalue("shared_redis") if request.param == "redis" else None
    ) as site:
        yield site


@pytest.fixture
def on_redis(tmp_path, shared_redis):
    with Site(tmp_path, shared_redis) as site:
        yield site


@pytest.fixture
def own_redis(tmp_path):
    """A site whose Redis is durable, and the test's to break."""
    with RedisServer(tmp_path / "redis") as server, Site(tmp_path, server) as site:
        yield site
