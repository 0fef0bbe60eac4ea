"""The interface of a head, and the head that scores every row."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

_LOGITS_AT_ONCE = 1 << 20  # On a CPU, a block of this many logits is reduced before it leaves the cache.


@dataclass(frozen=True)
class OutputLayer:
    weight: Tensor  # float32 [rows, width]
    bias: Tensor  # float32 [rows]

    def __len__(self) -> int:
        return len(self.weight)

    def take(self, rows: Tensor) -> Self:
        return type(self)(self.weight.index_select(0, rows), self.bias.index_select(0, rows))

    def logits(self, states: Tensor) -> Tensor:
        return torch.nn.functional.linear(states, self.weight, self.bias)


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

    def log_partition(self, states: Tensor) -> Partition:
        """log Z for float32 `states` [n, width]."""
        step = max(256, _LOGITS_AT_ONCE // len(states)) if states.is_cpu else len(self.layer)
        blocks = map(OutputLayer, self.layer.weight.split(step), self.layer.bias.split(step))
        exact = torch.stack([log_sum_exp(block.logits(states)) for block in blocks], 1).logsumexp(1)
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


def log_sum_exp(logits: Tensor) -> Tensor:
    """Reduce [n, rows] to [n], overwriting `logits`. Several times faster than the library's on a CPU."""
    top = logits.amax(1, keepdim=True).clamp_(min=torch.finfo(logits.dtype).min)
    # Terms under exp(-80) cannot move the sum, and denormal results are slow to compute.
    return logits.sub_(top).clamp_(min=-80).exp_().sum(1).log_() + top[:, 0]
