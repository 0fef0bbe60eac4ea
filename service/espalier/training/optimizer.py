"""How each kind of weight follows its gradient."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from espalier.models.builtin.encoder import Block
from espalier.models.builtin.network import Network

_RATE = 3e-3
_FAST_RATE = 1.5e-2  # The few numbers that are log-odds have far to go.
_FAST_PARTS = ("repeat_term.of_item", "repeat_term.output")
_WEIGHT_DECAY = 0.1
_BLOCK_RATE = 1e-2
_BLOCK_DECAY = 0.03
_MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.775, 2.0315)  # Five rounds of it bring every singular value near 1.


class Optimizer:
    """Muon for the attention blocks' matrices, and AdamW for the rest.

    torch's own Muon works in bfloat16, which most CPUs only emulate, and on one small matrix at a time.
    """

    def __init__(self, network: Network, matrices: list[nn.Parameter], log_odds: list[nn.Parameter]) -> None:
        """`matrices` and `log_odds` are weights that training has beside the network's."""
        self._blocks = [
            matrix for block in network.modules() if isinstance(block, Block) for matrix in _matrices(block)
        ]
        self._momenta = [torch.zeros_like(matrix) for matrix in self._blocks]
        fast = [
            weight
            for name, weight in network.named_parameters()
            if name.endswith(("_by_age", "_by_lapse", "sharpness")) or name.startswith(_FAST_PARTS)
        ]
        decaying = _others(_matrices(network), [*self._blocks, *fast])
        groups = [
            {"params": [*matrices, *decaying], "peak": _RATE, "weight_decay": _WEIGHT_DECAY},
            {"params": [*log_odds, *fast], "peak": _FAST_RATE},
            {"params": _others(network.parameters(), [*self._blocks, *fast, *decaying]), "peak": _RATE},
        ]
        self._adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)

    @torch.no_grad()
    def step(self, rate_factor: float) -> None:
        """Follow the gradients, and clear them."""
        for group in self._adam.param_groups:
            group["lr"] = rate_factor * group["peak"]
        self._adam.step()
        self._adam.zero_grad()

        by_size: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for matrix, momentum in zip(self._blocks, self._momenta, strict=True):
            if matrix.grad is not None:
                direction = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
                is_tall, matrix.grad = len(matrix) > matrix.shape[1], None
                by_size[matrix.numel()].append((matrix.T, direction.T) if is_tall else (matrix, direction))
        rate = rate_factor * _BLOCK_RATE
        for pairs in by_size.values():
            steps = _orthogonal(torch.stack([direction for _, direction in pairs]))
            for (wide, _), step in zip(pairs, steps, strict=True):
                wide.mul_(1 - rate * _BLOCK_DECAY).sub_(step, alpha=rate * (wide.shape[1] / len(wide)) ** 0.5)


def _orthogonal(x: Tensor) -> Tensor:
    """Nearly the closest orthogonal matrix to each of `x` [matrices, rows, as many columns or more]."""
    a, b, c = _QUINTIC
    x = x / (x.square().sum((1, 2), keepdim=True).sqrt() + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    return [part.weight for part in module.modules() if isinstance(part, nn.Linear)]  # type: ignore[misc]


def _others(weights: Iterable[nn.Parameter], taken: list[nn.Parameter]) -> list[nn.Parameter]:
    ids = set(map(id, taken))
    return [weight for weight in weights if id(weight) not in ids]
