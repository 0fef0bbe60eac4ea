"""Learning which items go together: a ridge regression of each item on the rest of its basket.

That is EASE (Steck, 2019). Unlike a sum of similarities, it does not count twice what two anchors both say.
Its cost is cubic, so it covers the commonest items. Any other pair has a similarity, on the same scale.
"""

from dataclasses import replace

import numpy as np
from scipy import linalg, sparse

from espalier.arrays import Bools, Floats, Ints
from espalier.models.builtin.companions import Companions
from espalier.models.builtin.items import KnownItems
from espalier.models.builtin.model import BuiltinModel
from espalier.training.baskets import Baskets
from espalier.training.events import EventLog
from espalier.training.features import as_matrix
from espalier.training.inheritance import rows_in
from espalier.training.start import Start

_MOST_REGRESSED = 4096  # Items. They take a few seconds, and 64 MB for each of a few matrices.
_KEPT, _KEPT_OF_OTHERS = 192, 24  # For each item: of the regression's weights, and of the similarities.
_RIDGE, _OWN_RIDGE = 0.3, 0.4  # Shares of the regressed items' mean weight in baskets, and of an item's own.
_SHRINK = 3.0  # Baskets. A cosine between items that are in few is mostly chance.
# From the regression's weights, at 0, to partial correlations, at 1. The latter favour common items less.
_SYMMETRY = 0.25
_ALIKE_GAIN = 0.5  # The share by which a weight grows between items that have the same content.
# A sparse log understates the usual weight of lookalikes, so we take its geometric mean with this.
_ALIKE_WEIGHT = 0.3

# Which items go together changes slowly, and how well each one sells changes fast.
_HALF_LIFE, _OLDEST_WEIGHT = 100, 0.05  # Days; and what a basket of any age still counts for.
_RECENT_HALF_LIFE = 10
_TREND_POWER = 0.1
_BASE_SCALE, _BASE_SHRINK = 0.7, 100  # The latter is in baskets: a short log says little about shares.
_PAIRS_AT_ONCE = 2_000_000


def with_companions(start: Start, earlier: BuiltinModel | None) -> Start:
    model = start.model
    known = replace(model.known, companions=learn_companions(model, start.events, earlier))
    return replace(start, model=model.changed(known=known))


def learn_companions(
    model: BuiltinModel, events: EventLog, earlier: BuiltinModel | None = None
) -> Companions:
    """The events' catalog is the model's items, whose lookalikes must still be those of content alone."""
    baskets, customers = Baskets.of(events), Baskets.of_customers(events)
    known, size = model.known, len(model.ids)
    counts: Ints = np.bincount(baskets.items.indices, minlength=size)
    weights = baskets.weights(_HALF_LIFE, _OLDEST_WEIGHT)
    unit = weights.mean() if len(weights) else 1
    by_item = _by_item(baskets, weights / unit)
    totals = by_item.sum(1)
    pairs = sparse.csr_array((size, size), dtype=np.float32)
    if len(weights):
        by_customer = _by_item(customers, customers.weights(_HALF_LIFE, _OLDEST_WEIGHT) / unit)
        pairs, ridge = _pair_weights(baskets.items, by_item, customers.items, by_customer)
        alike = _lookalike_weights(known, pairs, totals, ridge)
        terms = as_matrix(model.content.known, len(model.content.vocabulary))
        pairs.data *= 1 + _ALIKE_GAIN * _cosines(terms, pairs)
        pairs += alike
        trends = (_recent_totals(baskets, by_size=0.5) + _SHRINK) / (totals + _SHRINK)
        pairs.data *= trends[pairs.indices] ** _TREND_POWER
    # Small baskets count most, since the weights say least about those.
    bases = _BASE_SCALE * _recent_totals(baskets, by_size=1.5) / (len(weights) + _BASE_SHRINK)
    if earlier and len(earlier.known.companions.baskets):
        pairs, counts = _with_earlier(pairs, counts, model, earlier)
    pairs.eliminate_zeros()
    return Companions(
        pairs.indptr.astype(np.int64),
        pairs.indices.astype(np.int32),
        pairs.data.astype(np.float32),
        counts.astype(np.int32),
        bases.astype(np.float32),
    )


