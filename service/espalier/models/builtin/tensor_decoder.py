"""The retriever's scores in plain torch: the definition, and what serves on a GPU.

Shapes depend only on the numbers of requests and rows, and nothing is read back to the host.
"""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from espalier.models.builtin.items import (
    FLOOR,
    SPARE_OF_GENERATED,
    SPARE_OF_LOOKALIKE,
    SPARE_SHARES,
    KnownItems,
)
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
        self.spare_shares = torch.tensor(SPARE_SHARES, device=device)


class TensorDecoder(Decoder):
    normalized = True

    def __init__(self, weights: TensorWeights, inputs: Tensor) -> None:
        """Read `inputs`, int64 [requests, length]: known items, oldest first, then -1 as padding."""
        self._weights = weights
        items = inputs.clamp(min=0)
        states, odds = weights.network.read(weights.vectors[items])
        requests, last = torch.arange(len(inputs), device=inputs.device), (inputs >= 0).sum(1)
        self._states = states[requests, last]  # [requests, width]
        repeat, alike = odds[requests, :, last].float().exp().unbind(1)  # [requests, length] each

        # A pointer is a known item with two masses: its own, and its spare SIDs'. The generator's total is 1.
        alike = alike[:, :, None] * weights.likeness[items]
        own = torch.cat([repeat[:, :, None], alike[:, :, 1:]], 2)
        self._pointer_masses = torch.stack([own, SPARE_OF_LOOKALIKE * alike], 3).flatten(1, 2)
        self._pointer_sids = weights.sids[weights.lookalikes[items].flatten(1)]

    def logits(self, owners: Tensor, codes: Tensor, levels: range) -> Iterator[Tensor]:
        weights = self._weights
        group_codes = weights.network.shape.group_codes
        codes = codes.clamp(min=0)
        states = self._states[owners]
        generated = torch.ones(len(owners), 1, device=owners.device)  # The generator's mass on the prefix.
        for level in range(levels.stop):
            if level < len(group_codes):
                children = generated * weights.network.code_logits(states, codes, level).float().softmax(1)
                if level + 1 < levels.stop:
                    generated = children.gather(1, codes[:, level, None])
            if level in levels:
                masses = self._spread(self._pointer_sids[owners], self._pointer_masses[owners], codes, level)
                if level < len(group_codes):
                    masses += (1 + SPARE_OF_GENERATED) * children
                else:
                    masses += generated * self._spread(*self._members(states, codes), codes, level)
                masses += FLOOR * masses.sum(1, keepdim=True) + FLOOR**3
                yield (masses / masses.sum(1, keepdim=True)).log()

    def _members(self, states: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The SIDs [rows, members, depth] in each row's group, and their masses [rows, members, 2] within it."""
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
        shares = scores.masked_fill(~present, -1e30).softmax(1) * present
        return weights.sids[items], torch.stack([shares, SPARE_OF_GENERATED * shares], 2)

    def _spread(self, sids: Tensor, masses: Tensor, codes: Tensor, level: int) -> Tensor:
        """Sum, by their code at `level`, the masses of the items that continue each row's prefix."""
        weights = self._weights
        last = level == len(weights.vocab_sizes) - 1
        masses = masses * (sids[:, :, :level] == codes[:, None, :level]).all(2, keepdim=True)
        sums = masses.new_zeros(len(masses), weights.stride if last else weights.vocab_sizes[level], 2)
        own, spare = sums.scatter_add_(1, sids[:, :, level, None].long().expand_as(masses), masses).unbind(2)
        if last:
            return torch.cat([own, (weights.spare_shares[:, None] * spare[:, None]).flatten(1)], 1)
        return own + spare
