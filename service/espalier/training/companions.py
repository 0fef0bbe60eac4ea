"""Learning which items go together: a ridge regression of each item on the rest of its basket.

That is EASE (Steck, 2019). Unlike a sum of similarities, it does not count twice what two anchors both say.
Its cost is cubic, so it covers the commonest items. Any other pair has a similarity, on the same scale.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import linalg, sparse

from espalier.arrays import Bools, Floats, Ints
from espalier.catalog.event_types import CART, PURCHASE
from espalier.models.builtin.companions import Companions
from espalier.models.builtin.model import BuiltinModel
from espalier.training.events import EventLog
from espalier.training.features import as_matrix
from espalier.training.inheritance import rows_in
from espalier.training.start import Start

_MOST_REGRESSED = 4096  # Items. They take a few seconds, and 64 MB for each of a few matrices.
_KEPT, _KEPT_OF_OTHERS = 128, 24  # For each item: of the regression's weights, and of the similarities.
_RIDGE, _OWN_RIDGE = 0.3, 0.4  # Shares of the regressed items' mean weight in baskets, and of an item's own.
_SHRINK = 3.0  # Baskets. A cosine between items that are in few is mostly chance.
_LOOKALIKE = 0.03  # What an item with the same content adds. It makes up for the pairs not yet seen.

_MOST_LINES = 256  # A longer order is divided, since its pairs grow as the square.
_RUN = 4  # Where a user takes items one at a time, so many in a row are a basket.
_RUN_WEIGHT, _BROWSING_WEIGHT = (
    0.25,
    0.025,
)  # An order has 1. What is viewed together is seldom kept together.
_HALF_LIFE, _OLDEST_WEIGHT = 45 * 86_400, 0.05  # Seconds; and what a basket of any age still counts for.
_PAIRS_AT_ONCE = 2_000_000


def with_companions(start: Start, earlier: BuiltinModel | None) -> Start:
    model = start.model
    known = replace(model.known, companions=learn_companions(model, start.events, earlier))
    return replace(start, model=model.changed(known=known))


def learn_companions(
    model: BuiltinModel, events: EventLog, earlier: BuiltinModel | None = None
) -> Companions:
    """The events' catalog is the model's items, whose lookalikes must still be those of content alone."""
    baskets, weights = _baskets(events)
    known, size = model.known, len(model.ids)
    counts: Ints = np.bincount(baskets.indices, minlength=size)
    terms = as_matrix(model.content.known, len(model.content.vocabulary))
    pairs = _pair_weights(baskets, weights)
    pairs.data *= 1 + _cosines(terms, pairs)

    alike = _LOOKALIKE * known.similarity**2 * (counts > 0)[:, None]
    starts = np.arange(size + 1) * alike.shape[1]
    pairs += sparse.csr_array((alike.ravel(), known.lookalikes.ravel(), starts), (size, size))
    if earlier and len(earlier.known.companions.baskets):
        pairs, counts = _with_earlier(pairs, counts, model, earlier)
    pairs.eliminate_zeros()
    return Companions(
        pairs.indptr.astype(np.int64),
        pairs.indices.astype(np.int32),
        pairs.data.astype(np.float32),
        counts.astype(np.int32),
    )


def _baskets(events: EventLog) -> tuple[sparse.csr_array, Floats]:
    """[basket, item], each with two items or more; and their weights, whose mean is 1."""
    seconds, ages = events.seconds(), np.zeros(len(events))
    if not np.isnan(seconds).all():  # A quantile, since one stray date must not make all others old.
        ages = np.nan_to_num(np.nanquantile(seconds, 0.999) - seconds, nan=np.inf).clip(0)
    recency = _OLDEST_WEIGHT + 0.5 ** (ages / _HALF_LIFE)

    parts, weights = [], []
    for lines, begins, weight in _groupings(events):
        starts = np.append(np.flatnonzero(begins), len(lines))
        cells = np.ones(len(lines), np.float32), events.items[lines], starts
        part = sparse.csr_array(cells, (len(starts) - 1, len(events.catalog)), copy=True)
        part.sum_duplicates()
        part.data[:] = 1
        sizes = np.diff(part.indptr)
        parts.append(part[sizes > 1])
        weights.append((weight * recency[lines[begins]] / np.sqrt(sizes))[sizes > 1])
    joined = np.concatenate(weights)
    return sparse.vstack(parts, "csr"), (joined / (joined.mean() if len(joined) else 1)).astype(np.float32)


def _groupings(events: EventLog) -> Iterator[tuple[Ints, Bools, float]]:
    """Each way to make baskets: some events, which of them begin a basket, and its weight."""

    def places(groups: Ints) -> Ints:
        return np.arange(len(groups)) - np.searchsorted(groups, groups)

    is_taken = events.of_type("", CART, PURCHASE)
    taken = np.flatnonzero(is_taken)
    orders = events.orders[taken]
    yield taken, places(orders) % _MOST_LINES == 0, 1.0
    runs = [(taken[np.bincount(orders)[orders] == 1], _RUN_WEIGHT)]
    runs += [] if is_taken.all() else [(np.arange(len(events)), _BROWSING_WEIGHT)]
    for lines, weight in runs:
        place = places(events.firsts[lines])
        for shift in (0, _RUN // 2):  # Runs overlap, so that no two neighbours are always apart.
            yield lines, (place == 0) | (place % _RUN == shift), weight


def _pair_weights(baskets: sparse.csr_array, weights: Floats) -> sparse.csr_array:
    """[anchor, companion]"""
    size = baskets.shape[1]
    if not baskets.nnz:
        return sparse.csr_array((size, size), dtype=np.float32)
    by_item = (sparse.diags_array(weights) @ baskets).T.tocsr()
    totals = by_item.sum(1)
    common = np.sort(np.argsort(-totals, kind="stable")[: min(_MOST_REGRESSED, np.count_nonzero(totals))])
    ridge = _RIDGE * totals[common].mean()
    scales = (totals + _SHRINK) ** -0.5

    gram = (by_item[common] @ baskets[:, common]).toarray()
    regressed = _regress(gram, ridge + _OWN_RIDGE * totals[common]).tocoo()
    rows, columns = common[regressed.row], common[regressed.col]
    pairs = sparse.csr_array((regressed.data, (rows, columns)), (size, size))
    if len(common) == np.count_nonzero(totals):
        return pairs
    # The factor that best turns a squared cosine into a weight, where both are known.
    squares = (gram[regressed.row, regressed.col] * scales[rows] * scales[columns]) ** 2
    factor = max(float(squares @ regressed.data) / max(float(squares @ squares), 1e-30), 0.01)
    return pairs + factor * _other_pairs(baskets, by_item, scales, np.isin(np.arange(size), common))


def _regress(gram: Floats, ridges: Floats) -> sparse.csr_array:
    """Each row's largest weights, of either sign."""
    system = gram.copy()
    system[np.diag_indices(len(gram))] += ridges
    factor, _ = linalg.cho_factor(system.T, lower=True, overwrite_a=True, check_finite=False)
    lower = np.tril(linalg.lapack.spotri(factor, lower=True, overwrite_c=True)[0])
    weights = (lower + lower.T) / -np.diag(lower)
    np.fill_diagonal(weights, 0)
    if len(weights) > _KEPT:
        for row in weights:
            row[np.argpartition(abs(row), -_KEPT)[:-_KEPT]] = 0
    return sparse.csr_array(weights)


