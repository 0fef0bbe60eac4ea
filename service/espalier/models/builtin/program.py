"""A network as a list of tensor operations, and the one kernel that runs such a list on a CPU.

A request's tensors are so small that a call into torch or ONNX Runtime costs more than the arithmetic.
Every value is a contiguous float32 array of four dimensions, with leading ones added. So are indexes.
A result may be its operand's memory under another shape.
"""

import math
from typing import NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.jit import LINE, borrowing_kernel, floats_at, inline, kernel, widest_vectors
from espalier.models.builtin.cpu_products import affine
from espalier.search.softmax import exp_from

ADD, MULTIPLY, LEAST, MOST, LOG, SOFTMAX, NORM, PRODUCT, ROWS, COLUMNS, CORNER, PERMUTE, SPLIT, JOIN = range(
    14
)
_EPSILON = np.float32(1e-5)  # That of torch's layer_norm.


class Program(NamedTuple):
    """Values are numbered: the inputs, the constants, and then each step's result."""

    steps: Ints  # int64 [steps, 8]: the operation, two operands, four numbers that it may need, and a bin.
    constants: Floats  # float32: end to end.
    places: Ints  # int64 [constants, 5]: where each starts, and its shape.
    outputs: Ints  # int64
    bins: int  # Results that are never needed at the same time share one, so that memory stays in cache.


