"""A checkpoint's network in the form that is fastest on its device."""

from collections.abc import Callable
from functools import partial

import torch

from espalier.models.hf.batches import Batch, CausalBatch, EncoderDecoderBatch, Prompts
from espalier.models.hf.compiled import FEED_FORWARDS, CompiledBatch, CompiledT5
from espalier.models.hf.families import causal_stack, t5_stacks
from espalier.models.hf.layout import Layout
from espalier.models.hf.library import Transformer
from espalier.models.hf.linear import Linear, fastest_linear
from espalier.models.hf.stack import Stack

# The most parameters of a small network. Above this the products outweigh the calls, and torch may have
# several threads for them.
MOST_SMALL = 20_000_000


class Network:
    """The layers, and the work on them that all requests share."""

    read: Callable[[Prompts], Batch]
    skipped = 0  # How many tokens start every prompt, and have been read already.

    def __init__(self, network: Transformer, layout: Layout, longest_prompt: int) -> None:
        """It takes the layers out of `network`."""
        self.device: torch.device = network.device
        self.dtype: torch.dtype = network.dtype
        self.longest_prompt, depth = longest_prompt, len(layout.start) + len(layout.tokens) - 1
        positions = longest_prompt + depth
        if not network.config.is_encoder_decoder:
            stack, fixed = causal_stack(network, positions), layout.fixed_prefix
            prefix = CausalBatch(stack, None, Prompts.of([fixed], self.device)) if fixed else None
            self.read, self.skipped = partial(CausalBatch, stack, prefix), len(fixed)
        elif _compiles(network):
            stacks = t5_stacks(network, positions, Linear)
            self.read, stack = partial(CompiledBatch, CompiledT5(stacks)), stacks.decoder
        else:
            stacks = t5_stacks(network, positions, fastest_linear)
            self.read, stack = partial(EncoderDecoderBatch, stacks), stacks.decoder
        self.token_bytes = _token_bytes(stack, depth, positions)


def _token_bytes(stack: Stack, depth: int, positions: int) -> int:
    """About the working memory of one token: its keys and values, its path's, and the widest products."""
    key_values = (len(stack.blocks) + depth) * 2 * stack.key_heads * stack.head_width
    hidden, scores = stack.blocks[0].feed_forward.up.weight.shape[0], stack.heads * positions
    return (key_values + 3 * hidden) * stack.embeddings.element_size() + 3 * 4 * scores


def _compiles(network: Transformer) -> bool:
    return (
        (network.device.type, network.dtype) == ("cpu", torch.float32)
        and (network.config.dense_act_fn, network.config.is_gated_act) in FEED_FORWARDS
        and network.num_parameters() <= MOST_SMALL
    )
