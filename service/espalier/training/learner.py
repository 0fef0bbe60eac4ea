"""Gradient steps: windows of histories in, a better network and better item vectors out."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from espalier.arrays import Ints
from espalier.models.builtin.items import KnownItems
from espalier.models.builtin.network import Network
from espalier.training.covisits import Covisits, CovisitWeight, merge
from espalier.training.events import EventLog
from espalier.training.loss import Negatives, Windows, loss
from espalier.training.start import Start

_RATE = 3e-3
_ITEM_RATE = 3e-3
_WEIGHT_DECAY = 0.1
_ITEM_DECAY = 0.1
_WARM_UP = 0.1  # Of the run. The rate then falls to zero along a cosine.
_NEGATIVES = 1024
_DECAY_EVERY = 32  # Steps between passes over all items' rows.
_LEAST_SHARPNESS = 1.0  # An export divides by it.
_CHUNK = 10_000


def batches(events: EventLog, window: int, size: int, rng: np.random.Generator) -> Iterator[Ints]:
    """One epoch, as items [windows, length] padded with -1, with about `size` events in each batch.

    All of a long history trains, cut at new places in each epoch. Windows of like length go together.
    """
    before = np.arange(len(events)) - events.firsts
    long = np.isin(events.firsts, events.firsts[before == window + 1])
    phase = rng.integers(window + 1, size=len(events))[events.firsts] * long
    starts = np.flatnonzero((before == 0) | ((before + phase) % (window + 1) == 0))
    lengths = np.diff(starts, append=len(events))
    order = np.argsort(lengths * rng.uniform(1, 1.25, len(lengths)))
    groups = np.split(order, np.flatnonzero(np.diff(lengths[order].cumsum() // size)) + 1)
    for group in rng.permutation(len(groups)):
        windows = groups[group]
        offsets = np.arange(lengths[windows].max())
        inside = offsets < lengths[windows, None]
        yield np.where(inside, events.items[(starts[windows, None] + offsets) * inside], -1)


class Learner:
    """An item's vector is a row of its own, plus a projection of its content, plus a row for each group code.

    Only the items that a batch touches are computed and updated, so a step costs the same in any catalog.
    """

    def __init__(self, start: Start, planned_events: int, device: str) -> None:
        self.events_seen = 0
        self._planned_events, self._device = planned_events, device
        self._known = known = start.model.known
        self._network = network = copy.deepcopy(start.model.network).to(device).train().requires_grad_()
        codes = known.sids[:, : len(network.shape.group_codes)].astype(np.int64)
        weights = np.sqrt(np.bincount(start.events.items, minlength=len(codes)) + 1.0)
        self._features, self._lookalikes, self._similarity, self._codes, self._sampling = (
            torch.as_tensor(array, device=device)
            for array in (start.features, known.lookalikes, known.similarity, codes, weights / weights.sum())
        )
        self._covisits, self._covisit_weight = Covisits.of(start.events, device), CovisitWeight().to(device)
        self._sampling_cdf = self._sampling.cumsum(0)
        self._first_code = torch.tensor(network.first_code[:-1], device=device)

        # The last column of each is the item's bias.
        self._own = torch.as_tensor(np.column_stack([known.vectors, known.biases]), device=device)
        self._projection = nn.Parameter(self._own.new_zeros(start.features.shape[1], self._own.shape[1]))
        self._by_code = nn.Parameter(self._own.new_zeros(network.first_code[-1], self._own.shape[1]))
        self._own_squares = self._own.new_zeros(len(self._own))
        self._steps, self._pending_decay = 0, 0.0
        self._optimizer = _optimizer(network, self._covisit_weight, [self._projection, self._by_code])

    def step(self, batch: Ints) -> float:
        """Learn from one batch, and return its loss per event."""
        progress = self.events_seen / self._planned_events
        rate_factor = min(0.04 + progress / _WARM_UP, 0.5 + 0.5 * math.cos(math.pi * progress))
        self.events_seen += int((batch >= 0).sum())

        items = torch.as_tensor(batch, device=self._device).long()
        filled, (drawn, log_weights) = items.clamp(min=0), self._draw_negatives()
        rows, inverse = torch.cat([filled.flatten(), drawn]).unique(return_inverse=True)
        own = self._own.index_select(0, rows).requires_grad_()
        vectors = self._vectors(rows, own).index_select(0, inverse).split([items.numel(), len(drawn)])
        codes, lookalikes, similarity = (
            functional.embedding(filled, table) for table in (self._codes, self._lookalikes, self._similarity)
        )
        covisits = Covisits(*(functional.embedding(filled, table) for table in self._covisits))
        windows = Windows(
            items, vectors[0].unflatten(0, items.shape), codes, lookalikes, similarity, covisits
        )
        negatives = Negatives(drawn, vectors[1], self._codes[drawn, 0], log_weights)
        value = loss(self._network, self._covisit_weight, windows, negatives)

        for group in self._optimizer.param_groups:
            group["lr"] = rate_factor * group["peak"]
        self._optimizer.zero_grad()
        value.backward()
        self._optimizer.step()
        self._network.sharpness.data.clamp_(min=_LEAST_SHARPNESS)
        assert own.grad is not None
        self._update_own(rows, own.grad, rate_factor * _ITEM_RATE, batch.size)
        return value.item()

    @torch.no_grad()
    def export(self) -> tuple[Network, KnownItems]:
        """Copies, on the CPU, of what has been learned so far."""
        network, names = self._network, ("vectors", "biases", "lookalikes", "similarity")
        arrays = {name: np.empty_like(getattr(self._known, name)) for name in names}
        for first in range(0, len(self._own), _CHUNK):
            rows = slice(first, first + _CHUNK)
            both = self._vectors(rows, self._own[rows])
            covisits, counts, log_totals = (table[rows] for table in self._covisits)
            pointed = merge(
                torch.hstack([self._lookalikes[rows], covisits]),
                torch.hstack(
                    [network.likeness(self._similarity[rows]), self._covisit_weight(counts, log_totals)]
                ),
                network.sharpness,
            )
            for name, values in zip(names, (both[:, :-1], both[:, -1], *pointed), strict=True):
                arrays[name][rows] = values.cpu().numpy()
        return copy.deepcopy(network).cpu(), replace(self._known, **arrays)

    def _vectors(self, rows: Tensor | slice, own: Tensor) -> Tensor:
        vectors = torch.addmm(own, self._features[rows], self._projection)
        for codes in (self._codes[rows] + self._first_code).T:
            vectors = vectors + self._by_code.index_select(0, codes)
        return vectors

    def _draw_negatives(self) -> tuple[Tensor, Tensor]:
        """Distinct items, and the log of how many items each stands for. A small catalog is taken whole.

        One is drawn from each of equal stretches of the SID order, so the sample covers the whole catalog.
        """
        if len(self._own) <= _NEGATIVES:
            return torch.arange(len(self._own), device=self._device), self._own.new_zeros(len(self._own))
        points = (torch.arange(_NEGATIVES) + torch.rand(_NEGATIVES, dtype=torch.float64)) / _NEGATIVES
        drawn = torch.searchsorted(self._sampling_cdf[:-1], points.to(self._device))
        items, times = drawn.unique_consecutive(return_counts=True)
        return items, (times / (_NEGATIVES * self._sampling[items])).log().float()

    def _update_own(self, rows: Tensor, gradient: Tensor, rate: float, events: int) -> None:
        """Divide a row's step by its root mean square gradient so far, as if it began with one event."""
        self._steps += 1
        self._own_squares[rows] += gradient.square().mean(1)
        spread = ((self._own_squares[rows] + events**-2) / self._steps).sqrt()
        self._own.index_add_(0, rows, gradient * (-rate / spread[:, None]))
        self._pending_decay += rate * _ITEM_DECAY
        if self._steps % _DECAY_EVERY == 0:
            self._own *= math.exp(-self._pending_decay)
            self._pending_decay = 0.0


def _optimizer(
    network: Network, covisit_weight: CovisitWeight, item_matrices: list[nn.Parameter]
) -> torch.optim.Optimizer:
    """Matrices decay. The few numbers that are log-odds have far to go, and move faster."""
    matrices = [*item_matrices, *(part.weight for part in network.modules() if isinstance(part, nn.Linear))]
    log_odds = [network.attention_by_age, network.pointer_by_age, network.sharpness, covisit_weight.terms]
    grouped = {id(parameter) for parameter in (*matrices, *log_odds)}
    groups = [
        {"params": matrices, "peak": _RATE, "weight_decay": _WEIGHT_DECAY},
        {"params": log_odds, "peak": 5 * _RATE},
        {
            "params": [parameter for parameter in network.parameters() if id(parameter) not in grouped],
            "peak": _RATE,
        },
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)
