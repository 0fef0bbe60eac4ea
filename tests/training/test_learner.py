"""Batches and the loss."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import torch

from espalier.models.base import Context
from espalier.models.builtin.histories import pack_contexts
from espalier.models.builtin.inputs import FIRST_TYPE, NO_TYPE
from espalier.models.builtin.items import LOOKALIKES
from espalier.models.builtin.network import Network
from espalier.models.builtin.shape import Shape
from espalier.training import batches as batching
from espalier.training.batches import batches
from espalier.training.covisits import Covisits, CovisitWeight, merge, own_count
from espalier.training.events import EventLog
from espalier.training.habits import Habits, log_trends
from espalier.training.loss import Negatives, Wanted, _SampledSoftmax
from espalier.training.mixture import Mixture, lay_out
from espalier.training.optimizer import _orthogonal
from espalier.training.settings import Settings
from espalier.training.start import begin
from espalier.training.targets import find_targets
from tests.support.logs import make_typed_shop

WINDOW = 8


def typed_start():
    shop = make_typed_shop(items=40, users=20, visits=3)
    return begin(EventLog.of(shop.events, shop.items), Settings(), None, None)


def test_every_event_of_a_long_history_trains_once_an_epoch_in_windows_that_move():
    users = np.arange(6).repeat([1, 2, WINDOW + 1, WINDOW + 2, 50, 300])
    events = EventLog.of(pa.table({"user": users.astype(str), "item": np.arange(len(users)).astype(str)}))
    rng, predicted = np.random.default_rng(0), set()
    for _ in range(5):
        wanted, lengths = [], []
        for batch in batches(events, Shape((2,), WINDOW), 32, rng):
            cuts, starts = batch.moments.cuts, batch.starts.repeat(batch.counts)
            wanted += find_targets(batch).items.tolist()
            lengths += (cuts - starts).tolist()
            predicted.update((cut - 1, cut) for cut in cuts[cuts > starts])
        assert sorted(wanted) == list(range(len(users)))
        assert max(lengths) == WINDOW
    assert predicted == {(a, b) for a, b in pairwise(range(len(users))) if users[a] == users[b]}


def test_a_moment_wants_only_what_is_to_come_of_its_own_user_and_its_goal():
    start = typed_start()
    log, shape, wanted, goals = start.events, start.model.network.shape, set(), set()
    for batch in batches(log, shape, 64, np.random.default_rng(0)):
        targets = find_targets(batch)
        cuts, goal = batch.moments.cuts[targets.moments], batch.moments.goals[targets.moments]
        assert (targets.events >= cuts).all() and (log.firsts[targets.events] == log.firsts[cuts]).all()
        assert ((goal == NO_TYPE) | (goal == batch.types[targets.events])).all()
        wanted.update(batch.originals[targets.events[goal == NO_TYPE]])
        goals.update(goal)
    assert wanted == set(range(len(log)))
    assert goals == {NO_TYPE, *range(FIRST_TYPE, FIRST_TYPE + 3)}


@pytest.mark.parametrize("depth", [1, 2])
def test_training_sees_at_each_moment_what_a_request_made_then_would(monkeypatch, depth):
    """So nothing that follows a moment reaches it, and neither padding nor a batch's other histories do."""
    for share in ("_PLAIN_SHARE", "_UNTYPED_SHARE", "_UNTIMED_SHARE"):
        monkeypatch.setattr(batching, share, 0)
    start = typed_start()
    log = start.events.only(start.events.orders == np.arange(len(start.events)))  # One line of each order.
    torch.manual_seed(0)
    network = Network(replace(start.model.network.shape, depth=depth, window=64)).requires_grad_(False)
    for weight in network.parameters():
        weight += 0.1 * torch.randn_like(weight)
    model = start.model.changed(network)
    known, links = model.known, model.links(model.place(log.catalog))
    no_covisits = Covisits.of(log)._replace(counts=np.zeros(known.similarity.shape, np.float32))
    habits = Habits(known.habits[None], np.zeros(len(log), np.int64))
    mixture = Mixture(
        network, CovisitWeight().requires_grad_(False), known, no_covisits, habits, log.orders, "cpu"
    )

    batch = next(batches(log, network.shape, 10**6, np.random.default_rng(0)))
    grid, targets = lay_out(batch, 64), find_targets(batch)
    vectors = torch.tensor(known.vectors[grid.items] * (grid.items >= 0)[:, :, None])
    mixed = mixture(batch, grid, targets, vectors, False)
    for item, moment, pointed in zip(targets.items, targets.moments, mixed.on_targets.tolist(), strict=True):
        cut, goal = batch.moments.cuts[moment], batch.moments.goals[moment]
        before = slice(log.firsts[cut], cut)
        context = Context(
            log.items[before].astype(np.int64),
            types=[log.type_names[each] for each in log.types[before]],
            times=log.times[before],
            goal=None if goal == NO_TYPE else model.goals[goal - FIRST_TYPE],
            at=log.times[cut],
        )
        reading = model._reader.read(links, pack_contexts(network.shape, [context]))
        pointers = slice(reading.chains.max() + 1)
        served = reading.masses[pointers][(reading.pointers[pointers, 1:] == known.sids[item]).all(1)].sum()
        np.testing.assert_allclose(reading.states[0], mixed.states[moment], atol=1e-3)
        assert served == pytest.approx(pointed, rel=1e-3)


