"""What the shelves are measured against, and the carts that `together` is asked to complete."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from espalier.arrays import Bools, Floats, Ints
from espalier.catalog.values import DAY
from espalier.training.events import EventLog

_DRAWS = 5  # Lines that are hidden from each order, one at a time.


@dataclass(frozen=True)
class Carts:
    """Orders of two items or more. Each draw hides a random item, and has the rest in a random sequence."""

    orders: sparse.csr_array  # [order, item]
    hidden: Ints  # [orders * draws]
    anchors: list[Ints]

    @classmethod
    def of(cls, events: EventLog, among: Bools) -> Self:
        orders = _orders(events.only(among))[0]
        orders, rng = orders[np.diff(orders.indptr) > 1], np.random.default_rng(0)
        lines = np.split(orders.indices, orders.indptr[1:-1])
        drawn = [rng.permutation(items) for items in lines for _ in range(_DRAWS)]
        return cls(orders, np.array([items[0] for items in drawn]), [items[1:] for items in drawn])

    def hits(self, ranked: Ints) -> Floats:
        """For each order, the share of its draws whose page has the hidden item."""
        return np.asarray((ranked == self.hidden[:, None]).any(1).reshape(-1, _DRAWS).mean(1))


class Neighbours(NamedTuple):
    """A pair's similarity is (orders with both / (anchor's ** alpha * other's ** (1 - alpha))) ** power."""

    half_life: float = 60  # Days, of an order's weight.
    by_size: float = 0.5  # An order's weight is divided by its size to this power.
    alpha: float = 0.5  # A half gives the cosine, and 1 the conditional probability.
    shrink: float = 0  # Orders that are added to each item's own.
    kept: int = 100  # For each anchor.
    power: float = 1


_CHOICES: dict[str, tuple[float, ...]] = {
    "power": (1, 2, 3, 4),
    "kept": (5, 20, 100, 500),
    "half_life": (15, 30, 60, 120, math.inf),
    "by_size": (0, 0.5, 1),
    "alpha": (0.3, 0.5, 0.7, 1),
    "shrink": (0, 3, 15),
}


class ItemToItem:
    """An item scores the sum of its similarities to the anchors."""

    def __init__(self, training: EventLog) -> None:
        self._orders, times = _orders(training)
        self._days = (times.max() - times) / DAY
        self._counted: tuple[tuple[float, float], Floats] | None = None

    def tuned(self, validation: Carts, sharpened: bool) -> Neighbours:
        """Each setting in turn takes its best value, twice over. The power stays 1 unless `sharpened`."""
        best, recalls = Neighbours(), dict[Neighbours, float]()
        for name in 2 * [name for name in _CHOICES if sharpened or name != "power"]:
            tried = [best._replace(**{name: value}) for value in _CHOICES[name]]  # type: ignore[arg-type]
            for each in tried:
                if each not in recalls:
                    recalls[each] = validation.hits(self.rank(each, validation, 10)).mean()
            best = max(tried, key=recalls.__getitem__)
        return best

    def rank(self, settings: Neighbours, carts: Carts, k: int) -> Ints:
        """[draws, k], in no sequence."""
        similarities = self._similarities(settings)
        sums = (carts.orders @ similarities).toarray()
        scores = sums.repeat(_DRAWS, 0) - similarities[carts.hidden].toarray()
        for row, anchors in zip(scores, carts.anchors, strict=True):
            row[anchors] = -np.inf
        return np.argpartition(-scores, k)[:, :k]

    def _similarities(self, settings: Neighbours) -> sparse.csr_array:
        if self._counted is None or self._counted[0] != settings[:2]:
            weights = 0.5 ** (self._days / settings.half_life)
            weights /= np.diff(self._orders.indptr) ** settings.by_size
            weighted = sparse.diags_array((weights / weights.mean()).astype(np.float32)) @ self._orders
            self._counted = settings[:2], (self._orders.T @ weighted).toarray("C")
        counts = self._counted[1]
        totals = counts.diagonal() + settings.shrink + 1e-9
        similarities = counts / totals ** (1 - settings.alpha)
        np.fill_diagonal(similarities, 0)
        kept = min(settings.kept, len(counts))
        nearest = np.argpartition(similarities, -kept)[:, -kept:]
        values = np.take_along_axis(similarities, nearest, 1) / totals[:, None] ** settings.alpha
        cells = values.ravel() ** settings.power, nearest.ravel(), np.arange(len(counts) + 1) * kept
        return sparse.csr_array(cells, counts.shape)


def own_purchases(events: EventLog, cuts: Ints, k: int) -> dict[str, Ints]:
    """Each user's most frequent items, and their most recent. Either measure settles the other's ties."""
    ranked = {name: np.full((len(cuts), k), -1) for name in ("most_frequent", "most_recent")}
    for case, cut in enumerate(cuts):
        items, newest, counts = np.unique(events.history(cut)[::-1], return_index=True, return_counts=True)
        times = events.order[cut - 1 - newest]
        for pages, keys in zip(ranked.values(), [(-times, -counts), (-counts, -times)], strict=True):
            pages[case, : len(items)] = items[np.lexsort(keys)[:k]]
    return ranked


def _orders(events: EventLog) -> tuple[sparse.csr_array, Ints]:
    """[order, item], and each order's time."""
    firsts, numbers = np.unique(events.orders, return_inverse=True)
    cells = np.ones(len(events), np.float32), (numbers.astype(np.int32), events.items)
    orders = sparse.csr_array(cells, (len(firsts), len(events.catalog)))
    orders.data[:] = 1
    return orders, events.order[firsts]
