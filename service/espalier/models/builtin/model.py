"""The built-in retriever as a model: placing items, reading histories, and its folder."""

import json
import shutil
from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from safetensors import SafetensorError
from safetensors.numpy import save_file

from espalier.arrays import Bools, Floats, Ints, map_tensors, read_array
from espalier.errors import Damaged
from espalier.folders import new_folder, write_manifest
from espalier.models.base import Context, Costs, Model, Placement, Placer, Searcher
from espalier.models.builtin.arrivals import (
    PROFILE_WIDTH,
    BuiltinPlacement,
    Links,
    link,
    profile,
    spare_sids,
    used_spares,
)
from espalier.models.builtin.companions import Companions
from espalier.models.builtin.content import Content, ContentColumns
from espalier.models.builtin.cpu_decoder import CpuDecoder, HeadWeights
from espalier.models.builtin.cpu_groups import Groups, find_centres
from espalier.models.builtin.cpu_reader import CpuReader
from espalier.models.builtin.cpu_search import CpuSearcher
from espalier.models.builtin.histories import Requests, pack_contexts, read_requests
from espalier.models.builtin.items import SEATS, KnownItems
from espalier.models.builtin.network import Network, weights_of_format_1
from espalier.models.builtin.newcomers import BuiltinPlacer
from espalier.models.builtin.related import BuiltinRelated
from espalier.models.builtin.shape import Shape
from espalier.models.builtin.sparse import SparseRows
from espalier.models.builtin.tensor_decoder import TensorDecoder, TensorWeights, pack_histories
from espalier.models.folder import FORMAT, KIND
from espalier.search.decoder import Decoder
from espalier.search.gpu.deferred import DeferredDecoder, Encoder

_ITEM_ARRAYS = ("sids", "vectors", "biases", "lookalikes", "similarity", "habits")
# Two products bound an item, and they read memory out of order, so each costs about two of a whole group's.
_COMPILED_COSTS = Costs(scan_share=0.25, spare_items=400)
_TENSOR_COSTS = Costs(scan_per_beam=0, spare_items=100)  # A pass that is a CUDA graph beats an eager scan.


