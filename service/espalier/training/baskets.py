"""A log's events as baskets: the sets of items from which companions are learned."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from espalier.arrays import Bools, Floats, Ints
from espalier.catalog.event_types import CART, PURCHASE
from espalier.training.events import EventLog

_MOST_LINES = 256  # A longer basket is divided, since its pairs grow as the square.
_RUN = 4  # Where a user takes items one at a time, so many in a row are a basket.
# An order has a worth of 1. What is viewed together is seldom kept together.
_RUN_WORTH, _BROWSING_WORTH, _CUSTOMER_WORTH = 0.25, 0.025, 0.35

_Grouping = tuple[Ints, Bools, float]  # Some events, which of them begin a basket, and its worth.


class Baskets(NamedTuple):
    """Each has two items or more."""

    items: sparse.csr_array  # [basket, item]
    worths: Floats
    days: Floats  # The mean age of its events. It is infinite if one has no date, where others have.

    @classmethod
    def of(cls, events: EventLog) -> Self:
        """Orders, and runs of events."""
        return cls._grouped(events, _visits(events))

    @classmethod
    def of_customers(cls, events: EventLog) -> Self:
        """All orders of each user who has several, as one."""
        lines = np.flatnonzero(events.of_type("", CART, PURCHASE))
        lines = lines[_sizes(events.orders[lines]) > 1]
        lines = lines[_sizes(events.firsts[lines]) > _sizes(events.orders[lines])]
        return cls._grouped(
            events, [(lines, _places(events.firsts[lines]) % _MOST_LINES == 0, _CUSTOMER_WORTH)]
        )

    def weights(self, half_life: float, oldest: float = 0, by_size: float = 0.5) -> Floats:
        """Its worth, which fades with its days down to the share `oldest`, over a power of its size."""
        fading = oldest + 0.5 ** (self.days / half_life)
        return np.asarray(self.worths * fading / np.diff(self.items.indptr) ** by_size)

    @classmethod
    def _grouped(cls, events: EventLog, groupings: Iterable[_Grouping]) -> Self:
        seconds, ages = events.seconds(), np.zeros(len(events))
        if not np.isnan(seconds).all():  # A quantile, since one stray date must not make all others old.
            ages = np.where(np.isnan(seconds), np.inf, np.nanquantile(seconds, 0.999) - seconds).clip(0)
        parts, worths, days = [], [], []
        for lines, begins, worth in groupings:
            starts = np.append(np.flatnonzero(begins), len(lines))
            cells = np.ones(len(lines), np.float32), events.items[lines], starts
            part = sparse.csr_array(cells, (len(starts) - 1, len(events.catalog)), copy=True)
            part.sum_duplicates()
            part.data[:] = 1
            kept = np.diff(part.indptr) > 1
            parts.append(part[kept])
            worths.append(np.full(np.count_nonzero(kept), worth))
            days.append((np.bincount(begins.cumsum() - 1, ages[lines]) / np.diff(starts) / 86_400)[kept])
        return cls(sparse.vstack(parts, "csr"), np.concatenate(worths), np.concatenate(days))


def _visits(events: EventLog) -> Iterator[_Grouping]:
    is_taken = events.of_type("", CART, PURCHASE)
    taken = np.flatnonzero(is_taken)
    orders = events.orders[taken]
    yield taken, _places(orders) % _MOST_LINES == 0, 1.0
    runs = [(taken[_sizes(orders) == 1], _RUN_WORTH)]
    runs += [] if is_taken.all() else [(np.arange(len(events)), _BROWSING_WORTH)]
    for lines, worth in runs:
        place = _places(events.firsts[lines])
        for shift in (0, _RUN // 2):  # Runs overlap, so that no two neighbours are always apart.
            yield lines, (place == 0) | (place % _RUN == shift), worth


def _places(groups: Ints) -> Ints:
    """Each member's place in its group. `groups` is ascending."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def _sizes(groups: Ints) -> Ints:
    """The size of each member's group."""
    return np.bincount(groups)[groups]
