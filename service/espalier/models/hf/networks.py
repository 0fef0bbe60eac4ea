"""Running a transformers network over a batch: its prompts once, then new tokens of any of its beams."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from espalier.models.hf.attention import KeyValues, KVCache, Packing, attend, mask_bias
from espalier.models.hf.layout import Layout
from espalier.models.hf.library import Attend, Transformer, cross_attention_cache


@dataclass(frozen=True)
class Step:
    """New tokens, grouped by request. A parent may be in the same step as its child."""

    packing: Packing
    owners: Tensor  # [tokens]
    tokens: Tensor  # [tokens]
    depths: Tensor  # [tokens]: how many ancestors each has.
    paths: Tensor  # [tokens, deepest + 1]: its ancestors' nodes and its own, which repeats as padding.
    size: int  # Above every node's number.


class Batch(ABC):
    """The prompts of a batch, once read, and the keys and values of its beams."""

    last_states: Tensor | None = None  # [requests, width], if a prompt's last state predicts the first code.

    def __init__(self, network: Transformer, lengths: Sequence[int]) -> None:
        self._network = network
        self._lengths = torch.tensor(lengths, device=network.device)
        beyond = torch.arange(max(lengths), device=network.device) >= self._lengths[:, None]
        self._padding = mask_bias(beyond[:, None, None], network.dtype)
        self._caches: dict[Any, KVCache] = defaultdict(KVCache)  # By attention layer.

    @abstractmethod
    def run(self, step: Step) -> Tensor:
        """The states that the output layer reads, [tokens, width]."""

    def _path_padding(self, step: Step) -> Tensor:
        beyond = torch.arange(step.paths.shape[1], device=step.paths.device) > step.depths[:, None]
        return mask_bias(beyond[None, :, None], self._padding.dtype)


class CausalBatch(Batch):
    def __init__(
        self, network: Transformer, prefix: "CausalBatch | None", prompts: Sequence[list[int]]
    ) -> None:
        """Read `prompts`, which all start with the one prompt of `prefix`. That part is not read again."""
        super().__init__(network, [len(prompt) for prompt in prompts])
        device = network.device
        skipped = prefix._padding.shape[-1] if prefix else 0
        counts = np.array([len(prompt) - skipped for prompt in prompts])
        packing = Packing(np.repeat(np.arange(len(prompts)), counts), device)
        places = torch.arange(self._padding.shape[-1], device=device)
        visible = places <= places[skipped:, None]  # Padding comes last, so causality hides it too.
        self._prompts: dict[Any, tuple[Tensor, Tensor]] = {}  # By attention layer.

        def read(layer: Any, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            queries, keys, values = (packing.pad(part[0]) for part in (queries, keys, values))
            if prefix:
                keys, values = (
                    torch.cat([fixed.expand(len(prompts), -1, -1, -1), own], 2)
                    for fixed, own in zip(prefix._prompts[layer], (keys, values), strict=True)
                )
            self._prompts[layer] = keys.contiguous(), values.contiguous()
            mixed = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
            return packing.pack(mixed)[None]

        tokens = torch.tensor([token for prompt in prompts for token in prompt[skipped:]], device=device)
        positions = torch.cat([places[skipped : len(prompt)] for prompt in prompts])
        self.last_states = self._forward(tokens, positions, read)[(self._lengths - skipped).cumsum(0) - 1]

    def run(self, step: Step) -> Tensor:
        bias = self._path_padding(step)

        def look_back(layer: Any, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            prompts = KeyValues(*self._prompts[layer], self._padding)
            keys, values = self._caches[layer].paths(torch.cat([keys, values]), step.paths, step.size)
            return attend(queries[0], scale, step.packing, prompts, KeyValues(keys, values, bias))[None]

        return self._forward(step.tokens, self._lengths[step.owners] + step.depths, look_back)

    def _forward(self, tokens: Tensor, positions: Tensor, attention: Attend) -> Tensor:
        body = self._network.base_model
        output = body(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attention)
        states: Tensor = output.last_hidden_state[0]
        return states


class EncoderDecoderBatch(Batch):
    def __init__(self, network: Transformer, distance_bias: Tensor, prompts: Sequence[list[int]]) -> None:
        """`distance_bias` is the decoder's relative position bias, [heads, query's depth, key's depth]."""
        super().__init__(network, [len(prompt) for prompt in prompts])
        longest = self._padding.shape[-1]
        tokens = torch.tensor(
            [prompt + [0] * (longest - len(prompt)) for prompt in prompts], device=network.device
        )
        self._encoded = network.encoder(input_ids=tokens, attention_mask=self._padding).last_hidden_state
        self._cross_cache = cross_attention_cache()
        self._distance_bias = distance_bias

    def run(self, step: Step) -> Tensor:
        bias = self._distance_bias[:, step.depths, None, : step.paths.shape[1]] + self._path_padding(step)
        packing, span = step.packing, step.packing.span

        # Each token is a sequence of its own to the library, whose position bias then costs nothing.
        def look(layer: Any, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            queries = queries.transpose(0, 1)  # [heads, tokens, 1, width]
            if layer.is_causal:
                new = torch.stack([keys, values])[:, :, :, 0].transpose(1, 2)
                keys, values = self._caches[layer].paths(new, step.paths, step.size)
                return scaled_dot_product_attention(queries, keys, values, bias, scale=scale).transpose(0, 1)
            prompts = keys[span], values[span], self._padding[span]
            mixed = scaled_dot_product_attention(packing.pad(queries[:, :, 0]), *prompts, scale=scale)
            return packing.pack(mixed).transpose(0, 1)[:, :, None]

        decoder, config = self._network.decoder, self._network.config
        output = decoder(
            step.tokens[:, None], encoder_hidden_states=self._encoded, cache=self._cross_cache, attend=look
        )
        states: Tensor = output.last_hidden_state[:, 0]
        return states * config.d_model**-0.5 if config.scale_decoder_outputs else states


def batch_reader(network: Transformer, layout: Layout) -> Callable[[Sequence[list[int]]], Batch]:
    """Do the work that all requests share, and return what reads a batch of prompts."""
    if network.config.is_encoder_decoder:
        depth = len(layout.start) + len(layout.tokens)
        distance_bias = network.decoder.block[0].layer[0].SelfAttention.compute_bias(depth, depth)[0]
        return partial(EncoderDecoderBatch, network, distance_bias)
    prefix = CausalBatch(network, None, [layout.fixed_prefix]) if layout.fixed_prefix else None
    return partial(CausalBatch, network, prefix)
