"""Items that a worker places by itself, until the next version does.

They get their SIDs as any new item does. A history item points to them with what its other new lookalikes
have left of its allowance, so they too never change the score of a known item.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from espalier.arrays import Floats, Ints, frozen
from espalier.jit import brief_kernel
from espalier.models.base import Context, Newcomers, Placement, Placer, Related
from espalier.models.builtin.arrivals import BuiltinPlacement, Links, used_spares
from espalier.models.builtin.histories import pack_contexts
from espalier.models.builtin.items import LOOKALIKES
from espalier.search.decoder import Decoder

if TYPE_CHECKING:
    from espalier.models.builtin.model import BuiltinModel


class BuiltinPlacer(Placer):
    def __init__(self, model: "BuiltinModel", placement: BuiltinPlacement) -> None:
        self._model, self._placement, source = model, placement, model.content.source
        self.attributes = [*source.text_columns, *filter(None, [source.embedding_column])]

    def warm_up(self) -> None:
        model, none = self._model, np.zeros(0, np.int64)
        given = np.zeros((0, len(model.vocab_sizes)), np.int32)
        self.place(none, self.describe(pa.table({"id": model.ids[:0]}), given)).encode([Context(none)])

    def describe(self, items: pa.Table, given: Ints) -> Placement:
        absent, ids = self._absent
        places = pc.index_in(items["id"].cast(pa.large_string()), ids).fill_null(-1).to_numpy()
        return self._model.describe(items, np.append(absent, -1)[places], given)

    def place(self, rows: Ints, described: Placement) -> Newcomers:
        assert isinstance(described, BuiltinPlacement)
        placed = self._model.with_spares(described, self._used, closest_first=False)
        kept = np.flatnonzero(placed.placed)
        model, rows, placed = self._model, rows[kept], placed.take(kept)
        related = model.related(self._placement).admitting(rows, placed)
        return _Newcomers(model, model.links(self._placement), rows, placed, related)

    @cached_property
    def _absent(self) -> tuple[Ints, pa.Array]:
        """The known items that the placement lacks, and their IDs. Only these can come as newcomers."""
        inputs, absent = self._placement.inputs, np.ones(len(self._model.ids), np.bool_)
        absent[inputs[inputs >= 0]] = False
        return np.flatnonzero(absent), self._model.ids.filter(absent)

    @cached_property
    def _used(self) -> set[bytes]:
        return used_spares(self._model.known, self._placement.sids)


class _Added(NamedTuple):
    rows: Ints  # int64 [newcomers]
    items: Ints  # int32 [newcomers]: the known item that each is read as, or -1.
    sids: Ints  # int32 [newcomers, depth]
    # Each known item that is like a newcomer, ascending; that newcomer, the likest first; and their likeness.
    sources: Ints
    targets: Ints
    likeness: Floats


class _Newcomers(Newcomers):
    def __init__(
        self, model: "BuiltinModel", links: Links, rows: Ints, placed: BuiltinPlacement, related: Related
    ) -> None:
        self._model, self._links, self.rows, self.sids = model, links, rows, placed.sids
        self.related = related
        items, alike = placed.inputs.copy(), np.flatnonzero(placed.inputs <= -2)
        profiles = placed.profiles(alike)
        items[alike] = profiles["neighbours"][:, 0]
        sources, cosines = profiles["neighbours"].flatten(), profiles["cosines"].flatten()
        order = np.lexsort((-cosines, sources))
        order = order[cosines[order] > 0]
        likeness = model.network.likeness(torch.from_numpy(cosines[order])).numpy()
        self._added = _Added(rows, items, placed.sids, sources[order], alike[order // LOOKALIKES], likeness)

    def encode(self, contexts: Sequence[Context]) -> Decoder:
        requests = pack_contexts(self._model.network.shape, contexts)
        items, sids, lists, list_sids, likeness = _link(self._links, self._added, requests.rows)
        return self._model.read(Links(items, frozen(sids), lists, list_sids, likeness), requests)


@brief_kernel
def _link(links: Links, added: _Added, rows: Ints) -> tuple[Ints, Ints, Ints, Ints, Floats]:
    """`Links` for just the distinct `rows`, which are renumbered in place to suit them."""
    distinct = np.unique(rows)
    for event in range(len(rows)):
        rows[event] = np.searchsorted(distinct, rows[event])
    size, (_, length, depth) = len(distinct), links.list_sids.shape
    items, sids = np.empty(size, np.int32), np.empty((size, depth), np.int32)
    list_sids, likeness = np.empty((size, length, depth), np.int32), np.empty((size, length), np.float32)
    for at, row in enumerate(distinct):
        new = np.searchsorted(added.rows, row)
        is_new = new < len(added.rows) and added.rows[new] == row
        items[at], own = (added.items[new], 0) if is_new else (links.items[row], links.lists[row])
        for level in range(depth):
            sids[at, level] = added.sids[new, level] if is_new else links.sids[row, level]
            for place in range(length):
                list_sids[at, place, level] = links.list_sids[own, place, level]
        used = 0
        for place in range(length):
            likeness[at, place] = links.list_likeness[own, place]
            used += place < length - 1 and likeness[at, place] > 0

        # The last place holds what is left of the allowance.
        first = np.searchsorted(added.sources, items[at])
        end = min(np.searchsorted(added.sources, items[at] + 1), first + length - 1 - used)
        wanted, left = added.likeness[first:end].sum(), likeness[at, -1]
        for pair in range(first, end):
            place = used + pair - first
            likeness[at, place] = added.likeness[pair] * (left / wanted if wanted > left else 1)
            for level in range(depth):
                list_sids[at, place, level] = added.sids[added.targets[pair], level]
        likeness[at, -1] = max(left - wanted, 0)
    return items, sids, np.arange(size).astype(np.int32), list_sids, likeness
