"""A model against baselines on held-out events, as JSON."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from espalier.arrays import Bools, Ints
from espalier.errors import InvalidInput
from espalier.models.base import Model
from espalier.models.builtin.model import BuiltinModel
from espalier.training import metrics, overlap
from espalier.training.baselines import Baseline, by_popularity, text_affinity
from espalier.training.cases import Cases
from espalier.training.events import EventLog, Split, divide, newest_items, sample
from espalier.training.features import co_occurrence
from espalier.training.ranking import Ranker

_BEAMS = (10, 16, 32, 64, 128, 256)
_SWEEP_EVENTS = 3000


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

    @classmethod
    def of(cls, events: EventLog, split: Split, cold: float, most: int) -> Self:
        """With `cold`, only that share of the items is ranked, the newest, and only for their events."""
        division = divide(events, split)
        eligible = newest_items(events.catalog, cold) if cold else np.ones(len(events.catalog), bool)
        validation, test = (
            cases.wanting(eligible[events.items]) for cases in (division.validation, division.test)
        )
        if not len(test):
            wanted = "is a cold item and " if cold else ""
            raise InvalidInput(
                f"nothing to test: no held-out event {wanted}follows an earlier one by the same user"
            )
        training = events.only(division.training & ~eligible[events.items] if cold else division.training)
        return cls(events, split, cold, training, validation, sample(test, most), eligible)

    def is_new_to(self, model: BuiltinModel) -> bool:
        """Whether the model, and all that it was refreshed from, learned only from the training events."""
        if self.cold:
            cold_ids = self.events.catalog["id"].filter(self.eligible).cast(pa.large_string())
            if pc.any(pc.is_in(cold_ids, model.ids)).as_py():
                return False
        return overlap.trained_within(model.record.get("sketch", []), self.training.fingerprints)

    def summarise(self, ranked: Ints) -> dict[str, Any]:
        return metrics.summarise(
            ranked, self.test, self.events.firsts[self.test.cuts], int(self.eligible.sum())
        )


def evaluate(ranker: Ranker, trial: Trial) -> dict[str, Any]:
    """The top level has the model's figures with seen items filtered, as they are in a default request."""
    depth = max(metrics.CUTOFFS)
    baselines = _baselines(ranker.index.model, trial)
    identity = sparse.eye_array(len(trial.eligible), dtype=np.float32, format="csr")
    repeating = Baseline(trial.events, [identity], by_popularity(trial.training, trial.eligible))
    tables = {}
    for name, filter_seen in {"seen_filtered": True, "seen_kept": False}.items():
        rankings = ranker.rank(trial.test, depth, filter_seen=filter_seen)
        table = {"model": trial.summarise(rankings.items) | {"certified": float(rankings.certified.mean())}}
        for title, baseline in (baselines if filter_seen else baselines | {"buy_again": repeating}).items():
            decay = baseline.tune(trial.validation, filter_seen)
            table[title] = trial.summarise(baseline.rank(trial.test, depth, filter_seen, decay))
        tables[name] = table
    return {
        **tables["seen_filtered"]["model"],
        "split": trial.split.value,
        "cold": trial.cold,
        "events": len(trial.test.positions),
        "users": len(np.unique(trial.events.firsts[trial.test.cuts])),
        "items": int(trial.eligible.sum()),
        "repeats": float(trial.events.repeats(trial.test).mean()),
        "warnings": _warnings(ranker),
        **tables,
    }


def sweep_beams(ranker: Ranker, trial: Trial) -> list[dict[str, float]]:
    """Recall@10 and the share of proved answers, for one plain pass at each width, on a sample."""
    cases = sample(trial.test, _SWEEP_EVENTS)
    sweep = []
    for beam in _BEAMS:
        rankings = ranker.rank(cases, 10, filter_seen=True, beam=beam)
        recall = metrics.recall(rankings.items, cases, 10)
        sweep.append(
            {"beam": beam, "recall@10": float(recall.mean()), "certified": float(rankings.certified.mean())}
        )
    return sweep


def compare_rankings(ranker: Ranker, reference: Ranker, trial: Trial) -> dict[str, float]:
    """How far one model's top 10 is from another's, such as the same one's in full precision."""
    ours, theirs = (each.rank(trial.test, 10, filter_seen=True).items for each in (ranker, reference))
    shared = (ours[:, :, None] == theirs[:, None]).any(2)
    return {"same_items": float(shared.mean()), "same_order": float((ours == theirs).all(1).mean())}


def _baselines(model: Model, trial: Trial) -> dict[str, Baseline]:
    catalog = trial.events.catalog
    blind = "random" if trial.cold else "popularity"  # No cold item is more popular than another.
    affinities = {blind: [sparse.csr_array((len(catalog), len(catalog)), dtype=np.float32)]}
    if not trial.cold:
        affinities["item_to_item"] = [co_occurrence(trial.training)]
    elif isinstance(model, BuiltinModel):
        affinities["tf_idf"] = text_affinity(catalog, model.content.source)
    popular = by_popularity(trial.training, trial.eligible)
    return {name: Baseline(trial.events, affinity, popular) for name, affinity in affinities.items()}


def _warnings(ranker: Ranker) -> list[str]:
    warnings = []
    if not isinstance(ranker.index.model, BuiltinModel):
        warnings.append("this model keeps no record of its training events, so --unseen could not be checked")
    if unplaced := len(ranker.index.unplaced):
        warnings.append(f"the model cannot place {unplaced:,} of the items, so it never ranks them")
    return warnings
