"""A network as a list of tensor operations, and the one kernel that runs such a list on a CPU.

A request's tensors are so small that a call into torch or ONNX Runtime costs more than the arithmetic.
Every value is a contiguous float32 array of four dimensions, with leading ones added. So are indexes.
"""

import math
from typing import NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.jit import borrowing_kernel, inline, kernel, widest_vectors
from espalier.models.builtin.cpu_products import affine
from espalier.search.softmax import exp_from

ADD, MULTIPLY, LEAST, MOST, LOG, SOFTMAX, NORM, PRODUCT, ROWS, COLUMNS, CORNER, PERMUTE, SPLIT, JOIN = range(
    14
)
_EPSILON = np.float32(1e-5)  # That of torch's layer_norm.


class Program(NamedTuple):
    """Values are numbered: the inputs, and then each step's result. Operand -1 - c is the constant c."""

    steps: Ints  # int64 [steps, 7]: the operation, two operands, and four numbers that it may need.
    last_uses: Ints  # int64 [values]: the step after which each is dropped, or -1 if it is kept.
    constants: Floats  # float32: end to end.
    places: Ints  # int64 [constants, 6]: where each starts and ends, and its shape.
    outputs: Ints  # int64


@kernel
def run(program: Program, values: list[Floats]) -> None:
    """`values` has the inputs, and gains the results. No index is checked."""
    dropped = np.empty((0, 0, 0, 0), np.float32)
    for number, step in enumerate(program.steps):
        a, b = _operand(program, values, step[1]), _operand(program, values, step[2])
        values.append(_apply(step[0], a, b, (step[3], step[4], step[5], step[6])))
        for used in step[1:3]:
            if used >= 0 and program.last_uses[used] == number:
                values[used] = dropped  # The next result reuses its memory, which is still in cache.


@inline
def _operand(program: Program, values: list[Floats], number: int) -> Floats:
    if number >= 0:
        return values[number]
    place = program.places[-1 - number]
    return program.constants[place[0] : place[1]].reshape(place[2], place[3], place[4], place[5])


@kernel
def _apply(operation: int, a: Floats, b: Floats, numbers: tuple[int, int, int, int]) -> Floats:
    (a0, a1, a2, a3), (b0, b1, b2, b3) = a.shape, b.shape
    if operation == SPLIT:
        return a.reshape(a1, a2, numbers[0], a3 // numbers[0])
    if operation == JOIN:
        return a.reshape(1, a0, a1, a2 * a3)
    if operation == PERMUTE:
        return _permuted(a, numbers)
    if operation <= MOST:  # An empty array keeps its size against a constant of one number.
        out = np.empty((max(a0, b0), max(a1, b1), a2 if b2 == 1 else b2, max(a3, b3)), np.float32)
        _combine(operation, a if a3 >= b3 else b, b if a3 >= b3 else a, out)
    elif operation <= NORM:
        out = np.empty(a.shape, np.float32)
        _transform(operation, a.reshape(a0 * a1 * a2, a3), out.reshape(a0 * a1 * a2, a3))
    elif operation == PRODUCT:
        out = np.empty((max(a0, b0), max(a1, b1), a2, b3), np.float32)
        for i, j in np.ndindex(out.shape[:2]):
            affine(a[i % a0, j % a1], b[i % b0, j % b1], out[i, j])
    elif operation == CORNER:
        out = np.empty((a0, a1, b2, b2), np.float32)
        _corner(a[0], out[0])
    else:
        out = np.empty((b1, b2, b3, a3) if operation == ROWS else (a2, b1, b2, b3), np.float32)
        _look_up(operation, a[0, 0], b.ravel(), out.ravel())
    return out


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


@kernel
def _permuted(a: Floats, axes: tuple[int, int, int, int]) -> Floats:
    """Nothing is copied where only axes of length 1 move."""
    view, newest, in_turn = a.transpose(axes), -1, True
    for axis in axes:
        if a.shape[axis] > 1:
            in_turn, newest = in_turn and axis > newest, axis
    if in_turn:
        return a.reshape(view.shape)
    out = np.empty(view.shape, np.float32)
    for i, j, k in np.ndindex(out.shape[:3]):
        for at in range(view.shape[3]):
            out[i, j, k, at] = view[i, j, k, at]
    return out