class BuiltinModel(Model):
    def __init__(
        self,
        network: Network,
        known: KnownItems,
        content: Content,
        sid_map: str,
        record: Mapping[str, Any],
        device: str = "cpu",
        half: bool = False,
    ) -> None:
        self.network = network.eval().requires_grad_(False)
        self.known, self.ids, self.content = known, known.ids, content
        self.record = record  # How it was trained, as JSON.
        self.device, self.half = device, half
        self._compiled = device == "cpu" and not half
        self.costs = _COMPILED_COSTS if self._compiled else _TENSOR_COSTS
        self.sid_map, self.window, self.goals = sid_map, network.shape.memory, network.shape.types
        group_codes = network.shape.group_codes
        middle = known.sids[:, len(group_codes) : -1].max(0) + 1
        self.vocab_sizes = (*group_codes, *middle.tolist(), known.stride * SEATS)
        self._links: WeakKeyDictionary[Placement, Links] = WeakKeyDictionary()
        self._related: WeakKeyDictionary[Placement, BuiltinRelated] = WeakKeyDictionary()

    def on(self, device: str, *, half: bool) -> Self:
        return type(self)(self.network, self.known, self.content, self.sid_map, self.record, device, half)

    def changed(
        self,
        network: Network | None = None,
        known: KnownItems | None = None,
        record: Mapping[str, Any] | None = None,
    ) -> Self:
        """A model on the CPU with these parts in place of its own."""
        record = self.record if record is None else record
        return type(self)(network or self.network, known or self.known, self.content, self.sid_map, record)

    def place(
        self, items: pa.Table, taken: Ints | None = None, given: Ints | None = None
    ) -> BuiltinPlacement:
        inputs = pc.index_in(items["id"].cast(pa.large_string()), self.known.ids).fill_null(-1).to_numpy()
        described = self.describe(items, inputs, given)
        used = used_spares(
            self.known, described.sids if taken is None else np.vstack([described.sids, taken])
        )
        return self.with_spares(described, used, closest_first=True)

    def describe(self, items: pa.Table, inputs: Ints, given: Ints | None) -> BuiltinPlacement:
        """A placement in which the items that need a spare SID have none yet.

        `inputs` has the known item for each of `items`, or -1.
        """
        inputs, new, sids = inputs.astype(np.int32), np.flatnonzero(inputs < 0), self.known.sids[inputs]
        sids[new] = -1
        if given is not None:
            whole = new[((given[new] >= 0) & (given[new] < self.vocab_sizes)).all(1)]
            sids[whole] = given[whole]
        if not len(new) or not len(self.content.vocabulary):
            return BuiltinPlacement(sids, inputs, np.zeros((0, PROFILE_WIDTH), np.float32))
        profiles, nearest = profile(self.content, self.content.vectors(items.take(new)))
        inputs[new[nearest >= 0]] = -2 - np.arange((nearest >= 0).sum())
        return BuiltinPlacement(sids, inputs, profiles[nearest >= 0])

    def with_spares(
        self, described: BuiltinPlacement, used: Set[bytes], closest_first: bool
    ) -> BuiltinPlacement:
        """Give those items their SIDs, in order of rows or else of likeness to their nearest known items."""
        if not (len(self.content.vocabulary) or self.network.shape.prior):
            return described
        waiting, sids = np.flatnonzero(~described.placed), described.sids.copy()
        nearest, cosines = described.nearest(waiting)
        order = np.argsort(-cosines, kind="stable") if closest_first else slice(None)
        sids[waiting[order]] = spare_sids(self.known, nearest[order], used)
        return replace(described, sids=sids)

    def placer(self, placement: Placement) -> Placer:
        assert isinstance(placement, BuiltinPlacement)
        return BuiltinPlacer(self, placement)

    def searcher(self, sids: Ints, tie_ranks: Ints) -> Searcher | None:
        if not self._compiled or not len(sids):
            return None
        return CpuSearcher(self._head, Groups.of(self._head, self._centres, sids, tie_ranks))

    def strangers(self, placement: Placement) -> Bools:
        return np.asarray(placement.sids[:, 0] == self.known.free_sid[0])

    def read_placement(self, folder: Path) -> BuiltinPlacement:
        placement = BuiltinPlacement(
            super().read_placement(folder).sids,
            read_array(folder / "placement.inputs.npy", 1, np.int32),
            read_array(folder / "placement.vectors.npy", 2, np.float32),
        )
        placement.check(len(self.known.sids), len(self.content.vocabulary))
        return placement

    def encode(self, placement: Placement, contexts: Sequence[Context]) -> Decoder:
        return self.read(self.links(placement), pack_contexts(self.network.shape, contexts))

    def read(self, links: Links, requests: Requests) -> Decoder:
        if self._compiled:
            return CpuDecoder(self._head, self._reader.read(links, requests))
        return self._tensor_decoder(links, requests)

    def tensor_decoder(self, placement: Placement, contexts: Sequence[Context]) -> Decoder:
        """As `encode`, in plain torch on any device."""
        return self._tensor_decoder(self.links(placement), pack_contexts(self.network.shape, contexts))

    def _tensor_decoder(self, links: Links, requests: Requests) -> Decoder:
        histories = read_requests(links.items, self.known.habits[None], requests)
        packed = pack_histories(self.network.shape, links, histories)
        return DeferredDecoder(self._encoder, packed, normalized=True)

    def links(self, placement: Placement) -> Links:
        """Made at a placement's first use, and kept for as long as it lives."""
        if (links := self._links.get(placement)) is None:
            assert isinstance(placement, BuiltinPlacement)
            links = self._links[placement] = link(placement, self.known, self.content, self.network)
        return links

    def related(self, placement: Placement) -> BuiltinRelated:
        """As `links`. A placer's warm-up makes it, so that no request has to."""
        if (related := self._related.get(placement)) is None:
            assert isinstance(placement, BuiltinPlacement)
            related = BuiltinRelated(self.known, self.content, float(self.network.sharpness), placement)
            self._related[placement] = related
        return related

    @cached_property
    def _encoder(self) -> Encoder:
        weights = TensorWeights(self.network, self.known, self.vocab_sizes, self.device, self.half)
        return partial(TensorDecoder, weights)

    @cached_property
    def _head(self) -> HeadWeights:
        return HeadWeights.of(self.network, self.known, self.vocab_sizes)

    @cached_property
    def _centres(self) -> Floats:
        return find_centres(self._head)

    @cached_property
    def _reader(self) -> CpuReader:
        return CpuReader(self.network, self.known)

    def save(self, path: Path) -> None:
        content = self.content
        files = {
            "network": {name: tensor.numpy() for name, tensor in self.network.state_dict().items()},
            "items": {name: getattr(self.known, name) for name in _ITEM_ARRAYS} | _pack(self.known.ids),
            "companions": self.known.companions._asdict(),
            "content": {"directions": content.directions, "rarity": content.idf}
            | content.known._asdict()
            | _pack(content.vocabulary),
        }
        with new_folder(path, KIND) as draft:
            (draft / "training.json").write_text(json.dumps(self.record) + "\n")
            for name, arrays in files.items():
                contiguous = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
                save_file(contiguous, draft / f"{name}.safetensors")
                # The library leaves its files readable by their owner alone.
                shutil.copymode(draft / "training.json", draft / f"{name}.safetensors")
            fields = {"shape": asdict(self.network.shape), "content": asdict(content.source)}
            write_manifest(draft, KIND, FORMAT, {"family": "builtin", "sid_map": self.sid_map, **fields})


