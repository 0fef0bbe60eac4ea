"""The softmax mass of chosen groups of float32 rows, on a CPU, with no copy of rows and no array of logits.

States lie across a vector's lanes, and each weight is broadcast from where it is. So a group costs nothing
for the states that leave it closed, and a state's result is the same to the bit in any batch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from espalier.arrays import Bools, Floats, Ints
from espalier.jit import inline, kernel
from espalier.models.heads.vectors import AVX512, INDEX, broadcast, call, element, shuffle
from espalier.search.softmax import log_sum_exp

_LANES = 16 if AVX512 else 8
_ROWS = 8  # Sums in flight: enough to hide the latency of a multiply-add.
_CHUNK = 128  # Rows that stay in the cache while all states meet them.


def _products(_: Any, rows: Any, bundle: Any, width: Any, out: Any) -> Any:
    """Add _LANES x _ROWS products to `out`, in rows of _CHUNK. All but `width` are addresses.

    `rows` lists the addresses of _ROWS rows, and then of the next ones. `bundle` is [width, _LANES].
    """
    number = ir.FloatType()
    across, along = ir.VectorType(number, _LANES), ir.VectorType(number, _ROWS)

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        rows, bundle, width, out = args
        addresses = [builder.load(element(builder, rows, INDEX, INDEX(row))) for row in range(_ROWS)]
        sums = [cgutils.alloca_once_value(builder, across(None)) for _ in addresses]
        with cgutils.for_range(builder, width) as loop:
            # Short rows end before the hardware learns to read ahead, so each step fetches some of the next.
            ahead = builder.load(
                element(builder, rows, INDEX, builder.urem(loop.index, INDEX(_ROWS)), 1, _ROWS)
            )
            place = element(builder, ahead, number, loop.index)
            call(builder, "llvm.prefetch.p0", ir.VoidType(), place, *map(ir.IntType(32), (0, 3, 1)))
            states = builder.load(element(builder, bundle, across, loop.index), align=4)
            for address, total in zip(addresses, sums, strict=True):
                weight = broadcast(
                    builder, builder.load(element(builder, address, number, loop.index)), _LANES
                )
                operands = weight, states, builder.load(total)
                builder.store(call(builder, f"llvm.fmuladd.v{_LANES}f32", across, *operands), total)

        parts = [builder.load(total) for total in sums]
        while len(parts) > 2:
            both = list(range(2 * parts[0].type.count))
            parts = [shuffle(builder, a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        for lane in range(_LANES):
            column = shuffle(builder, parts[0], parts[1], list(range(lane, _ROWS * _LANES, _LANES)))
            place = element(builder, out, along, INDEX(lane), _CHUNK // _ROWS)
            builder.store(builder.fadd(builder.load(place, align=4), column), place, 4)

    return types.void(*[types.int64] * 4), emit


products: Callable[[Any, Any, int, Any], None] = intrinsic(_products)


@kernel
def log_masses(
    weight: Floats, bias: Floats, members: Ints, starts: Ints, states: Floats, chosen: Bools
) -> Floats:
    """float64 [states]: the log of the sum of exp(logit) over the groups in `chosen` [states, groups].

    Group g is the rows `members[starts[g] : starts[g + 1]]` of `weight`, which must be contiguous.
    """
    count, width = states.shape
    masses = np.full(count, -np.inf)
    bundles = np.zeros((count // _LANES + 1, width, _LANES), np.float32)
    riders = np.full(count, -1)  # The state in each lane of the bundles.
    rows = np.empty(_CHUNK + _ROWS, np.int64)
    biases, logits = np.empty(_CHUNK, np.float32), np.empty((_LANES, _CHUNK), np.float32)
    for group in range(len(starts) - 1):
        seated, end = _seat(states, chosen[:, group], riders, bundles), starts[group + 1]
        for first in range(starts[group], end if seated else 0, _CHUNK):
            for i in range(len(rows)):
                row = members[min(first + i, len(members) - 1)]
                rows[i] = weight.ctypes.data + 4 * width * row
                if i < _CHUNK:
                    biases[i] = bias[row] if first + i < end else -np.inf
            for seat in range(0, seated, _LANES):
                for lane in range(_LANES):
                    for i in range(_CHUNK):
                        logits[lane, i] = biases[i]
                bundle = bundles.ctypes.data + 4 * width * seat
                for i in range(0, min(_CHUNK, end - first), _ROWS):
                    products(rows.ctypes.data + 8 * i, bundle, width, logits.ctypes.data + 4 * i)
                for lane in range(min(_LANES, seated - seat)):
                    state = riders[seat + lane]
                    masses[state] = np.logaddexp(masses[state], log_sum_exp(logits, lane))
    return masses


@inline
def _seat(states: Floats, wanted: Bools, riders: Ints, bundles: Floats) -> int:
    """Fill the first lanes with the `wanted` states, and count them. Those who are there already stay."""
    seated = 0
    for state in range(len(states)):
        if wanted[state]:
            if riders[seated] != state:
                riders[seated] = state
                for d in range(states.shape[1]):
                    bundles[seated // _LANES, d, seated % _LANES] = states[state, d]
            seated += 1
    return seated