def _other_pairs(
    baskets: sparse.csr_array, by_item: sparse.csr_array, scales: Floats, is_common: Bools
) -> sparse.csr_array:
    """Each item's largest squared cosines, among the pairs that the regression does not cover."""
    work = np.cumsum(by_item.astype(bool) @ np.diff(baskets.indptr).astype(np.int64))
    cuts = np.flatnonzero(np.diff(work // _PAIRS_AT_ONCE, prepend=-1))
    blocks = []
    for first, end in zip(cuts, [*cuts[1:], len(work)], strict=True):
        block = by_item[first:end] @ baskets
        rows, columns = first + _row_numbers(block), block.indices
        block.data = (block.data * scales[rows] * scales[columns]) ** 2
        block.data[(rows == columns) | (is_common[rows] & is_common[columns])] = 0
        blocks.append(_largest(block, _KEPT_OF_OTHERS))
    return sparse.vstack(blocks, "csr")


def _cosines(terms: sparse.csr_array, pairs: sparse.csr_array) -> Floats:
    """Of the two items' content, for each cell of `pairs`."""
    rows, cosines = _row_numbers(pairs), np.zeros(pairs.nnz, np.float32)
    terms.sort_indices()
    for first in range(0, pairs.nnz if terms.nnz else 0, step := _PAIRS_AT_ONCE // 16):
        cells = slice(first, first + step)
        cosines[cells] = terms[rows[cells]].multiply(terms[pairs.indices[cells]]).sum(1)
    return cosines


def _with_earlier(
    pairs: sparse.csr_array, counts: Ints, model: BuiltinModel, earlier: BuiltinModel
) -> tuple[sparse.csr_array, Ints]:
    """An item that is in fewer baskets than it was learned from keeps that much of what it had."""
    had, moved = earlier.known.companions, rows_in(earlier.ids, model.ids)
    old = sparse.csr_array((had.weights, had.items, had.starts), (len(moved), len(moved))).tocoo()
    both = (moved[old.row] >= 0) & (moved[old.col] >= 0)
    old = sparse.csr_array((old.data[both], (moved[old.row[both]], moved[old.col[both]])), pairs.shape)
    most = counts.copy()
    most[moved[moved >= 0]] = np.maximum(counts[moved], had.baskets)[moved >= 0]
    shares = (counts / most.clip(1)).astype(np.float32)
    mixed = sparse.diags_array(shares) @ pairs + sparse.diags_array(1 - shares) @ old
    # Rows must not grow with each refresh.
    return _largest(mixed, np.maximum(np.diff(pairs.indptr), np.diff(old.indptr))), most


def _largest(matrix: sparse.csr_array, kept: int | Ints) -> sparse.csr_array:
    """Leave each row only so many cells: the furthest from 0."""
    rows = _row_numbers(matrix)
    # Floats that are not negative are in the order of their bits.
    order = np.argsort(rows << 32 | 2**31 - 1 - abs(matrix.data).astype(np.float32).view(np.int32))
    ends = matrix.indptr[:-1] + kept
    matrix.data[order[np.arange(len(rows)) >= ends[rows]]] = 0
    matrix.eliminate_zeros()
    return matrix.copy()  # The arrays that it had are still as long as they were.


def _row_numbers(matrix: sparse.csr_array) -> Ints:
    return np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))
