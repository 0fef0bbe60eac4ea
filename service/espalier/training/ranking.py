"""Rankings for held-out events, from the same engine that serves requests."""

from dataclasses import dataclass, replace
from itertools import repeat
from typing import Self

import numpy as np
import pyarrow as pa

from espalier.arrays import Bools, Floats, Ints
from espalier.catalog.table import Catalog
from espalier.catalog.values import SECOND
from espalier.engine.index import Index
from espalier.engine.messages import PastEvent, RecommendRequest
from espalier.engine.recommend import recommend
from espalier.engine.request import Request
from espalier.engine.retriever import Runtime
from espalier.engine.snapshot import Snapshot
from espalier.models.base import Model
from espalier.training.cases import Cases
from espalier.training.events import EventLog

_BATCH = 64
_LATEST_SECONDS = 4e9  # A file may have any date, but a request refuses a number that may be milliseconds.


@dataclass(frozen=True)
class Rankings:
    items: Ints  # [cases, k]: rows of the catalog, best first, then -1.
    certified: Bools  # [cases]


@dataclass(frozen=True)
class Ranker:
    catalog: Catalog
    index: Index
    events: EventLog
    device: str

    @classmethod
    def of(cls, model: Model, events: EventLog, eligible: Bools, device: str) -> Self:
        """Rank the `eligible` rows of the events' catalog, whether or not they are in stock today."""
        listed = Catalog.from_arrow(pa.table({"id": events.catalog["id"], "available": eligible}))
        return cls(listed, Index.build(model, listed, model.place(events.catalog)), events, device)

    def with_model(self, model: Model) -> Self:
        """For another model that places items as this one does."""
        return replace(self, index=replace(self.index, model=model))

    def rank(
        self, cases: Cases, k: int, *, filter_seen: bool, goal: str | None = None, beam: int | None = None
    ) -> Rankings:
        """The top `k` for the moment before each case's cut."""
        snapshot = Snapshot(self.catalog, {"tested": self.index}, Runtime(self.device))
        events, ids = self.events, self.events.catalog["id"].to_numpy()
        row_of = {id: row for row, id in enumerate(ids)}
        seconds, starts = _seconds(events), self._window_starts(cases.cuts)
        plain = seconds is None and len(events.type_names) == 1
        type_names = np.array([name or None for name in events.type_names], object)

        def request(start: int, cut: int) -> Request:
            # What lies beyond the model's window only needs excluding, and each item of it only once.
            older = ids[np.unique(events.items[events.firsts[cut] : start])].tolist() if filter_seen else []
            asked = RecommendRequest(k=k, exclude=older, exclude_history=filter_seen, goal=goal, beam=beam)
            recent = ids[events.items[start:cut]].tolist()
            if plain:
                asked.history = recent
            else:
                types = type_names[events.types[start:cut]]
                times = repeat(None) if seconds is None else seconds[start:cut].tolist()
                asked.events = list(map(PastEvent, recent, types, times))
                asked.at = None if seconds is None else float(seconds[cut])
            return Request(asked)

        rankings = Rankings(np.full((len(cases), k), -1), np.zeros(len(cases), bool))
        for first in range(0, len(cases), _BATCH):
            batch = slice(first, first + _BATCH)
            requests = list(map(request, starts[batch], cases.cuts[batch]))
            for at, page in enumerate(recommend(snapshot, requests).pages, first):
                if isinstance(page, Exception):
                    raise page
                rankings.items[at, : len(page.items)] = [row_of[item.id] for item in page.items]
                rankings.certified[at] = page.certified
        return rankings

    def _window_starts(self, cuts: Ints) -> Ints:
        """Where the model starts to read: a window of placed events back, at the start of an order."""
        events = self.events
        placed = np.append(0, np.flatnonzero(self.index.placement.placed[events.items]))
        oldest = placed[np.maximum(np.searchsorted(placed[1:], cuts) + 1 - self.index.model.window, 0)]
        return np.asarray(np.maximum(events.orders[oldest], events.firsts[cuts]))


def _seconds(events: EventLog) -> Floats | None:
    """Each event's time in a request. A log with no clock needs some only to mark its orders."""
    if events.times is not None:
        return (events.times / SECOND).clip(0, _LATEST_SECONDS)
    return 1.0 + (events.orders - events.firsts) if events.has_baskets() else None
