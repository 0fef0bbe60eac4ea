"""A training run: epochs of learning, each checked on validation events through the engine."""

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
from espalier.models.builtin.model import BuiltinModel
from espalier.training import overlap
from espalier.training.batches import batches
from espalier.training.cases import Cases
from espalier.training.companions import with_companions
from espalier.training.events import EventLog, divide, newest_items
from espalier.training.inheritance import carried_over, inherit_items
from espalier.training.learner import Learner
from espalier.training.plan import plan_batch, plan_epochs
from espalier.training.refinement import refine
from espalier.training.settings import Settings
from espalier.training.start import Start, begin, content_of_catalog
from espalier.training.validation import Validation, merit
from espalier.training.walks import walks

_DEFAULTS = Settings()
_EPOCH_CASES = 2000  # The most that are ranked after each epoch,
_FINAL_CASES = 10_000  # and for each choice at the end.
_LEAST_FALL = 0.03  # To stop early, NDCG must fall by this share. On a plateau, gains may still come.


def train(
    events: pa.Table | None,
    items: pa.Table | None = None,
    settings: Settings = _DEFAULTS,
    *,
    origin: SidMap | BuiltinModel | None = None,
    device: str = "cpu",
    progress: Progress | None = None,
    content_of: BuiltinModel | None = None,
    on_best: Callable[[BuiltinModel], None] = lambda _: None,
    on_step: Callable[[], None] = lambda: None,
    may_keep_origin: bool = True,
) -> BuiltinModel:
    """The best model of a run, on the CPU. `on_best` gets each epoch's that is the best so far.

    Items that `items` does not describe have the content that `content_of` gives them, or else `origin`.
    With no `events`, the model goes by content alone. `on_step` may raise, to end the run.
    Unless it `may_keep_origin`, the result is newly trained even if validation prefers the model `origin`.
    """
    progress = progress or Progress(disable=True)
    earlier = origin if isinstance(origin, BuiltinModel) else None
    learned = earlier.record.get("sketch", []) if earlier else []
    if earlier:
        settings, items = settings.following(Settings.of(earlier.record)), inherit_items(items, earlier)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        task = progress.add_task("Making SIDs", total=None)
        if events is None:
            everything = training = _walks(items, settings, earlier)
            cases = everything.cases(np.zeros(0, np.int64))
        else:
            everything = EventLog.of(events, items)
            training, cases = _hold_out(everything, settings)
        start = begin(training, settings, origin, content_of or earlier)
        if events is not None:
            start = with_companions(start, earlier)
        # Events that the earlier model trained on would overrate it, and every epoch that starts from it.
        untrained = overlap.untrained(learned, everything.fingerprints[cases.cuts])
        if earlier and everything.times is not None and earlier.record.get("until") is not None:
            untrained |= everything.times[cases.cuts] > earlier.record["until"]
        cases = cases[untrained]
        final = Validation.of(start.model, everything, cases).sample(_FINAL_CASES)
        validation = final.sample(_EPOCH_CASES)
        real = training.fingerprints[: 0 if events is None else None]
        record = {"settings": asdict(settings), "events": len(real), "sketch": overlap.sketch(real, learned)}
        record["until"] = _until(everything, earlier)
        first = validation.measured(carried_over(start.model, earlier)) if earlier else start.model
        progress.remove_task(task)

        def on_gain(model: BuiltinModel) -> None:
            if merit(model) >= merit(first):
                on_best(model)

        epochs = settings.epochs or plan_epochs(training, start.model.network.shape, refreshing=bool(learned))
        best, last = _run(start, validation, epochs, settings, device, record, progress, on_gain, on_step)
        if final.decisive:
            task = progress.add_task("Choosing and weighing the model's parts", total=None)
            # The last epoch has the most to gain from refinement, so the best must lead it clearly.
            last, *others = map(final.measured, dict.fromkeys([last, best]))
            best = next((one for one in others if merit(one) - merit(last) > final.noise(merit(one))), last)
            best = refine(best, start.events, final, for_the_present=settings.split is None)
            first = final.measured(first) if earlier else first
            progress.remove_task(task)
    # A few cases cannot show that a shop's first events are worth less than none.
    if merit(best) >= merit(first) or not (learned or final.decisive) or not may_keep_origin:
        return best
    return first.changed(record={**best.record, **first.record, "epoch": 0})


def _until(events: EventLog, earlier: BuiltinModel | None) -> int | None:
    """The time of the newest event that can have shaped the model, in microseconds, if that is known."""
    before = earlier.record.get("until") if earlier and earlier.record.get("events") != 0 else 0
    return None if events.times is None or before is None else max(int(events.times.max()), before)


def _walks(items: pa.Table | None, settings: Settings, earlier: BuiltinModel | None) -> EventLog:
    if items is None or not len(items):
        raise InvalidInput("training needs --events, or --items for a model that goes by content")
    if earlier or settings.split:
        flag = "--from" if earlier else "holding out"
        raise InvalidInput(f"{flag} needs --events")
    return EventLog.of(walks(items["id"], content_of_catalog(items, settings, None), settings.seed), items)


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


def _run(
    start: Start,
    validation: Validation,
    epochs: int,
    settings: Settings,
    device: str,
    record: Mapping[str, Any],
    progress: Progress,
    on_best: Callable[[BuiltinModel], None],
    on_step: Callable[[], None],
) -> tuple[BuiltinModel, BuiltinModel]:
    """The models of the best epoch and of the last."""
    events, best, shape = start.events, start.model, start.model.network.shape
    learner = Learner(start, epochs * len(events), device)
    rng = np.random.default_rng(settings.seed)
    patience = math.inf if settings.epochs else max(3, epochs // 3)
    curve: list[dict[str, float]] = []
    best_epoch, best_score = 0, 0.0
    task = progress.add_task("Training", total=epochs * len(events))
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in batches(events, shape, plan_batch(events, shape), rng):
            on_step()
            losses.append(learner.step(batch))
            progress.update(task, completed=learner.events_seen)
        model = validation.measured(
            best.changed(*learner.export(), {**record, "epoch": epoch, "curve": curve})
        )
        figures = {"loss": float(np.mean(losses)), **model.record["validation"]}
        curve.append({"epoch": epoch, **figures})
        if not progress.disable:
            shown = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
            progress.console.print(f"epoch {epoch}/{epochs}  {shown}", soft_wrap=True)
        score = merit(model) if validation.decisive else 0.0
        if score >= best_score:
            best, best_epoch, best_score = model, epoch, score
            on_best(best)
        elif epoch - best_epoch >= patience and best_score - score > max(
            _LEAST_FALL * best_score, 2 * validation.noise(best_score)
        ):
            break
    progress.remove_task(task)
    return best, model
