"""Certified decoding (CSV-Decode, arXiv 2511.21702): bound groups of rows, and open them best first."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Bools, Floats, Ints
from espalier.jit import kernel
from espalier.models.heads.dense import Groups, Head, OutputLayer, Partition, Top
from espalier.search.softmax import log_sum_exp

_FALLBACK_SHARE = 0.5  # Gathering more of the rows than this is slower than the dense product.
_OPENED = np.float32(-3e38)  # In place of the bounds of a group that has been opened.


class Bounds(NamedTuple):
    """What is certain about the logits of each group. Every field is [states, groups]."""

    ceiling: Tensor  # No logit in the group is higher.
    low: Tensor  # The log of the sum of their exponentials lies in [low, high].
    high: Tensor


class BoundedHead(Head, ABC):
    """Scores a few rows always, and a group of the others only when its bound leaves the answer in doubt.

    What a state opens depends on that state alone, so that an answer does not depend on its batch.
    """

    first_budget = 2
    """How many groups a state opens at first for log Z. Their mass may show that others can stay closed."""

    def __init__(self, layer: OutputLayer, epsilon: float, groups: Tensor) -> None:
        """`groups` is int64 [rows]: each row's group, numbered without gaps, or -1 to score it always."""
        super().__init__(layer)
        self.epsilon = epsilon
        self.groups = groups
        self._rows = Groups(layer, groups + 1)  # Its group 0 is the rows that are always scored.
        sizes = torch.bincount(groups + 1)
        self.sizes, self._host_sizes = sizes[1:], sizes.cpu().numpy()
        self._most_opened = int(sizes[0] + _FALLBACK_SHARE * self.sizes.sum())
        # A float32 sum of n products is off by at most n / 2^24 of the sum of their sizes.
        rounding = (layer.weight.shape[1] + 16) / 2**24
        self._rounding_per_norm = rounding * self.group_max(layer.weight.norm(dim=1))
        self._rounding_of_bias = rounding * (1 + self.group_max(layer.bias.abs()))

    @abstractmethod
    def bounds(self, states: Tensor) -> Bounds:
        """Bounds that hold for any finite state, rounding included."""

    def allowance(self, norms: Tensor) -> Tensor:
        """[states, groups]: what a bound adds for rounding, given the states' norms [states, 1]."""
        return torch.addcmul(self._rounding_of_bias, norms, self._rounding_per_norm)

    def group_max(self, values: Tensor) -> Tensor:
        """The largest of `values` [rows] in each group."""
        lowest = values.new_full((len(self.sizes) + 1,), -math.inf)
        return lowest.scatter_reduce_(0, self.groups + 1, values, "amax")[1:]

    def log_partition(self, states: Tensor) -> Partition:
        """The ε-softmax certificate: an interval at most `epsilon` wide."""
        _, *bounds = self.bounds(states)
        lows, highs = (bound.contiguous().cpu().numpy() for bound in bounds)
        chosen = np.zeros((len(states), len(self._host_sizes)), np.bool_)
        chosen[:, 0] = True
        known = np.full(len(states), -np.inf)
        opened = np.full(len(states), self._host_sizes[0])
        work = _ProofState(
            lows, highs, highs.argsort(1), known, opened, *np.empty((2, len(states)), np.float32)
        )
        for budget in self._budgets(self.first_budget):
            with np.errstate(invalid="ignore"):
                np.logaddexp(known, self._rows.log_mass(states, chosen), known)
            if not _choose(work, chosen, self._host_sizes, budget, self._most_opened, self.epsilon):
                break
        fields = work.low, work.high, opened, ~(work.high - work.low <= self.epsilon)
        low, high, counts, unproved = (torch.from_numpy(field).to(states.device) for field in fields)
        if unproved.any():
            low[unproved], high[unproved], counts[unproved], _ = self.exact_partition(states[unproved])
        return Partition(low, high, counts, unproved)

    def top_k(self, states: Tensor, k: int) -> Top:
        """The exact top-k certificate: the k-th logit beats the ceiling of every closed group."""
        best = states.new_full((len(states), k), -math.inf)
        rows = torch.zeros_like(best, dtype=torch.int64)
        always = states.new_zeros(len(states), len(self._host_sizes), dtype=torch.bool)
        always[:, 0] = True
        best, rows = _merge(best, rows, *self._rows.logits(states, always))
        ceilings = self.bounds(states).ceiling  # That of an opened group becomes -inf.
        opened = torch.full_like(rows[:, 0], self._host_sizes[0])
        for budget in self._budgets(k):
            unproved = ~(best[:, -1] > ceilings.amax(1))
            who = (unproved & (opened <= self._most_opened)).nonzero()[:, 0]
            if not len(who) or not budget:
                break
            ranked, order = ceilings[who].topk(budget)
            needed = (ranked >= best[who, -1:]) & (ranked > -math.inf)
            opened[who] += (self.sizes[order] * needed).sum(1)
            needed &= opened[who, None] <= self._most_opened
            chosen = torch.zeros_like(always[who]).scatter_(1, order + 1, needed)
            best[who], rows[who] = _merge(best[who], rows[who], *self._rows.logits(states[who], chosen))
            ceilings[who] = ceilings[who].masked_fill(chosen[:, 1:], -math.inf)
        if unproved.any():
            best[unproved], rows[unproved], opened[unproved], _ = super().top_k(states[unproved], k)
        return Top(best, rows, opened, unproved)

    def _budgets(self, budget: int) -> Iterator[int]:
        """How many groups a state may open in each round. The last round, with none, only checks."""
        while budget < len(self.sizes):
            yield budget
            budget *= 4
        yield len(self.sizes)
        yield 0


