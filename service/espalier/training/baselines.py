"""Simple recommenders that a model has to beat. Each sees the same events as it does."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import matmul

import numpy as np
import pyarrow as pa
from scipy import sparse

from espalier.arrays import Bools, Ints
from espalier.models.builtin.content import Content, ContentColumns
from espalier.training.cases import Cases
from espalier.training.events import EventLog, sample
from espalier.training.features import as_matrix
from espalier.training.metrics import ndcg

_DECAYS = (0.7, 0.3, 0.9, 0.99)  # What each step back in a history multiplies an item's weight by.
_LEAST_WEIGHT = 0.01
_TUNING_EVENTS = 2000
_CHUNK = 500


@dataclass(frozen=True)
class Baseline:
    """An item's score is its affinity with the history, newest first. Popularity settles ties."""

    events: EventLog
    affinity: Sequence[sparse.csr_array]  # Factors of [history item, item], which may be too large to hold.
    popular: Ints  # The eligible items, most popular first.

    def tune(self, validation: Cases, filter_seen: bool) -> float:
        """The decay that does best on validation events."""
        cases = sample(validation, _TUNING_EVENTS)
        return max(_DECAYS, key=lambda decay: ndcg(self.rank(cases, 10, filter_seen, decay), cases, 10).sum())

    def rank(self, cases: Cases, k: int, filter_seen: bool, decay: float) -> Ints:
        """[cases, k]: rows of the catalog, best first, then -1."""
        # Columns are now places in the order of popularity.
        factors = [*self.affinity[:-1], self.affinity[-1][:, self.popular]]
        places = np.full(len(self.events.catalog), len(self.popular))
        places[self.popular] = np.arange(len(self.popular))
        barred = np.zeros(len(self.popular) + 1, bool)
        ranked = np.full((len(cases), k), -1)
        for first in range(0, len(cases), _CHUNK):
            histories = [self.events.history(cut) for cut in cases.cuts[first : first + _CHUNK]]
            scores = reduce(matmul, factors, self._weights(histories, decay))
            for row, history in enumerate(histories):
                seen = places[history] if filter_seen else history[:0]
                cells = slice(scores.indptr[row], scores.indptr[row + 1])
                barred[seen] = True
                free = ~barred[scores.indices[cells]]
                scored, values = scores.indices[cells][free], scores.data[cells][free]
                if len(values) > k:
                    high = values >= np.partition(values, -k)[-k]
                    scored, values = scored[high], values[high]
                best = scored[np.lexsort((scored, -values))]
                barred[best] = True
                filling = np.flatnonzero(~barred[: min(k + len(seen), len(self.popular))])
                barred[seen] = barred[best] = False
                chosen = self.popular[np.concatenate([best, filling])[:k]]
                ranked[first + row, : len(chosen)] = chosen
        return ranked

    def _weights(self, histories: list[Ints], decay: float) -> sparse.csr_array:
        reach = int(np.log(_LEAST_WEIGHT) / np.log(decay)) + 1
        recent = [history[::-1][:reach] for history in histories]
        ages = np.concatenate([np.arange(len(items)) for items in recent])
        rows = np.arange(len(recent)).repeat([len(items) for items in recent])
        cells = ((decay**ages).astype(np.float32), (rows, np.concatenate(recent)))
        return sparse.csr_array(cells, (len(recent), len(self.events.catalog)))


def by_popularity(training: EventLog, eligible: Bools) -> Ints:
    """Equally popular items come in a random order, since a file's own order may give the answers away."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(eligible))
    counts = np.bincount(training.items, minlength=len(eligible))
    return rows[np.argsort(-counts[rows], kind="stable")]


def text_affinity(catalog: pa.Table, source: ContentColumns) -> list[sparse.csr_array]:
    """The cosines between items' TF-IDF vectors, as two factors."""
    content = Content.fit(catalog, source)
    vectors = as_matrix(content.known, len(content.vocabulary))
    return [vectors, vectors.T.tocsr()]
