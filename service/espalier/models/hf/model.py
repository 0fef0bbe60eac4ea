"""An imported checkpoint as a model, and its folder."""

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.torch
import torch
from pyarrow import feather

from espalier.arrays import Ints
from espalier.folders import new_folder, write_manifest
from espalier.models.base import Context, Model, Placement
from espalier.models.folder import FORMAT, KIND
from espalier.models.heads.cluster import ClusterHead
from espalier.models.heads.dense import Head, OutputLayer
from espalier.models.heads.int8 import Int8Head
from espalier.models.hf import library
from espalier.models.hf.batches import Prompts
from espalier.models.hf.decoder import ForestDecoder
from espalier.models.hf.layout import Layout
from espalier.models.hf.networks import MOST_SMALL, Network
from espalier.models.hf.prompts import PromptFormat
from espalier.models.hf.static import DeferredPrompts, PromptEncoder
from espalier.search.decoder import Decoder

_BOUNDED_HEADS = {"cluster": ClusterHead, "int8": Int8Head}


@dataclass(frozen=True)
class Scoring:
    precision: str = "float32"  # Of the network. The head and the scores are always float32.
    normalize: str = "vocabulary"  # Or "sids": a softmax over the scored tokens alone, which changes scores.
    epsilon: float = 0.01  # The widest interval around one log Z that a bounded head may return.


class CheckpointModel(Model):
    def __init__(
        self,
        checkpoint: Path,
        network: library.Transformer,
        form: PromptFormat,
        layout: Layout,
        scoring: Scoring,
        ids: pa.Array,
        codes: Ints,
    ) -> None:
        """Item `ids[i]` has the SID `codes[i]`. The head starts out dense. `network` loses its layers."""
        self._checkpoint, self._form, self.ids, self._codes = checkpoint, form, ids, codes
        self.layout, self.scoring = layout, scoring
        self.sids = layout.with_ending(codes)
        self.vocab_sizes = tuple(map(len, layout.tokens))
        self.window = form.history_length
        self.sid_map = _digest(ids, self.sids)
        # Each beam costs a pass through the weights, and holds keys and values until its request is answered.
        self._budgets = (256, 4096) if network.num_parameters() <= MOST_SMALL else (64, 1024)
        longest = layout.prompt(np.zeros((self.window, len(layout.code_tokens)), np.int64))
        with torch.inference_mode():
            self._network = Network(network, layout, max(len(longest), len(layout.empty)))
        weight = network.get_output_embeddings().weight.detach().float().contiguous()
        layer = OutputLayer(weight, weight.new_zeros(len(weight)))  # No supported architecture has a bias.
        self._levels = [_rows_of(layer, tokens) for tokens in layout.tokens]
        self.head = Head(_rows_of(layer, layout.scored_tokens) if scoring.normalize == "sids" else layer)
        self._encoder = PromptEncoder(self._network, layout, self._levels, self.head.layer)
        self.head_device: str | None = None  # Where `auto` timed the head. None if it was chosen by name.

    def place(self, items: pa.Table, taken: Ints | None = None, given: Ints | None = None) -> Placement:
        """A checkpoint does not hold the quantiser that made its SIDs, so a new item needs a given one."""
        inputs = pc.index_in(items["id"], value_set=self.ids).fill_null(-1).to_numpy().astype(np.int32)
        sids, new = self.sids[inputs], inputs < 0
        sids[new] = -1 if given is None else self.layout.with_ending(given[new])
        return Placement(sids.astype(np.int32, copy=False))

    def encode(self, placement: Placement, contexts: Sequence[Context]) -> Decoder:
        prompts = self._prompts(placement, contexts)
        read = partial(self._read, prompts, contexts)
        # A bounded head decides on the host which rows to open, so no graph can hold it.
        decoder = DeferredPrompts(self._encoder, prompts, read) if type(self.head) is Head else read()
        decoder.proof_width, decoder.exact_width = self._budgets
        return decoder

    def forest(self, placement: Placement, contexts: Sequence[Context]) -> ForestDecoder:
        """As `encode`, but never for a graph."""
        return self._read(self._prompts(placement, contexts), contexts)

    def _prompts(self, placement: Placement, contexts: Sequence[Context]) -> list[list[int]]:
        histories = (placement.sids[one.history[-self.window :]] for one in contexts)
        return [self.layout.prompt(history)[self._network.skipped :] for history in histories]

    @torch.inference_mode()
    def _read(self, prompts: Sequence[list[int]], contexts: Sequence[Context]) -> ForestDecoder:
        batch = self._network.read(Prompts.of(prompts, self._network.device))
        return ForestDecoder(batch, self.layout, self._levels, self.head, [one.exact for one in contexts])

    def save(self, path: Path) -> None:
        with new_folder(path, KIND) as draft:
            for file in library.checkpoint_files(self._checkpoint):
                shutil.copyfile(file, draft / file.name)
            levels = {str(level): np.ascontiguousarray(codes) for level, codes in enumerate(self._codes.T)}
            feather.write_feather(pa.table({"id": self.ids, **levels}), draft / "sids.arrow")
            (draft / "layout.json").write_text(json.dumps(asdict(self.layout)))
            tensors = {name: tensor.contiguous() for name, tensor in self.head.tensors().items()}
            (draft / "head.safetensors").write_bytes(safetensors.torch.save(tensors))
            fields = {
                "family": "huggingface",
                "sid_map": self.sid_map,
                "prompt": asdict(self._form),
                "scoring": asdict(self.scoring),
                "head": {"name": self.head.name, "device": self.head_device},
            }
            write_manifest(draft, KIND, FORMAT, fields)


def load(path: Path, manifest: Mapping[str, Any], device: str, half: bool) -> CheckpointModel:
    scoring = Scoring(**manifest["scoring"])
    precision = "bfloat16" if half else scoring.precision
    table = feather.read_table(path / "sids.arrow")
    model = CheckpointModel(
        path,
        library.load_network(path, device, precision),
        PromptFormat(**manifest["prompt"]),
        Layout(**json.loads((path / "layout.json").read_bytes())),
        scoring,
        table["id"].combine_chunks(),
        np.stack([level.to_numpy() for level in table.columns[1:]], 1),
    )
    # Bounds hold only for the rows that they were made from, and a timing only for its kind of device.
    name, won_on = manifest["head"]["name"], manifest["head"]["device"]
    if (
        name in _BOUNDED_HEADS
        and precision == scoring.precision
        and won_on in (None, torch.device(device).type)
    ):
        stored = safetensors.torch.load_file(path / "head.safetensors")
        tensors = {name: tensor.to(device) for name, tensor in stored.items()}
        model.head = _BOUNDED_HEADS[name](model.head.layer, scoring.epsilon, **tensors)
        model.head_device = won_on
    return model


def _rows_of(layer: OutputLayer, tokens: list[int]) -> OutputLayer:
    """The rows of `tokens`, with a logit of -inf where a token is -1."""
    at = torch.tensor(tokens, device=layer.weight.device)
    rows = layer.take(at.clamp(min=0))
    return OutputLayer(rows.weight, rows.bias.masked_fill(at < 0, -torch.inf))


def _digest(ids: pa.Array, sids: Ints) -> str:
    order = pc.sort_indices(ids).to_numpy()
    return hashlib.sha256(
        json.dumps(ids.take(order).to_pylist()).encode() + sids[order].tobytes()
    ).hexdigest()
