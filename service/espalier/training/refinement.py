"""What validation decides once training has ended: the parts that stay, and a few weights."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from espalier.arrays import Floats, Ints
from espalier.models.builtin.model import BuiltinModel
from espalier.training.events import EventLog
from espalier.training.habits import log_trends
from espalier.training.plan import LEAST_WINDOW
from espalier.training.validation import Validation, merit

_MOST_STEPS = 3
_TREND_STEP = 0.4  # The power of an item's trend that each step multiplies its odds by.
_NEWEST_SHARE = 0.1


def refine(
    model: BuiltinModel, events: EventLog, validation: Validation, for_the_present: bool
) -> BuiltinModel:
    """`model` has its figures from `validation`, and so has the result.

    One that is `for_the_present` has trends weighed on the newest cases, since older ones cannot show them.
    """
    for simpler in _simplifications(model):
        shape = replace(model.network.shape, **simpler)  # type: ignore[arg-type]
        trial = validation.measured(model.changed(network=model.network.reshaped(shape)))
        model = max(trial, model, key=merit)

    # The generator does better on the events that it has learned than on new ones, so training overrates it.
    model = _climb(model, lambda each: _with_pointers_doubled(each, 0), validation)
    model = _climb(model, lambda each: _with_pointers_doubled(each, 1), validation)

    shifts, sales = _TREND_STEP * log_trends(events), np.bincount(events.items, minlength=len(events.catalog))
    if for_the_present and events.times is not None:
        newest = validation.newest(_NEWEST_SHARE)
        trended = _climb(newest.measured(model), lambda each: _shifted(each, shifts, sales), newest)
        return validation.measured(trended)
    return _climb(model, lambda each: _shifted(each, shifts, sales), validation)


def _simplifications(model: BuiltinModel) -> Iterator[dict[str, float]]:
    """Each part that the model could do without, as a change of its shape."""
    shape = model.network.shape
    if shape.depth > 1:
        yield {"depth": 1}
    if shape.window >= 2 * LEAST_WINDOW:
        yield {"window": shape.window // 2}
    if shape.typed:
        yield {"typed": False}
    if shape.timed:
        yield {"longest_wait": 0.0}
    if shape.repeats:
        yield {"repeats": False}


def _climb(
    model: BuiltinModel, step: Callable[[BuiltinModel], BuiltinModel], validation: Validation
) -> BuiltinModel:
    """Take steps for as long as validation gains by them."""
    for _ in range(_MOST_STEPS):
        if merit(trial := validation.measured(step(model))) <= merit(model):
            break
        model = trial
    return model


def _with_pointers_doubled(model: BuiltinModel, kind: int) -> BuiltinModel:
    """Kind 0 is a repeat, and 1 a lookalike."""
    network = copy.deepcopy(model.network)
    network.encoder.pointer_gate.bias[kind] += math.log(2)
    if kind == 0 and network.repeat_term:
        network.repeat_term.output.bias[0] += math.log(2)
    return model.changed(network=network)


def _shifted(model: BuiltinModel, shifts: Floats, sales: Ints) -> BuiltinModel:
    """Add `shifts` to items' log-odds, as members and as lookalikes. A first code moves with its `sales`."""
    network, known = copy.deepcopy(model.network), model.known
    weights, codes, size = sales + 0.1, known.sids[:, 0], network.shape.group_codes[0]
    moved, total = (np.bincount(codes, each, size) + 1e-9 for each in (weights * np.exp(shifts), weights))
    network.code_output.bias[:size] += torch.as_tensor(np.log(moved / total))
    similarity = known.similarity + (known.similarity != 0) * shifts[known.lookalikes] / float(
        network.sharpness
    )
    return model.changed(
        network=network, known=replace(known, biases=known.biases + shifts, similarity=similarity)
    )
