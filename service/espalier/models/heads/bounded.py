"""Certified decoding (CSV-Decode, arXiv 2511.21702): bound groups of rows, and open them best first."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from espalier.models.heads.dense import Head, OutputLayer, Partition, Top, log_sum_exp

_FALLBACK_SHARE = 0.5  # Gathering more of the rows than this is slower than the dense product.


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
        self.sizes = torch.bincount(groups + 1)[1:]
        self._always = (groups < 0).nonzero()[:, 0]
        self._always_layer = layer.take(self._always)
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
        known = log_sum_exp(self._always_layer.logits(states))  # The mass of the rows opened so far.
        _, lows, highs = self.bounds(states)  # Those of an opened group become -inf.
        opened = torch.full_like(known, len(self._always), dtype=torch.int64)
        for budget in self._budgets(self.first_budget):
            low, high = known.logaddexp(lows.logsumexp(1)), known.logaddexp(highs.logsumexp(1))
            unproved = ~(high - low <= self.epsilon)
            who = (unproved & self._may_open(opened)).nonzero()[:, 0]
            if not len(who) or not budget:
                break
            # Groups stay closed, from the lowest bound up, while their doubt fits in ε with room to spare.
            ranked, order = highs[who].sort(descending=True)
            floor = low[who, None]
            doubt = (ranked - floor).clamp(max=50).exp() - (lows[who].gather(1, order) - floor).exp()
            needed = doubt.flip(1).cumsum(1).flip(1) > 0.9 * math.expm1(self.epsilon)
            who, chosen = self._choose(who, order[:, :budget], needed[:, :budget], opened)
            if len(who):
                known[who] = known[who].logaddexp(log_sum_exp(self._open(states[who], chosen)[0]))
                lows[who] = lows[who].masked_fill(chosen, -math.inf)
                highs[who] = highs[who].masked_fill(chosen, -math.inf)
        if unproved.any():
            low[unproved], high[unproved], opened[unproved], _ = super().log_partition(states[unproved])
        return Partition(low, high, opened, unproved)

    def top_k(self, states: Tensor, k: int) -> Top:
        """The exact top-k certificate: the k-th logit beats the ceiling of every closed group."""
        best = states.new_full((len(states), k), -math.inf)
        rows = torch.zeros_like(best, dtype=torch.int64)
        best, rows = _merge(best, rows, self._always_layer.logits(states), self._always)
        ceilings = self.bounds(states).ceiling  # That of an opened group becomes -inf.
        opened = torch.full_like(rows[:, 0], len(self._always))
        for budget in self._budgets(k):
            unproved = ~(best[:, -1] > ceilings.amax(1))
            who = (unproved & self._may_open(opened)).nonzero()[:, 0]
            if not len(who) or not budget:
                break
            ranked, order = ceilings[who].topk(budget)
            needed = (ranked >= best[who, -1:]) & (ranked > -math.inf)
            who, chosen = self._choose(who, order, needed, opened)
            if len(who):
                best[who], rows[who] = _merge(best[who], rows[who], *self._open(states[who], chosen))
                ceilings[who] = ceilings[who].masked_fill(chosen, -math.inf)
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

    def _may_open(self, opened: Tensor) -> Tensor:
        return opened - len(self._always) <= _FALLBACK_SHARE * (len(self.layer) - len(self._always))

    def _choose(self, who: Tensor, order: Tensor, needed: Tensor, opened: Tensor) -> tuple[Tensor, Tensor]:
        """Charge `opened` for the groups `order[needed]`. Returns who can afford theirs, and their mask."""
        chosen = needed.new_zeros(len(who), len(self.sizes)).scatter_(1, order, needed)
        opened[who] += (self.sizes[order] * needed).sum(1)
        going_on = self._may_open(opened[who]) & needed.any(1)
        return who[going_on], chosen[going_on]

    def _open(self, states: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """One product over all chosen groups: its logits, -inf where a state did not ask, and its rows."""
        rows = (chosen.any(0)[self.groups] & (self.groups >= 0)).nonzero()[:, 0]
        logits = self.layer.take(rows).logits(states)
        return logits.masked_fill_(~chosen[:, self.groups[rows]], -math.inf), rows


def _merge(best: Tensor, best_rows: Tensor, logits: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    merged, columns = torch.cat([best, logits], 1).topk(best.shape[1])
    return merged, torch.cat([best_rows, rows.expand_as(logits)], 1).gather(1, columns)
