"""Validation: held-out events, ranked by the engine, by which a run chooses between models."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from espalier.models.builtin.model import BuiltinModel
from espalier.training import metrics
from espalier.training.cases import Cases
from espalier.training.events import EventLog, sample
from espalier.training.plan import MANY_REPEATS
from espalier.training.ranking import Ranker

_LEAST_CASES = 200  # With fewer, choosing between models would be choosing by noise.
_LEAST_OF_A_GOAL = 100


@dataclass(frozen=True)
class Validation:
    ranker: Ranker
    cases: Cases
    filter_seen: bool

    @classmethod
    def of(cls, model: BuiltinModel, events: EventLog, cases: Cases) -> Self:
        # Items that are held out as cold get no content here, so that nothing about them shapes the model.
        ranker = Ranker.of(model, events.without_content(), np.ones(len(events.catalog), bool), "cpu")
        return cls(ranker, cases, bool(events.repeats(cases).sum() < MANY_REPEATS * len(cases)))

    @property
    def decisive(self) -> bool:
        return len(self.cases) >= _LEAST_CASES

    def sample(self, most: int) -> Self:
        return replace(self, cases=sample(self.cases, most))

    def newest(self, share: float) -> Self:
        """With that share of the cases, or more if it would be too few to decide by."""
        in_turn = np.argsort(self.ranker.events.order[self.cases.cuts], kind="stable")
        kept = max(round(share * len(in_turn)), _LEAST_CASES)
        return replace(self, cases=self.cases[np.sort(in_turn[-kept:])])

    def noise(self, ndcg: float) -> float:
        """About how far apart two like models' figures lie by chance."""
        return 0.5 * math.sqrt(ndcg / max(len(self.cases), 1))

    def measure(self, model: BuiltinModel) -> dict[str, float]:
        """Recall and NDCG of the next event, and NDCG with each goal that has enough cases."""
        if not len(self.cases):
            return {}
        ranker = self.ranker.with_model(model)
        ranked = ranker.rank(self.cases, 10, filter_seen=self.filter_seen).items
        figures = {
            f"{metric.__name__}@10": float(metric(ranked, self.cases, 10).mean())
            for metric in (metrics.recall, metrics.ndcg)
        }
        goals = self.ranker.index.model.goals
        for goal in goals if len(goals) > 1 else ():
            if len(cases := self.cases.wanting(ranker.events.of_type(goal))) >= _LEAST_OF_A_GOAL:
                ranked = ranker.rank(cases, 10, filter_seen=self.filter_seen, goal=goal).items
                figures[f"{goal} ndcg@10"] = float(metrics.ndcg(ranked, cases, 10).mean())
        return figures

    def measured(self, model: BuiltinModel) -> BuiltinModel:
        """The model with its figures in its record."""
        return model.changed(record={**model.record, "validation": self.measure(model)})


def merit(model: BuiltinModel) -> float:
    """What models are chosen by: the mean of their validation NDCGs. It is 0 if none was measured."""
    figures = model.record.get("validation", {})
    return float(np.mean([value for name, value in figures.items() if name.endswith("ndcg@10")] or [0]))
