"""How each public data set is divided, so that its figures can be set beside others'."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from espalier.arrays import Bools
from espalier.catalog.event_types import CART, PURCHASE
from espalier.training.baselines import Decayed
from espalier.training.cases import Cases
from espalier.training.evaluation import Trial
from espalier.training.events import EventLog, Split

_NEWEST_SHARE = 0.2
_DRAWS = 5  # Cuts for each visitor. With one, the seed alone moves Recall@10 on google-store by 0.01.


@dataclass(frozen=True)
class Protocol:
    split: Split | None  # As `espalier train --split` takes it. None tests on visitors who arrive late.
    filter_seen: bool
    rule: Decayed | None = None  # The user's own counts, untuned, where they are the figure to beat.

    def trial(self, events: EventLog, validation: bool) -> Trial:
        """With `validation`, no test event is learned from, tuned on, wanted, or in a history."""
        if self.split is None:
            return _arrivals_trial(events.only(_older(events)) if validation else events)
        trial = Trial.of(events, self.split, cold=0.0, most=len(events))
        return replace(trial, test=trial.validation) if validation else trial


PROTOCOLS = {
    "beauty": Protocol(Split.LAST, filter_seen=True),
    "ml-1m": Protocol(Split.LAST, filter_seen=True),
    "grocery": Protocol(Split.BASKET, filter_seen=False, rule=Decayed(half_life=120)),
    "google-store": Protocol(None, filter_seen=False, rule=Decayed(half_life=1, by_type=True)),
}


def files_in(folder: Path) -> tuple[Path, Path | None]:
    """A data set's event file, and its item file if it has one."""
    events, items = (min(folder.glob(f"{name}.*"), default=None) for name in ("events", "items"))
    if events is None:
        raise SystemExit(f"{folder} has no events.csv or events.parquet")
    return events, items


def some_users(events: EventLog, most: int) -> Bools:
    """The whole histories of random users: the fewest that have `most` events together."""
    firsts, sizes = np.unique(events.firsts, return_counts=True)
    shuffled = np.random.default_rng(0).permutation(len(firsts))
    count = np.searchsorted(sizes[shuffled].cumsum(), most) + 1
    return np.isin(events.firsts, firsts[shuffled[:count]])


def as_file(log: pa.Table, events: EventLog) -> pa.Table:
    """The rows of `log` that `events` still has, under headers that the reader knows."""
    headers = ["order_id" if name == "order" else name for name in log.column_names]
    return log.take(np.sort(events.rows)).rename_columns(headers)


def _arrivals_trial(events: EventLog) -> Trial:
    """Baselines are tuned on the same task a fifth earlier, within the training events."""
    events = _as_logged(events)
    older = _older(events)
    validation, test = _late_visitors(events, older), _late_visitors(events, np.ones(len(events), bool))
    if not len(test):
        raise SystemExit("no visitor who arrives in the newest fifth has a cart or a purchase after the cut")
    eligible = np.ones(len(events.catalog), bool)
    return Trial(events, Split.TIME, 0.0, events.only(older), validation, test, eligible, (CART, PURCHASE))


def _as_logged(events: EventLog) -> EventLog:
    """With the lines of one time as the file has them. A view and the cart after it often share a second."""
    lines = np.lexsort((events.rows, events.orders))
    columns = ("items", "types", "fingerprints", "rows")
    return replace(events, **{name: getattr(events, name)[lines] for name in columns})


def _older(events: EventLog, among: Bools | slice = slice(None)) -> Bools:
    """The oldest four fifths of the events, or of those `among` them. An order is never divided."""
    return np.asarray(events.order <= np.quantile(events.order[among], 1 - _NEWEST_SHARE, method="lower"))


def _late_visitors(events: EventLog, period: Bools) -> Cases:
    """Cases of the visitors whose first event is in the newest fifth of `period`, a start of the log.

    A cut is between any two of their events, and is drawn without regard to what follows. Its case wants
    the carts and purchases from there on, and is left out if there are none.
    """
    position = np.arange(len(events))
    late = period & ~_older(events, period)[events.firsts] & ~events.guests
    places = np.flatnonzero(late & (position > events.firsts))
    visitors, starts, counts = np.unique(events.firsts[places], return_index=True, return_counts=True)
    rng, wanted, cuts = np.random.default_rng(0), [], []
    goals = np.flatnonzero(late & events.of_type(CART, PURCHASE))
    for _ in range(_DRAWS):
        by_visitor = np.full(len(events), len(events))
        by_visitor[visitors] = places[starts + rng.integers(counts)]
        drawn = by_visitor[events.firsts[goals]]
        wanted.append(goals[goals >= drawn])
        cuts.append(drawn[goals >= drawn])
    return events.cases(np.concatenate(wanted), np.concatenate(cuts))
