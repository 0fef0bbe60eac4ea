"""A small T5 on a CPU: its weights laid out for `t5_kernel`, and a batch that runs there."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from espalier.arrays import Floats, aligned
from espalier.jit import LANES, TILE_ROWS
from espalier.models.hf import t5_kernel
from espalier.models.hf.batches import Batch, Prompts, Step
from espalier.models.hf.families import EncoderDecoder
from espalier.models.hf.linear import Linear
from espalier.models.hf.stack import Stack
from espalier.models.hf.t5_kernel import Tokens, Weights

FEED_FORWARDS = (("relu", False), ("gelu_new", True))  # The kernel's activations, and whether each is gated.


class CompiledStack:
    def __init__(self, stack: Stack, bridges: Sequence[Linear] = (), scale: float = 1) -> None:
        """Its layers must be plain `Linear`s. `scale` multiplies the final states."""
        assert stack.distance_bias is not None
        self._embeddings, self._width = stack.embeddings.numpy(), stack.embeddings.shape[1]
        self._positions = stack.distance_bias.shape[1] // 2 + 1
        own, crossing, feeding = (
            [part for part in parts if part] for parts in zip(*stack.blocks, strict=True)
        )

        def to_heads(layer: Linear) -> Tensor:
            heads = torch.unflatten(layer.weight, 0, (-1, stack.head_width))
            return pad(heads, (0, 0, 0, -stack.head_width % LANES)).flatten(0, 1)

        def from_heads(layer: Linear) -> Tensor:
            return to_heads(Linear(layer.weight.T, None)).T

        projections = [to_heads(attention.project) for attention in own]
        inner = len(projections[0]) // 3
        norms = [part.norm.weight for block in stack.blocks for part in block if part]
        factors = torch.stack([*norms, stack.norm.weight * scale]) * self._width**0.5
        self.key_value_width = 2 * inner
        self._weights = Weights(
            _panels([weight[:inner] for weight in projections]),
            _panels([weight[inner:] for weight in projections]),
            _panels([from_heads(attention.output) for attention in own]),
            _panels([to_heads(attention.project) for attention in crossing]),
            _panels([from_heads(attention.output) for attention in crossing]),
            _panels([part.up.weight for part in feeding]),
            _panels([part.gated.weight for part in feeding if part.gated]),
            _panels([part.down.weight for part in feeding]),
            _panels([to_heads(bridge) for bridge in bridges]),
            pad(factors, (0, -self._width % LANES)).numpy(),
            float(stack.norm.epsilon * self._width),
            stack.distance_bias.numpy(),
        )

    def __call__(self, ids: Tensor, tokens: Tokens, prompts: Floats, nodes: Floats) -> Floats:
        if tokens.positions.max() >= self._positions:
            raise ValueError(f"the network was made for sequences of up to {self._positions} tokens")
        count = len(tokens.positions)
        states = np.zeros((_whole_tiles(count), self._weights.norms.shape[1]), np.float32)
        states[:count, : self._width] = self._embeddings[ids.numpy()]
        t5_kernel.run(self._weights, tokens, states, prompts, nodes)
        return states[:count, : self._width]


class CompiledT5:
    def __init__(self, stacks: EncoderDecoder) -> None:
        self.encoder = CompiledStack(stacks.encoder, stacks.bridges)
        self.decoder = CompiledStack(stacks.decoder, scale=stacks.scale)
        self.blocks = len(stacks.bridges)  # Of the decoder.


class CompiledBatch(Batch):
    def __init__(self, network: CompiledT5, prompts: Prompts) -> None:
        self._decoder, width = network.decoder, network.decoder.key_value_width
        ends, positions = prompts.last.numpy() + 1, prompts.positions.numpy()
        self._spans = np.stack([ends - prompts.lengths.numpy(), ends], 1)
        self._prompts = np.empty((network.blocks, _whole_tiles(len(positions)), width), np.float32)
        self._nodes = np.empty((network.blocks, 0, width), np.float32)
        owners = (positions == 0).cumsum() - 1
        tokens = Tokens(self._spans[owners], positions, np.empty((len(positions), 0), np.int64))
        network.encoder(prompts.tokens, tokens, self._prompts, self._nodes)

    def run(self, step: Step) -> Tensor:
        blocks, room, width = self._nodes.shape
        if room < step.room:
            self._nodes, kept = np.empty((blocks, step.room, width), np.float32), self._nodes
            self._nodes[:, :room] = kept
        tokens = Tokens(
            self._spans[step.owners.numpy()], step.depths.numpy().copy(), step.paths.numpy().copy()
        )
        return torch.from_numpy(self._decoder(step.tokens, tokens, self._prompts, self._nodes))


def _whole_tiles(rows: int) -> int:
    return rows + -rows % TILE_ROWS


def _panels(weights: list[Tensor]) -> Floats:
    """From each block's [outputs, inputs]."""
    if not weights:
        return np.empty((0, 0, 0, LANES), np.float32)
    outputs, inputs = weights[0].shape
    padded = pad(torch.stack(weights), (0, -inputs % LANES, 0, -outputs % LANES))
    return aligned(torch.unflatten(padded, 1, (-1, LANES)).mT.numpy())
