"""How all users take each item: how often they take it again, and its recent and long-run sales."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from espalier.arrays import Bools, Floats, Ints
from espalier.catalog.values import DAY
from espalier.models.builtin.inputs import HABITS
from espalier.training.events import EventLog

_MOST_PERIODS, _MOST_CELLS = 128, 1 << 23
_HALF_LIFE = 14 * DAY  # Of a recent sale.
_TREND_HALF_LIFE = 7 * DAY
_TREND_SHARE = 0.15  # The half-life in a log with no times, as a share of the average history.
_TREND_PRIOR = 2.0  # Added to an item's recent and expected events, so that a rare one has no trend.
_PRIOR_EVENTS = 5.0  # An item with few events has about the repurchase rate of all.


@dataclass(frozen=True)
class Habits:
    """A period's row counts only what came before it, since a rare item's own future would give it away."""

    table: Floats  # float32 [periods + 1, items, HABITS]. The last row, which has all events, is served.
    periods: Ints  # int64 [events]

    @classmethod
    def of(cls, events: EventLog) -> Self:
        size = len(events.catalog)
        count = int(np.clip(_MOST_CELLS // size, 4, _MOST_PERIODS))
        if events.times is None:  # Users' histories are taken to have run side by side.
            lengths = np.bincount(events.firsts)[events.firsts]
            periods, fading = (events.orders - events.firsts) * count // lengths, np.full(count, 0.8)
        else:
            edges = np.quantile(events.times, np.linspace(0, 1, count + 1))
            periods, fading = edges[1:-1].searchsorted(events.times), 0.5 ** (np.diff(edges) / _HALF_LIFE)
        again, table = repeated(events), np.zeros((count + 1, size, HABITS), np.float32)
        sales, repeats, recent = np.zeros((3, size))
        in_turn = np.argsort(periods, kind="stable")
        for period, own in enumerate(np.split(in_turn, periods[in_turn].searchsorted(np.arange(1, count)))):
            sold = np.bincount(events.items[own], minlength=size)
            sales, recent = sales + sold, recent * fading[period] + sold
            repeats += np.bincount(events.items[own], again[own], size)
            rate = (repeats + _PRIOR_EVENTS * repeats.sum() / max(sales.sum(), 1)) / (sales + _PRIOR_EVENTS)
            # Sales are relative to the average item's, so that they mean the same early and late in a log.
            columns = 4 * rate, *(counts / max(counts.mean(), 1e-9) for counts in (recent, sales))
            table[period + 1] = np.column_stack(columns)
        return cls(table, periods)


def repeated(events: EventLog) -> Bools:
    """Whether each event is of an item that its user had in an earlier order."""
    _, earliest, pairs = np.unique(events.firsts << 32 | events.items, return_index=True, return_inverse=True)
    return np.asarray(earliest[pairs] < events.orders)


def log_trends(events: EventLog) -> Floats:
    """float32 [items]: the log of each one's share of recent events over its share of all.

    In a log with no times, an event is the more recent the fewer follow it in its user's history.
    """
    if events.times is None:
        following = events.firsts.searchsorted(events.firsts, "right") - 1 - events.orders
        recency = 0.5 ** (following / (_TREND_SHARE * len(events) / len(np.unique(events.firsts))))
    else:
        # A few stray dates in the future must not make all else old.
        recency = 0.5 ** ((np.quantile(events.times, 0.999) - events.times).clip(0) / _TREND_HALF_LIFE)
    recent, sales = (np.bincount(events.items, each, len(events.catalog)) for each in (recency, None))
    ratio = (recent + _TREND_PRIOR) / (sales * recency.mean() + _TREND_PRIOR)
    return np.asarray(np.log(ratio), np.float32)
