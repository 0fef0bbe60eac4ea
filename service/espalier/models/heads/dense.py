"""The interface of a head, and the head that scores every row."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from espalier.arrays import Bools, Floats
from espalier.models.heads.masses import log_masses


@dataclass(frozen=True)
class OutputLayer:
    weight: Tensor  # float32 [rows, width], contiguous
    bias: Tensor  # float32 [rows]

    def __len__(self) -> int:
        return len(self.weight)

    def take(self, rows: Tensor) -> Self:
        return type(self)(self.weight.index_select(0, rows), self.bias.index_select(0, rows))

    def logits(self, states: Tensor) -> Tensor:
        return torch.nn.functional.linear(states, self.weight, self.bias)


class Groups:
    """An output layer's rows in groups, which each state may open or leave closed."""

    def __init__(self, layer: OutputLayer, labels: Tensor) -> None:
        """`labels` is int64 [rows]: each row's group, numbered from 0."""
        self._layer, self._labels = layer, labels
        self._members = labels.argsort(stable=True).cpu().numpy()
        self._starts = np.append(0, labels.bincount().cumsum(0).cpu().numpy())

    def logits(self, states: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """One product over all chosen groups: its logits, -inf where a state did not ask, and its rows."""
        rows = chosen.any(0)[self._labels].nonzero()[:, 0]
        logits = self._layer.take(rows).logits(states)
        return logits.masked_fill_(~chosen[:, self._labels[rows]], -torch.inf), rows

    def log_mass(self, states: Tensor, chosen: Bools) -> Floats:
        """For each state, the log of the sum of exp(logit) over its row of `chosen` [states, groups]."""
        if not _has_kernel(states):
            logits, _ = self.logits(states, torch.from_numpy(chosen).to(states.device))
            return logits.logsumexp(1).double().cpu().numpy()
        weight, bias = self._layer.weight.numpy(), self._layer.bias.numpy()
        return log_masses(weight, bias, self._members, self._starts, states.contiguous().numpy(), chosen)


class Partition(NamedTuple):
    """An interval around each state's log Z. Every field is [states]."""

    low: Tensor
    high: Tensor
    opened: Tensor  # Rows scored in float32.
    fell_back: Tensor


class Top(NamedTuple):
    """Each state's k largest logits, best first."""

    logits: Tensor  # [states, k]
    rows: Tensor  # [states, k]
    opened: Tensor
    fell_back: Tensor


class Head:
    """The dense head. Others override it with bounds, and call it where those prove too little."""

    name = "dense"

    def __init__(self, layer: OutputLayer) -> None:
        self.layer = layer
        self._whole = Groups(layer, torch.zeros_like(layer.bias, dtype=torch.int64))

    def log_partition(self, states: Tensor) -> Partition:
        """log Z for float32 `states` [n, width]."""
        return self.exact_partition(states)

    def exact_partition(self, states: Tensor) -> Partition:
        if _has_kernel(states):
            exact = torch.from_numpy(
                self._whole.log_mass(states, np.ones((len(states), 1), np.bool_))
            ).float()
        else:
            exact = self.layer.logits(states).logsumexp(1)
        return Partition(exact, exact.clone(), *self._every_row(states))

    def top_k(self, states: Tensor, k: int) -> Top:
        logits, rows = self.layer.logits(states).topk(k)
        return Top(logits, rows, *self._every_row(states))

    def tensors(self) -> dict[str, Tensor]:
        """What a model folder stores for this head, by the names of its constructor's arguments."""
        return {}

    def _every_row(self, states: Tensor) -> tuple[Tensor, Tensor]:
        opened = torch.full((len(states),), len(self.layer), device=states.device)
        return opened, torch.zeros_like(opened, dtype=torch.bool)


def _has_kernel(states: Tensor) -> bool:
    """Whether `log_masses` is the way. It has one thread, and torch may have been given several."""
    return states.is_cpu and torch.get_num_threads() <= 2
