"""The retriever's scores in plain torch: the definition, and what serves on a GPU.

Shapes depend only on the numbers of requests and rows, and nothing is read back to the host.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Ints
from espalier.models.builtin.arrivals import Links
from espalier.models.builtin.items import FLOOR, SPARE_SHARES, WITH_SPARES, KnownItems
from espalier.models.builtin.network import Network
from espalier.search.decoder import Decoder


class TensorWeights:
    """A model's arrays on a device. In half precision, probabilities are still summed in float32."""

    def __init__(
        self, network: Network, known: KnownItems, vocab_sizes: tuple[int, ...], device: str, half: bool
    ) -> None:
        dtype = torch.float16 if half else torch.float32
        keys, starts = known.groups(network.shape.group_codes)
        self.vocab_sizes, self.stride = vocab_sizes, known.stride
        self.network = copy.deepcopy(network).to(device, dtype).eval().requires_grad_(False)
        self.vectors = torch.as_tensor(known.vectors).to(device, dtype)
        self.biases, self.sids, self.lookalikes, self.group_keys, self.group_starts, similarity = (
            torch.as_tensor(array, device=device)
            for array in (known.biases, known.sids, known.lookalikes, keys, starts, known.similarity)
        )
        self.likeness = self.network.likeness(similarity)
        self.members = torch.arange(int(np.diff(starts).max()), device=device)
        self.shares = torch.tensor([1, *SPARE_SHARES], device=device)


class TensorHistories(NamedTuple):
    """A batch of histories, oldest first and padded to the window. Nothing else of a placement is read."""

    items: Tensor  # int32 [requests, window]: known items, then -1.
    sids: Tensor  # int32 [requests, window, depth]
    new_sids: Tensor  # int32 [requests, window, new lookalikes, depth]
    new_likeness: Tensor  # float32 [requests, window, new lookalikes]

    @classmethod
    def gather(cls, links: Links, histories: Sequence[Ints], window: int) -> Self:
        """On the host."""
        rows = np.concatenate(histories).astype(np.int64, copy=False)
        owners = np.arange(len(histories)).repeat([len(history) for history in histories])
        readable = links.items[rows] >= 0
        filled = np.arange(window) < np.bincount(owners[readable], minlength=len(histories))[:, None]
        rows = rows[readable]
        items, lists = np.full(filled.shape, -1, np.int32), np.zeros(filled.shape, np.int32)
        sids = np.zeros((*filled.shape, links.sids.shape[1]), np.int32)
        items[filled], lists[filled], sids[filled] = links.items[rows], links.lists[rows], links.sids[rows]
        new = (table.take(lists, 0) for table in (links.list_sids, links.list_likeness))
        return cls(*map(torch.from_numpy, (items, sids, *new)))

    def to(self, device: str) -> Self:
        return type(self)(*(tensor.to(device) for tensor in self))


class TensorDecoder(Decoder):
    """A code's probability is the mass of the items below it, over the mass below its prefix.

    The generator hands out a mass of 1 among known items. Pointers add to that, each a SID with a mass.
    """

    normalized = True

    def __init__(self, weights: TensorWeights, histories: TensorHistories) -> None:
        self._weights = weights
        items = histories.items.clamp(min=0)
        states, odds = weights.network.read(weights.vectors[items])
        requests, last = torch.arange(len(items), device=items.device), (histories.items >= 0).sum(1)
        self._states = states[requests, last]  # [requests, width]
        repeat, alike = odds[requests, :, last, :, None].float().exp().unbind(1)  # [requests, window, 1] each
        sids = [histories.sids[:, :, None], weights.sids[weights.lookalikes[items]], histories.new_sids]
        masses = [repeat, alike * weights.likeness[items], alike * histories.new_likeness]
        self._pointer_sids, self._pointer_masses = (
            torch.cat(parts, 2).flatten(1, 2) for parts in (sids, masses)
        )

    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterator[Tensor]:
        weights = self._weights
        group_levels = len(weights.network.shape.group_codes)
        codes = codes.clamp(min=0)
        states = self._states[owners]
        generated = torch.ones(len(owners), 1, device=owners.device)  # The generator's mass on the prefix.
        for level in range(levels.stop):
            if level < group_levels:
                children = generated * weights.network.code_logits(states, codes, level).float().softmax(1)
                if level + 1 < levels.stop:
                    generated = children.gather(1, codes[:, level, None])
            elif level in levels:
                children = generated * self._spread(*self._members(states, codes), codes, level)
            if level in levels:
                masses = self._spread(self._pointer_sids[owners], self._pointer_masses[owners], codes, level)
                if level + 1 < len(weights.vocab_sizes):
                    masses += WITH_SPARES * children
                else:
                    masses += (weights.shares[:, None] * children[:, None, : weights.stride]).flatten(1)
                total = masses.sum(1, keepdim=True)
                yield (
                    (masses / total)
                    .log()
                    .clamp(min=FLOOR)
                    .masked_fill(total == 0, -math.log(masses.shape[1]))
                )

    def _members(self, states: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The SIDs [rows, members, depth] in each row's group, and their shares [rows, members] of it."""
        weights = self._weights
        key = torch.zeros_like(codes[:, 0])
        for level, size in enumerate(weights.network.shape.group_codes):
            key = key * size + codes[:, level]
        first, end = (
            weights.group_starts[torch.searchsorted(weights.group_keys, key, right=right)]
            for right in (False, True)
        )
        items = first[:, None] + weights.members
        present = items < end[:, None]
        items = items * present
        scores = (weights.vectors[items] @ states[:, :, None])[:, :, 0].float() + weights.biases[items]
        return weights.sids[items], scores.masked_fill(~present, -1e30).softmax(1) * present

    def _spread(self, sids: Tensor, masses: Tensor, codes: Tensor, level: int) -> Tensor:
        """Sum, by their code at `level`, the masses of the SIDs that continue each row's prefix."""
        masses = masses * (sids[:, :, :level] == codes[:, None, :level]).all(2)
        sums = masses.new_zeros(len(masses), self._weights.vocab_sizes[level])
        return sums.scatter_add_(1, sids[:, :, level].long(), masses)
