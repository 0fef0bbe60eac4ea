"""A training run, from events and items to the best model that it finds."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from espalier.arrays import Floats, Ints
from espalier.models.builtin.content import Content, Source
from espalier.models.builtin.items import KnownItems
from espalier.models.builtin.model import BuiltinModel
from espalier.models.builtin.network import Network, Shape
from espalier.training.events import Events, Split, divide
from espalier.training.features import describe_content, describe_for_sids
from espalier.training.learner import DROPOUT, X, Learner, batches
from espalier.training.sids import group_codes_of, make_sids


@dataclass(frozen=True)
class Settings:
    split: Split | None = None
    epochs: int | None = None
    seed: int = 0
    device: str = "cpu"


def prepare(training: Events, settings: Settings):
    catalog = training.catalog
    source = Source(
        [
            f.name
            for f in catalog.schema
            if f.name != "id" and (pa.types.is_string(f.type) or pa.types.is_list(f.type))
        ]
    )
    content = Content.fit(catalog, source)
    described = describe_content(content, catalog, settings.seed)
    sids = make_sids(describe_for_sids(described, training, settings.seed), settings.seed)
    order = np.lexsort(sids.T[::-1])
    training, sids, described = training.with_items(order), sids[order], described[order]
    content = content.take(order)
    rng = np.random.default_rng(settings.seed)
    known = KnownItems(
        training.catalog["id"].combine_chunks().cast(pa.large_string()),
        sids,
        X("INIT", 0.02) * rng.standard_normal((len(sids), int(X("W", 64))), np.float32),
        np.zeros(len(sids), np.float32),
        *content.lookalikes(int(X("K", 16))),
    )
    return training, content, described, known


def train(events: pa.Table, items: pa.Table | None = None, settings: Settings = Settings()) -> BuiltinModel:
    everything = Events.of(events, items)
    training, content, described, known = prepare(
        everything.only(divide(everything, settings.split).training), settings
    )
    torch.manual_seed(settings.seed)
    rng = np.random.default_rng(settings.seed)
    network = Network(Shape(group_codes_of(known.sids), 30), DROPOUT)
    learner = Learner(
        network, known, described, np.bincount(training.items, minlength=len(known.sids)), "cpu"
    )
    epochs, done = settings.epochs or 10, 0
    for _ in range(epochs):
        for batch in batches(training, 30, int(np.clip(len(training) // 64, 64, 1024)), rng):
            learner.step(batch, done / (epochs * len(training)))
            done += (batch >= 0).sum()
    return BuiltinModel(*learner.export(), content, hashlib.sha256(known.sids.tobytes()).hexdigest(), {})
