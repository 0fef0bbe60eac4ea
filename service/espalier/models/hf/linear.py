"""Linear layers for a few dozen rows on a CPU, where reordering the weights costs more than the product."""

import torch
from torch import Tensor, nn

_USUAL_ROWS = 32


class PackedLinear(nn.Module):
    """Its weights are laid out once for oneDNN, by the operators that `torch.compile` uses for that."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is [outputs, inputs]."""
        super().__init__()
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
        self.weight, self.bias = nn.Parameter(packed, requires_grad=False), bias

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")
        return outputs.view(*inputs.shape[:-1], -1)


def can_pack(weight: Tensor) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return weight.is_cpu and weight.dtype == torch.float32 and x86 and torch.backends.mkldnn.is_available()