def _by_item(baskets: Baskets, weights: Floats) -> sparse.csr_array:
    """[item, basket]"""
    return (sparse.diags_array(weights.astype(np.float32)) @ baskets.items).T.tocsr()


def _recent_totals(baskets: Baskets, by_size: float) -> Floats:
    """In how many baskets each item would be, if all were like the recent ones."""
    weights = baskets.weights(_RECENT_HALF_LIFE, by_size=by_size)
    return np.asarray(weights @ baskets.items * (len(weights) / max(weights.sum(), 1e-30)))


def _lookalike_weights(
    known: KnownItems, pairs: sparse.csr_array, totals: Floats, ridge: float
) -> sparse.csr_array:
    """What stands in for the pairs that an anchor's few baskets have not shown.

    The ridge draws a weight towards 0. This draws it towards the usual weight of items so alike in this shop.
    """
    starts = np.arange(len(totals) + 1) * known.lookalikes.shape[1]
    cells = known.similarity.ravel() ** 2, known.lookalikes.ravel(), starts
    alike = sparse.csr_array(cells, pairs.shape, copy=True)
    usual = totals @ alike.multiply(pairs).sum(1) / max(totals @ alike.multiply(alike).sum(1), 1e-30)
    scale = np.sqrt(max(usual, 0) * _ALIKE_WEIGHT)
    return sparse.diags_array(scale * ridge / (totals + ridge) * (totals > 0)) @ alike


def _pair_weights(
    baskets: sparse.csr_array,
    by_item: sparse.csr_array,
    customers: sparse.csr_array,
    by_customer: sparse.csr_array,
) -> tuple[sparse.csr_array, float]:
    """[anchor, companion], and the ridge. Only the regression can afford the customers' many pairs."""
    size, totals = baskets.shape[1], by_item.sum(1)
    common = np.sort(np.argsort(-totals, kind="stable")[: min(_MOST_REGRESSED, np.count_nonzero(totals))])
    scales = (totals + _SHRINK) ** -0.5

    gram = (by_item[common] @ baskets[:, common]).toarray()
    gram += (by_customer[common] @ customers[:, common]).toarray()
    ridge = _RIDGE * float(gram.diagonal().mean())
    regressed = _regress(gram, ridge + _OWN_RIDGE * gram.diagonal()).tocoo()
    rows, columns = common[regressed.row], common[regressed.col]
    pairs = sparse.csr_array((regressed.data, (rows, columns)), (size, size))
    if len(common) == np.count_nonzero(totals):
        return pairs, ridge
    # The factor that best turns a squared cosine into a weight, where both are known.
    sizes = gram.diagonal() + _SHRINK
    squares = gram[regressed.row, regressed.col] ** 2 / sizes[regressed.row] / sizes[regressed.col]
    factor = max(float(squares @ regressed.data) / max(float(squares @ squares), 1e-30), 0.01)
    return pairs + factor * _other_pairs(baskets, by_item, scales, np.isin(np.arange(size), common)), ridge


def _regress(gram: Floats, ridges: Floats) -> sparse.csr_array:
    """Each row's largest weights, of either sign."""
    system = gram.copy()
    system[np.diag_indices(len(gram))] += ridges
    factor, _ = linalg.cho_factor(system.T, lower=True, overwrite_a=True, check_finite=False)
    lower = np.tril(linalg.lapack.spotri(factor, lower=True, overwrite_c=True)[0])
    weights = (lower + lower.T) / -(np.diag(lower) ** (1 - _SYMMETRY / 2))
    weights /= np.diag(lower)[:, None] ** (_SYMMETRY / 2)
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
