"""The built-in retriever's scores: both decoders against the mixture, written out item by item."""

import copy
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import torch

from espalier.catalog.table import Catalog
from espalier.engine.recommend import recommend
from espalier.models.base import Context
from espalier.models.builtin.content import Content, ContentColumns
from espalier.models.builtin.items import LOOKALIKES, SPARE_SHARES, WITH_SPARES, KnownItems
from espalier.models.builtin.model import BuiltinModel
from espalier.models.builtin.network import Network, Shape
from espalier.training.synthetic import make_shop
from tests.support.engine import ask, unsorted

KNOWN, WINDOW = 120, 6
SHOP = make_shop(items=KNOWN + 30, users=1).items
HISTORIES = [[], [0], [5, 5, 5], [7, 90, 3, 119], list(range(20, 20 + WINDOW))]
# Codes at the levels that name a group, and at those that name a member. Small ones make SIDs collide.
LAYOUTS = {
    "one group level": ((6,), (40,)),
    "three group levels": ((3, 4, 2), (9,)),
    "two member levels": ((4, 2), (3, 3)),
}

layouts = pytest.mark.parametrize("layout", LAYOUTS)
decoders = pytest.mark.parametrize("decoder", ["cpu", "tensor"])


@cache
def model_of(layout):
    """Untrained, with every weight disturbed so that none can be left out unnoticed."""
    rng = np.random.default_rng(0)
    groups, members = LAYOUTS[layout]
    sids = rng.integers((*groups, *members), size=(KNOWN, len(groups) + len(members)), dtype=np.int32)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = Network(Shape((groups[0] + 1, *groups[1:]), WINDOW)).requires_grad_(False)
        for weight in network.parameters():
            weight += 0.1 * torch.randn_like(weight)
    content = Content.fit(SHOP[:KNOWN], ContentColumns(["title", "category"]))
    known = KnownItems(
        SHOP["id"][:KNOWN].combine_chunks().cast(pa.large_string()),
        sids[np.lexsort(sids.T[::-1])],
        0.3 * rng.standard_normal((KNOWN, network.shape.width), np.float32),
        rng.standard_normal(KNOWN, np.float32),
        *content.lookalikes(LOOKALIKES),
    )
    return BuiltinModel(network, known, content, layout, {})


def brute_force(model, placement, history):
    """The log-probability of each row's SID, in float64, with no notion of levels beyond a group's codes."""
    known, network, links = model.known, copy.deepcopy(model.network).double(), model.links(placement)
    group_levels, vectors = len(network.shape.group_codes), torch.tensor(known.vectors).double()
    states, odds = network.read(vectors[links.items[history]][None])
    state, codes = states[0, -1], torch.tensor(known.sids).long()

    generated = (vectors @ state + torch.tensor(known.biases)).exp()
    generated /= (codes[:, None, :group_levels] == codes[:, :group_levels]).all(2).double() @ generated
    for level in range(group_levels):
        chances = network.code_logits(state.expand(KNOWN, -1), codes, level).softmax(1)
        generated *= chances[range(KNOWN), codes[:, level]]
    masses = Counter()
    for (*prefix, last), mass in zip(known.sids.tolist(), generated.tolist(), strict=True):
        for spare, share in enumerate((1, *SPARE_SHARES)):
            masses[*prefix, last + spare * known.stride] += share * mass

    total = WITH_SPARES
    for row, (repeat, alike) in zip(history, odds[0, :, -1].exp().T.tolist(), strict=True):
        item, new = links.items[row], links.lists[row]
        likeness = network.likeness(torch.tensor(known.similarity[item])).numpy()
        pointers = [
            (placement.sids[row], repeat),
            *zip(known.sids[known.lookalikes[item]], alike * likeness, strict=True),
            *zip(links.list_sids[new], alike * links.list_likeness[new], strict=True),
        ]
        for sid, mass in pointers:
            masses[tuple(sid.tolist())] += float(mass)
            total += float(mass)
    return np.log([masses[tuple(sid)] / total for sid in placement.sids.tolist()])


def decode(model, placement, histories, decoder):
    contexts = [Context(np.array(history, np.int64)) for history in histories]
    return (model.tensor_decoder if decoder == "tensor" else model.encode)(placement, contexts)


def scores(model, placement, histories, decoder="cpu"):
    """[histories, rows]: the sum of each SID's log-probabilities."""
    codes = torch.tensor(placement.sids).long().repeat(len(histories), 1)
    owners = torch.arange(len(histories)).repeat_interleave(len(placement.sids))
    levels = decode(model, placement, histories, decoder).logits(owners, codes, range(codes.shape[1]))
    total = sum(logs.gather(1, codes[:, level, None]) for level, logs in enumerate(levels))
    return total.view(len(histories), -1).numpy()


