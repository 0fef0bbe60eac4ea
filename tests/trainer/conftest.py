import pytest

from espalier.training import fit
from tests.support.redis import RedisServer
from tests.trainer.shop import Shop


@pytest.fixture(autouse=True)
def short_trainings(monkeypatch):
    """In the test's own process."""
    monkeypatch.setattr(fit, "plan_epochs", lambda *_, **__: 2)
    monkeypatch.setattr(fit, "plan_batch", lambda *_: 128)


@pytest.fixture
def shop(tmp_path):
    with Shop(tmp_path) as shop:
        yield shop


@pytest.fixture(params=["embedded", "redis"])
def any_shop(request, tmp_path):
    if request.param == "embedded":
        yield request.getfixturevalue("shop")
        return
    with RedisServer(tmp_path / "redis", durable=False) as redis, Shop(tmp_path, redis) as shop:
        yield shop
