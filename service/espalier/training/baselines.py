"""Simple recommenders that a model has to beat. Each sees the same events as it does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import matmul
from typing import Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from espalier.arrays import Bools, Floats, Ints
from espalier.catalog.event_types import CART, PURCHASE
from espalier.catalog.values import DAY
from espalier.models.builtin.content import Content, ContentColumns
from espalier.training.cases import Cases
from espalier.training.events import EventLog, sample
from espalier.training.features import as_matrix
from espalier.training.metrics import ndcg

# For the cuts of some cases in a log, [cases, rows of an affinity]: how much each row counts.
Weights = Callable[[EventLog, Ints], sparse.csr_array]

_LEAST_WEIGHT = 0.01
_TYPE_WEIGHTS = {CART: 6.0, PURCHASE: 3.0}  # Any other type has 1, as in the leading OTTO solutions.
_HALF_LIVES = (120, 30, 7, 1, 1 / 24, 1 / 480, math.inf)
_MOST_HALVINGS = 100  # More would round to 0, and the item would lose its place to a merely popular one.
_WEEK = 7
_MOST_BESTSELLERS = 1000  # Of one week. A user who has seen them all gets the popular items.
_TUNING_CASES = 2000
_CHUNK = 500


@dataclass(frozen=True)
class Recent:
    """An event weighs `decay` to the power of the number of events that came after its order."""

    decay: float

    def __call__(self, events: EventLog, cuts: Ints) -> sparse.csr_array:
        reach = int(np.log(_LEAST_WEIGHT) / np.log(self.decay)) + 1
        cases, past = _spans(events.orders[np.maximum(cuts - reach, events.firsts[cuts])], cuts)
        ages = (cuts[cases] - np.searchsorted(events.orders, events.orders[past], "right")).clip(0)
        return _by_item(events, cuts, cases, past, self.decay**ages)


@dataclass(frozen=True)
class Decayed:
    """An event's weight halves with each `half_life` in days, or in orders where the log has no clock."""

    half_life: float
    by_type: bool = False

    def __call__(self, events: EventLog, cuts: Ints) -> sparse.csr_array:
        cases, past = _spans(events.firsts[cuts], cuts)
        # Ages count from a history's newest event. The wait since then would scale all its weights alike.
        if events.times is None:
            numbers = (events.orders[past] == past).cumsum()
            ages = numbers[np.searchsorted(cases, cases, "right") - 1] - numbers
        else:
            ages = (events.times[cuts[cases] - 1] - events.times[past]) / DAY
        weights = 0.5 ** np.minimum(ages / self.half_life, _MOST_HALVINGS)
        if self.by_type:
            weights *= np.array([_TYPE_WEIGHTS.get(name, 1) for name in events.type_names])[
                events.types[past]
            ]
        return _by_item(events, cuts, cases, past, weights)


@dataclass(frozen=True)
class _LatestWeek:
    """All weight is on the newest week that ended before the case's time."""

    ends: Ints  # int64 microseconds [weeks], rising. The first is before every event.

    def __call__(self, events: EventLog, cuts: Ints) -> sparse.csr_array:
        assert events.times is not None
        weeks = (np.searchsorted(self.ends, events.times[cuts]) - 1).clip(0)
        cells = np.ones(len(cuts), np.float32), (np.arange(len(cuts)), weeks)
        return sparse.csr_array(cells, (len(cuts), len(self.ends)))


