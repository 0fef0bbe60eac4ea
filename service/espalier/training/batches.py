"""One epoch: the moments at which the model is asked, what it should answer, and how they are batched."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.jit import kernel
from espalier.models.builtin.inputs import FIRST_TYPE, NO_TYPE, Events, type_numbers, wait_before
from espalier.models.builtin.shape import Shape
from espalier.training.events import EventLog

# A request may lack types or times, so some batches do too. That also lets validation try doing without.
_PLAIN_SHARE, _UNTYPED_SHARE, _UNTIMED_SHARE = 0.15, 0.05, 0.05
_COMPLETIONS = 0.5  # Moments inside an order, for each order of several lines. A user's only one gets more.
_ONLY_ORDER_COMPLETIONS = 3.0
_GOAL_SHARE = 0.5  # Of the moments that a rarer type follows, those that are also asked with it as the goal.
_NEXT_SHARE = 0.5  # The chance that such a moment wants the next of its type, and not one further on.


class Moments(NamedTuple):
    """Each wants the events from its `wanted` to its `ends`, or those of them that are of its goal."""

    cuts: Ints
    wanted: Ints
    ends: Ints
    goals: Ints


class Batch(NamedTuple):
    """Stretches of histories. Positions are those of `events`, in which each order's lines are shuffled."""

    events: Events
    types: Ints  # The events' types, also where `events` hides them.
    originals: Ints  # For each position, that in the log.
    starts: Ints  # [stretches]
    moments: Moments  # By stretch.
    counts: Ints  # [stretches]: their moments.
    oldest: Ints  # [moments]: the first event that the repeat term counts.
    waits: Floats  # [moments]
    size: int  # Events in the stretches.


def batches(log: EventLog, shape: Shape, size: int, rng: np.random.Generator) -> Iterator[Batch]:
    """About `size` events in each. Every event is wanted once with no goal.

    All of a long history trains, cut at new places in each epoch. Stretches of like length go together.
    """
    position = np.arange(len(log))
    originals = np.lexsort((rng.random(len(log)), log.orders)) if log.has_baskets() else position
    events = _events(log, shape, originals)
    moments = _moments(log, shape, events.types, rng)
    firsts, starts = _stretches(log, moments.cuts, shape.window, rng)
    lengths = np.diff(moments.cuts[firsts], append=len(log))
    firsts = np.append(firsts, len(moments.cuts))

    untimed = np.full(len(log), np.nan)
    untyped = events._replace(types=np.full(len(log), NO_TYPE))
    plain = untyped._replace(seconds=untimed, orders=position)
    views = [plain, untyped, events._replace(seconds=untimed), events]
    shares = np.cumsum([_PLAIN_SHARE, _UNTYPED_SHARE, _UNTIMED_SHARE])

    order = np.argsort(lengths * rng.uniform(1, 1.25, len(lengths)))
    groups = np.split(order, np.flatnonzero(np.diff(lengths[order].cumsum() // size)) + 1)
    for group in rng.permutation(len(groups)):
        stretches, view = groups[group], views[shares.searchsorted(rng.random())]
        counts = firsts[stretches + 1] - firsts[stretches]
        taken = np.arange(counts.sum()) + (firsts[stretches] + counts - counts.cumsum()).repeat(counts)
        own = Moments(*(column[taken] for column in moments))
        oldest = np.maximum(log.firsts[own.cuts], own.cuts - shape.memory)
        waits = _waits(view, oldest, own.cuts, float(shape.longest_wait))
        in_all = int(lengths[stretches].sum())
        yield Batch(view, events.types, originals, starts[stretches], own, counts, oldest, waits, in_all)


def _events(log: EventLog, shape: Shape, originals: Ints) -> Events:
    numbers = type_numbers(shape.types if shape.typed else ())
    types = np.array([numbers.get(name, NO_TYPE) for name in log.type_names])[log.types[originals]]
    items = log.items[originals].astype(np.int64)
    seconds = log.seconds() if shape.timed else np.full(len(log), np.nan)
    return Events(items, items, types, seconds, (log.orders == np.arange(len(log))).cumsum())


def _stretches(log: EventLog, cuts: Ints, window: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Each one's first moment, and the event from which it is read. No cut is over a window beyond that.

    They overlap by a large order's lines, or the moment after such an order would never see it.
    """
    lines = np.bincount(log.orders)[log.orders]
    overlap = min(int(np.quantile(lines, 0.9)) - 1, window // 2)
    users, stride = log.firsts[cuts], window + 1 - overlap
    is_long = np.isin(users, users[cuts - users > window])
    into = np.where(is_long, (cuts + rng.integers(stride, size=len(log))[users]) % stride, cuts - users)
    begins = np.maximum(cuts - into, users)
    firsts = np.flatnonzero(np.diff(begins, prepend=-1))
    return firsts, np.maximum(begins - overlap, users)[firsts]


def _moments(log: EventLog, shape: Shape, types: Ints, rng: np.random.Generator) -> Moments:
    """In the order of their cuts."""
    position = np.arange(len(log))
    ends, begins = log.orders.searchsorted(log.orders, "right"), log.orders == position
    user_ends = log.firsts.searchsorted(log.firsts, "right")
    is_only = (log.orders == log.firsts) & (ends == user_ends)
    inside = np.where(is_only, _ONLY_ORDER_COMPLETIONS, _COMPLETIONS) / (ends - log.orders - 1).clip(
        1, shape.window
    )
    cuts = np.flatnonzero(begins | (rng.random(len(log)) < inside))
    found: list[tuple[Ints, Ints, Ints]] = [(cuts, cuts, np.full(len(cuts), NO_TYPE))]

    for goal in range(FIRST_TYPE, FIRST_TYPE + len(shape.types)) if shape.typed else ():
        matching = np.flatnonzero(types == goal)
        if not len(matching):
            continue
        orders = np.unique(log.orders[matching])
        share = _GOAL_SHARE * max(1 - len(matching) / len(log), 0.1)
        asked = cuts[rng.random(len(cuts)) < share]
        following = matching.searchsorted(asked)
        is_followed = following < matching.searchsorted(user_ends[asked])
        asked, first = asked[is_followed], orders.searchsorted(log.orders[matching[following[is_followed]]])
        later = orders.searchsorted(user_ends[asked]) - first
        wanted = orders[first + (rng.geometric(_NEXT_SHARE, len(asked)) - 1) % later]
        found.append((asked, np.maximum(wanted, asked), np.full(len(asked), goal)))
    cuts, wanted, goals = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(cuts, kind="stable")
    return Moments(cuts[order], wanted[order], ends[wanted[order]], goals[order])


@kernel
def _waits(events: Events, oldest: Ints, cuts: Ints, longest: float) -> Floats:
    waits = np.empty(len(cuts))
    for moment, cut in enumerate(cuts):
        waits[moment] = wait_before(events, oldest[moment], cut, events.seconds[cut], longest)
    return waits
