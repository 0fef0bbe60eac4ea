"""What follows from the log: which parts the model has, and how long it trains."""

import math
from dataclasses import replace

import numpy as np

from espalier.catalog.event_types import CART, PURCHASE, VIEW
from espalier.models.builtin.shape import MOST_TYPES, Shape
from espalier.training.events import EventLog
from espalier.training.habits import repeated

_USUAL_TYPES = (VIEW, CART, PURCHASE)
_LEAST_OF_A_TYPE = 20  # Events.
MANY_REPEATS = 0.05  # Of all events. From here on, a shop wants pages with items that were seen before.
LEAST_WINDOW = 16
_MOST_WINDOW = 64  # For one block.
_LONG = 32  # Orders before an event.
_DEEP_WINDOW = 128
# Epochs times the root of the events, and the most epochs. Short histories are soon memorised.
_EFFORT, _DEEP_EFFORT = (3200, 20), (20_000, 30)


def plan_shape(events: EventLog, group_codes: tuple[int, ...], earlier: Shape | None) -> Shape:
    """Every part that the log could teach. Validation may later drop some.

    A refresh keeps what the `earlier` model has, so that a short log does not undo a long one.
    """
    position = np.arange(len(events))
    before, begins = position - events.firsts, events.orders == position
    orders_before = begins.cumsum() - begins.cumsum()[events.firsts]
    # Depth and a long window pay where a typical event follows many others, one at a time.
    is_deep = np.median(orders_before) >= _LONG and begins.mean() > 0.25
    waits = np.diff(events.seconds())[(begins & (before > 0))[1:]]
    waits = waits[np.isfinite(waits)]
    shape = Shape(
        group_codes,
        window=_DEEP_WINDOW
        if is_deep
        else int(np.clip(np.quantile(before, 0.9), LEAST_WINDOW, _MOST_WINDOW)),
        depth=2 if is_deep else 1,
        longest_wait=float(np.quantile(waits, 0.995)) if len(waits) else 0.0,
        orders=True,
        repeats=bool(repeated(events).mean() >= MANY_REPEATS),
        prior=1 / len(events.catalog),
    )
    counts = np.bincount(events.types, minlength=len(events.type_names))
    least = min(_LEAST_OF_A_TYPE, len(events))
    types = [events.type_names[at] for at in np.argsort(-counts, kind="stable") if at and counts[at] >= least]
    if earlier:
        types = list(dict.fromkeys([*earlier.types, *types]))
        sizes = {name: getattr(earlier, name) for name in ("group_codes", "width", "heads", "hidden")}
        grown = ("window", "depth", "longest_wait", "repeats")
        shape = replace(
            shape, **sizes, **{name: max(getattr(shape, name), getattr(earlier, name)) for name in grown}
        )
    # The rarest step of a funnel is the purchase, so the usual types have places of their own.
    others = [name for name in types if name not in _USUAL_TYPES][: MOST_TYPES - len(_USUAL_TYPES)]
    types = [name for name in types if name in _USUAL_TYPES or name in others]
    return replace(shape, types=tuple(types), typed=len(types) > 1)


def plan_dropout(events: EventLog) -> float:
    """Less where items have many events each."""
    return float(np.interp(math.log(len(events) / len(events.catalog)), np.log([20, 200]), [0.4, 0.1]))


def plan_batch(events: EventLog, shape: Shape) -> int:
    """Events in a step. A small log still gets dozens of steps an epoch, and a step 16 histories."""
    return int(np.clip(len(events) // 64, 64, max(1024, 16 * shape.window)))


def plan_epochs(events: EventLog, shape: Shape, refreshing: bool) -> int:
    """Fewer for a longer log, so that time grows with its square root, and fewer again in a refresh."""
    effort, most = _DEEP_EFFORT if shape.depth > 1 else _EFFORT
    epochs = min(effort / math.sqrt(len(events)), most)
    return max(3, round(epochs / 2 if refreshing else epochs))
