"""Attention for a forest of beams: each token sees its request's one prompt, and its own few ancestors.

The tokens of all requests run through the network as one packed list, so that no matrix product is spent on
padding. Queries are [key heads, tokens, queries per key head, head width].
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Ints


class Packing:
    """Moves between packed tokens and one padded row per request, for the requests in `span`."""

    def __init__(self, owners: Ints, device: torch.device) -> None:
        """`owners` is each token's request, ascending."""
        self.span = slice(int(owners[0]), int(owners[-1]) + 1)
        counts = np.bincount(owners - owners[0])
        self._shape = len(counts), int(counts.max())
        self._places = None  # Of the tokens in the padded rows, if there is any padding.
        if counts.min() < counts.max():
            present = np.arange(counts.max()) < counts[:, None]
            self._places = torch.from_numpy(np.flatnonzero(present)).to(device)

    def pad(self, packed: Tensor) -> Tensor:
        """[heads, tokens, ...] to [requests, heads, longest, ...], with zeros as padding."""
        if self._places is not None:
            padded = packed.new_zeros(len(packed), self._shape[0] * self._shape[1], *packed.shape[2:])
            packed = padded.index_copy_(1, self._places, packed)
        return torch.unflatten(packed, 1, self._shape).transpose(0, 1)

    def pack(self, padded: Tensor) -> Tensor:
        packed = padded.transpose(0, 1).flatten(1, 2)
        return packed if self._places is None else packed.index_select(1, self._places)


class KeyValues(NamedTuple):
    """What tokens attend to. `bias` is added to the scores, and is -inf at padding."""

    keys: Tensor
    values: Tensor
    bias: Tensor


class KVCache:
    """One layer's keys and values for the tokens of all beams. Each is stored once, by its node's number."""

    def __init__(self) -> None:
        self._stored: Tensor | None = None  # [keys and values, key heads, nodes, width]

    def paths(self, new: Tensor, paths: Tensor, size: int) -> Tensor:
        """Store `new` under each path's last node, which is below `size`, and return the whole paths.

        `new` is [keys and values, key heads, tokens, width]. The result has the depth before the width.
        """
        self._stored = with_room(new[:, :, :0] if self._stored is None else self._stored, 2, size)
        self._stored.index_copy_(2, paths[:, -1], new)
        return torch.unflatten(self._stored.index_select(2, paths.flatten()), 2, paths.shape)


def attend(queries: Tensor, scale: float, packing: Packing, prompts: KeyValues, paths: KeyValues) -> Tensor:
    """One softmax over each token's prompt and its path. `queries` and the result are [heads, tokens, width].

    `prompts` is [requests, key heads, length, width], with a bias of [requests, 1, 1, length]. All of a
    request's beams read its one copy, in one product. `paths` holds each token's ancestors and itself:
    [key heads, tokens, depth, width], with a bias of [1, tokens, 1, depth].
    """
    grouped = queries.unflatten(0, (len(paths.keys), -1)).transpose(1, 2) * scale
    keys, values, padding = (part[packing.span] for part in prompts)
    padded = packing.pad(grouped)
    rows = padded.shape[2:4]
    prompt_scores = packing.pack((padded.flatten(2, 3) @ keys.mT).add_(padding).unflatten(2, rows))
    path_scores = (grouped @ paths.keys.mT).add_(paths.bias)

    weights = torch.cat([prompt_scores, path_scores], -1).softmax(-1, dtype=torch.float32).to(queries.dtype)
    on_prompt, on_path = weights.tensor_split([prompt_scores.shape[-1]], -1)
    from_prompt = packing.pack((packing.pad(on_prompt).flatten(2, 3) @ values).unflatten(2, rows))
    return (from_prompt + on_path @ paths.values).transpose(1, 2).flatten(0, 1)


def mask_bias(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """An attention bias that hides the keys where `hidden` is set."""
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def with_room(store: Tensor, dimension: int, size: int) -> Tensor:
    """`store`, or a copy that has at least `size` entries along `dimension`. New entries are unset."""
    if store.shape[dimension] >= size:
        return store
    larger = store.new_empty(*store.shape[:dimension], 2 * size + 64, *store.shape[dimension + 1 :])
    larger.narrow(dimension, 0, store.shape[dimension]).copy_(store)
    return larger
