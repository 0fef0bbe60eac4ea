"""The counts behind `trending`, in both stores, and from real workers."""

import asyncio

import pytest

from espalier import Event, RecommendRequest
from espalier.catalog.values import SECOND, now_micros
from espalier.events import trending
from espalier.events.stores import open_trending
from tests.inventory.workers import eventually
from tests.support.redis import RedisServer
from tests.support.server import Server
from tests.support.shop import trained_shop

HOUR = 3600


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.mark.parametrize("shared", [False, True])
def test_a_user_counts_once_for_an_item_by_their_newest_event(tmp_path, redis, shared, monkeypatch):
    now = [now_micros()]
    monkeypatch.setattr(trending, "now_micros", lambda: now[0])

    def ago(user, item, hours, **fields):
        return Event(user, item, now[0] / SECOND - hours * HOUR, **fields)

    async def counts_after(*events):
        """Each call is another worker's, or the same one's after a restart."""
        writer, reader = (
            open_trending(str(tmp_path), redis.url if shared else None, "counts", False, HOUR) for _ in "wr"
        )
        writer.add(events, [event.item_id for event in events])
        await writer.close()
        monkeypatch.setattr(trending, "_FIRST_WAIT_SECONDS", 60)
        found = await reader.read(60)
        await reader.close()
        return {
            id: pytest.approx(count, rel=1e-6) for id, count in zip(found._ids, found._counts, strict=True)
        }

    async def run():
        ignored = [
            ago("u", "C", 0, type="dislike"),
            ago("u", "C", 0, quantity=-1),
            ago("u", "C", 9),
            Event("u", "C", 0),
        ]
        assert await counts_after(ago("u", "A", 2), ago("v", "A", 1), *[Event("u", "é")] * 500, *ignored) == {
            "A": 0.75,
            "é": 1,
        }
        assert await counts_after(ago("u", "A", 3), ago("v", "A", 1), Event("u", "é")) == {"A": 0.75, "é": 1}
        assert await counts_after(ago("u", "A", 0), ago("w", "é", -0.05)) == {"A": 1.5, "é": 2}
        now[0] += 2 * HOUR * SECOND
        assert await counts_after() == {"A": 0.375, "é": 0.5}
        now[0] += 9 * HOUR * SECOND
        assert await counts_after(Event("u", "B")) == {"B": 1}

    asyncio.run(run())


def test_counts_are_read_again_after_a_fault_in_preparing_them(tmp_path, monkeypatch):
    monkeypatch.setattr(trending, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(trending, "_READ_SECONDS", 0)

    def prepare(trends):
        prepared.append(trends)
        if len(prepared) == 2:  # The first is the request's own.
            raise ValueError

    async def run():
        (counts := open_trending(str(tmp_path), None, "counts", False, HOUR)).start(prepare)
        await counts.read(60)
        while len(prepared) < 3:
            await asyncio.sleep(0.01)
        await counts.close()

    prepared = []
    asyncio.run(asyncio.wait_for(run(), 60))


def test_a_burst_shows_on_every_worker_and_outlasts_a_kill(tmp_path, redis):
    def page(server):
        with server.client() as client:
            return [item.id for item in client.recommend(RecommendRequest(shelf="trending")).items]

    shared = "--redis", redis.url, "--data-dir", tmp_path / "data"
    with (
        Server.of(trained_shop(), tmp_path / "a", *shared) as a,
        Server(tmp_path / "b", *shared) as b,
        a.client() as client,
    ):
        prior = [item.id for item in client.recommend(RecommendRequest(k=200)).items]
        assert page(a) == page(b) == prior[:10]
        client.write_items([{"id": "small", "_parent": prior[-1], "available": True}])
        client.add_events(
            [Event(f"user-{number}", item) for number in range(30) for item in (prior[-1], "small")]
        )
        client.add_events([Event("keen", prior[-2])] * 3000)
        expected = [prior[-1], prior[-2], *prior[:8]]
        eventually(lambda: page(a) == page(b) == expected)
        (best,) = client.recommend(RecommendRequest(shelf="trending", k=1)).items
        assert best.score == pytest.approx(3.4, abs=0.01)  # The log of 30.
        b.kill()
        b.start()
        eventually(lambda: page(b) == expected)