def test_a_periods_habits_know_nothing_of_it_or_of_what_follows():
    log = typed_start().events
    habits = Habits.of(log)
    middle = habits.periods.max() // 2
    changed = Habits.of(replace(log, items=np.where(habits.periods >= middle, 0, log.items)))
    np.testing.assert_array_equal(changed.table[: middle + 1], habits.table[: middle + 1])
    assert (changed.table[-1] != habits.table[-1]).any()


@pytest.mark.parametrize("timed", [True, False])
def test_an_item_that_has_taken_anothers_place_trends_up_and_that_one_down(timed):
    days = np.tile(np.arange(60), 20)
    items = np.where(days % 2, "steady", np.where(days < 50, "old", "new"))
    table = {"user": np.arange(20).repeat(60).astype(str), "item": items}
    table |= (
        {"time": pa.array(1_700_000_000 + 86_400 * days, pa.timestamp("s")).cast(pa.timestamp("us"))}
        if timed
        else {}
    )
    log = EventLog.of(pa.table(table))
    trends = dict(zip(log.catalog["id"].to_pylist(), log_trends(log), strict=True))
    assert trends["old"] < -0.4 and abs(trends["steady"]) < 0.1 and trends["new"] > 0.8


def test_the_sampled_softmax_has_the_value_and_gradients_of_the_plain_one():
    generator = torch.Generator().manual_seed(0)
    states, vectors, log_weights, scale = (
        torch.randn(shape, generator=generator, requires_grad=True) for shape in [(4, 3), (5, 4), (5,), (4,)]
    )
    items, targets, moments = torch.tensor([[1, 3, 4, 7, 8], [0, 3, 7, 5, 9], [0, 1, 1, 2, 3]])
    wanted, negatives = (
        Wanted(targets, moments, None, None, None),
        Negatives(items, vectors, items, log_weights),
    )
    ours, _ = _SampledSoftmax.apply(states, vectors, wanted, negatives)
    logits = states @ vectors[:, :-1].T + vectors[:, -1] + log_weights
    own = torch.zeros(4, 10, dtype=torch.bool).index_put((moments, targets), torch.tensor(True))[:, items]
    plain = logits.masked_fill(own, -torch.inf).logsumexp(1)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(each @ scale, [states, vectors]) for each in (ours, plain))
    )


def test_muons_step_keeps_a_gradients_directions_and_evens_out_their_lengths():
    gradient = (
        torch.randn(8, 32, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1.5, 8)[:, None]
    )
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    along = left.T @ _orthogonal(gradient[None])[0] @ right.T
    torch.testing.assert_close(along, along.diag().diag(), atol=1e-3, rtol=0)
    assert ((along.diag() > 0.6) & (along.diag() < 1.25)).all()


def test_a_followers_count_less_an_events_own_part_is_its_count_without_that_event():
    rng = np.random.default_rng(0)
    items = pa.table({"id": np.arange(40).astype(str)})
    others = rng.integers(40, size=1000).tolist()

    def counts(history):
        users = ["other"] * len(others) + ["one"] * len(history)
        log = pa.table({"user": users, "item": list(map(str, others + history))})
        followers, table = Covisits.of(EventLog.of(log, items)), np.zeros((40, 40))
        np.add.at(table, (np.arange(40)[:, None], followers.items), followers.counts)
        return table

    own = [own_count(np.arange(6), earlier, 5) for earlier in range(5)]
    for *before, last in (rng.permutation(40)[:6].tolist() for _ in range(20)):
        left = counts([*before, last])[before, last] - own
        np.testing.assert_allclose(left.clip(0), counts(before)[before, last], atol=1e-5)


def test_merged_lists_keep_the_strongest_sums():
    generator, network = torch.Generator().manual_seed(0), Network(Shape((2,), WINDOW))
    items = torch.randint(40, (9, 2 * LOOKALIKES), generator=generator)
    likeness = 2 * torch.rand(items.shape, generator=generator) ** 8 * (items % 3 > 0)
    sums = torch.zeros(9, 40).scatter_add(1, items, likeness)
    kept, similarity = merge(items, likeness, network.sharpness)
    merged = torch.zeros(9, 40).scatter_add(1, kept, network.likeness(similarity))
    torch.testing.assert_close(merged, sums * (sums >= sums.topk(LOOKALIKES).values[:, -1:]))
