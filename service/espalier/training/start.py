"""The model that training starts from: its items' content and SIDs, and a new or inherited network."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Floats, Ints
from espalier.catalog.files import SidMap
from espalier.catalog.schema import Kind, Schema
from espalier.errors import InvalidInput
from espalier.models.builtin.content import Content, Source, embedding_width
from espalier.models.builtin.items import LOOKALIKES, KnownItems
from espalier.models.builtin.model import BuiltinModel
from espalier.models.builtin.network import Network, Shape
from espalier.training.events import Events
from espalier.training.features import describe_content, describe_for_sids
from espalier.training.settings import Settings, plan_window
from espalier.training.sids import complete_sids, group_codes_of, make_sids

_FIRST_SPREAD = 0.02


@dataclass(frozen=True)
class Start:
    model: BuiltinModel
    events: Events  # Over a catalog whose rows are the model's known items.
    features: Floats  # float32 [items, width]: their content.


def begin(events: Events, settings: Settings, origin: SidMap | BuiltinModel | None) -> Start:
    """Items keep the SIDs of `origin`, and if that is a model, all that it has learned."""
    catalog = events.catalog
    ids = catalog["id"].combine_chunks().cast(pa.large_string())
    if isinstance(origin, BuiltinModel) and catalog.column_names == ["id"]:
        content = origin.content.take(_rows(ids, origin.known.ids))
    else:
        content = Content.fit(catalog, _source(catalog, settings))
    features = describe_content(content, catalog, settings.seed)
    sids = _sids(ids, describe_for_sids(features, events, settings.seed), origin, settings.seed)
    order = np.lexsort(sids.T[::-1])
    ids, sids, content, features = ids.take(order), sids[order], content.take(order), features[order]

    network = Network(
        origin.network.shape
        if isinstance(origin, BuiltinModel)
        else Shape(group_codes_of(sids), plan_window(events))
    )
    vectors = np.random.default_rng(settings.seed).standard_normal(
        (len(ids), network.shape.width), np.float32
    )
    vectors *= _FIRST_SPREAD
    known = KnownItems(ids, sids, vectors, np.zeros(len(ids), np.float32), *content.lookalikes(LOOKALIKES))
    sid_map = hashlib.sha256(sids.tobytes() + "\n".join(ids.to_pylist()).encode()).hexdigest()
    if isinstance(origin, BuiltinModel):
        sid_map = origin.sid_map
        network.load_state_dict(origin.network.state_dict())
        _inherit_vectors(known, origin.known)
    return Start(BuiltinModel(network, known, content, sid_map, {}), events.with_items(order), features)


def _source(catalog: pa.Table, settings: Settings) -> Source:
    schema, embedding = Schema.of(catalog), settings.embedding_column
    textual = [name for name, kind in schema.items() if kind in (Kind.TEXT, Kind.LIST)]
    for name in [*(settings.text_columns or ()), *([embedding] if embedding else [])]:
        if name not in textual:
            raise InvalidInput(f"the content column {name} must be text or a list, not {schema.kind(name)}")
    chosen = textual if settings.text_columns is None else settings.text_columns
    text_columns = [name for name in chosen if name != embedding]
    return Source(text_columns, embedding, embedding_width(catalog, embedding) if embedding else 0)


def _sids(ids: pa.Array, features: Floats, origin: SidMap | BuiltinModel | None, seed: int) -> Ints:
    if origin is None:
        return make_sids(features, seed)
    if isinstance(origin, BuiltinModel):
        listed, codes = origin.known.ids, origin.known.sids
    else:
        listed, codes = pa.array(origin.ids, pa.large_string()), origin.codes
    rows = _rows(ids, listed)
    return complete_sids(np.where(rows[:, None] < 0, -1, codes[rows]), features)


def _rows(ids: pa.Array, listed: pa.Array) -> Ints:
    """Where each of `ids` is listed, or -1."""
    return np.asarray(pc.index_in(ids, listed).fill_null(-1))


def _inherit_vectors(known: KnownItems, earlier: KnownItems) -> None:
    """An item starts as it was, and a new one as the most similar item that is not new."""
    rows = _rows(known.ids, earlier.ids)
    choices = np.column_stack([rows, np.where(known.similarity > 0, rows[known.lookalikes], -1)])
    rows = choices[np.arange(len(rows)), (choices >= 0).argmax(1)]
    found = rows >= 0
    known.vectors[found], known.biases[found] = earlier.vectors[rows[found]], earlier.biases[rows[found]]
