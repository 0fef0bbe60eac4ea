"""The model that training starts from: its items' content and SIDs, and a new or inherited network."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from espalier.arrays import Floats, Ints
from espalier.catalog.schema import Kind, Schema
from espalier.errors import InvalidInput
from espalier.files import SidMap
from espalier.models.builtin.content import Content, ContentColumns, embedding_width
from espalier.models.builtin.inputs import HABITS
from espalier.models.builtin.items import LOOKALIKES, KnownItems
from espalier.models.builtin.model import BuiltinModel
from espalier.models.builtin.network import Network
from espalier.training.events import EventLog
from espalier.training.features import describe_content, describe_for_sids
from espalier.training.inheritance import columns_of, inherit_content, inherit_vectors, rows_in
from espalier.training.plan import plan_shape
from espalier.training.settings import Settings
from espalier.training.sids import complete_sids, group_codes_of, make_sids

_FIRST_SPREAD = 0.02


@dataclass(frozen=True)
class Start:
    model: BuiltinModel
    events: EventLog  # Over a catalog whose rows are the model's known items.
    features: Floats  # float32 [items, width]: their content.


def begin(
    events: EventLog, settings: Settings, origin: SidMap | BuiltinModel | None, described: BuiltinModel | None
) -> Start:
    """Items keep the SIDs of `origin`, and if that is a model, all that it has learned.

    `described` has the content of the items that the catalog does not describe.
    """
    catalog = events.catalog
    ids = catalog["id"].combine_chunks().cast(pa.large_string())
    content = content_of_catalog(catalog, settings, described)
    features = describe_content(content, catalog, settings.seed)
    sids = _sids(ids, describe_for_sids(features, events, settings.seed), origin, settings.seed)
    order = np.lexsort(sids.T[::-1])
    ids, sids, content, features = ids.take(order), sids[order], content.take(order), features[order]

    if isinstance(origin, BuiltinModel):
        network = origin.network.reshaped(plan_shape(events, (), origin.network.shape))
    else:
        network = Network(plan_shape(events, group_codes_of(sids), None))
    vectors = np.random.default_rng(settings.seed).standard_normal(
        (len(ids), network.shape.width), np.float32
    )
    vectors *= _FIRST_SPREAD
    biases = np.zeros(len(ids), np.float32)
    habits = np.zeros((len(ids) * network.shape.repeats, HABITS), np.float32)
    known = KnownItems(ids, sids, vectors, biases, *content.lookalikes(LOOKALIKES), habits)
    sid_map = hashlib.sha256(sids.tobytes() + "\n".join(ids.to_pylist()).encode()).hexdigest()
    if isinstance(origin, BuiltinModel):
        sid_map = origin.sid_map
        inherit_vectors(known, origin.known)
    return Start(BuiltinModel(network, known, content, sid_map, {}), events.with_items(order), features)


def content_of_catalog(catalog: pa.Table, settings: Settings, described: BuiltinModel | None) -> Content:
    if described is None:
        return Content.fit(catalog, _source(catalog, settings, ContentColumns()))
    ids = catalog["id"].combine_chunks().cast(pa.large_string())
    return inherit_content(catalog, ids, _source(catalog, settings, described.content.source), described)


def _source(catalog: pa.Table, settings: Settings, earlier: ContentColumns) -> ContentColumns:
    """A column of the `earlier` source stays content though this catalog lacks it, or leaves it blank."""
    schema, embedding = Schema.of(catalog), settings.embedding_column
    textual = [name for name, kind in schema.items() if kind in (Kind.TEXT, Kind.LIST)]
    textual += [name for name in columns_of(earlier) if name not in schema]
    for name in [*(settings.text_columns or ()), *([embedding] if embedding else [])]:
        if name not in textual:
            raise InvalidInput(f"the content column {name} must be text or a list, not {schema.kind(name)}")
    chosen = textual if settings.text_columns is None else settings.text_columns
    text_columns = [name for name in chosen if name != embedding]
    if not embedding:
        return ContentColumns(text_columns)
    is_given = embedding in schema and catalog[embedding].null_count < len(catalog)
    if embedding == earlier.embedding_column and not is_given:
        return ContentColumns(text_columns, embedding, earlier.embedding_width)
    return ContentColumns(text_columns, embedding, embedding_width(catalog, embedding))


def _sids(ids: pa.Array, features: Floats, origin: SidMap | BuiltinModel | None, seed: int) -> Ints:
    if origin is None:
        return make_sids(features, seed)
    if isinstance(origin, BuiltinModel):
        listed, codes = origin.known.ids, origin.known.sids
    else:
        listed, codes = pa.array(origin.ids, pa.large_string()), origin.codes
    rows = rows_in(ids, listed)
    return complete_sids(np.where(rows[:, None] < 0, -1, codes[rows]), features)
