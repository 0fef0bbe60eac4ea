"""Attention for a forest of beams: each token sees its request's one prompt, and its own few ancestors.

The tokens of all requests run through the network as one packed list, so that no matrix product is spent on
padding. Queries, and what attention gives for them, are [tokens, heads, head width].
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from espalier.arrays import Ints


class Packing(NamedTuple):
    """Moves between packed tokens and one padded row for each of a run of requests."""

    requests: int
    longest: int
    first: int = 0  # The number of the first request.
    places: Tensor | None = None  # Of the tokens in the padded rows, if there is any padding.

    @classmethod
    def of(cls, owners: Ints, device: torch.device) -> Self:
        """`owners` is each token's request, ascending."""
        counts, places = np.bincount(owners - owners[0]), None
        if counts.min() < counts.max():
            places = torch.from_numpy(np.flatnonzero(np.arange(counts.max()) < counts[:, None])).to(device)
        return cls(len(counts), int(counts.max()), int(owners[0]), places)

    def pad(self, packed: Tensor) -> Tensor:
        """[tokens, heads, ...] to [requests, heads, longest, ...], with zeros as padding."""
        if self.places is not None:
            padded = packed.new_zeros(self.requests * self.longest, *packed.shape[1:])
            packed = padded.index_copy_(0, self.places, packed)
        return packed.view(self.requests, self.longest, *packed.shape[1:]).transpose(1, 2)

    def pack(self, padded: Tensor) -> Tensor:
        packed = padded.transpose(1, 2).flatten(0, 1)
        return packed if self.places is None else packed.index_select(0, self.places)


class KeyValues(NamedTuple):
    """What is attended to: [rows, key heads, length, head width]. A row is a prompt, or one token's path."""

    keys: Tensor
    values: Tensor
    bias: Tensor  # Broadcasts to the scores [rows, heads, queries, length], and is -inf at padding.

    def within(self, packing: Packing) -> "KeyValues":
        """The prompts of its requests."""
        if packing.requests == self.keys.shape[0]:
            return self
        return KeyValues(*(part.narrow(0, packing.first, packing.requests) for part in self))


def attend_to_prompts(queries: Tensor, scale: float, packing: Packing, prompts: KeyValues) -> Tensor:
    keys, values, bias = prompts.within(packing)
    grouped = keys.shape[1] < queries.shape[1]
    return packing.pack(
        scaled_dot_product_attention(
            packing.pad(queries), keys, values, bias, scale=scale, enable_gqa=grouped
        )
    )


def attend_to_paths(queries: Tensor, scale: float, paths: KeyValues) -> Tensor:
    return scaled_dot_product_attention(queries[:, :, None], *paths, scale=scale)[:, :, 0]


def attend_to_both(
    queries: Tensor, scale: float, packing: Packing, prompts: KeyValues, paths: KeyValues
) -> Tensor:
    """One softmax over each token's prompt and its path. A request's beams read its prompt in one product."""
    keys, values, padding = prompts.within(packing)
    grouped = torch.unflatten(queries * scale, 1, (keys.shape[1], -1))  # By key head.

    def by_request(packed: Tensor, matrices: Tensor) -> Tensor:
        return packing.pad(packed).flatten(2, 3) @ matrices

    def by_token(padded: Tensor) -> Tensor:
        return packing.pack(torch.unflatten(padded, 2, grouped_rows))

    grouped_rows = packing.longest, grouped.shape[2]
    prompt_scores = by_token(by_request(grouped, keys.mT).add_(padding))
    path_scores = (grouped @ paths.keys.mT).add_(paths.bias)
    weights = torch.cat([prompt_scores, path_scores], 3).softmax(3, dtype=torch.float32).to(queries.dtype)
    on_prompt, on_path = weights.split([keys.shape[2], paths.keys.shape[2]], 3)
    return (by_token(by_request(on_prompt, values)) + torch.matmul(on_path, paths.values)).flatten(1, 2)


def mask_bias(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """An attention bias that hides the keys where `hidden` is set."""
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def with_room(store: Tensor, rows: int) -> Tensor:
    """`store`, or a copy that has `rows` rows if that is more. New rows are unset."""
    if store.shape[0] >= rows:
        return store
    larger = store.new_empty(rows, *store.shape[1:])
    larger[: store.shape[0]] = store
    return larger
