"""The retriever's scores in plain torch: the definition, and what serves on a GPU.

Shapes depend only on the numbers of requests and rows, and nothing is read back to the host.
"""

import copy
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Ints
from espalier.models.builtin.arrivals import LIST_LENGTH, Links
from espalier.models.builtin.items import FLOOR, SPARE_SHARES, WITH_SPARES, KnownItems
from espalier.models.builtin.network import Network
from espalier.search.decoder import Decoder

_FIXED_POINT = 2**30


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


def pack_histories(links: Links, histories: Sequence[Ints], window: int) -> Ints:
    """int32 [requests, window * fields], oldest first: all that a `TensorDecoder` needs of a placement.

    The fields are the known item (-1 for padding), its SID, its new lookalikes' SIDs, and their likeness.
    """
    rows = np.concatenate(histories, dtype=np.int64)
    owners = np.arange(len(histories)).repeat([len(history) for history in histories])
    readable = links.items[rows] >= 0
    rows, lengths = rows[readable], np.bincount(owners[readable], minlength=len(histories))
    lists = links.lists[rows]
    fields = [
        links.items[rows, None],
        links.sids[rows],
        links.list_sids.reshape(len(links.list_sids), -1).take(lists, 0),
        (links.list_likeness.take(lists, 0) * _FIXED_POINT).astype(np.int32),
    ]
    packed = np.zeros((len(histories), window, sum(field.shape[1] for field in fields)), np.int32)
    packed[:, :, 0] = -1
    packed[np.arange(window) < lengths[:, None]] = np.hstack(fields)
    return packed.reshape(len(histories), -1)


class TensorDecoder(Decoder):
    """A code's probability is the mass of the items below it, over the mass below its prefix.

    The generator hands out a mass of 1 among known items. Pointers add to that, each a SID with a mass.
    """

    normalized = True

    def __init__(self, weights: TensorWeights, packed: Tensor) -> None:
        """`packed` is from `pack_histories`."""
        self._weights = weights
        fields = packed.unflatten(1, (weights.network.shape.window, -1))  # [requests, window, fields]
        items, lengths = fields[:, :, 0].clamp(min=0), (fields[:, :, 0] >= 0).sum(1)
        listed_sids = fields[:, :, 1:-LIST_LENGTH].unflatten(2, (1 + LIST_LENGTH, -1)).int()
        new_likeness = fields[:, :, -LIST_LENGTH:] / _FIXED_POINT

        states, odds = weights.network.read(weights.vectors[items])
        requests = torch.arange(len(items), device=items.device)
        self._states = states[requests, lengths]  # [requests, width]
        # [requests, window, 1] each
        repeat, alike = odds[requests, :, lengths, :, None].float().exp().unbind(1)
        sids = torch.cat([listed_sids, weights.sids[weights.lookalikes[items]]], 2)
        masses = torch.cat([repeat, alike * new_likeness, alike * weights.likeness[items]], 2)
        self._pointer_sids, self._pointer_masses = sids.flatten(1, 2), masses.flatten(1)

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
