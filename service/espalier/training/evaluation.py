"""A model against baselines on held-out events, as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools, Ints
from espalier.catalog.schema import shown
from espalier.errors import InvalidInput
from espalier.models.base import Model
from espalier.models.builtin.model import BuiltinModel
from espalier.training import baselines, metrics, overlap
from espalier.training.baselines import Baseline
from espalier.training.cases import Cases
from espalier.training.events import EventLog, Split, divide, newest_items, sample
from espalier.training.features import co_occurrence
from espalier.training.ranking import Ranker

_BEAMS = (10, 16, 32, 64, 128, 256)
_SWEEP_EVENTS = 3000
_DEPTH = max(metrics.CUTOFFS)
_LEAST_TUNING = 200  # With fewer validation cases of a goal, baselines are tuned on those of every type.
_REPEATING = {"buy_again": baselines.buy_again, "own_counts": baselines.own_counts}


@dataclass(frozen=True)
class Trial:
    """What is tested, and what a baseline may learn from."""

    events: EventLog
    split: Split
    cold: float
    training: EventLog
    validation: Cases
    test: Cases
    eligible: Bools  # [catalog]
    goals: tuple[str, ...] = ()  # The types that are wanted, if not all. A model is asked for the first.

    @classmethod
    def of(cls, events: EventLog, split: Split, cold: float, most: int, goal: str | None = None) -> Self:
        """With `cold`, only that share of the items is ranked, the newest, and only for their events.

        With a `goal`, a split by user takes each user's last events of that type, and drops what follows.
        """
        goals = () if goal is None else (events.type_named(goal),)
        if goals and split is not Split.TIME:
            events = events.only(events.through_last(events.of_type(*goals)))
        eligible = newest_items(events.catalog, cold) if cold else np.ones(len(events.catalog), bool)
        division = divide(events, split).wanting(eligible[events.items])
        aimed = division.wanting(events.of_type(*goals)) if goals else division
        if not len(aimed.test):
            wanted = "".join(f"is of type {shown(goal)} and " for goal in goals)
            wanted += "is a cold item and " if cold else ""
            earlier = "order" if split is Split.BASKET else "one"
            raise InvalidInput(
                f"nothing to test: no held-out event {wanted}follows an earlier {earlier} by the same user"
            )
        training = events.only(division.training & ~eligible[events.items] if cold else division.training)
        validation = aimed.validation if len(aimed.validation) >= _LEAST_TUNING else division.validation
        return cls(events, split, cold, training, validation, sample(aimed.test, most), eligible, goals)

    @property
    def goal(self) -> str | None:
        return self.goals[0] if self.goals else None

    @property
    def filter_seen(self) -> bool:
        """Which figures lead. An order holds what was bought before, and a goal what was viewed before."""
        return self.split is not Split.BASKET and not self.goals

    def is_new_to(self, model: BuiltinModel) -> bool:
        """Whether the model, and all that it was refreshed from, learned only from the training events."""
        if self.cold:
            cold_ids = self.events.catalog["id"].filter(self.eligible).cast(pa.large_string())
            if pc.any(pc.is_in(cold_ids, model.ids)).as_py():
                return False
        if model.record.get("events") == 0:  # It goes by content alone.
            return True
        return overlap.trained_within(model.record.get("sketch", []), self.training.fingerprints)

    def summarise(self, ranked: Ints) -> dict[str, Any]:
        return metrics.summarise(
            ranked, self.test, self.events.firsts[self.test.cuts], int(self.eligible.sum())
        )


def evaluate(ranker: Ranker, trial: Trial) -> dict[str, Any]:
    """The top level has the model's figures from the table that `leading` names."""
    rivals = baselines_for(trial, ranker.index.model)
    tables = {
        name: {"model": measure_model(ranker, trial, filter_seen)}
        | measure_baselines(rivals, trial, filter_seen)
        for name, filter_seen in {"seen_filtered": True, "seen_kept": False}.items()
    }
    leading = "seen_filtered" if trial.filter_seen else "seen_kept"
    return {
        **tables[leading]["model"],
        "leading": leading,
        "goal": trial.goal,
        "split": trial.split.value,
        "cold": trial.cold,
        "events": len(trial.test.positions),
        "users": len(np.unique(trial.events.firsts[trial.test.cuts])),
        "items": int(trial.eligible.sum()),
        "repeats": float(trial.events.repeats(trial.test).mean()),
        "warnings": _warnings(ranker, trial.goal),
        **tables,
    }


