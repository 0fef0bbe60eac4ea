"""The built-in retriever as a model: placing items, reading histories, and its folder."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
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

from espalier.arrays import Bools, Ints, map_tensors, read_array
from espalier.errors import Damaged
from espalier.folders import new_folder, write_manifest
from espalier.models.base import Context, Model, Placement
from espalier.models.builtin.arrivals import PROFILE_WIDTH, BuiltinPlacement, Links, link, profile, spare_sids
from espalier.models.builtin.content import Content, ContentColumns, SparseRows
from espalier.models.builtin.cpu_decoder import CpuDecoder, HeadWeights
from espalier.models.builtin.cpu_reader import CpuReader
from espalier.models.builtin.histories import pack_contexts, read_requests
from espalier.models.builtin.items import SPARE_SHARES, KnownItems
from espalier.models.builtin.network import Network, weights_of_format_1
from espalier.models.builtin.shape import Shape
from espalier.models.builtin.tensor_decoder import TensorDecoder, TensorWeights, pack_histories
from espalier.models.folder import FORMAT, KIND
from espalier.search.decoder import Decoder
from espalier.search.gpu.deferred import DeferredDecoder, Encoder

_ITEM_ARRAYS = ("sids", "vectors", "biases", "lookalikes", "similarity", "habits")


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
        self.sid_map, self.window, self.goals = sid_map, network.shape.memory, network.shape.types
        group_codes = network.shape.group_codes
        middle = known.sids[:, len(group_codes) : -1].max(0) + 1
        self.vocab_sizes = (*group_codes, *middle.tolist(), known.stride * (1 + len(SPARE_SHARES)))
        self._links: WeakKeyDictionary[Placement, Links] = WeakKeyDictionary()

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
        inputs = (
            pc.index_in(items["id"].cast(pa.large_string()), self.known.ids).fill_null(-1).to_numpy().copy()
        )
        new = np.flatnonzero(inputs < 0)
        sids = self.known.sids[inputs]
        sids[new] = -1
        if given is not None:
            whole = new[((given[new] >= 0) & (given[new] < self.vocab_sizes)).all(1)]
            sids[whole] = given[whole]
        if not len(new) or not (len(self.content.vocabulary) or self.network.shape.prior):
            return BuiltinPlacement(sids, inputs, np.zeros((0, PROFILE_WIDTH), np.float32))

        profiles, anchors, cosines = profile(self.content, self.content.vectors(items.take(new)))
        inputs[new[anchors >= 0]] = -2 - np.arange((anchors >= 0).sum())
        waiting = np.argsort(-cosines, kind="stable")
        waiting = waiting[sids[new[waiting], 0] < 0]
        occupied = sids if taken is None else np.vstack([sids, taken])
        sids[new[waiting]] = spare_sids(self.known, anchors[waiting], occupied)
        return BuiltinPlacement(sids, inputs, profiles[anchors >= 0])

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
        if self.device != "cpu" or self.half:
            return self.tensor_decoder(placement, contexts)
        reading = self._reader.read(self.links(placement), pack_contexts(self.network.shape, contexts))
        return CpuDecoder(self._head, self.vocab_sizes, reading)

    def tensor_decoder(self, placement: Placement, contexts: Sequence[Context]) -> Decoder:
        """As `encode`, in plain torch on any device."""
        links = self.links(placement)
        histories = read_requests(
            links.items, self.known.habits[None], pack_contexts(self.network.shape, contexts)
        )
        packed = pack_histories(self.network.shape, links, histories)
        return DeferredDecoder(self._encoder, packed, normalized=True)

    def links(self, placement: Placement) -> Links:
        """Made at a placement's first use, and kept for as long as it lives."""
        if (links := self._links.get(placement)) is None:
            assert isinstance(placement, BuiltinPlacement)
            links = self._links[placement] = link(placement, self.known, self.content, self.network)
        return links

    @cached_property
    def _encoder(self) -> Encoder:
        weights = TensorWeights(self.network, self.known, self.vocab_sizes, self.device, self.half)
        return partial(TensorDecoder, weights)

    @cached_property
    def _head(self) -> HeadWeights:
        return HeadWeights.of(self.network, self.known)

    @cached_property
    def _reader(self) -> CpuReader:
        return CpuReader(self.network, self.known)

    def save(self, path: Path) -> None:
        content = self.content
        files = {
            "network": {name: tensor.numpy() for name, tensor in self.network.state_dict().items()},
            "items": {name: getattr(self.known, name) for name in _ITEM_ARRAYS} | _pack(self.known.ids),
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
        known = KnownItems(_unpack(items), **{name: items[name] for name in _ITEM_ARRAYS if name in items})
        rows = SparseRows(*(terms[name] for name in SparseRows._fields))
        content = Content(
            ContentColumns(**manifest["content"]), terms["directions"], _unpack(terms), terms["rarity"], rows
        )
        record = json.loads((path / "training.json").read_bytes())
        known.check(network.shape)
        content.check(len(known.ids))
        return BuiltinModel(network, known, content, manifest["sid_map"], record, device, half)
    except (LookupError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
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
