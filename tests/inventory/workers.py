"""Workers and builders in the test's own process, over a six-item catalog and untrained models."""

import secrets
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.random_model import random_model
from espalier.catalog.filters.parser import parse
from espalier.engine.recommend import recommend
from espalier.versions.builder import Builder
from espalier.versions.folder import VersionFolder
from espalier.versions.inventory import Inventory
from espalier.versions.settings import BuildPolicy, StoreSettings
from espalier.versions.store import Store
from tests.support.engine import ask

ALL = set("ABCDEF")
CATALOG = pa.table(
    {"id": list("ABCDEF"), "kind": ["shoes"] * 3 + ["bags"] * 3, "price": [1.0, 2, 3, 4, 5, 6]}
)
PATIENCE = 120  # Seconds. Only a test that fails waits this long.
EAGER = BuildPolicy(debounce=0, max_changes=1)  # A version after every change.


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return result


@cache
def model(seed=0, ids="ABCDEF"):
    """Each seed has its own SID map. An item outside `ids` needs a `_sid`."""
    return random_model(pa.chunked_array([list(ids)]), seed=seed)


def hide(id):
    return {"id": id, "available": False}


def new_item(id, **fields):
    return {"id": id, "available": True, "_sid": model().known.sids[0].tolist(), **fields}


class Worker(Inventory):
    """An inventory with a lock for its engine thread."""

    def __init__(self, settings):
        self.engine, self.knocked, self.events = threading.Lock(), threading.Event(), []
        super().__init__(
            settings, self._on_engine, lambda kind, outcome, _: self.events.append((kind, outcome))
        )

    def _on_engine(self, function):
        self.knocked.set()
        with self.engine:
            function()

    @contextmanager
    def held_back(self):
        """The worker reads no more of the feed until the block ends."""
        with self.engine:
            self.knocked.clear()
            self.write([{"id": "F"}])
            assert self.knocked.wait(PATIENCE)
            yield

    def page(self, filter=None, **fields):
        with self.engine:
            tree = filter and parse(filter, {}, self.snapshot.catalog.schema)
            (page,) = recommend(self.snapshot, [ask(k=100, filter=tree, **fields)]).pages
        if isinstance(page, Exception):
            raise page
        return page

    def served(self, filter=None, **fields):
        return {item.id for item in self.page(filter, **fields).items}

    def reach(self, position):
        self.when_applied(position).result(PATIENCE)
        return position

    def change(self, *records):
        return self.reach(self.write(records))

    def catalog(self, version=None):
        rows = pq.read_table(pa.BufferReader(self.export(version))).to_pylist()
        return {row.pop("id"): row for row in rows}

    def reach_version(self, number):
        eventually(lambda: self.snapshot.version >= number)


class Site(ExitStack):
    """One store, and all that runs on it. With no `redis`, the log is embedded."""

    def __init__(self, folder, redis=None):
        super().__init__()
        self.folder, self.redis = folder, redis
        namespace = secrets.token_hex(4)
        self.feed = f"{namespace}:feed"
        url = redis and redis.url
        self.settings = StoreSettings(
            str(folder / "data"), url, namespace, model=self.model_path(), items=self.items_path()
        )
        self.client = redis and self.enter_context(redis.client())

    def model_path(self, *arguments):
        path = self.folder / f"model{arguments}"
        if not path.exists():
            model(*arguments).save(path)
        return path

    def items_path(self, table=CATALOG):
        path = self.folder / f"items-{secrets.token_hex(4)}.parquet"
        pq.write_table(table, path)
        return path

    def add_model(self, *arguments):
        return self.versions().add_model(self.model_path(*arguments))

    def versions(self):
        return VersionFolder(self.settings.data_dir)

    def version_path(self, number):
        (path,) = [path for path in (self.folder / "data/versions").glob(f"{number:010}-*") if path.is_dir()]
        return path

    def unstarted(self, **settings):
        return self.enter_context(closing(Worker(replace(self.settings, **settings))))

    def worker(self, **settings):
        worker = self.unstarted(**settings)
        worker.start()
        return worker

    def store(self, **settings):
        store = Store(replace(self.settings, **settings))
        self.callback(store.feed.close)
        return store

    def builder(self, policy=EAGER):
        """One that builds only when its `step` is called."""
        return Builder(self.store(build=policy), lambda *_: None)

    def xadd(self, **fields):
        return self.client.xadd(self.feed, fields)
