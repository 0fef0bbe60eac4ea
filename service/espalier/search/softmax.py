"""Log-sum-exp of one row of logits, written so that the compiler turns it into vector instructions."""

import math
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from espalier.arrays import Floats
from espalier.jit import inline_vector, vector_kernel, widest_vectors

_LOG2_E = np.float32(math.log2(math.e))
_REACH = np.float32(70)  # Millions of terms of exp(70) still sum within float32.

# Adding this to a float rounds it to a whole number n, and leaves n + 127 in its lowest bits.
_ROUNDER = np.float32(1.5 * 2**23 + 127)
_ROUNDER_BITS = _ROUNDER.view(np.int32)

# A polynomial that is within 2e-7 of 2^f on [-1/2, 1/2].
_C0, _C1, _C2, _C3, _C4, _C5 = (
    Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(kind=Polynomial).coef.astype(np.float32)
)


@vector_kernel
def log_sum_exp(logits: Floats, row: int) -> float:
    """NaN if the row holds NaN or +inf, or is all -inf."""
    # Any logit near the top serves as the shift, which nearly always saves the pass for the maximum.
    shift = logits[row, 0]
    total = _sum_exp(logits, row, shift)
    if not total < 2.0**40:
        for code in range(logits.shape[1]):
            shift = max(shift, logits[row, code])
        total = _sum_exp(logits, row, shift)
    return np.float32(shift + math.log(total))  # type: ignore[return-value]


@vector_kernel
def _sum_exp(logits: Floats, row: int, shift: float) -> float:
    widest_vectors()
    total = np.float32(0)
    for code in range(logits.shape[1]):
        total += exp_from(logits[row, code], shift)
    return float(total)


@inline_vector
def exp_from(logit: float, shift: float) -> np.float32:
    """exp(logit - shift) as 2^n * 2^f: n goes straight into a float's exponent, f into the series."""
    # As constants, the limits would compile to a compare and a blend rather than one instruction each.
    low, high = shift - shift - _REACH, shift - shift + _REACH
    gap: Any = logit - shift
    gap = low if gap < low else gap  # Unlike min and max, these keep a NaN.
    gap = high if gap > high else gap
    bits = np.float32(gap * _LOG2_E + _ROUNDER).view(np.int32)
    f = gap * _LOG2_E - np.float32(np.int32(bits - _ROUNDER_BITS))
    series = ((((_C5 * f + _C4) * f + _C3) * f + _C2) * f + _C1) * f + _C0
    return np.float32(series * np.int32(bits << 23).view(np.float32))
