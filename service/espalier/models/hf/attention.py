"""Attention for a forest of beams: each token sees its request's one context, and its own few ancestors.

The tokens of all requests run through the network as one packed list, so that no matrix product is spent on
padding. Queries are [key heads, tokens, queries per key head, head width].
"""

from collections.abc import Sequence
from typing import Protocol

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


class KeyValues(Protocol):
    """Keys and values that tokens attend to."""

    def scores(self, queries: Tensor) -> Tensor: ...

    def mix(self, weights: Tensor) -> Tensor: ...


class Contexts:
    """Each request's prompt. All of its beams read the one copy, in one product."""

    def __init__(self, keys: Tensor, values: Tensor, padding: Tensor, packing: Packing) -> None:
        """Keys and values are [requests, key heads, length, width], `padding` [requests, 1, 1, length]."""
        self._keys, self._values, self._padding = (
            keys[packing.span],
            values[packing.span],
            padding[packing.span],
        )
        self._packing = packing

    def scores(self, queries: Tensor) -> Tensor:
        padded = self._packing.pad(queries)
        scores = (padded.flatten(2, 3) @ self._keys.mT).add_(self._padding)
        return self._packing.pack(scores.unflatten(2, padded.shape[2:4]))

    def mix(self, weights: Tensor) -> Tensor:
        padded = self._packing.pad(weights)
        return self._packing.pack((padded.flatten(2, 3) @ self._values).unflatten(2, padded.shape[2:4]))


class Paths:
    """Each token's ancestors in its beam, and itself."""

    def __init__(self, keys: Tensor, values: Tensor, bias: Tensor) -> None:
        """Keys and values are [key heads, tokens, depth, width], `bias` [1, tokens, 1, depth]."""
        self._keys, self._values, self._bias = keys, values, bias

    def scores(self, queries: Tensor) -> Tensor:
        return (queries @ self._keys.mT).add_(self._bias)

    def mix(self, weights: Tensor) -> Tensor:
        return weights @ self._values


class Pool:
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


def attend(queries: Tensor, key_heads: int, scale: float, sources: Sequence[KeyValues]) -> Tensor:
    """One softmax over all `sources`. `queries` and the result are [heads, tokens, width]."""
    grouped = queries.unflatten(0, (key_heads, -1)).transpose(1, 2) * scale
    scores = [source.scores(grouped) for source in sources]
    weights = torch.cat(scores, -1).softmax(-1, dtype=torch.float32).to(queries.dtype)
    shares = weights.split([part.shape[-1] for part in scores], -1)
    first, *others = (source.mix(share) for source, share in zip(sources, shares, strict=True))
    return sum(others, first).transpose(1, 2).flatten(0, 1)


def hiding(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """An attention bias that hides the keys where `hidden` is set."""
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def with_room(store: Tensor, dimension: int, size: int) -> Tensor:
    """`store`, or a copy that has at least `size` entries along `dimension`. New entries are unset."""
    if store.shape[dimension] >= size:
        return store
    larger = store.new_empty(*store.shape[:dimension], 2 * size + 64, *store.shape[dimension + 1 :])
    larger.narrow(dimension, 0, store.shape[dimension]).copy_(store)
    return larger
