"""Log-sum-exp of one row of logits, written so that the compiler turns it into vector instructions."""

import math

import numpy as np

from espalier.arrays import Floats
from espalier.jit import vector_kernel

_LOG2_E = np.float32(math.log2(math.e))
_REACH = np.float32(100)  # Powers of two: millions of such terms still sum within float32.

# The Taylor series of 2^f, highest term first. On [-1/2, 1/2] it is off by under 2e-7.
_C6, _C5, _C4, _C3, _C2, _C1, _C0 = (
    np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1)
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
    """Sum exp(logit - shift) as 2^n * 2^f: n goes straight into a float's exponent, f into the series."""
    total = np.float32(0)
    for code in range(logits.shape[1]):
        power = (logits[row, code] - shift) * _LOG2_E
        power = -_REACH if power < -_REACH else power  # Unlike min and max, these keep a NaN.
        power = _REACH if power > _REACH else power
        whole = np.rint(power)
        f = power - whole
        series = (((((_C6 * f + _C5) * f + _C4) * f + _C3) * f + _C2) * f + _C1) * f + _C0
        total += series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
    return float(total)
