"""Rankings for held-out events, from the same engine that serves requests."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from espalier.arrays import Bools, Ints
from espalier.catalog.table import Catalog
from espalier.engine.index import Index
from espalier.engine.messages import RecommendRequest
from espalier.engine.recommend import recommend
from espalier.engine.request import Request
from espalier.engine.retriever import Runtime
from espalier.engine.snapshot import Snapshot
from espalier.models.base import Model
from espalier.training.events import EventLog

_BATCH = 64


@dataclass(frozen=True)
class Rankings:
    items: Ints  # [events, k]: rows of the catalog, best first, then -1.
    certified: Bools  # [events]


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

    def rank(self, cases: Ints, k: int, *, filter_seen: bool, beam: int | None = None) -> Rankings:
        """The top `k` for the moment before each of the events at `cases`."""
        snapshot = Snapshot(self.catalog, {"tested": self.index}, Runtime(self.device))
        ids = self.events.catalog["id"].to_numpy()
        row_of = {id: row for row, id in enumerate(ids)}

        def request_before(case: int) -> Request:
            # What lies far beyond the model's window only needs excluding, and each item of it only once.
            older, recent = np.split(self.events.history(case), [-2 * self.index.model.window])
            history, exclude = ids[recent].tolist(), ids[np.unique(older)].tolist() if filter_seen else []
            asked = RecommendRequest(history, k=k, exclude=exclude, exclude_history=filter_seen, beam=beam)
            return Request(asked)

        rankings = Rankings(np.full((len(cases), k), -1), np.zeros(len(cases), bool))
        for first in range(0, len(cases), _BATCH):
            requests = [request_before(case) for case in cases[first : first + _BATCH]]
            for at, page in enumerate(recommend(snapshot, requests).pages, first):
                if isinstance(page, Exception):
                    raise page
                rankings.items[at, : len(page.items)] = [row_of[item.id] for item in page.items]
                rankings.certified[at] = page.certified
        return rankings
