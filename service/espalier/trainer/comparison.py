"""The test of a new model against the live one, on the newest events, which neither has seen."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools
from espalier.models.base import Model
from espalier.trainer.records import Figures
from espalier.training import metrics
from espalier.training.cases import Cases
from espalier.training.events import EventLog, sample
from espalier.training.habits import repeated
from espalier.training.plan import MANY_REPEATS
from espalier.training.ranking import Ranker

LEAST_CASES = 200  # As in validation. As many new orders again must be left to learn from.
_MOST_CASES = 20_000
_TEST_SHARE = 0.2  # Of the orders that are new to the live model.


class TooFewEvents(Exception):
    """Says what the trainer waits for."""


@dataclass(frozen=True)
class Comparison:
    events: EventLog
    eligible: Bools  # [catalog]: today's products, whether or not they are in stock.
    since: int  # The time of the oldest event that is tested. The new model learns from those before it.
    tests: dict[bool, Cases]  # By whether the items that a user has had are filtered.

    @classmethod
    def of(cls, table: pa.Table, products: pa.Table, seen: int, tested: int = 0) -> Self:
        """The live model may have learned from events up to the time `seen`.

        A refresh of it has lost a test that went up to `tested`, so the next one needs later events.
        """
        if not len(table):
            raise TooFewEvents("the log holds no event for an item of the catalog")
        events = EventLog.of(table, products)
        eligible = np.arange(len(events.catalog)) < len(products)
        fresh = np.flatnonzero((events.order > seen) & eligible[events.items])
        cases = events.cases(fresh, events.orders[fresh])
        times = events.order[cases.cuts]
        for wanted, found, since in (
            (2 * LEAST_CASES, len(times), "the live model's"),
            (LEAST_CASES, int((times > tested).sum()), "the last test's"),
        ):
            if found < wanted:
                raise TooFewEvents(
                    f"{found} events or orders are newer than {since}, and {wanted} are needed"
                )
        first = np.sort(times)[-max(LEAST_CASES, int(_TEST_SHARE * len(times)))]
        if first == times.min():
            raise TooFewEvents("most of the new events have one time, so none would be left to learn from")
        cases = sample(cases[times >= first], _MOST_CASES)

        # Learning that a purchase follows its view is easy, and must not hide a loss in finding other items.
        tests, unseen = {}, cases.wanting(~repeated(events))
        if 2 * len(unseen) >= LEAST_CASES:
            tests[True] = unseen
        if not tests or events.repeats(cases).mean() >= MANY_REPEATS:
            tests[False] = cases
        return cls(events, eligible, int(first), tests)

    @property
    def until(self) -> int:
        return int(self.events.order.max())

    def earlier(self, table: pa.Table) -> pa.Table:
        """The events that the new model may learn from."""
        return table.filter(pc.less(table["time"].cast(pa.int64()), self.since))

    def figures(self, live: Model, new: Model) -> dict[str, Figures]:
        rankers = [Ranker.of(model, self.events, self.eligible, "cpu") for model in (live, new)]
        found = {}
        for filter_seen, cases in self.tests.items():
            ranked = [ranker.rank(cases, 10, filter_seen=filter_seen).items for ranker in rankers]
            means = [
                float(metric(each, cases, 10).mean())
                for metric in (metrics.ndcg, metrics.recall)
                for each in ranked
            ]
            found["seen_filtered" if filter_seen else "seen_kept"] = Figures(len(cases), *means)
        return found


def is_no_worse(figures: dict[str, Figures]) -> bool:
    return all(each.new_ndcg >= each.live_ndcg for each in figures.values())