def load(path: Path, manifest: Mapping[str, Any], device: str, half: bool) -> BuiltinModel:
    try:
        weights, items, terms = (
            map_tensors(path / f"{name}.safetensors") for name in ("network", "items", "content")
        )
        network = Network(Shape.of(manifest["shape"]))
        tensors = {name: torch.from_numpy(array) for name, array in weights.items()}
        network.load_state_dict(weights_of_format_1(tensors) if manifest["format"] == 1 else tensors)
        arrays: dict[str, Any] = {name: items[name] for name in _ITEM_ARRAYS if name in items}
        if manifest["format"] >= 3:
            arrays["companions"] = Companions(**map_tensors(path / "companions.safetensors"))
        known = KnownItems(_unpack(items), **arrays)
        rows = SparseRows(*(terms[name] for name in SparseRows._fields))
        content = Content(
            ContentColumns(**manifest["content"]), terms["directions"], _unpack(terms), terms["rarity"], rows
        )
        record = json.loads((path / "training.json").read_bytes())
        known.check(network.shape)
        content.check(len(known.ids))
        return BuiltinModel(network, known, content, manifest["sid_map"], record, device, half)
    except (LookupError, TypeError, ValueError, RuntimeError, FileNotFoundError, SafetensorError) as error:
        raise Damaged(f"{path} is not a consistent model: {' '.join(str(error).split())}") from error


def _pack(strings: pa.Array) -> dict[str, Ints]:
    lengths = pc.binary_length(strings).to_numpy()
    joined = pc.binary_join(
        pa.LargeListArray.from_arrays([0, len(strings)], strings), pa.scalar("", strings.type)
    )
    return {
        "text": np.frombuffer(joined[0].as_buffer(), np.uint8),
        "text_ends": lengths.cumsum(dtype=np.int64),
    }


def _unpack(arrays: Mapping[str, Any]) -> pa.Array:
    ends = arrays["text_ends"]
    strings = pa.LargeStringArray.from_buffers(
        len(ends), pa.py_buffer(np.append(0, ends)), pa.py_buffer(arrays["text"])
    )
    strings.validate(full=True)
    return strings
