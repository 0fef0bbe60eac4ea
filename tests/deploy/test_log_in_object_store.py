"""The event log's files in a real S3 server."""

import asyncio

import pyarrow.parquet as pq

from espalier.catalog.values import now_micros
from espalier.events import draft
from espalier.events.log import ShownPage
from espalier.events.messages import Event
from espalier.events.stores import open_histories
from tests.deploy.test_object_store import s3  # noqa: F401
from tests.support.redis import RedisServer


def test_two_workers_archive_to_one_bucket(s3, tmp_path, monkeypatch):  # noqa: F811
    def rows(table, *columns):
        files = pq.read_table(f"espalier/shop/log/{table}", filesystem=s3)
        return sorted(zip(*files.select(columns).to_pydict().values(), strict=True))

    monkeypatch.setattr(draft, "FAN_IN", 3)
    monkeypatch.setattr(draft, "SETTLE_SECONDS", 0)
    with RedisServer(tmp_path / "redis") as redis, asyncio.Runner() as runner:
        one, other = (open_histories("s3://espalier/shop", redis.url, "shop", 1, 600) for _ in range(2))
        for count, histories in enumerate([one, other, one, other], 1):
            events = [Event(user, item, None, item) for user in ("u", "gone") for item in "ABCD"[:count]]
            runner.run(histories.append(events))
            shown = ShownPage(str(count), now_micros(), "v", None, "for_you", ["A"], [], None, None, "m")
            histories.log.append_pages(str(count), [shown])
            histories.archiver.step()
        runner.run(one.merge("u", "v"))
        runner.run(one.erase("gone"))
        with other.log.reading() as db:
            one.archiver.step()
            assert db.execute("SELECT user_id, count(*) FROM events GROUP BY ALL").fetchall() == [("u", 4)]
        assert rows("events", "user_id", "item_id") == [("u", item) for item in "ABCD"]
        assert rows("pages", "user_id", "recommendation_id") == [("u", id) for id in "1234"]
        assert len(s3.find("espalier/shop/log/events")) == 2
        for histories in (one, other):
            runner.run(histories.close())
