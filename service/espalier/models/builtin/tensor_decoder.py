"""The retriever's scores in plain torch: the definition, and what serves on a GPU.

Shapes depend only on the numbers of requests and rows, and nothing is read back to the host.
"""

import copy
import math
from collections.abc import Iterator
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Ints
from espalier.models.builtin.arrivals import LIST_LENGTH, Links
from espalier.models.builtin.histories import Histories
from espalier.models.builtin.inputs import MOST_REPEATS, repeat_features
from espalier.models.builtin.items import FLOOR, SPARE_SHARES, WITH_SPARES, KnownItems
from espalier.models.builtin.network import Network
from espalier.models.builtin.shape import Shape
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
        if network.repeat_term:  # Its inputs overflow half precision.
            self.network.repeat_term = copy.deepcopy(network.repeat_term).to(device)
        self.unlike_sids = torch.as_tensor(known.unlike_sids, device=device)
        self.vectors = torch.as_tensor(known.vectors).to(device, dtype)
        self.biases, self.sids, self.lookalikes, self.group_keys, self.group_starts, similarity = (
            torch.as_tensor(array, device=device)
            for array in (known.biases, known.sids, known.lookalikes, keys, starts, known.similarity)
        )
        self.likeness = self.network.likeness(similarity)
        self.members = torch.arange(int(np.diff(starts).max()), device=device)
        self.shares = torch.tensor([1, *SPARE_SHARES], device=device)


@cache
def _fields(shape: Shape, depth: int) -> list[tuple[int, ...]]:
    """The shapes of what `pack_histories` holds for one request."""
    slots, repeats = (1 + shape.window,), MOST_REPEATS if shape.repeats else 0
    inputs = [slots, slots, (1, *slots), (1, *slots), (1, *slots), (1,), (1,)]
    pointers = [(*slots, depth), (*slots, LIST_LENGTH, depth), (*slots, LIST_LENGTH)]
    return [slots, *inputs, *pointers, (repeats, repeat_features(len(shape.types))), (repeats, depth)]


def pack_histories(shape: Shape, links: Links, histories: Histories) -> Ints:
    """int64 [requests, words]: all that a `TensorDecoder` needs of a placement, as two int32 a word.

    That is the known items and the encoder's other inputs; each slot's own SID, its new lookalikes' SIDs and
    their likeness; and the repeat term's features and SIDs. An item or a repeat's code of -1 is padding.
    Floats travel as their bits.
    """
    rows, items, inputs, repeats = histories
    shapes = _fields(shape, links.sids.shape[1])
    ends = list(accumulate(map(math.prod, shapes)))
    packed = np.zeros((len(rows), ends[-1] + ends[-1] % 2), np.int32)
    fields = [
        packed[:, start:end].reshape(len(rows), *field)  # A view, since only the last axis is split.
        for start, end, field in zip([0, *ends], ends, shapes, strict=False)
    ]
    fields[0][:], fields[3][:], fields[-1][:] = -1, shape.window + 1, -1
    arrays = [items, *inputs]
    if len(links.sids):  # Row -1 is padding, which gets no mass, so it may stand for any row.
        lists = links.lists.take(rows)
        arrays += np.maximum(links.sids.take(rows, 0), 0), links.list_sids.take(lists, 0)
        arrays.append(links.list_likeness.take(lists, 0))
    for field, array in zip(fields, arrays, strict=False):
        field[tuple(map(slice, array.shape))] = array.view(np.int32) if array.dtype == np.float32 else array
    if shape.repeats:
        cells = (
            repeats.moments,
            np.arange(len(repeats.moments)) - repeats.moments.searchsorted(repeats.moments),
        )
        fields[-2][cells], fields[-1][cells] = repeats.features.view(np.int32), links.sids[repeats.events]
    return packed.view(np.int64)


class TensorDecoder(Decoder):
    """A code's probability is the mass of the items below it, over the mass below its prefix.

    The generator hands out a mass of 1 among known items. Pointers add to that, each a SID with a mass.
    """

    normalized = True

    def __init__(self, weights: TensorWeights, packed: Tensor) -> None:
        """`packed` is from `pack_histories`."""
        self._weights = weights
        network, requests = weights.network, len(packed)
        shapes = _fields(network.shape, len(weights.vocab_sizes))
        sizes = [math.prod(shape) for shape in shapes]
        parts = packed.view(torch.int32)[:, : sum(sizes)].long().split(sizes, 1)
        items, types, gaps, ages, lapses, newest, goals, waits, own_sids, new_sids, new_likeness, *repeats = (
            part.reshape(requests, *shape) for part, shape in zip(parts, shapes, strict=True)
        )
        present, items = (items >= 0)[:, :, None], items.clamp(min=0)
        vectors = weights.vectors[items] * present
        states, odds = network.encoder(
            vectors, types, gaps, ages, lapses, _floats(newest).to(vectors.dtype), goals, waits
        )
        self._states = states[:, 0]
        repeat, alike = (odds[:, :, 0, :, None].float().exp() * present[:, None]).unbind(1)
        pointers = [  # SIDs [requests, pointers, depth] and their masses.
            (own_sids, repeat.flatten(1)),
            (new_sids.flatten(1, 2), (alike * _floats(new_likeness)).flatten(1)),
            (
                weights.sids[weights.lookalikes[items]].flatten(1, 2),
                (alike * weights.likeness[items]).flatten(1),
            ),
            (
                weights.unlike_sids.expand(requests, -1, -1),
                repeat.new_full((requests, len(weights.unlike_sids)), network.shape.prior),
            ),
        ]
        if network.repeat_term:
            features, sids = repeats
            moments = torch.arange(requests * MOST_REPEATS, device=packed.device) // MOST_REPEATS
            again = network.repeat_term(_floats(features).flatten(0, 1), moments, self._states.float())
            pointers.append((sids.clamp(min=0), again.view(requests, -1).exp() * (sids[:, :, 0] >= 0)))
        self._pointer_sids = torch.cat([sids.int() for sids, _ in pointers], 1)
        self._pointer_masses = torch.cat([masses for _, masses in pointers], 1)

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


def _floats(words: Tensor) -> Tensor:
    return words.int().view(torch.float32)
