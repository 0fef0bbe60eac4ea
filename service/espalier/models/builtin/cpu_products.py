"""Matrix products for kernels, at sizes where a call into torch would cost as much as the product."""

import numpy as np
import torch

from espalier.arrays import Floats
from espalier.jit import (
    LANES,
    LINE,
    TILE_ROWS,
    borrowing_kernel,
    dot_lines,
    inline,
    multiply_row,
    multiply_tile,
    multiply_wide_row,
    widest_vectors,
)

_NO_BIAS = np.zeros(2 * LANES, np.float32)


def matrix(weight: torch.Tensor, bias: torch.Tensor | None) -> Floats:
    """A linear layer [outputs, inputs], laid out for `affine`."""
    return (weight.T if bias is None else torch.vstack([weight.T, bias])).contiguous().numpy()


@inline
def dot(a: Floats, b: Floats) -> float:
    """Both are contiguous, and `b` may be longer."""
    total = dot_lines(a.ctypes.data, b.ctypes.data, len(a) // LINE)
    for i in range(len(a) // LINE * LINE, len(a)):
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
    height, lanes = (
        (TILE_ROWS, LANES) if rows >= TILE_ROWS else (1, LANES if width < 2 * LANES else 2 * LANES)
    )
    for tile in range(0, width, lanes):
        column = min(tile, width - lanes)
        columns = weights[0, column:].ctypes.data
        start = weights[depth, column:].ctypes.data if len(weights) > depth else _NO_BIAS.ctypes.data
        for first in range(0, rows, height):
            row = min(first, rows - height)
            source, target = x[row].ctypes.data, out[row, column:].ctypes.data
            if height > 1:
                multiply_tile(source, columns, start, target, depth, width)
            elif lanes > LANES:
                multiply_wide_row(source, columns, start, target, depth, width)
            else:
                multiply_row(source, columns, start, target, depth, width)
