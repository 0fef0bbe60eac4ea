"""Dense descriptions of items, from their content and from the items that they co-occur with."""

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from espalier.arrays import Floats, Ints
from espalier.jit import inline, kernel
from espalier.models.builtin.content import Content
from espalier.models.builtin.sparse import SparseRows
from espalier.training.events import EventLog

_REACH = 3  # Items co-occur when they are at most this many events apart,
_ORDER_REACH = 12  # or this many lines of one order, which are in no sequence.
_IN_ORDER = 0.4  # What each such pair counts for.
_CO_OCCURRENCE_WIDTH = 64
_MAX_FITTED_ROWS = 50_000


def as_matrix(rows: SparseRows, columns: int) -> sparse.csr_array:
    return sparse.csr_array(
        (rows.weights, rows.columns, rows.starts), (len(rows.starts) - 1, columns), copy=True
    )


def successions(events: EventLog) -> sparse.csr_array:
    """[item, another]: how often the other came soon after it in a history, or with it in an order."""
    size = len(events.catalog)
    counts = sparse.csr_array((size, size), dtype=np.float32)
    for gap in range(1, 1 + (_ORDER_REACH if events.has_baskets() else _REACH)):
        later = np.flatnonzero(np.arange(len(events)) - events.firsts >= gap)
        weights = _successions(events.orders, later, gap) * (events.items[later] != events.items[later - gap])
        later, weights = later[weights > 0], weights[weights > 0]
        counts += sparse.csr_array((weights, (events.items[later - gap], events.items[later])), (size, size))
    return counts


@inline
def succession(orders: Ints, earlier: int, later: int) -> float:
    """What two of a user's events count for, by their positions."""
    gap = later - earlier
    if orders[earlier] == orders[later]:
        return _IN_ORDER if gap <= _ORDER_REACH else 0.0
    return 1 / gap if gap <= _REACH else 0.0


@kernel
def _successions(orders: Ints, later: Ints, gap: int) -> Floats:
    weights = np.empty(len(later), np.float32)
    for at, event in enumerate(later):
        weights[at] = succession(orders, event - gap, event)
    return weights


def co_occurrence(events: EventLog) -> sparse.csr_array:
    """Symmetric [items, items]: how often two items are close in a history, over the root of their totals."""
    counts = successions(events)
    counts += counts.T
    scale = sparse.diags_array(counts.sum(1).clip(1) ** -0.5)
    return scale @ counts @ scale


def describe_content(content: Content, catalog: pa.Table, seed: int) -> Floats:
    """float32 [items, width]. A large catalog gets a narrower description, which bounds memory."""
    width = 256 if len(catalog) <= 100_000 else 64
    terms = _reduce(as_matrix(content.known, len(content.vocabulary)), width, seed)
    return _unit(np.hstack([terms, _reduce(content.source.embeddings(catalog), width, seed)]))


def describe_for_sids(described: Floats, events: EventLog, seed: int) -> Floats:
    """What items are grouped by: co-occurrence, their own content, and that of co-occurring items."""
    near = co_occurrence(events)
    return np.hstack([_reduce(near, _CO_OCCURRENCE_WIDTH, seed), described, _unit(near @ described)])


def _reduce(matrix: sparse.csr_array | Floats, width: int, seed: int) -> Floats:
    """Rows of length 1 along the matrix's main directions, which are found from a sample of its rows."""
    fitted = matrix[np.random.default_rng(seed).permutation(matrix.shape[0])[:_MAX_FITTED_ROWS]]
    if not abs(fitted).sum():
        return np.zeros((matrix.shape[0], 0), np.float32)
    _, _, directions = randomized_svd(fitted, min(width, *fitted.shape), n_iter=3, random_state=seed)
    return _unit(matrix @ directions.T)


def _unit(vectors: Floats) -> Floats:
    return np.asarray(normalize(vectors, copy=False) if vectors.size else vectors, np.float32)
