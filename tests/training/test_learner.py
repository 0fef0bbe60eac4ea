"""Batches and the loss."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch

from espalier.models.builtin.items import LOOKALIKES
from espalier.models.builtin.network import Network, Shape
from espalier.training.covisits import Covisits, CovisitWeight, merge, own_counts
from espalier.training.events import EventLog
from espalier.training.learner import batches
from espalier.training.loss import Negatives, Windows, _SampledSoftmax, loss

WINDOW = 8


def test_every_event_of_a_long_history_trains_once_an_epoch_in_windows_that_move():
    users = np.arange(6).repeat([1, 2, WINDOW + 1, WINDOW + 2, 50, 300])
    events = EventLog.of(pa.table({"user": users.astype(str), "item": np.arange(len(users)).astype(str)}))
    rng, predicted = np.random.default_rng(0), Counter()
    for _ in range(5):
        windows = [row[row >= 0].tolist() for batch in batches(events, WINDOW, 32, rng) for row in batch]
        assert sorted(item for window in windows for item in window) == list(range(len(users)))
        assert max(map(len, windows)) == WINDOW + 1
        predicted.update(pair for window in windows for pair in pairwise(window))
    assert set(predicted) == {(a, b) for a, b in pairwise(range(len(users))) if users[a] == users[b]}


def test_the_sampled_softmax_has_the_value_and_gradients_of_the_plain_one():
    generator = torch.Generator().manual_seed(0)
    states, vectors, log_weights, scale = (
        torch.randn(shape, generator=generator, requires_grad=True) for shape in [(4, 3), (5, 4), (5,), (4,)]
    )
    items, targets = torch.tensor([1, 3, 4, 7, 8]), torch.tensor([0, 3, 5, 9])
    ours, _ = _SampledSoftmax.apply(states, vectors, targets, Negatives(items, vectors, items, log_weights))
    logits = states @ vectors[:, :-1].T + vectors[:, -1] + log_weights
    plain = logits.masked_fill(items == targets[:, None], -torch.inf).logsumexp(1)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(each @ scale, [states, vectors]) for each in (ours, plain))
    )


def test_padding_adds_nothing_to_the_loss():
    generator = torch.Generator().manual_seed(0)
    network = Network(Shape((4, 3), WINDOW)).eval()
    everything = torch.arange(12)
    vectors = torch.randn(12, network.shape.width + 1, generator=generator)
    codes = torch.stack([everything // 3, everything % 3], 1)
    lookalikes = (everything[:, None] + torch.tensor([1, 5])) % 12
    similarity = torch.rand(12, 2, generator=generator)

    def total(*windows):
        items = torch.tensor(windows)
        tables = (table[items] for table in (vectors, codes, lookalikes, similarity))
        negatives = Negatives(everything, vectors, codes[:, 0], torch.zeros(12))
        followers = Covisits(lookalikes[items] // 2, 3 * similarity[items], similarity[items, :1])
        return (
            loss(network, CovisitWeight(), Windows(items, *tables, followers), negatives) * (items >= 0).sum()
        )

    torch.testing.assert_close(total([3, 4, 3, 9], [7, 0, -1, -1]), total([3, 4, 3, 9]) + total([7, 0]))


def test_a_followers_count_less_an_events_own_part_is_its_count_without_that_event():
    rng = np.random.default_rng(0)
    items = pa.table({"id": np.arange(40).astype(str)})
    others = rng.integers(40, size=1000).tolist()

    def counts(history):
        users = ["other"] * len(others) + ["one"] * len(history)
        log = pa.table({"user": users, "item": list(map(str, others + history))})
        followers = Covisits.of(EventLog.of(log, items), "cpu")
        return torch.zeros(40, 40).scatter_add(1, followers.items.long(), followers.counts)

    for *before, last in (rng.permutation(40)[:6].tolist() for _ in range(20)):
        left = counts([*before, last])[before, last] - own_counts(6, "cpu")[-1]
        torch.testing.assert_close(left.clamp(min=0), counts(before)[before, last])


def test_merged_lists_keep_the_strongest_sums():
    generator, network = torch.Generator().manual_seed(0), Network(Shape((2,), WINDOW))
    items = torch.randint(40, (9, 2 * LOOKALIKES), generator=generator)
    likeness = 2 * torch.rand(items.shape, generator=generator) ** 8 * (items % 3 > 0)
    sums = torch.zeros(9, 40).scatter_add(1, items, likeness)
    kept, similarity = merge(items, likeness, network.sharpness)
    merged = torch.zeros(9, 40).scatter_add(1, kept, network.likeness(similarity))
    torch.testing.assert_close(merged, sums * (sums >= sums.topk(LOOKALIKES).values[:, -1:]))
