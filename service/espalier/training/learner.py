"""Gradient steps: windows of histories in, a better network and better item vectors out."""

import copy
import math
import os
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from espalier.arrays import Floats, Ints
from espalier.models.builtin.items import KnownItems
from espalier.models.builtin.network import Network
from espalier.training.events import Events
from espalier.training.start import Start

X = lambda name, default: float(os.environ.get(name, default))
DROPOUT = X("DROP", 0.4)
_RATE = X("LR", 3e-3)
_ITEM_RATE = X("ILR", 3e-3)
_WEIGHT_DECAY = X("WD", 0.1)
_ITEM_DECAY = X("IWD", 0.1)
_NEGATIVES = int(X("NEG", 1024))
_DECAY_EVERY = 32
_CHUNK = 100_000


def batches(events: Events, window: int, size: int, rng: np.random.Generator) -> Iterator[Ints]:
    """One epoch, as items [windows, length] padded with -1, with about `size` events in each batch.

    A long history is cut at new places in each epoch, so that all of it trains. Windows of like length go together.
    """
    before = np.arange(len(events)) - events.firsts
    long = np.isin(events.firsts, events.firsts[before == window + 1])
    phase = rng.integers(window + 1, size=len(events))[events.firsts] * long
    starts = np.flatnonzero((before == 0) | ((before + phase) % (window + 1) == 0))
    lengths = np.diff(starts, append=len(events))
    order = np.argsort(lengths * rng.uniform(1, X("JIT", 1.5), len(lengths)))
    cuts = np.flatnonzero(np.diff(lengths[order].cumsum() // size)) + 1
    groups = np.split(order, cuts)
    for group in rng.permutation(len(groups)):
        windows = groups[group]
        offsets = np.arange(lengths[windows].max())
        inside = offsets < lengths[windows, None]
        yield np.where(inside, events.items[(starts[windows, None] + offsets) * inside], -1)


class Learner:
    """An item's vector is a row of its own, plus its content's projection, plus its group's codes.

    Only the rows that a batch touches are computed and updated, so a step costs the same in any catalog.
    """

    def __init__(self, beginning: Start, planned_events: int, device: str) -> None:
        self.network = network = copy.deepcopy(beginning.model.network).to(device).train().requires_grad_()
        self.events_seen, self._planned_events = 0, planned_events
        start, features, shape = beginning.model.known, beginning.features, network.shape
        counts = np.bincount(beginning.events.items, minlength=len(features))
        self._start, self._device = start, device
        self._features, self._lookalikes, self._similarity = (
            torch.as_tensor(array, device=device) for array in (features, start.lookalikes, start.similarity)
        )
        self._codes = torch.as_tensor(start.sids[:, : len(shape.group_codes)], device=device).long()
        self._first_code = torch.tensor(network.first_code[:-1], device=device)

        # The last column of each of these is the item's bias.
        self._own = torch.as_tensor(np.column_stack([start.vectors, start.biases]), device=device)
        self._projection = nn.Parameter(torch.zeros(features.shape[1], shape.width + 1, device=device))
        self._by_code = nn.Parameter(torch.zeros(network.first_code[-1], shape.width + 1, device=device))
        self._own_squares = torch.zeros(len(self._own), device=device)
        self._steps, self._owed_decay = 0, 0.0

        matrices = [
            self._projection,
            self._by_code,
            *(m.weight for m in network.modules() if isinstance(m, nn.Linear)),
        ]
        gates = [network.attention_by_age, network.pointer_by_age, network.sharpness]
        rest = [p for p in network.parameters() if not any(p is other for other in matrices + gates)]
        groups = [
            {"params": matrices, "weight_decay": _WEIGHT_DECAY, "pace": 1},
            {"params": gates, "pace": 5},
            {"params": rest, "pace": 1},
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)

        chance = np.sqrt(counts + 1.0)
        self._chance = torch.as_tensor(chance / chance.sum(), device=device)
        self._cumulative = self._chance.cumsum(0)

    def step(self, batch: Ints) -> float:
        """Learn from one batch, and return its loss per event."""
        progress = self.events_seen / self._planned_events
        self.events_seen += int((batch >= 0).sum())
        windows = torch.as_tensor(batch, device=self._device).long()
        negatives, log_weights = self._draw_negatives()
        rows, inverse = torch.cat([windows.clamp(min=0).flatten(), negatives]).unique(return_inverse=True)
        own = self._own[rows].requires_grad_()
        vectors = functional.embedding(inverse, self._vectors(rows, functional.dropout(own, X("IDROP", 0))))
        in_windows, drawn = vectors.split([windows.numel(), len(negatives)])
        loss = self._loss(windows, in_windows.unflatten(0, windows.shape), negatives, drawn, log_weights)

        pace = min(0.04 + progress / 0.1, 0.5 + 0.5 * math.cos(math.pi * progress))
        for group in self._optimizer.param_groups:
            group["lr"] = _RATE * pace * group["pace"]
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        assert own.grad is not None
        self._update_own(rows, own.grad, _ITEM_RATE * pace, batch.size)
        return loss.item()

    @torch.no_grad()
    def export(self) -> tuple[Network, KnownItems]:
        """Copies, on the CPU, of what has been learned so far."""
        start = self._start
        vectors, biases = np.empty_like(start.vectors), np.empty_like(start.biases)
        for first in range(0, len(vectors), _CHUNK):
            rows = slice(first, first + _CHUNK)
            both = self._vectors(rows, self._own[rows]).cpu().numpy()
            vectors[rows], biases[rows] = both[:, :-1], both[:, -1]
        known = KnownItems(start.ids, start.sids, vectors, biases, start.lookalikes, start.similarity)
        return copy.deepcopy(self.network).cpu().eval().requires_grad_(False), known

    def _vectors(self, rows: Tensor | slice, own: Tensor) -> Tensor:
        by_code = functional.embedding(self._codes[rows] + self._first_code, self._by_code).sum(1)
        return own + self._features[rows] @ self._projection + X("BYCODE", 1) * by_code

    def _draw_negatives(self) -> tuple[Tensor, Tensor]:
        """Distinct items, and the log of how many items each stands for. A small catalog is drawn whole."""
        if len(self._chance) <= _NEGATIVES:
            return torch.arange(len(self._chance), device=self._device), torch.zeros_like(
                self._chance
            ).float()
        spokes = (
            torch.arange(_NEGATIVES, device=self._device)
            + torch.rand(_NEGATIVES, device=self._device).double()
        ) / _NEGATIVES
        items, times = torch.searchsorted(self._cumulative[:-1], spokes).unique(return_counts=True)
        return items, (times / (_NEGATIVES * self._chance[items])).log().float()

    def _loss(
        self, windows: Tensor, vectors: Tensor, negatives: Tensor, drawn: Tensor, log_weights: Tensor
    ) -> Tensor:
        """The mixture's loss, with a sampled softmax over all items as the generator, plus the code head's."""
        real = windows >= 0
        targets = windows[real]
        states, odds = self.network.read(vectors[:, :-1, :-1])
        all_states = states
        states, wanted = states[real], vectors[real]

        right = (states * wanted[:, :-1]).sum(1) + wanted[:, -1]
        wrong = torch.addmm(drawn[:, -1] + log_weights, states, drawn[:, :-1].T)
        column = torch.searchsorted(negatives, targets).clamp(max=len(negatives) - 1)
        clashes = (negatives[column] == targets).nonzero()[:, 0]
        wrong.data[clashes, column[clashes]] = -1e4
        log_shares = wrong.log_softmax(1)
        generated = functional.logsigmoid(right - (wrong[:, 0] - log_shares[:, 0]))

        # [windows, 2, position, earlier item]: the part of each pointer that falls on the target.
        earlier = windows[:, :-1].clamp(min=0)
        similarity, lookalikes = self._similarity[earlier], self._lookalikes[earlier]
        of_target = (similarity[:, None] * (lookalikes[:, None] == windows[:, :, None, None].int())).sum(3)
        repeat, alike = odds.exp().unbind(1)
        pointed = (
            repeat * (earlier[:, None] == windows[:, :, None]) + alike * self.network.likeness(of_target)
        ).sum(2)
        total = (repeat + alike * self.network.likeness(similarity).sum(2)[:, None]).sum(2)
        mixed = torch.logaddexp(generated, (pointed[real] + 1e-30).log())

        credit = (generated - mixed).exp().detach()
        codes = self._codes[targets]
        logits = self.network.code_logits(
            states if not X("DET", 1) else states.detach(), codes, 0
        ).log_softmax(1)
        taught = log_shares.detach().exp()
        taught = (
            torch.zeros_like(logits).index_add_(1, self._codes[negatives, 0], taught)
            * (1 - generated.detach().exp())[:, None]
        )
        taught.scatter_add_(1, codes[:, :1], generated.detach().exp()[:, None])
        teach = X("TEACH", 1)
        coded = (
            -teach * (taught * logits).sum(1) - (1 - teach) * credit * logits.gather(1, codes[:, :1])[:, 0]
        )
        for level in range(1, codes.shape[1]):
            coded = coded + credit * functional.cross_entropy(
                self.network.code_logits(states, codes, level), codes[:, level], reduction="none"
            )
        loss = (total[real].log1p() - mixed + X("CODE", 1) * coded).mean()
        if X("AHEAD", 0):
            full = torch.zeros(windows.shape).masked_scatter(real, wrong[:, 0] - log_shares[:, 0])
            for gap in range(1, int(X("GAPS", 1)) + 1):
                later = (all_states[:, :-gap] * vectors[:, gap:, :-1]).sum(2) + vectors[:, gap:, -1]
                loss = loss - X("AHEAD", 0) / gap * (
                    functional.logsigmoid(later - full[:, :-gap]) * real[:, gap:]
                ).sum() / len(targets)
        return loss

    def _update_own(self, rows: Tensor, gradient: Tensor, rate: float, events: int) -> None:
        """Scale each row's step by its root mean square gradient over all steps, as if it began with one event."""
        self._steps += 1
        self._own_squares[rows] += gradient.square().mean(1)
        spread = ((self._own_squares[rows] + events**-2) / self._steps).sqrt()
        self._own.index_add_(0, rows, gradient / spread[:, None], alpha=-rate)
        self._owed_decay += rate * _ITEM_DECAY
        if self._steps % _DECAY_EVERY == 0:
            self._own *= math.exp(-self._owed_decay)
            self._owed_decay = 0.0


def _log_sum_exp(logits: Tensor) -> Tensor:
    """As `logits.logsumexp(1)`, through the fused log-softmax, which is several times quicker on a CPU."""
    return logits[:, 0] - logits.log_softmax(1)[:, 0]
