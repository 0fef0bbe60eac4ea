"""One epoch: the moments at which the model is asked, what it should answer, and how they are batched."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.jit import kernel
from espalier.models.builtin.inputs import FIRST_TYPE, NO_TYPE, Events, wait_before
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
    starts = _stretches(log, shape.window, rng)
    lengths = np.diff(starts, append=len(log))
    moments = _moments(log, shape, events.types, rng)
    stretch_of = starts.searchsorted(moments.cuts, "right") - 1
    moments = Moments(*(column[moments.cuts - starts[stretch_of] <= shape.window] for column in moments))
    firsts = np.append(moments.cuts.searchsorted(starts), len(moments.cuts))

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
    numbers = {name: at for at, name in enumerate(shape.types, FIRST_TYPE)} if shape.typed else {}
    types = np.array([numbers.get(name, NO_TYPE) for name in log.type_names])[log.types[originals]]
    items = log.items[originals].astype(np.int64)
    seconds = log.times / 1e6 if log.times is not None and shape.timed else np.full(len(log), np.nan)
    return Events(items, items, types, seconds, (log.orders == np.arange(len(log))).cumsum())


def _stretches(log: EventLog, window: int, rng: np.random.Generator) -> Ints:
    """Where each starts. It has whole orders, the last of which begins within a window of the first."""
    before = log.orders - log.firsts
    long = np.isin(log.firsts, log.firsts[before > window])
    phase = rng.integers(window + 1, size=len(log))[log.firsts] * long
    return np.flatnonzero(np.diff(log.firsts + (before + phase) // (window + 1) * len(log), prepend=-1))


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