@dataclass(frozen=True)
class Baseline:
    """Items' scores are a case's weights times an affinity. Popularity settles ties."""

    events: EventLog
    affinity: Sequence[sparse.csr_array]  # Factors of [history item or week, item], too large to multiply.
    popular: Ints  # The eligible items, most popular first.
    choices: Sequence[Weights] = tuple(map(Recent, (0.7, 0.3, 0.9, 0.99)))  # It ranks by the first.

    def tuned(self, validation: Cases, filter_seen: bool) -> Self:
        """With only the choice that does best on validation events. Of equals, that is the first."""
        if len(self.choices) == 1:
            return self
        cases = sample(validation, _TUNING_CASES)
        each = (replace(self, choices=[choice]) for choice in self.choices)
        return max(each, key=lambda one: ndcg(one.rank(cases, 10, filter_seen), cases, 10).sum())

    def rank(self, cases: Cases, k: int, filter_seen: bool) -> Ints:
        """[cases, k]: rows of the catalog, best first, then -1."""
        # Columns are now places in the order of popularity.
        factors = [*self.affinity[:-1], self.affinity[-1][:, self.popular]]
        places = np.full(len(self.events.catalog), len(self.popular))
        places[self.popular] = np.arange(len(self.popular))
        barred = np.zeros(len(self.popular) + 1, bool)
        ranked = np.full((len(cases), k), -1)
        for first in range(0, len(cases), _CHUNK):
            cuts = cases.cuts[first : first + _CHUNK]
            scores = reduce(matmul, factors, self.choices[0](self.events, cuts))
            for row, history in enumerate(map(self.events.history, cuts)):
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


def by_popularity(training: EventLog, eligible: Bools) -> Ints:
    """Equally popular items come in a random order, since a file's own order may give the answers away."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(eligible))
    counts = np.bincount(training.items, minlength=len(eligible))
    return rows[np.argsort(-counts[rows], kind="stable")]


def blind(events: EventLog, popular: Ints) -> Baseline:
    """The same items for everyone."""
    nothing = sparse.csr_array((len(events.catalog), len(events.catalog)), dtype=np.float32)
    return Baseline(events, [nothing], popular, [Recent(_LEAST_WEIGHT)])


def buy_again(events: EventLog, popular: Ints) -> Baseline:
    """The history itself, newest first."""
    return Baseline(events, [sparse.eye_array(len(events.catalog), dtype=np.float32, format="csr")], popular)


def own_counts(events: EventLog, popular: Ints) -> Baseline:
    """How often the user had each item, less for what is long ago, and perhaps more for carts and orders."""
    is_typed = len({_TYPE_WEIGHTS.get(events.type_names[type]) for type in np.unique(events.types)}) > 1
    ways = (True, False) if is_typed else (False,)
    choices = [Decayed(half_life, by_type) for by_type in ways for half_life in _HALF_LIVES]
    return replace(buy_again(events, popular), choices=choices)


def bestsellers(events: EventLog, training: EventLog, popular: Ints) -> Baseline:
    """Items by their `training` events in the week before a case, or in the last week that there is.

    Weeks end a day apart, counted back from the newest training event, so none holds a case's future.
    """
    assert training.times is not None
    by_time = np.argsort(training.times)
    times, items = training.times[by_time], training.items[by_time]
    days_back = np.unique(np.append((times[-1] - times) // DAY, (times[-1] - times[0]) // DAY + 1))
    ends = times[-1] - days_back[::-1] * DAY
    weeks = []
    for start, stop in np.searchsorted(times, [ends - _WEEK * DAY, ends], "right").T:
        sold, counts = np.unique(items[start:stop], return_counts=True)
        top = np.argsort(-counts, kind="stable")[:_MOST_BESTSELLERS]
        cells = counts[top].astype(np.float32), sold[top], [0, len(top)]
        weeks.append(sparse.csr_array(cells, (1, len(events.catalog))))
    return Baseline(events, [sparse.vstack(weeks, "csr")], popular, [_LatestWeek(ends)])


def text_affinity(catalog: pa.Table, source: ContentColumns) -> list[sparse.csr_array]:
    """The cosines between items' TF-IDF vectors, as two factors."""
    content = Content.fit(catalog, source)
    vectors = as_matrix(content.known, len(content.vocabulary))
    return [vectors, vectors.T.tocsr()]


def _spans(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Every position from each start up to its stop: the number of its span, and the position."""
    sizes = stops - starts
    spans = np.arange(len(sizes)).repeat(sizes)
    return spans, np.arange(len(spans)) + (stops - sizes.cumsum())[spans]


def _by_item(events: EventLog, cuts: Ints, cases: Ints, past: Ints, weights: Floats) -> sparse.csr_array:
    """[cuts, catalog]: the sum of the `weights` of each case's `past` events."""
    cells = weights.astype(np.float32), (cases, events.items[past])
    return sparse.csr_array(cells, (len(cuts), len(events.catalog)))
