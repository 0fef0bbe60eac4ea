"""A training run: epochs of learning, each checked on validation events through the engine."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from rich.progress import Progress

from espalier.errors import InvalidInput
from espalier.files import SidMap
from espalier.models.builtin.items import KnownItems
from espalier.models.builtin.model import BuiltinModel
from espalier.models.builtin.network import Network
from espalier.training import metrics, overlap
from espalier.training.cases import Cases
from espalier.training.events import EventLog, divide, newest_items, sample
from espalier.training.inheritance import carried_over, inherit_items
from espalier.training.learner import Learner, batches
from espalier.training.ranking import Ranker
from espalier.training.settings import Settings, plan_batch, plan_epochs, plan_validation
from espalier.training.start import Start, begin

_DEFAULTS = Settings()
_LEAST_VALIDATION = 200  # With fewer events, choosing between models would be choosing by noise.
_MOST_REPEATS = 0.05  # Where more events than this repeat an item, validation leaves seen items in.
_MOST_DOUBLINGS = 3
_LEAST_FALL = 0.03  # To stop early, NDCG must fall by this share. On a plateau, gains may still come.


def train(
    events: pa.Table,
    items: pa.Table | None = None,
    settings: Settings = _DEFAULTS,
    *,
    origin: SidMap | BuiltinModel | None = None,
    device: str = "cpu",
    progress: Progress | None = None,
    content_of: BuiltinModel | None = None,
    on_best: Callable[[BuiltinModel], None] = lambda _: None,
) -> BuiltinModel:
    """The best model of a run, on the CPU. `on_best` gets each epoch's that is the best so far.

    Items that `items` does not describe have the content that `content_of` gives them, or else `origin`.
    """
    progress = progress or Progress(disable=True)
    earlier = origin if isinstance(origin, BuiltinModel) else None
    learned = earlier.record.get("sketch", []) if earlier else []
    if earlier:
        settings, items = settings.following(Settings.of(earlier.record)), inherit_items(items, earlier)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        task = progress.add_task("Making SIDs", total=None)
        everything = EventLog.of(events, items)
        training, cases = _hold_out(everything, settings)
        start = begin(training, settings, origin, content_of or earlier)
        # Events that the earlier model trained on would overrate it, and every epoch that starts from it.
        cases = cases[overlap.untrained(learned, everything.fingerprints[cases.cuts])]
        validation = _Validation(start.model, everything, sample(cases, plan_validation(training)))
        record = {
            "settings": asdict(settings),
            "events": len(training),
            "sketch": overlap.sketch(training.fingerprints, learned),
        }
        first = validation.measured(carried_over(start.model, earlier)) if earlier else start.model
        progress.remove_task(task)

        def on_gain(model: BuiltinModel) -> None:
            if _ndcg(model) >= _ndcg(first):
                on_best(model)

        epochs = settings.epochs or plan_epochs(training, refreshing=bool(earlier))
        best, last = _run(start, validation, epochs, settings, device, record, progress, on_gain)
    if validation.decisive:
        task = progress.add_task("Weighing repeats and lookalikes", total=None)
        # The last epoch has the most to gain by this, so it may yet overtake the best.
        best = max((_tune_pointer_odds(each, validation) for each in dict.fromkeys([best, last])), key=_ndcg)
        progress.remove_task(task)
    if _ndcg(best) >= _ndcg(first):
        return best
    return _with(first, first.network, first.known, {**best.record, **first.record, "epoch": 0})


def _ndcg(model: BuiltinModel) -> float:
    """Validation NDCG@10, by which models are chosen. It is 0 for one that was not measured."""
    return float(model.record.get("validation", {}).get("ndcg@10", 0))


def _hold_out(everything: EventLog, settings: Settings) -> tuple[EventLog, Cases]:
    """The events to train on, and the cases in `everything` that validate."""
    division = divide(everything, settings.split)
    warm = np.ones(len(everything.catalog), bool)
    if settings.cold:
        warm = ~newest_items(everything.catalog, settings.cold)
    training = everything.only(division.training & warm[everything.items]).with_items(np.flatnonzero(warm))
    if not len(training):
        raise InvalidInput("no events are left to train on once the others are held out")
    return training, division.validation.wanting(warm[everything.items])


class _Validation:
    def __init__(self, model: BuiltinModel, events: EventLog, cases: Cases) -> None:
        # Items that are held out as cold get no content here, so that nothing about them shapes the model.
        self._ranker = Ranker.of(model, events.without_content(), np.ones(len(events.catalog), bool), "cpu")
        self._cases = cases
        self._filter_seen = events.repeats(cases).sum() <= _MOST_REPEATS * len(cases)
        self.decisive = len(cases) >= _LEAST_VALIDATION

    def measure(self, model: BuiltinModel) -> dict[str, float]:
        if not len(self._cases):
            return {}
        ranked = self._ranker.with_model(model).rank(self._cases, 10, filter_seen=self._filter_seen).items
        return {
            f"{metric.__name__}@10": float(metric(ranked, self._cases, 10).mean())
            for metric in (metrics.recall, metrics.ndcg)
        }

    def measured(self, model: BuiltinModel) -> BuiltinModel:
        """The model with its figures in its record."""
        return _with(model, model.network, model.known, {**model.record, "validation": self.measure(model)})


def _run(
    start: Start,
    validation: _Validation,
    epochs: int,
    settings: Settings,
    device: str,
    record: Mapping[str, Any],
    progress: Progress,
    on_best: Callable[[BuiltinModel], None],
) -> tuple[BuiltinModel, BuiltinModel]:
    """The models of the best epoch and of the last."""
    events, best = start.events, start.model
    learner = Learner(start, epochs * len(events), device)
    rng = np.random.default_rng(settings.seed)
    patience = math.inf if settings.epochs else max(3, epochs // 3)
    curve: list[dict[str, float]] = []
    best_epoch, best_score = 0, 0.0
    task = progress.add_task("Training", total=epochs * len(events))
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in batches(events, best.window, plan_batch(events), rng):
            losses.append(learner.step(batch))
            progress.update(task, completed=learner.events_seen)
        model = validation.measured(
            _with(best, *learner.export(), {**record, "epoch": epoch, "curve": curve})
        )
        figures = {"loss": float(np.mean(losses)), **model.record["validation"]}
        curve.append({"epoch": epoch, **figures})
        if not progress.disable:
            shown = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
            progress.console.print(f"epoch {epoch}/{epochs}  {shown}")
        score = _ndcg(model) if validation.decisive else 0.0
        if score >= best_score:
            best, best_epoch, best_score = model, epoch, score
            on_best(best)
        elif epoch - best_epoch >= patience and score < (1 - _LEAST_FALL) * best_score:
            break
    progress.remove_task(task)
    return best, model


def _tune_pointer_odds(model: BuiltinModel, validation: _Validation) -> BuiltinModel:
    """Double the odds of repeats, and then of lookalikes, for as long as validation gains by it.

    The generator does better on the events that it has learned than on new ones, so training overrates it.
    """
    for kind in range(2):
        for _ in range(_MOST_DOUBLINGS):
            network = copy.deepcopy(model.network)
            network.pointer_gate.bias[kind] += math.log(2)
            trial = validation.measured(_with(model, network, model.known, model.record))
            if _ndcg(trial) <= _ndcg(model):
                break
            model = trial
    return model


def _with(
    model: BuiltinModel, network: Network, known: KnownItems, record: Mapping[str, Any]
) -> BuiltinModel:
    return BuiltinModel(network, known, model.content, model.sid_map, record)
