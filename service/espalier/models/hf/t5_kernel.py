"""A T5's encoder, or one step of its decoder, as one kernel for a CPU.

At TIGER's size, the calls into torch for a `Stack` cost twice as much as its arithmetic. Here every width is
padded with zeros to a multiple of LANES, and so is each head. A token's result does not depend on its batch.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.jit import (
    LANES,
    LINE,
    TILE_ROWS,
    borrowing_kernel,
    dot_lines,
    inline,
    kernel,
    multiply_row,
    multiply_tile,
    widest_vectors,
)
from espalier.search.softmax import exp_from

# What becomes of a product. numba would compile a function again for each plain int that it is given.
_SET, _ADD, _MULTIPLY, _RELU, _GELU = map(np.int64, range(5))
_ROWS_AT_ONCE = 64  # They stay in the cache while all of a layer's weights meet them.
_ZEROS = np.zeros(LANES, np.float32)
_GELU_LINEAR, _GELU_CUBIC = np.float32(math.sqrt(8 / math.pi)), np.float32(math.sqrt(8 / math.pi) * 0.044715)


class Weights(NamedTuple):
    """A linear layer is [blocks, outputs / LANES, inputs, LANES]. One that the stack lacks has no blocks."""

    queries: Floats
    key_values: Floats
    output: Floats
    cross_queries: Floats
    cross_output: Floats
    up: Floats
    gated: Floats  # With it the activation is GELU, and without it ReLU.
    down: Floats
    bridges: Floats  # Of an encoder: to the keys and values that each block of the decoder reads.
    norms: Floats  # [norms, width], in the order of their use, and times the root of the true width.
    epsilon: float  # Times the true width.
    distance_bias: Floats  # As in a `Stack`.


class Tokens(NamedTuple):
    spans: Ints  # int64 [tokens, 2]: the rows of `prompts` that are its request's.
    positions: Ints  # int64 [tokens]
    paths: Ints  # int64 [tokens, deepest + 1]: rows of `nodes`, as in a `Step`. Only a decoder reads them.


@kernel
def run(weights: Weights, tokens: Tokens, states: Floats, prompts: Floats, nodes: Floats) -> None:
    """Turn `states` from embeddings into final states. Further rows pad it to a multiple of TILE_ROWS.

    An encoder fills `prompts`, and a decoder reads that and adds to `nodes`. Both are [the decoder's blocks,
    rows, keys and values]. No index is checked.
    """
    rows, inner, bias = len(states), weights.output.shape[2], weights.distance_bias
    decoding, middle, norms = len(weights.cross_queries) > 0, bias.shape[1] // 2, 0
    normed, hidden = _matrix(rows, states.shape[1]), _matrix(rows, weights.down.shape[2])
    queries, mixed, own = _matrix(rows, inner), _matrix(rows, inner), _matrix(rows, 2 * inner)
    path, scores = _matrix(tokens.paths.shape[1], 2 * inner), _matrix(len(bias), middle + 1)
    sums = _matrix(_ROWS_AT_ONCE, LANES)
    for block in range(len(weights.queries)):
        norms = _norm(states, weights, norms, normed)
        _product(normed, weights.queries, block, _SET, queries, sums)
        _product(normed, weights.key_values, block, _SET, own, sums)
        for token in range(len(tokens.spans) if decoding else 0):
            _copy(own[token], nodes[block, tokens.paths[token, -1]])
        for token in range(len(tokens.spans)):
            position, seen = tokens.positions[token], own[tokens.spans[token, 0] : tokens.spans[token, 1]]
            if decoding:
                seen = path[: position + 1]
                for depth in range(position + 1):
                    _copy(nodes[block, tokens.paths[token, depth]], path[depth])
            _attend(queries[token], seen, bias, middle - position, scores, mixed[token])
        _product(mixed, weights.output, block, _ADD, states, sums)

        if decoding:
            norms = _norm(states, weights, norms, normed)
            _product(normed, weights.cross_queries, block, _SET, queries, sums)
            for token in range(len(tokens.spans)):
                seen = prompts[block][tokens.spans[token, 0] : tokens.spans[token, 1]]
                _attend(queries[token], seen, bias, np.int64(-1), scores, mixed[token])
            _product(mixed, weights.cross_output, block, _ADD, states, sums)

        norms = _norm(states, weights, norms, normed)
        _product(normed, weights.up, block, _GELU if len(weights.gated) else _RELU, hidden, sums)
        if len(weights.gated):
            _product(normed, weights.gated, block, _MULTIPLY, hidden, sums)
        _product(hidden, weights.down, block, _ADD, states, sums)
    _norm(states, weights, norms, states)
    for block in range(len(weights.bridges)):
        _product(states, weights.bridges, block, _SET, prompts[block], sums)


@inline
def _matrix(rows: int, columns: int) -> Floats:
    return np.zeros((rows, columns), np.float32)


@borrowing_kernel
def _copy(source: Floats, target: Floats) -> None:
    widest_vectors()
    for at in range(len(source)):
        target[at] = source[at]


@borrowing_kernel
def _norm(states: Floats, weights: Weights, number: int, out: Floats) -> int:
    """Apply the RMS norm of that number, and return the next."""
    widest_vectors()
    factors = weights.norms[number]
    for row in range(len(states)):
        source, target = states[row], out[row]
        squares = dot_lines(source.ctypes.data, source.ctypes.data, len(source) // LINE)
        scale = np.float32(1 / math.sqrt(squares + weights.epsilon))
        for at in range(len(source)):
            target[at] = source[at] * scale * factors[at]
    return number + 1


@borrowing_kernel
def _product(inputs: Floats, layers: Floats, block: int, use: np.int64, out: Floats, sums: Floats) -> None:
    widest_vectors()
    depth = inputs.shape[1]
    for first in range(0, len(inputs), _ROWS_AT_ONCE):
        rows = min(_ROWS_AT_ONCE, len(inputs) - first)
        for panel in range(layers.shape[1]):
            columns = layers[block, panel].ctypes.data
            for row in range(0, rows, TILE_ROWS):
                source, target = inputs[first + row].ctypes.data, sums[row].ctypes.data
                multiply_tile(source, columns, _ZEROS.ctypes.data, target, depth, LANES)
            for row in range(rows):
                _finish(sums[row], use, out[first + row, LANES * panel :])


@borrowing_kernel
def _finish(sums: Floats, use: np.int64, out: Floats) -> None:
    widest_vectors()
    if use == _GELU:  # Its tanh, written as a sigmoid.
        zero: Any = np.float32(0)
        for at in range(len(sums)):
            x = sums[at]
            out[at] = x / (np.float32(1) + exp_from(-x * (_GELU_LINEAR + _GELU_CUBIC * x * x), zero))
    elif use == _ADD:
        for at in range(len(sums)):
            out[at] += sums[at]
    elif use == _MULTIPLY:
        for at in range(len(sums)):
            out[at] *= sums[at]
    else:
        least = np.float32(0 if use == _RELU else -np.inf)
        for at in range(len(sums)):
            out[at] = least if sums[at] < least else sums[at]  # Unlike max, this keeps a NaN.


@borrowing_kernel
def _attend(query: Floats, seen: Floats, bias: Floats, first: np.int64, scores: Floats, out: Floats) -> None:
    """`seen` is [rows, keys and values]. `first` is its first row's column of `bias`, or -1 for no bias."""
    widest_vectors()
    count, inner = len(seen), len(query)
    width = inner // len(scores)
    for head in range(len(scores)):
        own, start = scores[head], head * width
        top: Any = np.float32(-np.inf)
        for row in range(count):
            score = dot_lines(query[start:].ctypes.data, seen[row, start:].ctypes.data, width // LINE)
            own[row] = score + bias[head, first + row] if first >= 0 else score
            top = max(top, own[row])
        total = np.float32(0)
        for row in range(count):
            own[row] = exp_from(own[row], top)
            total += own[row]
        for row in range(count):
            own[row] /= total
        for column in range(start, start + width, LANES):
            values, target = seen[0, inner + column :].ctypes.data, out[column:].ctypes.data
            multiply_row(own.ctypes.data, values, _ZEROS.ctypes.data, target, count, 2 * inner)
