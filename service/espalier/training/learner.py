"""Gradient steps: batches in, a better network and better item vectors out."""

import copy
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from espalier.models.builtin.items import KnownItems
from espalier.models.builtin.network import Network
from espalier.training.batches import Batch
from espalier.training.covisits import Covisits, CovisitWeight, merge
from espalier.training.habits import Habits
from espalier.training.loss import Negatives, Wanted, loss
from espalier.training.mixture import Mixture, lay_out
from espalier.training.optimizer import Optimizer
from espalier.training.plan import plan_dropout
from espalier.training.start import Start
from espalier.training.targets import find_targets

_ITEM_RATE = 3e-3
_ITEM_DECAY = 0.1
_WARM_UP = 0.1  # Of the run. The rate then falls to zero along a cosine.
_NEGATIVES = 1024
_DECAY_EVERY = 32  # Steps between passes over all items' rows.
_SKIP_EVERY = 16  # Steps, of which one leaves out the lower blocks, so that validation can try that too.
_LEAST_SHARPNESS = 1.0  # An export divides by it.
_CHUNK = 10_000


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
        self._features, self._codes, self._sampling = (
            torch.as_tensor(array, device=device)
            for array in (start.features, codes, weights / weights.sum())
        )
        network.encoder.dropout.p = plan_dropout(start.events)
        habits = Habits.of(start.events) if network.shape.repeats else None
        self._mixture = Mixture(
            network,
            CovisitWeight().to(device),
            known,
            Covisits.of(start.events),
            habits,
            start.events.orders,
            device,
        )
        self._sampling_cdf = self._sampling.cumsum(0)
        self._first_code = torch.tensor(network.first_code[:-1], device=device)

        # The last column of each is the item's bias.
        self._own = torch.as_tensor(np.column_stack([known.vectors, known.biases]), device=device)
        self._projection = nn.Parameter(self._own.new_zeros(start.features.shape[1], self._own.shape[1]))
        self._by_code = nn.Parameter(self._own.new_zeros(network.first_code[-1], self._own.shape[1]))
        self._own_squares = self._own.new_zeros(len(self._own))
        self._steps, self._pending_decay = 0, 0.0
        self._optimizer = Optimizer(
            network, [self._projection, self._by_code], [self._mixture.covisit_weight.terms]
        )

    def step(self, batch: Batch) -> float:
        """Learn from one batch, and return its loss per target."""
        progress = self.events_seen / self._planned_events
        rate_factor = min(0.04 + progress / _WARM_UP, 0.5 + 0.5 * math.cos(math.pi * progress))
        self.events_seen += batch.size

        grid, targets = lay_out(batch, self._network.shape.window), find_targets(batch)
        read, items, moments = (
            torch.as_tensor(array, device=self._device)
            for array in (grid.items, targets.items, targets.moments)
        )
        drawn, log_weights = self._draw_negatives()
        rows, inverse = torch.cat([read.flatten().clamp(min=0), items, drawn]).unique(return_inverse=True)
        own = self._own.index_select(0, rows).requires_grad_()
        of_read, of_items, of_drawn = (
            self._vectors(rows, own).index_select(0, inverse).split([read.numel(), len(items), len(drawn)])
        )
        vectors = of_read[:, :-1].unflatten(0, read.shape) * (read >= 0)[:, :, None]
        mixed = self._mixture(batch, grid, targets, vectors, self._steps % _SKIP_EVERY == _SKIP_EVERY - 1)
        wanted = Wanted(items, moments, of_items, self._codes[items], mixed.on_targets)
        negatives = Negatives(drawn, of_drawn, self._codes[drawn, 0], log_weights)
        value = loss(self._network, mixed.states, mixed.in_all, wanted, negatives)

        value.backward()
        self._optimizer.step(rate_factor)
        self._network.sharpness.data.clamp_(min=_LEAST_SHARPNESS)
        assert own.grad is not None
        self._update_own(rows, own.grad, rate_factor * _ITEM_RATE, batch.size)
        return value.item()

    @torch.no_grad()
    def export(self) -> tuple[Network, KnownItems]:
        """Copies, on the CPU, of what has been learned so far."""
        network, mixture, known = self._network, self._mixture, self._known
        names = "vectors", "biases", "lookalikes", "similarity"
        arrays = {name: np.empty_like(getattr(known, name)) for name in names}
        for first in range(0, len(self._own), _CHUNK):
            rows = slice(first, first + _CHUNK)
            both = self._vectors(rows, self._own[rows])
            lookalikes, similarity, covisits, counts, log_totals = (
                torch.as_tensor(table[rows], device=self._device)
                for table in (known.lookalikes, known.similarity, *mixture.covisits)
            )
            pointed = merge(
                torch.hstack([lookalikes, covisits]),
                torch.hstack([network.likeness(similarity), mixture.covisit_weight(counts, log_totals)]),
                network.sharpness,
            )
            for name, values in zip(names, (both[:, :-1], both[:, -1], *pointed), strict=True):
                arrays[name][rows] = values.cpu().numpy()
        if mixture.habits:
            arrays["habits"] = mixture.habits.table[-1].copy()
        return copy.deepcopy(network).cpu(), replace(known, **arrays)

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