@kernel
def run(program: Program, inputs: Ints) -> tuple[Ints, Floats]:
    """Each value is a row of int64: its address, and its shape. No index is checked.

    Returns all values, and the memory that the results are in, which must outlive their use.
    """
    first = len(inputs) + len(program.places)
    values, ends = np.empty((first + len(program.steps), 5), np.int64), np.zeros(program.bins + 1, np.int64)
    memory = np.empty(_lay_out(program, inputs, values, ends) + LINE, np.float32)
    _run_steps(program, values, ends, -(-int(np.int64(memory.ctypes.data)) // (4 * LINE)) * 4 * LINE)
    return values, memory


@inline
def place_value(values: Ints, number: int, array: Floats, shape: tuple[int, int, int, int]) -> None:
    values[number, 0] = array.ctypes.data
    values[number, 1], values[number, 2], values[number, 3], values[number, 4] = shape


@borrowing_kernel
def _lay_out(program: Program, inputs: Ints, values: Ints, ends: Ints) -> int:
    """Fill in all but the results' addresses, and where each bin ends. Returns the size of all bins."""
    for number in range(len(inputs) + len(program.places)):
        given = inputs[number] if number < len(inputs) else program.places[number - len(inputs)]
        for column in range(5):
            values[number, column] = given[column]
        if number >= len(inputs):
            values[number, 0] = np.int64(program.constants.ctypes.data) + 4 * given[0]
    for number, step in enumerate(program.steps, len(values) - len(program.steps)):
        shape = _result_shape(step, values[step[1]], values[step[2]])
        values[number, 1], values[number, 2], values[number, 3], values[number, 4] = shape
        ends[1 + step[7]] = max(ends[1 + step[7]], shape[0] * shape[1] * shape[2] * shape[3])
    for bin in range(program.bins):
        ends[1 + bin] = ends[bin] + -(-ends[1 + bin] // LINE) * LINE
    return int(ends[-1])


@inline
def _result_shape(step: Ints, a: Ints, b: Ints) -> tuple[int, int, int, int]:
    operation, (a0, a1, a2, a3), (b0, b1, b2, b3) = step[0], _shape(a), _shape(b)
    if operation <= MOST:  # An empty array keeps its size against a constant of one number.
        return max(a0, b0), max(a1, b1), a2 if b2 == 1 else b2, max(a3, b3)
    if operation <= NORM:
        return a0, a1, a2, a3
    if operation == PRODUCT:
        return max(a0, b0), max(a1, b1), a2, b3
    if operation <= COLUMNS:
        return (b1, b2, b3, a3) if operation == ROWS else (a2, b1, b2, b3)
    if operation == CORNER:
        return a0, a1, b2, b2
    if operation == PERMUTE:
        return a[1 + step[3]], a[1 + step[4]], a[1 + step[5]], a[1 + step[6]]
    return (a1, a2, step[3], a3 // step[3]) if operation == SPLIT else (1, a0, a1, a2 * a3)


@inline
def _shape(value: Ints) -> tuple[int, int, int, int]:
    return value[1], value[2], value[3], value[4]


@borrowing_kernel
def _run_steps(program: Program, values: Ints, ends: Ints, memory: int) -> None:
    for number, step in enumerate(program.steps, len(values) - len(program.steps)):
        operation = step[0]
        values[number, 0] = memory + 4 * ends[step[7]]
        a = floats_at(values[step[1], 0], _shape(values[step[1]]))
        b = floats_at(values[step[2], 0], _shape(values[step[2]]))
        out = floats_at(values[number, 0], _shape(values[number]))
        a0, a1, a2, a3 = a.shape
        if operation <= MOST:
            _combine(operation, a if a3 >= b.shape[3] else b, b if a3 >= b.shape[3] else a, out)
        elif operation <= NORM:
            _transform(operation, a.reshape(a0 * a1 * a2, a3), out.reshape(a0 * a1 * a2, a3))
        elif operation == PRODUCT:
            for i, j in np.ndindex(out.shape[:2]):
                affine(
                    a[min(i, a0 - 1), min(j, a1 - 1)],
                    b[min(i, len(b) - 1), min(j, b.shape[1] - 1)],
                    out[i, j],
                )
        elif operation <= COLUMNS:
            _look_up(operation, a[0, 0], b.reshape(b.size), out.reshape(out.size))
        elif operation == CORNER:
            _corner(a[0], out[0])
        elif operation > PERMUTE or not _permute(a, (step[3], step[4], step[5], step[6]), out):
            values[number, 0] = values[step[1], 0]


@borrowing_kernel
def _combine(operation: int, a: Floats, b: Floats, out: Floats) -> None:
    """The rows of `b` have one number, or as many as those of `a`."""
    widest_vectors()
    for i, j, k in np.ndindex(out.shape[:3]):
        left = a[min(i, a.shape[0] - 1), min(j, a.shape[1] - 1), min(k, a.shape[2] - 1)]
        right, row = b[min(i, b.shape[0] - 1), min(j, b.shape[1] - 1), min(k, b.shape[2] - 1)], out[i, j, k]
        if len(right) == 1:
            other = right[0]
            for at in range(len(row)):
                row[at] = _combined(operation, left[at], other)
        else:
            for at in range(len(row)):
                row[at] = _combined(operation, left[at], right[at])


@inline
def _combined(operation: int, a: float, b: float) -> float:
    if operation <= MULTIPLY:
        return a + b if operation == ADD else a * b
    return a if (a < b) == (operation == LEAST) else b


@borrowing_kernel
def _transform(operation: int, rows: Floats, outs: Floats) -> None:
    widest_vectors()
    size = rows.shape[1]
    for number in range(len(rows)):
        row, out, total = rows[number], outs[number], np.float32(0)
        if operation == LOG:
            for at in range(size):
                out[at] = math.log(row[at])
            continue
        if operation == SOFTMAX:
            top = row[0]
            for at in range(size):
                top = max(top, row[at])
            for at in range(size):
                out[at] = exp_from(row[at], top)
                total += out[at]
        else:
            for at in range(size):
                total += row[at]
            mean, total = total / np.float32(size), np.float32(0)
            for at in range(size):
                out[at] = row[at] - mean
                total += out[at] * out[at]
            total = np.sqrt(total / np.float32(size) + _EPSILON)
        scale = np.float32(1) / total
        for at in range(size):
            out[at] *= scale


@borrowing_kernel
def _look_up(operation: int, table: Floats, index: Floats, out: Floats) -> None:
    rows, columns = table.shape
    for at in range(len(index)):
        chosen = int(index[at])
        if operation == ROWS:
            source, target = table[chosen], out[at * columns :]
            for column in range(columns):
                target[column] = source[column]
        else:
            for row in range(rows):
                out[row * len(index) + at] = table[row, chosen]


@borrowing_kernel
def _corner(squares: Floats, out: Floats) -> None:
    for square, row in np.ndindex(out.shape[:2]):
        for column in range(out.shape[2]):
            out[square, row, column] = squares[square, row, column]


@borrowing_kernel
def _permute(a: Floats, axes: tuple[int, int, int, int], out: Floats) -> bool:
    """False, with nothing copied, where only axes of length 1 move."""
    newest, in_turn = -1, True
    for axis in axes:
        if a.shape[axis] > 1:
            in_turn, newest = in_turn and axis > newest, axis
    if in_turn:
        return False
    flat, strides = a.reshape(a.size), (a[0].size, a[0, 0].size, a.shape[3], 1)
    for i, j, k in np.ndindex(out.shape[:3]):
        start = i * strides[axes[0]] + j * strides[axes[1]] + k * strides[axes[2]]
        for at in range(out.shape[3]):
            out[i, j, k, at] = flat[np.uint64(start + at * strides[axes[3]])]
    return True