@layouts
@decoders
def test_scores_are_those_of_the_mixture(layout, decoder):
    model = model_of(layout)
    placement = model.place(SHOP)
    histories = [*HISTORIES, [KNOWN + 1], [4, KNOWN + 2, KNOWN + 29]]
    expected = [brute_force(model, placement, history) for history in histories]
    np.testing.assert_allclose(scores(model, placement, histories, decoder), expected, atol=2e-4)


@layouts
def test_decoders_agree_after_any_prefix_and_sum_to_one(layout):
    """Random prefixes include those that no item has, and each level is asked for alone."""
    model, rng = model_of(layout), np.random.default_rng(1)
    placement = model.place(SHOP)
    codes = torch.tensor(rng.integers(model.vocab_sizes, size=(200, len(model.vocab_sizes))))
    owners = torch.tensor(np.sort(rng.integers(len(HISTORIES), size=200)))
    both = [decode(model, placement, HISTORIES, decoder) for decoder in ("cpu", "tensor")]
    for level in range(codes.shape[1]):
        (cpu,), (tensor,) = (each.logits(owners, codes[:, :level], range(level, level + 1)) for each in both)
        np.testing.assert_allclose(cpu, tensor, atol=2e-4)
        np.testing.assert_allclose(cpu.exp().sum(1), 1, atol=1e-4)


@layouts
def test_the_engine_serves_the_brute_force_page(layout):
    model = model_of(layout)
    table = Catalog.from_arrow(SHOP.select(["id", "title", "category"]))
    snapshot, placement = unsorted(model, table), model.place(SHOP)
    ids = SHOP["id"].to_pylist()
    requests = [ask([ids[row] for row in history], exclude_history=False) for history in HISTORIES]
    for history, page in zip(HISTORIES, recommend(snapshot, requests).pages, strict=True):
        expected = brute_force(model, placement, history)
        assert page.certified
        served = [item.score for item in page.items]
        np.testing.assert_allclose(served, np.sort(expected)[::-1][:10], atol=2e-4)
        np.testing.assert_allclose(served, expected[[ids.index(item.id) for item in page.items]], atol=2e-4)


@decoders
def test_a_history_scores_the_same_alone_as_in_a_batch(decoder):
    model = model_of("one group level")
    placement = model.place(SHOP)
    alone = [scores(model, placement, [history], decoder)[0] for history in HISTORIES]
    np.testing.assert_allclose(scores(model, placement, HISTORIES, decoder), alone, atol=1e-4)


@decoders
def test_only_the_window_is_read(decoder):
    model = model_of("one group level")
    long, newest = scores(model, model.place(SHOP), [range(50), range(50 - WINDOW, 50)], decoder)
    np.testing.assert_allclose(long, newest, atol=1e-5)


@decoders
def test_an_item_with_nothing_to_read_is_passed_over_in_a_history(decoder):
    model = model_of("one group level")
    blank = pa.concat_tables([SHOP[:KNOWN], pa.table({"id": ["blank"]})], promote_options="default")
    with_it, without = scores(model, model.place(blank), [[3, KNOWN, 8], [3, 8]], decoder)
    np.testing.assert_allclose(with_it, without, atol=1e-5)
    assert np.isfinite(with_it).all()


def test_new_items_leave_the_scores_of_known_ones_alone():
    model = model_of("three group levels")
    before, after = (scores(model, model.place(items), HISTORIES) for items in (SHOP[:KNOWN], SHOP))
    np.testing.assert_allclose(after[:, :KNOWN], before, atol=1e-5)


@decoders
def test_a_very_sure_model_still_gives_every_item_a_finite_score(decoder):
    model = model_of("three group levels")
    network = copy.deepcopy(model.network)
    network.code_output.weight *= 1000
    sure = BuiltinModel(
        network, replace(model.known, vectors=100 * model.known.vectors), model.content, "", {}
    )
    found = scores(sure, sure.place(SHOP), HISTORIES, decoder)
    assert np.isfinite(found).all()
    assert found.max() <= 1e-4


def test_half_precision_stays_close():
    model = model_of("two member levels")
    placement = model.place(SHOP)
    half, full = (scores(each, placement, HISTORIES) for each in (model.on("cpu", half=True), model))
    assert 0 < np.abs(half - full).max() < 0.05


@layouts
def test_the_tensor_decoder_reads_nothing_back_from_its_device(layout):
    """Tensors on the meta device have no values, so a host sync or a stray CPU tensor raises."""
    model = model_of(layout).on("meta", half=False)
    codes = torch.zeros(7, len(model.vocab_sizes), dtype=torch.int64, device="meta")
    levels = decode(model, model.place(SHOP), HISTORIES, "tensor").logits(
        codes[:, 0], codes, range(codes.shape[1])
    )
    assert [logs.shape for logs in levels] == [(7, size) for size in model.vocab_sizes]
