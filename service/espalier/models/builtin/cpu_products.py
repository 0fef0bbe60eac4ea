"""Matrix products for kernels, at sizes where a call into torch would cost as much as the product."""

import numpy as np
import torch

from espalier.arrays import Floats
from espalier.jit import LANES, TILE_ROWS, borrowing_kernel, multiply_tile, widest_vectors

_NO_BIAS = np.zeros(LANES, np.float32)


def matrix(weight: torch.Tensor, bias: torch.Tensor | None) -> Floats:
    """A linear layer [outputs, inputs], laid out for `affine`."""
    return (weight.T if bias is None else torch.vstack([weight.T, bias])).contiguous().numpy()


@borrowing_kernel
def dot(a: Floats, b: Floats) -> float:
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total  # type: ignore[return-value]


@borrowing_kernel
def affine(x: Floats, weights: Floats, out: Floats) -> None:
    """`x @ weights`, plus their last row if they have one more. All three are contiguous matrices.

    The last tile each way overlaps the one before. A row's result does not depend on the other rows.
    """
    widest_vectors()
    (rows, depth), width = x.shape, out.shape[1]
    if width < LANES:
        for row in range(rows):
            sums = out[row]
            for column in range(width):
                sums[column] = weights[depth, column] if len(weights) > depth else 0
            for inner in range(depth):
                factor, terms = x[row, inner], weights[inner]
                for column in range(width):
                    sums[column] += factor * terms[column]
        return
    height = TILE_ROWS if rows >= TILE_ROWS else 1
    for tile in range(0, width, LANES):
        column = min(tile, width - LANES)
        columns = weights[0, column:].ctypes.data
        start = weights[depth, column:].ctypes.data if len(weights) > depth else _NO_BIAS.ctypes.data
        for first in range(0, rows, height):
            row = min(first, rows - height)
            target = out[row, column:].ctypes.data
            multiply_tile(x[row].ctypes.data, columns, start, target, depth, width, int(height > 1))
