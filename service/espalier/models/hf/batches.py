"""Running a checkpoint's network over a batch: its prompts once, then new tokens of any of its beams.

Nothing here reads a tensor back or sends one, except `Prompts.of`. So a CUDA graph can hold the rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from espalier.models.hf.attention import (
    KeyValues,
    Packing,
    attend_to_both,
    attend_to_paths,
    attend_to_prompts,
    mask_bias,
    with_room,
)
from espalier.models.hf.families import EncoderDecoder
from espalier.models.hf.stack import Stack


class Prompts(NamedTuple):
    """Each request's own tokens, which leave out the prefix that `Network` has read for all."""

    packing: Packing
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each request.
    lengths: Tensor  # [requests]. Any further tokens of a request are padding.
    last: Tensor  # [requests]: where in `tokens` each prompt ends.

    @classmethod
    def of(cls, prompts: Sequence[list[int]], device: torch.device) -> Self:
        lengths = np.array(list(map(len, prompts)))
        owners, ends = np.arange(len(prompts)).repeat(lengths), lengths.cumsum()
        fields = [np.concatenate(prompts), np.arange(ends[-1]) - (ends - lengths)[owners], lengths, ends - 1]
        sent = torch.from_numpy(np.concatenate(fields)).to(device)  # One copy for them all.
        return cls(Packing.of(owners, device), *sent.split(list(map(len, fields))))


class Step(NamedTuple):
    """New tokens, grouped by request. A parent may be in the same step as its child."""

    packing: Packing
    owners: Tensor  # [tokens]
    tokens: Tensor  # [tokens]
    depths: Tensor  # [tokens]: how many ancestors each has.
    paths: Tensor  # [tokens, deepest + 1]: its ancestors' nodes and its own, which repeats as padding.
    room: int  # How many nodes to keep keys and values for. It is above every node's number.


class Batch(ABC):
    """The prompts of a batch, once read, and the keys and values of its beams."""

    last_states: Tensor | None = None  # [requests, width], if a prompt's last state predicts the first code.

    @abstractmethod
    def run(self, step: Step) -> Tensor:
        """The states that the output layer reads, [tokens, width]."""


class _TensorBatch(Batch):
    def __init__(self, stack: Stack, lengths: Tensor, longest: int) -> None:
        self._stack, self._lengths = stack, lengths
        beyond = torch.arange(longest, device=lengths.device) >= lengths[:, None]
        self._padding = mask_bias(beyond[:, None, None], stack.embeddings.dtype)
        self._prompts: list[KeyValues] = []  # By block.
        # By block, each node's keys and then its values.
        self._nodes = [stack.embeddings.new_empty(0, 2 * stack.key_heads, stack.head_width)] * len(
            stack.blocks
        )

    def _paths(self, block: int, step: Step, new: Tensor, bias: Tensor) -> KeyValues:
        """Store the step's `new` keys and values, and return those of its whole paths."""
        nodes = self._nodes[block] = with_room(self._nodes[block], step.room)
        nodes.index_copy_(0, step.paths[:, -1], new)
        paths = nodes.index_select(0, step.paths.flatten()).view(*step.paths.shape, *new.shape[1:])
        keys, values = paths.transpose(1, 2).chunk(2, 1)
        return KeyValues(keys, values, bias)

    def _path_padding(self, step: Step) -> Tensor:
        beyond = torch.arange(step.paths.shape[1], device=step.paths.device) > step.depths[:, None]
        return mask_bias(beyond[:, None, None], self._padding.dtype)


class CausalBatch(_TensorBatch):
    def __init__(self, stack: Stack, prefix: "CausalBatch | None", prompts: Prompts) -> None:
        """Read `prompts`, which all follow the one prompt of `prefix`."""
        packing, skipped = prompts.packing, prefix._padding.shape[3] if prefix else 0
        super().__init__(stack, prompts.lengths + skipped, packing.longest + skipped)
        places = torch.arange(packing.longest + skipped, device=prompts.tokens.device)
        # Padding comes last, so causality hides it too.
        causal = mask_bias(places > places[skipped:, None], self._padding.dtype)

        def attend(block: int, projected: Tensor) -> Tensor:
            parts = packing.pad(projected[:, stack.heads :]).chunk(2, 1)
            if prefix:
                fixed = (part.expand(packing.requests, -1, -1, -1) for part in prefix._prompts[block][:2])
                parts = tuple(torch.cat(pair, 2) for pair in zip(fixed, parts, strict=True))
            keys, values = (part.contiguous() for part in parts)
            self._prompts.append(KeyValues(keys, values, self._padding))
            queries, scale = projected[:, : stack.heads], stack.blocks[block].attention.scale
            return attend_to_prompts(queries, scale, packing, KeyValues(keys, values, causal))

        self.last_states = stack(prompts.tokens, prompts.positions + skipped, attend, kept=prompts.last)

    def run(self, step: Step) -> Tensor:
        stack, bias = self._stack, self._path_padding(step)

        def attend(block: int, projected: Tensor) -> Tensor:
            paths = self._paths(block, step, projected[:, stack.heads :], bias)
            queries, scale = projected[:, : stack.heads], stack.blocks[block].attention.scale
            return attend_to_both(queries, scale, step.packing, self._prompts[block], paths)

        return stack(step.tokens, self._lengths[step.owners] + step.depths, attend)


class EncoderDecoderBatch(_TensorBatch):
    """T5 scales no scores."""

    def __init__(self, stacks: EncoderDecoder, prompts: Prompts) -> None:
        (encoder, bridges, decoder, self._scale), packing = stacks, prompts.packing
        super().__init__(decoder, prompts.lengths, packing.longest)
        bias = encoder.position_bias(packing.longest) + self._padding

        def attend(_: int, projected: Tensor) -> Tensor:
            keys, values = packing.pad(projected[:, encoder.heads :]).chunk(2, 1)
            return attend_to_prompts(projected[:, : encoder.heads], 1, packing, KeyValues(keys, values, bias))

        states = encoder(prompts.tokens, prompts.positions, attend)
        for bridge in bridges:
            keys, values = packing.pad(bridge(states).view(len(states), -1, decoder.head_width)).chunk(2, 1)
            self._prompts.append(KeyValues(keys, values, self._padding))

    def run(self, step: Step) -> Tensor:
        stack = self._stack
        by_depth = stack.position_bias(step.paths.shape[1]).transpose(0, 1)
        bias = by_depth.index_select(0, step.depths)[:, :, None] + self._path_padding(step)

        def attend(block: int, projected: Tensor) -> Tensor:
            paths = self._paths(block, step, projected[:, stack.heads :], bias)
            return attend_to_paths(projected[:, : stack.heads], 1, paths)

        def cross_attend(block: int, queries: Tensor) -> Tensor:
            return attend_to_prompts(queries, 1, step.packing, self._prompts[block])

        return stack(step.tokens, step.depths, attend, cross_attend) * self._scale