def measure_model(ranker: Ranker, trial: Trial, filter_seen: bool) -> dict[str, Any]:
    rankings = ranker.rank(trial.test, _DEPTH, filter_seen=filter_seen, goal=trial.goal)
    return trial.summarise(rankings.items) | {"certified": float(rankings.certified.mean())}


def measure_baselines(rivals: Mapping[str, Baseline], trial: Trial, filter_seen: bool) -> dict[str, Any]:
    """Each one's figures by name. Those that only repeat a history are left out where that is filtered."""
    return {
        name: trial.summarise(
            rival.tuned(trial.validation, filter_seen).rank(trial.test, _DEPTH, filter_seen)
        )
        for name, rival in rivals.items()
        if not (filter_seen and name in _REPEATING)
    }


def baselines_for(trial: Trial, model: Model | None = None) -> dict[str, Baseline]:
    """Those that the log can support, by name. The `model` says which columns are a cold item's text."""
    events, training = trial.events, trial.training
    wanted = training.of_type(*trial.goals)
    sales = training.only(wanted) if wanted.any() else training
    popular = baselines.by_popularity(sales, trial.eligible)
    # No cold item is more popular than another.
    rivals = {"random" if trial.cold else "popularity": baselines.blind(events, popular)}
    if not trial.cold:
        if sales.times is not None:
            rivals["bestsellers"] = baselines.bestsellers(events, sales, popular)
        rivals["item_to_item"] = Baseline(events, [co_occurrence(training)], popular)
    elif isinstance(model, BuiltinModel):
        affinity = baselines.text_affinity(events.catalog, model.content.source)
        rivals["tf_idf"] = Baseline(events, affinity, popular)
    return rivals | {name: make(events, popular) for name, make in _REPEATING.items()}


def sweep_beams(ranker: Ranker, trial: Trial) -> list[dict[str, float]]:
    """Recall@10 and the share of proved answers, for one plain pass at each width, on a sample."""
    cases = sample(trial.test, _SWEEP_EVENTS)
    sweep = []
    for beam in _BEAMS:
        rankings = ranker.rank(cases, 10, filter_seen=trial.filter_seen, goal=trial.goal, beam=beam)
        recall = metrics.recall(rankings.items, cases, 10)
        sweep.append(
            {"beam": beam, "recall@10": float(recall.mean()), "certified": float(rankings.certified.mean())}
        )
    return sweep


def compare_rankings(ranker: Ranker, reference: Ranker, trial: Trial) -> dict[str, float]:
    """How far one model's top 10 is from another's, such as the same one's in full precision."""
    ours, theirs = (
        each.rank(trial.test, 10, filter_seen=trial.filter_seen, goal=trial.goal).items
        for each in (ranker, reference)
    )
    shared = (ours[:, :, None] == theirs[:, None]).any(2)
    return {"same_items": float(shared.mean()), "same_order": float((ours == theirs).all(1).mean())}


def _warnings(ranker: Ranker, goal: str | None) -> list[str]:
    warnings = []
    if goal and goal not in ranker.index.model.goals:
        warnings.append(
            f"the model has not learned the goal {shown(goal)}, so it predicts events of any type"
        )
    if not isinstance(ranker.index.model, BuiltinModel):
        warnings.append("this model keeps no record of its training events, so --unseen could not be checked")
    if unplaced := len(ranker.index.unplaced):
        warnings.append(f"the model cannot place {unplaced:,} of the items, so it never ranks them")
    return warnings
