"""A sparse matrix by rows, and the search for the rows that are most like another."""

from typing import NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.jit import kernel

LEAST_WEIGHT = 1e-12  # The search takes a product of 0 to mean that it has not met an item yet.


class SparseRows(NamedTuple):
    """A sparse matrix, by rows."""

    starts: Ints  # int64 [rows + 1]
    columns: Ints  # int32
    weights: Floats  # float32


def row_numbers(rows: SparseRows) -> Ints:
    return np.arange(len(rows.starts) - 1, dtype=np.int32).repeat(np.diff(rows.starts))


def take_rows(matrix: SparseRows, rows: Ints) -> SparseRows:
    """In a time that does not grow with the matrix."""
    firsts = matrix.starts[rows]
    lengths = matrix.starts[rows + 1] - firsts
    starts = np.append(0, lengths.cumsum())
    cells = np.arange(starts[-1]) + (firsts - starts[:-1]).repeat(lengths)
    return SparseRows(starts, matrix.columns[cells], matrix.weights[cells])


@kernel
def transpose(rows: SparseRows, width: int) -> tuple[Ints, Ints, Floats]:
    starts = np.zeros(width + 2, np.int64)
    for column in rows.columns:
        starts[column + 2] += 1
    starts = starts.cumsum()
    numbers, weights = np.empty(len(rows.columns), np.int32), np.empty(len(rows.columns), np.float32)
    for row in range(len(rows.starts) - 1):
        for cell in range(rows.starts[row], rows.starts[row + 1]):
            at = starts[rows.columns[cell] + 1]  # It ends up as the start of the next column.
            numbers[at], weights[at], starts[rows.columns[cell] + 1] = row, rows.weights[cell], at + 1
    return starts[:-1], numbers, weights


@kernel
def find_nearest(
    queries: SparseRows, known: SparseRows, postings: SparseRows, budget: int, items: Ints, cosines: Floats
) -> None:
    partial = np.zeros(len(known.starts) - 1, np.float32)
    dense = np.zeros(len(postings.starts) - 1, np.float32)
    met = np.empty(budget, np.int32)
    finalists, finalist_scores = (
        np.zeros(3 * items.shape[1] + 16, np.int32),
        np.empty(3 * items.shape[1] + 16, np.float32),
    )
    for q in range(len(items)):
        count, left = 0, budget
        for i in range(queries.starts[q], queries.starts[q + 1]):
            term = queries.columns[i]
            dense[term] = queries.weights[i]
            first = postings.starts[term]
            for p in range(first, min(postings.starts[term + 1], first + left)):
                item = postings.columns[p]
                if partial[item] == 0:
                    met[count] = item
                    count += 1
                partial[item] += queries.weights[i] * postings.weights[p]
                left -= 1

        finalist_scores[:] = 0
        for item in met[:count]:
            if partial[item] > finalist_scores[-1]:
                insert(finalists, finalist_scores, item, partial[item])
            partial[item] = 0
        for item in finalists[:count]:
            cosine = np.float32(0)
            for i in range(known.starts[item], known.starts[item + 1]):
                cosine += dense[known.columns[i]] * known.weights[i]
            if cosine > cosines[q, -1]:
                insert(items[q], cosines[q], item, cosine)
        for i in range(queries.starts[q], queries.starts[q + 1]):
            dense[queries.columns[i]] = 0


@kernel
def insert(items: Ints, scores: Floats, item: int, score: np.float32) -> None:
    """Put an item into a list that is sorted best first, in place of its worst."""
    at = len(items) - 1
    while at > 0 and scores[at - 1] < score:
        items[at], scores[at] = items[at - 1], scores[at - 1]
        at -= 1
    items[at], scores[at] = item, score
