"""The int8 product for x86 CPUs: 64 multiplications an instruction with AVX-512, and 32 with AVX2.

Both multiply unsigned by signed bytes, so rows are stored plus LARGEST, and a lane's sum starts at minus what
that will contribute. With VNNI a lane has 32 bits. Otherwise it has 16, and sums half a block's dimensions.
One may wrap on the way, but it ends on the true sum, which Cauchy-Schwarz keeps within LONGEST_LANE^2 < 2^15.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from espalier.arrays import Floats, Ints
from espalier.jit import inline, vector_kernel, widest_vectors
from espalier.models.heads.vectors import AVX512, INDEX, VNNI, WORD, broadcast, call, element

TILE = 128  # Rows that share one bound.
BLOCK = 64  # Dimensions summed in 16 bits.
LARGEST = 90  # Of a code. A pair of products is at most 2 x 180 x 90 < 2^15, and so never saturates.
LONGEST_LANE = 181  # The norm of the codes that one lane sums.

_ROWS, _STATES = 64 if AVX512 else 16, 4  # What one pass over the dimensions keeps in registers.
_WORDS = 16 if AVX512 else 8  # In a register.
_LANE, _LANES_PER_WORD = (np.int32, 1) if VNNI else (np.int16, 2)
_BYTE_PAIRS = "llvm.x86.avx512.pmaddubs.w.512" if AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
_HALF_PAIRS = "llvm.x86.avx512.pmaddw.d.512" if AVX512 else "llvm.x86.avx2.pmadd.wd"

# On [0, 1] this quadratic lies between 1.0002 and 1.0038 times 2^f, which leaves room for rounding.
_C0, _C1, _C2 = (np.float32(1.002 * c) for c in (1.001725, 0.657636, 0.337189))
_LOG2_E = np.float32(1 / math.log(2))
EXCESS = 0.004


def pack(codes: Ints) -> Ints:
    """int8 [rows, width] as uint8 [rows / _ROWS, width / 4, _ROWS, 4], the order in which they are read."""
    unsigned = codes.view(np.uint8) + np.uint8(LARGEST)
    return np.ascontiguousarray(unsigned.reshape(-1, _ROWS, codes.shape[1] // 4, 4).swapaxes(1, 2))


def _products(_: Any, rows: Any, states: Any, starts: Any, blocks: Any, out: Any) -> Any:
    """Write _STATES x _ROWS int32 products to `out`, in rows of TILE. All but `blocks` are addresses."""
    words, halves, octets = (ir.VectorType(ir.IntType(bits), _WORDS * 32 // bits) for bits in (32, 16, 8))
    operand, lane = (words, words) if VNNI else (octets, halves)
    parts = _ROWS // _WORDS
    cells = [(state, part) for state in range(_STATES) for part in range(parts)]

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        rows, states, starts, blocks, out = args

        def word_of(address: Any, step: Any, state: int, kind: Any) -> Any:
            value = builder.load(element(builder, address, WORD, step, _STATES, state))
            return builder.bitcast(broadcast(builder, value, _WORDS), kind)

        def multiply_add(total: Any, row: Any, state: Any) -> Any:
            if VNNI:
                return call(builder, "llvm.x86.avx512.vpdpbusd.512", words, total, row, state)
            return builder.add(total, call(builder, _BYTE_PAIRS, halves, row, state))

        def widen(sums: Any) -> Any:
            return sums if VNNI else call(builder, _HALF_PAIRS, words, sums, halves([1] * 2 * _WORDS))

        totals = {cell: cgutils.alloca_once_value(builder, words(None)) for cell in cells}
        lanes = {cell: cgutils.alloca_once(builder, lane) for cell in cells}
        with cgutils.for_range(builder, blocks) as block:
            for (state, _part), sums in lanes.items():
                builder.store(word_of(starts, block.index, state, lane), sums)
            with cgutils.for_range(builder, INDEX(BLOCK // 4)) as within:
                step = builder.add(builder.mul(block.index, INDEX(BLOCK // 4)), within.index)
                for (state, part), sums in lanes.items():
                    row = builder.load(element(builder, rows, operand, step, parts, part), align=1)
                    codes = word_of(states, step, state, operand)
                    builder.store(multiply_add(builder.load(sums), row, codes), sums)
            for cell, total in totals.items():
                builder.store(builder.add(builder.load(total), widen(builder.load(lanes[cell]))), total)
        for (state, part), total in totals.items():
            place = element(builder, out, words, INDEX(state), TILE // _WORDS, part)
            builder.store(builder.load(total), place, 4)

    return types.void(*[types.int64] * 5), emit


def _larger(_: Any, a: Any, b: Any) -> Any:
    """The maximum of two finite float32s, in the form that lets a loop over it vectorise."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        flags = ("nnan", "nsz")
        return builder.select(builder.fcmp_ordered(">", *args, flags=flags), *args, flags=flags)

    return types.float32(types.float32, types.float32), emit


