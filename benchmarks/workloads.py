"""A model, a catalog and histories, for the benchmarks that send whole requests."""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks import harness
from benchmarks.random_model import random_model
from espalier.catalog.filters.parser import parse
from espalier.catalog.filters.tree import Filter
from espalier.catalog.table import Catalog
from espalier.engine.messages import RecommendRequest
from espalier.engine.request import Request
from espalier.engine.snapshot import Snapshot
from espalier.files import read_events
from espalier.models.base import Model
from espalier.models.folder import load_model
from espalier.training.synthetic import make_shop

BEAUTY_ITEMS = 12_101


@dataclass
class Workload:
    model: Model
    items: pa.Table
    histories: list[list[str]]

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot.of(self.model, Catalog.from_arrow(self.items))
        snapshot.warm_up()
        return snapshot

    def with_lots(self) -> "Workload":
        """Every item available, and with a random `lot` below 1, which `passing` filters on."""
        lots = np.random.default_rng(1).permutation(len(self.items)) / len(self.items)
        return Workload(self.model, pa.table({"id": self.items["id"], "lot": lots}), self.histories)


def request(history: list[str], k: int, filter: Filter, beam: int | None = None) -> Request:
    return Request(RecommendRequest(history, k=k, beam=beam), filter)


def passing(share: float, snapshot: Snapshot) -> Filter:
    return parse("lot < :share", {"share": share}, snapshot.catalog.schema)


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = harness.parser(description)
    flags.add_argument(
        "--model", type=Path, help="a model trained on Beauty; without one, random weights of its shape"
    )
    return flags


def beauty(model: Path | None, data: Path) -> Workload:
    """Each user's events but the last, in random order of users. The attributes are made up."""
    if model is None:
        return made_up(BEAUTY_ITEMS)
    events = read_events(data / "beauty" / "events.csv")
    items = make_shop(BEAUTY_ITEMS, users=1).items.set_column(0, "id", events["item"].unique())
    by_user = events.group_by("user", use_threads=False).aggregate([("item", "list")])["item_list"]
    shuffled = by_user.take(np.random.default_rng(0).permutation(len(by_user)))
    return Workload(load_model(model), items, [history[:-1] for history in shuffled.to_pylist()])


def made_up(size: int, attributes: Sequence[str] | None = None) -> Workload:
    """Random weights, and random histories as long as Beauty's, which average eight items."""
    items = make_shop(size, users=1).items
    if attributes is not None:
        items = items.select(["id", *attributes])
    rng = np.random.default_rng(0)
    lengths = 3 + rng.geometric(0.2, 20_000)
    drawn = iter(items["id"].take(rng.integers(0, size, lengths.sum())).to_pylist())
    return Workload(random_model(items["id"]), items, [list(itertools.islice(drawn, n)) for n in lengths])