class _ProofState(NamedTuple):
    """How far each state's proof of log Z has come."""

    lows: Floats  # float32 [states, groups]: as in `Bounds`, or _OPENED.
    highs: Floats
    order: Ints  # [states, groups]: the groups by their first `highs`, ascending.
    known: Floats  # float64 [states]: the log mass of the rows that are open,
    opened: Ints  # and how many they are.
    low: Floats  # float32 [states]: the interval so far.
    high: Floats


@kernel
def _choose(
    work: _ProofState, chosen: Bools, sizes: Ints, budget: int, most_opened: int, epsilon: float
) -> bool:
    """Update the intervals, and mark what the unproved states open next. False if that is nothing.

    In `chosen` and `sizes`, a group's number is one higher.
    """
    chosen[:] = False
    for s in range(len(chosen)):
        low = work.low[s] = np.logaddexp(work.known[s], log_sum_exp(work.lows, s))
        work.high[s] = np.logaddexp(work.known[s], log_sum_exp(work.highs, s))
        if work.high[s] - work.low[s] <= epsilon or work.opened[s] > most_opened:
            continue
        # Groups stay closed, from the lowest bound up, while their doubt fits in ε with room to spare.
        order, room, closed = work.order[s], 0.9 * math.expm1(epsilon), 0
        while closed < len(order):
            room -= math.exp(work.highs[s, order[closed]] - low) - math.exp(work.lows[s, order[closed]] - low)
            if not room >= 0:
                break
            closed += 1
        doubtful = order[closed:][::-1]
        taken = doubtful[work.highs[s][doubtful] != _OPENED][:budget]
        work.opened[s] += sizes[taken + 1].sum()
        if work.opened[s] <= most_opened:
            for group in taken:
                chosen[s, group + 1] = True
                work.lows[s, group] = work.highs[s, group] = _OPENED
    return bool(chosen.any())


def _merge(best: Tensor, best_rows: Tensor, logits: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    merged, columns = torch.cat([best, logits], 1).topk(best.shape[1])
    return merged, torch.cat([best_rows, rows.expand_as(logits)], 1).gather(1, columns)