products: Callable[[Any, Any, Any, int, Any], None] = intrinsic(_products)
larger: Callable[[Any, Any], Any] = intrinsic(_larger)


@inline
def _exp_above(x: Any) -> Any:
    """For x <= 0, exp(x) overstated by up to EXCESS, or about 1e-30 if that is more. It vectorises."""
    power = larger(x * _LOG2_E, np.float32(-100))
    whole = np.floor(power)
    f = power - whole
    return np.int32((np.int32(whole) + 127) << 23).view(np.float32) * (_C0 + f * (_C1 + f * _C2))


@inline
def _interleave(codes: Ints) -> tuple[Ints, Ints]:
    """The states in bundles of _STATES, in reading order, and their lanes' starting values."""
    count, width = codes.shape
    bundles = (count + _STATES - 1) // _STATES
    states = np.zeros((bundles, width // 4, _STATES, 4), np.int8)
    starts: Ints = np.zeros((bundles, width // BLOCK, _STATES, _LANES_PER_WORD), _LANE)
    for s in range(count):
        for d in range(width):
            states[s // _STATES, d // 4, s % _STATES, d % 4] = codes[s, d]
            starts[s // _STATES, d // BLOCK, s % _STATES, d // 2 % _LANES_PER_WORD] -= LARGEST * codes[s, d]
    return states, starts


@vector_kernel
def reduce_tiles(
    packed: Ints, row_scales: Floats, offsets: Floats, codes: Ints, scales: Floats
) -> tuple[Floats, Floats]:
    """[states, tiles] twice: the top logit, and the sum of exp(logit - top), overstated by up to EXCESS."""
    widest_vectors()
    count, width = codes.shape
    states, starts = _interleave(codes)
    tops = np.empty((count, len(offsets) // TILE), np.float32)
    masses = np.empty_like(tops)
    sums, logits = np.empty((len(states) * _STATES, TILE), np.int32), np.empty(TILE, np.float32)
    for tile in range(tops.shape[1]):
        for r in range(0, TILE, _ROWS):
            rows = packed.ctypes.data + (tile * TILE + r) * width
            for b in range(len(states)):
                bundle = states.ctypes.data + b * states.strides[0]
                start = starts.ctypes.data + b * starts.strides[0]
                products(rows, bundle, start, width // BLOCK, sums.ctypes.data + 4 * (b * _STATES * TILE + r))
        tile_scales, tile_offsets = row_scales[tile * TILE :], offsets[tile * TILE :]
        for s in range(count):
            top, mass, scale = np.float32(-3e38), np.float32(0), scales[s]
            for r in range(TILE):
                logits[r] = np.float32(sums[s, r]) * scale * tile_scales[r] + tile_offsets[r]
                top = larger(logits[r], top)
            for r in range(TILE):
                mass += _exp_above(logits[r] - top)
            tops[s, tile], masses[s, tile] = top, mass
    return tops, masses
