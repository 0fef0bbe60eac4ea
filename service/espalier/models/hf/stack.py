"""One transformer for every supported family. It reads a packed list of tokens, and its caller attends.

The library's own layers spend more time in Python than in arithmetic on a small model, and some read
tensors back to the host, which a CUDA graph forbids. An import checks these scores against theirs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from espalier.models.hf.linear import Activation, Linear

Attend: TypeAlias = Callable[[int, Tensor], Tensor]
"""From a block's number and its projections [tokens, heads, head width], to [tokens, query heads, width].

The heads are those of the queries and, in self-attention, then those of the keys and of the values.
"""


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None  # A layer norm has one. Without it, this is an RMS norm.
    epsilon: float

    def __call__(self, states: Tensor) -> Tensor:
        if self.bias is None:
            return torch.rms_norm(states, self.weight.shape, self.weight, self.epsilon)
        return torch.layer_norm(states, self.weight.shape, self.weight, self.bias, self.epsilon)


class Attention(NamedTuple):
    norm: Norm
    project: Linear  # To all the heads that `Attend` takes.
    output: Linear
    scale: float  # Of the scores.
    head_norm: Norm | None = None  # An RMS norm, with a row of weights for each query head and key head.


class FeedForward(NamedTuple):
    norm: Norm
    up: Linear
    activation: Activation
    gated: Linear | None  # If there is one, the activations multiply its outputs.
    down: Linear

    def __call__(self, states: Tensor) -> Tensor:
        normed = self.norm(states)
        hidden = self.up.activated(normed, self.activation)
        return self.down.plus(self.gated.times(normed, hidden) if self.gated else hidden, states)


class Block(NamedTuple):
    attention: Attention
    cross_attention: Attention | None
    feed_forward: FeedForward


@dataclass(frozen=True)
class Stack:
    embeddings: Tensor  # [vocabulary, width]
    blocks: list[Block]
    norm: Norm
    heads: int  # Of queries.
    key_heads: int
    head_width: int
    # A family has one of these three ways to tell positions.
    position_embeddings: Tensor | None = None  # [positions, width]
    rotations: Tensor | None = None  # [positions, cosines and sines, 1, head width]
    distance_bias: Tensor | None = None  # [heads, distances]: the middle one is 0, and later keys follow it.

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        cross_attend: Attend | None = None,
        kept: Tensor | None = None,
    ) -> Tensor:
        """The final states [tokens, width], or just those at `kept`, which spares most of the last block."""
        states = self.embeddings.index_select(0, tokens)
        if self.position_embeddings is not None:
            states += self.position_embeddings.index_select(0, positions)
        rotation = None if self.rotations is None else self.rotations.index_select(0, positions).unbind(1)
        for number, (attention, cross_attention, feed_forward) in enumerate(self.blocks):
            projected = self._project(attention, states)
            if rotation:
                _rotate(projected[:, : self.heads + self.key_heads], attention.head_norm, *rotation)
            mixed = attend(number, projected).flatten(1)
            if kept is not None and number == len(self.blocks) - 1:
                mixed, states = mixed.index_select(0, kept), states.index_select(0, kept)
            states = attention.output.plus(mixed, states)
            if cross_attention and cross_attend:
                mixed = cross_attend(number, self._project(cross_attention, states)).flatten(1)
                states = cross_attention.output.plus(mixed, states)
            states = feed_forward(states)
        return self.norm(states)

    def position_bias(self, length: int) -> Tensor:
        """[heads, query's position, key's position], to be added to the scores."""
        assert self.distance_bias is not None
        middle = self.distance_bias.shape[1] // 2
        return self.distance_bias[:, middle + 1 - length : middle + length].unfold(1, length, 1).flip(1)

    def _project(self, attention: Attention, states: Tensor) -> Tensor:
        return attention.project(attention.norm(states)).view(states.shape[0], -1, self.head_width)


def _rotate(heads: Tensor, norm: Norm | None, cosines: Tensor, sines: Tensor) -> None:
    """Rotary position embedding, in place. The first half of `sines` is negated."""
    width = heads.shape[2]
    normed = torch.rms_norm(heads, [width], None, norm.epsilon) * norm.weight if norm else heads
    torch.addcmul(normed * cosines, normed.roll(width // 2, 2), sines, out=heads)
