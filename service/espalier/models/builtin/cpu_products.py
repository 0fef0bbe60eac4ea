"""Matrix products for kernels, at sizes where a call into torch would cost as much as the product."""

from typing import Any

import numpy as np
import torch

from espalier.arrays import Floats
from espalier.jit import inline, vector_kernel, widest_vectors


def matrix(weight: torch.Tensor, bias: torch.Tensor | None = None) -> Floats:
    """A linear layer [outputs, inputs], laid out for `affine`."""
    return torch.vstack([weight.T, torch.zeros(len(weight)) if bias is None else bias]).contiguous().numpy()


@vector_kernel
def affine(x: Floats, weights: Floats, out: Floats) -> None:
    """out = x @ weights[:-1] + weights[-1]. It takes four inputs at a time, and skips zeros."""
    for o in range(len(out)):
        out[o] = weights[len(x), o]
    waiting, a, b, c = 0, 0, 0, 0
    for d in range(len(x)):
        if x[d] == 0:
            continue
        if waiting < 3:
            waiting, a, b, c = waiting + 1, d, a, b
            continue
        xa, xb, xc, xd = x[a], x[b], x[c], x[d]
        for o in range(len(out)):
            out[o] += xa * weights[a, o] + xb * weights[b, o] + xc * weights[c, o] + xd * weights[d, o]
        waiting = 0
    for _ in range(waiting):
        xa = x[a]
        for o in range(len(out)):
            out[o] += xa * weights[a, o]
        a, b = b, c


@vector_kernel
def dot(a: Floats, b: Floats) -> float:
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total  # type: ignore[return-value]


@vector_kernel
def affine_rows(x: Floats, weights: Floats, out: Floats) -> None:
    """`affine` for each row. Four rows share each read of the weights, which beats skipping zeros."""
    widest_vectors()
    whole = 0 if x.shape[1] % 4 else len(x) - len(x) % 4
    for row in range(0, whole, 4):
        first, second, third, fourth = out[row], out[row + 1], out[row + 2], out[row + 3]
        for o in range(len(first)):
            first[o] = second[o] = third[o] = fourth[o] = weights[-1, o]
        for i in range(0, x.shape[1], 4):
            a, b, c, d = _four(x[row], i), _four(x[row + 1], i), _four(x[row + 2], i), _four(x[row + 3], i)
            for o in range(len(first)):
                w, y, z, v = weights[i, o], weights[i + 1, o], weights[i + 2, o], weights[i + 3, o]
                first[o] += a[0] * w + a[1] * y + a[2] * z + a[3] * v
                second[o] += b[0] * w + b[1] * y + b[2] * z + b[3] * v
                third[o] += c[0] * w + c[1] * y + c[2] * z + c[3] * v
                fourth[o] += d[0] * w + d[1] * y + d[2] * z + d[3] * v
    for row in range(whole, len(x)):
        affine(x[row], weights, out[row])


@inline
def _four(x: Floats, i: int) -> tuple[Any, Any, Any, Any]:
    return x[i], x[i + 1], x[i + 2], x[i + 3]
