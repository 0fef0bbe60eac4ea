"""The serving benchmark's baseline: the same weights behind FastAPI, with eager torch and a dict trie.

It takes a request at a time, with its beams batched. Each filter's trie is built once and holds only the
items that pass, so a filter costs it nothing. It also has the empty route.

Usage: python -m benchmarks.plain_stack MODEL ITEMS LISTENING_SOCKET
"""

import gc
import socket
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from espalier.api.server import UVICORN
from espalier.catalog.filters.evaluate import evaluate
from espalier.catalog.filters.parser import parse
from espalier.catalog.schema import Schema
from espalier.models.base import Context
from espalier.models.folder import load_model


class Query(BaseModel):
    history: list[str]
    k: int
    beam: int = 32  # It has no proof to go by.
    filter: str


class Item(BaseModel):
    id: str
    score: float


class Page(BaseModel):
    items: list[Item]


class PlainRecommender:
    def __init__(self, model: Path, items: Path) -> None:
        self.model, self.items = load_model(model), pq.read_table(items)
        self.placement = self.model.place(self.items)
        self.ids = self.items["id"].to_pylist()
        self.rows = {id: row for row, id in enumerate(self.ids)}
        self.trie = cache(self._trie)

    def _trie(self, filter: str) -> dict:
        """Nested dicts by code. The last code leads to a list of IDs."""
        passing = evaluate(parse(filter, None, Schema.of(self.items)), self.items)
        root: dict = {}
        for row in np.flatnonzero(passing & self.items["available"].to_numpy()):
            *prefix, last = self.placement.sids[row].tolist()
            node = root
            for code in prefix:
                node = node.setdefault(code, {})
            node.setdefault(last, []).append(self.ids[row])
        return root

    @torch.inference_mode()
    def recommend(self, query: Query) -> Page:
        model, seen = self.model, set(query.history)
        history = np.array([self.rows[id] for id in query.history[-model.window :]], np.int64)
        decoder = model.tensor_decoder(self.placement, [Context(history)])
        nodes, codes, scores = [self.trie(query.filter)], torch.zeros(1, 0, dtype=torch.int64), torch.zeros(1)
        depth = len(model.vocab_sizes)
        for level in range(depth):
            (steps,) = decoder.logits(
                torch.zeros(len(nodes), dtype=torch.int64), codes, range(level, level + 1)
            )
            legal = [beam * steps.shape[1] + code for beam, node in enumerate(nodes) for code in node]
            legal = torch.from_numpy(np.array(legal))
            width = query.beam if level + 1 < depth else query.k + len(seen)
            scores, best = (scores[:, None] + steps).flatten()[legal].topk(min(width, len(legal)))
            beams, chosen = legal[best] // steps.shape[1], legal[best] % steps.shape[1]
            nodes = [nodes[beam][code] for beam, code in zip(beams.tolist(), chosen.tolist(), strict=True)]
            codes = torch.cat([codes[beams], chosen[:, None]], 1)
        found = [
            (id, score)
            for leaf, score in zip(nodes, scores.tolist(), strict=True)
            for id in leaf
            if id not in seen
        ]
        return Page(items=[Item(id=id, score=score) for id, score in found[: query.k]])


def main(model: str, items: str, listener: str) -> None:
    torch.set_num_threads(1)
    app, recommender = FastAPI(), PlainRecommender(Path(model), Path(items))

    @app.get("/empty")
    async def empty() -> None:
        pass

    @app.post("/v1/recommend")
    async def recommend(query: Query) -> Page:  # On one core, a thread pool would only slow it.
        return recommender.recommend(query)

    gc.freeze()  # As the service does.
    uvicorn.Server(uvicorn.Config(app, loop="uvloop", **UVICORN)).run([socket.socket(fileno=int(listener))])


if __name__ == "__main__":
    main(*sys.argv[1:])
