"""A traced program against the torch function that it came from, at sizes on both sides of a tile."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from espalier.models.builtin.program import run
from espalier.models.builtin.tracing import corner, look_up, trace

GENERATOR = torch.Generator().manual_seed(0)
WEIGHT, BIAS, TABLE, SQUARES = (
    torch.randn(shape, generator=GENERATOR) for shape in [(70, 66), (70,), (2, 9), (2, 80, 80)]
)


def outputs_of(program, *inputs):
    values, memory = run(program, np.array([(each.ctypes.data, *each.shape) for each in inputs]))
    for address, *shape in values[program.outputs]:
        yield memory[(address - memory.ctypes.data) // 4 :][: np.prod(shape)].reshape(shape)


def function(x, index):
    """`x` is [1, rows, 66], and `index` [1, rows, rows]."""
    heads = functional.layer_norm(x, (66,)).unflatten(2, (2, -1)).permute(0, 2, 1, 3)
    bias = look_up(TABLE, index).permute(1, 0, 2, 3) + corner(SQUARES, x)
    attended = (heads @ heads.permute(0, 1, 3, 2) * 0.1 + bias).softmax(3) @ heads
    hidden = functional.linear(attended.permute(0, 2, 1, 3).flatten(2), WEIGHT, BIAS)
    return (hidden.relu() + 1).log(), hidden.clamp_max(2).unsqueeze(1), functional.linear(x, WEIGHT, None)


@pytest.mark.parametrize("rows", [1, 3, 4, 7, 31, 32, 33, 80])
def test_a_program_computes_what_its_function_does(rows):
    x = torch.randn(1, rows, 66, generator=GENERATOR)
    index = torch.randint(9, (1, rows, rows), generator=GENERATOR)
    found = outputs_of(trace(function, (3, 3)), x[None].numpy(), index[None].float().numpy())
    for ours, expected in zip(found, function(x, index), strict=True):
        np.testing.assert_allclose(ours, expected.numpy().reshape(1, 1, rows, 70), atol=1e-4)


def test_an_operation_that_a_program_lacks_is_refused_as_it_is_traced():
    with pytest.raises(NotImplementedError, match="no step for"):
        trace(lambda x: [functional.gelu(x)], (2,))
