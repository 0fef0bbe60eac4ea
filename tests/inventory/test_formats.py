"""A store in each format. tests/fixtures/README.md says what they hold."""

import asyncio
import shutil
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from espalier import RecommendRequest
from espalier.events.messages import Event
from espalier.events.stores import open_histories
from espalier.events.trend_stores import SqliteTrends
from espalier.versions.folder import VersionFolder
from espalier.versions.seen import Seen, seen_items
from espalier.versions.settings import BuildPolicy, StoreSettings
from tests.inventory.workers import Worker
from tests.support.server import Server

HISTORY = ["item-3", "built-in"]
BEST = {"item-9": -1.474, "item-11": -2.229, "item-0": -2.538, "item-10": -2.619, "item-8": -4.058}
BEST_2 = {"item-7": -1.585, "item-0": -2.65, "item-17": -4.341}


@pytest.fixture
def store(tmp_path):
    return str(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "store"))


@pytest.fixture
def store_2(tmp_path):
    return str(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2", tmp_path / "store"))


def test_a_format_1_store_gives_the_answers_that_it_gave_and_can_be_built_on(store):
    with closing(Worker(StoreSettings(store, build=BuildPolicy(debounce=600, max_delay=600)))) as worker:
        worker.start()
        status = worker.status()
        assert (status.version, status.indexed, status.newcomers, status.feed_gap) == (2, 25, 1, False)
        best = worker.page(history=HISTORY).items[:5]
        assert {item.id: item.score for item in best} == pytest.approx(BEST, abs=2e-3)
        assert worker.served() == {f"item-{n}" for n in (0, 3, *range(5, 24))} | {"built-in", "pending"}
        assert worker.served("size = 'XL'") == {"item-5"}

        worker.change({"id": "item-3", "price": 1, "_as_of": "2020-01-01"})  # The version holds its clock.
        assert worker.catalog()["item-3"] == {
            "available": True,
            "title": "Bribri compact black boots",
            "price": 9.5,
            "on_sale": False,
            "added": datetime(2025, 5, 16, tzinfo=UTC),
            "regions": ["FR", "GB", "US"],
            "size": None,
        }
        assert worker.activate(2).number == 3 and "pending" in worker.served()


def test_a_format_1_history_is_read_and_knows_its_event_ids(store, monkeypatch):
    monkeypatch.setattr("espalier.events.reader.STALL_SECONDS", 60)

    async def read():
        histories = open_histories(store, None, "espalier", 200, 1e10)
        await histories.append([Event("u1", "a repeat", None, "e1")])
        found = await histories.read("u1")
        await histories.close()
        return found

    assert asyncio.run(read()).items == HISTORY


def test_a_format_2_store_gives_the_answers_that_it_gave_and_can_be_built_on(store_2):
    with closing(Worker(StoreSettings(store_2, build=BuildPolicy(debounce=600, max_delay=600)))) as worker:
        worker.start()
        status = worker.status()
        assert (status.version, status.feed_gap) == (2, False)
        best = worker.page(history=["item-3", "item-6"]).items[:3]
        assert {item.id: item.score for item in best} == pytest.approx(BEST_2, abs=2e-3)
        served = {f"item-{n}" for n in (0, 3, *range(6, 24))}
        assert worker.served() == served
        assert [worker.served(f"size = '{size}'") for size in ("S", "L", "XL")] == [
            set(),
            {"item-0"},
            {"item-0"},
        ]
        assert worker.catalog().keys().isdisjoint({"item-2", "item-5"})

        worker.change({"id": "item-3", "price": 1, "_as_of": "2020-01-01"})  # The version holds its clock.
        assert worker.catalog()["item-3"] == {
            "available": True,
            "title": "Boots 3",
            "price": 9.5,
            "on_sale": False,
            "added": datetime(2025, 5, 4, tzinfo=UTC),
            "regions": ["FR", "US"],
            "size": None,
            "stock": 5,
            "_parent": None,
        }
        worker.change({"id": "item-6", "stock": 0})
        assert worker.activate(2).number == 3 and worker.served() == served - {"item-6"}

    seen = Seen.read(folder := VersionFolder(store_2))
    assert seen.model.digests == [status.model] and len(seen.items.digests) == 1
    assert len(seen_items(folder)) == 26


def test_a_format_2_store_knows_its_histories_and_its_erasure(store_2, monkeypatch):
    monkeypatch.setattr("espalier.events.reader.STALL_SECONDS", 60)

    async def read():
        histories = open_histories(store_2, None, "espalier", 200, 1e10)
        erased = [Event("u2", "item-4", None, "e2"), Event("u2", "item-7", datetime(2020, 1, 1, tzinfo=UTC))]
        await histories.append([Event("u1", "a repeat", None, "e1"), *erased])
        found = await histories.read("u1"), await histories.read("u2")
        await histories.close()
        return found

    assert [list(timeline.items) for timeline in asyncio.run(read())] == [["item-3", "item-6"], []]


def test_a_format_3_store_has_its_experiment_its_words_and_its_trends(tmp_path):
    store = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-3", tmp_path / "store")
    with closing(Worker(StoreSettings(str(store)))) as worker:
        worker.start()
        (experiment,) = worker.experiments()
        assert (experiment.name, [arm.name for arm in experiment.arms]) == ("sale", ["control", "boosted"])
        assert experiment.arms[1].boosts[0].filter == "price < 10"
        assert worker.snapshot.catalog.word_index("title")
        assert "item-7" in worker.served(query=worker.catalog()["item-7"]["title"]) != worker.served()
    with closing(SqliteTrends(store / "trends.sqlite", 366 * 86_400)) as trends:
        assert trends.top() == (["item-7"], [56.0])


def test_experiments_keep_their_results_their_users_arms_and_their_arms_models(tmp_path):
    store = shutil.copytree(Path(__file__).parents[1] / "fixtures/experiments-1", tmp_path / "store")
    asked = [RecommendRequest(user_id=f"n{n}", history=["item-3"], placement="home") for n in range(6)]
    with Server(tmp_path / "server", "--data-dir", store) as server, server.client() as client:
        stopped, pages = client.experiment("sale"), client.recommend_batch(asked)
    counts = [(arm.name, arm.users, arm.clicks, arm.purchases, arm.value) for arm in stopped.arms]
    assert counts == [("control", 0, 0, 0, 0), ("boosted", 6, 6, 6, 75)] and len(stopped.looks) == 7
    assert [page.arm for page in pages] == ["live", "older", "older", "older", "live", "older"]
    best = {page.items[0].id: page.items[0].score for page in pages}
    assert best == pytest.approx({"item-22": -2.648, "item-0": -1.121}, abs=2e-3)
