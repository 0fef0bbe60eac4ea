"""The shelves `together`, `similar` and `again` on public data sets, beside what a shop could do without."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import harness
from benchmarks.quality_protocols import files_in, some_users
from benchmarks.shelves_baselines import Carts, ItemToItem, own_purchases
from espalier.arrays import Floats, Ints
from espalier.catalog.values import SECOND
from espalier.cli.train import read_log
from espalier.engine.messages import PastEvent, RecommendRequest
from espalier.engine.recommend import recommend
from espalier.engine.request import Request
from espalier.engine.snapshot import Snapshot
from espalier.files import FileOptions
from espalier.models.builtin.model import BuiltinModel
from espalier.models.folder import load_model
from espalier.training import metrics
from espalier.training.evaluation import Trial
from espalier.training.events import EventLog, Split
from espalier.training.fit import train
from espalier.training.ranking import Ranker
from espalier.training.settings import Settings

K = 10
_QUICK_EVENTS = 4000
_BATCH = 64
_ANCHORS = 2000
_TIMED = 200  # Requests of each kind.
_GIVEAWAYS = {"category", "department"}


@dataclass(frozen=True)
class Shop:
    """A data set, and a model that has learned from its training events alone."""

    trial: Trial
    model: BuiltinModel

    @classmethod
    def of(cls, files: tuple[Path, Path | None], settings: Settings, kept: Path | None, quick: bool) -> Self:
        log, catalog = read_log(*files, FileOptions())
        assert catalog is not None and settings.split is not None
        if quick:
            events = EventLog.of(log, catalog)
            log = log.take(np.sort(events.rows[some_users(events, _QUICK_EVENTS)]))
            catalog = catalog.filter(pc.is_in(catalog["id"], log["item"].unique()))
        trial = Trial.of(EventLog.of(log, catalog), settings.split, cold=0.0, most=len(log))
        harness.progress(f"reading {kept}" if kept else f"training on {files[0]}")
        model = load_model(kept) if kept else train(log, catalog, settings)
        if not (isinstance(model, BuiltinModel) and trial.is_new_to(model)):
            raise SystemExit(f"{kept} was not trained on this set with --split {settings.split}")
        return cls(trial, model)

    @cached_property
    def ids(self) -> np.ndarray:
        return np.asarray(self.trial.events.catalog["id"].to_numpy())

    @cached_property
    def snapshot(self) -> Snapshot:
        ranker = Ranker.of(self.model, self.trial.events, self.trial.eligible, "cpu")
        snapshot = Snapshot(ranker.catalog, {"tested": ranker.index})
        snapshot.warm_up()
        return snapshot

    def pages(self, asked: Sequence[RecommendRequest]) -> Ints:
        """[requests, K]: rows of the catalog, then -1."""
        ranked = np.full((len(asked), K), -1)
        for first in range(0, len(asked), _BATCH):
            requests = list(map(Request, asked[first : first + _BATCH]))
            for at, page in enumerate(recommend(self.snapshot, requests).pages, first):
                if isinstance(page, Exception):
                    raise page
                ranked[at, : len(page.items)] = self.snapshot.catalog.rows([item.id for item in page.items])
        return ranked

    def times(self, kinds: dict[str, Sequence[RecommendRequest]]) -> dict[str, float]:
        """The median of each kind, one request at a time."""
        turns = {f"{name}_ms": iter(asked) for name, asked in kinds.items()}
        calls = {
            name: lambda turn=turn: recommend(self.snapshot, [Request(next(turn))])
            for name, turn in turns.items()
        }
        return harness.median_ms(calls, min(_TIMED, *map(len, kinds.values())))


def together(options: argparse.Namespace) -> dict[str, Any]:
    files = options.data / "online-retail" / "transactions.parquet", None
    shop = Shop.of(files, Settings(Split.TIME, epochs=options.epochs), options.retail, options.quick)
    trial, events = shop.trial, shop.trial.events
    is_test = events.order > events.order[trial.validation.positions].max()
    validation = Carts.of(events, (events.order > trial.training.order.max()) & ~is_test)
    carts = validation if options.validation else Carts.of(events, is_test)
    anchors = [shop.ids[rows].tolist() for rows in carts.anchors]
    asked = {
        "shelf": [RecommendRequest(shelf="together", anchors=each) for each in anchors],
        "history": [RecommendRequest(history=each) for each in anchors],
    }
    hits = {name: carts.hits(shop.pages(requests)) for name, requests in asked.items()}
    chosen = {}
    for name, sharpened in (("item_to_item", False), ("sharpened_item_to_item", True)):
        harness.progress(f"tuning {name}")
        rival = ItemToItem(trial.training)
        chosen[name] = rival.tuned(validation, sharpened)
        hits[name] = carts.hits(rival.rank(chosen[name], carts, K))
    figures = _means("recall@10", hits) | {f"{name}_settings": str(each) for name, each in chosen.items()}
    return {"orders": len(hits["shelf"])} | figures | shop.times(asked)


def similar(options: argparse.Namespace) -> dict[str, Any]:
    settings = Settings(Split.LAST, epochs=options.epochs, text_columns=("title", "brand"))
    shop = Shop.of(files_in(options.data / "beauty"), settings, options.beauty, options.quick)
    if _GIVEAWAYS & set(shop.model.content.source.text_columns):
        raise SystemExit(f"{options.beauty} has read the category; train it with --text-columns title,brand")
    names = shop.trial.events.catalog["category"].cast(pa.string()).combine_chunks()
    categories = np.append(names.dictionary_encode().indices.fill_null(-1), -1)
    anchors = np.random.default_rng(0).permutation(np.flatnonzero(categories >= 0))[:_ANCHORS]
    asked = {
        "shelf": [RecommendRequest(shelf="similar", anchors=[id]) for id in shop.ids[anchors]],
        "history": [RecommendRequest(history=[id]) for id in shop.ids[anchors]],
    }
    shares = {
        name: (categories[shop.pages(requests)] == categories[anchors, None]).mean(1)
        for name, requests in asked.items()
    }
    return {"anchors": len(anchors)} | _means("same_category", shares) | shop.times(asked)


def again(options: argparse.Namespace) -> dict[str, Any]:
    settings = Settings(Split.BASKET, epochs=options.epochs)
    shop = Shop.of(files_in(options.data / "grocery"), settings, options.grocery, options.quick)
    events = shop.trial.events
    cases = shop.trial.validation if options.validation else shop.trial.test
    seconds = (events.order / SECOND).tolist()
    lines = list(map(PastEvent, shop.ids[events.items], [None] * len(events), seconds))
    histories = [(lines[events.firsts[cut] : cut], seconds[cut]) for cut in cases.cuts]
    asked = {
        "shelf": [RecommendRequest(shelf="again", events=past, at=at) for past, at in histories],
        "history": [RecommendRequest(exclude_history=False, events=past, at=at) for past, at in histories],
    }
    ranked = {name: shop.pages(requests) for name, requests in asked.items()}
    ranked |= own_purchases(events, cases.cuts, K)
    recalls = {name: metrics.recall(each, cases, K) for name, each in ranked.items()}
    return {"orders": len(cases)} | _means("recall@10", recalls) | shop.times(asked)


def _means(metric: str, values: dict[str, Floats]) -> dict[str, float]:
    """Each contender's mean, and the 95% margin of the shelf's lead over it."""
    figures = {f"{name}_{metric}": float(each.mean()) for name, each in values.items()}
    for name in [*values][1:]:
        leads = values["shelf"] - values[name]
        figures[f"margin_of_lead_over_{name}"] = float(1.96 * leads.std() / np.sqrt(len(leads)))
    return figures


def _ratios(sections: dict[str, dict[str, Any]]) -> dict[str, float]:
    ratios = {}
    for shelf, figures in sections.items():
        metric = "_same_category" if shelf == "similar" else "_recall@10"
        for key, value in figures.items():
            if key.endswith(metric) and not key.startswith("shelf") and value:
                ratios[f"{shelf}_over_{key.removesuffix(metric)}"] = figures["shelf" + metric] / value
        ratios[f"{shelf}_time_over_history"] = figures["shelf_ms"] / figures["history_ms"]
    return ratios


def main() -> None:
    shelves = {shelf.__name__: shelf for shelf in (together, similar, again)}
    flags = harness.parser(__doc__)
    flags.add_argument("--only", choices=shelves)
    flags.add_argument("--validation", action="store_true", help="measure without the test orders")
    flags.add_argument("--epochs", type=int)
    for name, how in {
        "retail": "--split time",
        "beauty": "--holdout --text-columns title,brand",
        "grocery": "--split basket",
    }.items():
        flags.add_argument(f"--{name}", type=Path, metavar="MODEL", help=f"use this one, trained with {how}")
    options = flags.parse_args()
    if options.quick and (options.retail or options.beauty or options.grocery):
        flags.error("--quick trains its own small models")
    options.epochs = options.epochs or (1 if options.quick else None)
    sections = {name: shelf(options) for name, shelf in shelves.items() if options.only in (None, name)}
    harness.report(sections, _ratios(sections), options.json)


if __name__ == "__main__":
    main()
