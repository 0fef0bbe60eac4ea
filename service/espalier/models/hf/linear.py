"""A linear layer together with the operation that follows it, which a CPU does in the same call."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_USUAL_ROWS = 32


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    fused: tuple[str, str] | None = None  # oneDNN's name for it, and its algorithm.


class Linear:
    """Plain torch, for any device and precision. Inputs are [rows, inputs]."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is [outputs, inputs]."""
        self.weight, self.bias = weight, bias

    def __call__(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)

    def activated(self, inputs: Tensor, activation: Activation) -> Tensor:
        return activation.function(self(inputs))

    def plus(self, inputs: Tensor, other: Tensor) -> Tensor:
        return self(inputs).add_(other)

    def times(self, inputs: Tensor, other: Tensor) -> Tensor:
        return self(inputs).mul_(other)


class _PackedLinear(Linear):
    """For a few dozen rows on a CPU, reordering the weights costs more than the product.

    So they are laid out once for oneDNN, by the operators that `torch.compile` uses for that.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS), bias)
        product = torch.ops.mkldnn._linear_pointwise
        self._unary: Callable[..., Tensor] = product.default
        self._binary: Callable[..., Tensor] = product.binary

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._unary(inputs, self.weight, self.bias, "none", [], "")

    def activated(self, inputs: Tensor, activation: Activation) -> Tensor:
        if activation.fused is None:
            return super().activated(inputs, activation)
        name, algorithm = activation.fused
        return self._unary(inputs, self.weight, self.bias, name, [], algorithm)

    def plus(self, inputs: Tensor, other: Tensor) -> Tensor:
        return self._binary(inputs, other, self.weight, self.bias, "add")

    def times(self, inputs: Tensor, other: Tensor) -> Tensor:
        return self._binary(inputs, other, self.weight, self.bias, "mul")


def fastest_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    packs = weight.is_cpu and weight.dtype == torch.float32 and x86 and torch.backends.mkldnn.is_available()
    return (_PackedLinear if packs else Linear)(weight, bias)
