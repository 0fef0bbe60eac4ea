"""A store, and a trainer in the test's own process whose log is a table."""

import threading
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from unittest import mock

import duckdb
import numpy as np
import pyarrow as pa
from prometheus_client import CollectorRegistry

from espalier.trainer.records import Records
from espalier.trainer.schedule import Trainer
from espalier.trainer.settings import TrainerSettings
from espalier.training import fit
from espalier.training.settings import Settings
from espalier.training.synthetic import make_shop
from tests.inventory.workers import Site

ITEMS = make_shop(items=120, users=1).items
NOW = datetime.now(UTC)
END = datetime(
    2025, 6, 1, tzinfo=UTC
)  # Of the events. It is fixed, since times seed the choice of validation.
OLD_TASTE, NEW_TASTE = range(20), range(60, 80)


def events(taste, count, days_ago, user="u"):
    """`count` events within an hour. Each user takes five of the items whose numbers are in `taste`."""
    rng, start = np.random.default_rng(days_ago), END - timedelta(days=days_ago)
    numbers = np.concatenate([rng.choice(taste, 5, replace=False) for _ in range(count // 5)])
    return pa.table(
        {
            "user": [f"{user}{days_ago}-{row // 5}" for row in range(count)],
            "item": [f"item-{number}" for number in numbers],
            "time": [start + timedelta(hours=row / count) for row in range(count)],
        }
    )


FILE = events(OLD_TASTE, 1000, days_ago=30)


@cache
def first_model():
    with mock.patch.object(fit, "plan_batch", lambda *_: 128):
        return fit.train(FILE, ITEMS, Settings(epochs=3))


class TableLog:
    """Has the `events` view of a real log. `on_reading` gets the number of each reading, from 1."""

    def __init__(self):
        self.table, self.received, self.readings = FILE[:0], NOW, 0
        self.on_reading = lambda _: None

    def add(self, *tables):
        self.table = pa.concat_tables([self.table, *tables])

    @contextmanager
    def reading(self):
        self.readings += 1
        self.on_reading(self.readings)
        with closing(duckdb.connect()) as db:
            db.register("given", self.table)
            db.execute(
                f"""CREATE VIEW events AS SELECT "user" AS user_id, item AS item_id, NULL::VARCHAR AS type,
                make_timestamp(epoch_us(time)) AS time, TIMESTAMP '{self.received:%F %T}' AS received
                FROM given"""
            )
            yield db


class Shop(Site):
    def open(self, model=None, items=ITEMS):
        """Seed the store, by default with a model of `FILE`."""
        (model or first_model()).save(path := self.folder / "first")
        self.operator = self.worker(model=path, items=self.items_path(items))
        self.log, self.stop, self.first = TableLog(), threading.Event(), self.live()
        return self

    def trainer(self, on_training=lambda _: None, **settings):
        self.registry = CollectorRegistry()
        return Trainer(
            self.store(), self.log, TrainerSettings(**settings), self.registry, self.stop, on_training
        )

    def live(self):
        return self.versions().history()[-1].model

    def live_model(self):
        return self.store().model(self.live())

    def records(self):
        return Records.read(self.versions())

    def stored_models(self):
        return {path.name for path in (self.folder / "data/models").iterdir()}

    def liked(self):
        """How many of the ten items that are served after a few of the new taste are of that taste too."""
        self.operator.reach_version(self.versions().history()[-1].number)
        page = self.operator.page(history=["item-60", "item-67", "item-74"])
        return sum(int(item.id.removeprefix("item-")) in NEW_TASTE for item in page.items[:10])
