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
from espalier.models.builtin.histories import pack_contexts, read_requests
from espalier.models.builtin.inputs import HABITS
from espalier.models.builtin.items import LOOKALIKES, SPARE_SHARES, WITH_SPARES, KnownItems
from espalier.models.builtin.model import BuiltinModel
from espalier.models.builtin.network import Network
from espalier.models.builtin.shape import Shape
from espalier.training.synthetic import make_shop
from tests.support.engine import ask, unsorted

KNOWN, WINDOW = 120, 6
SHOP = make_shop(items=KNOWN + 30, users=1).items
HISTORIES = [[], [0], [5, 5, 5], [7, 90, 3, 119], list(range(20, 20 + WINDOW))]
# Longer than the window, with two orders of several lines, a repeat, a new item and a type that is not known.
VISITS = [
    (9, "purchase", 900),
    (4, "purchase", 900),
    (50, "purchase", 900),
    (9, "view", 30),
    (KNOWN + 3, "cart", 29),
    (2, "wish", 28),
    (9, "purchase", 20),
    (61, "purchase", 20),
    (7, "view", 2),
]
# Codes at the levels that name a group, and at those that name a member. Small ones make SIDs collide.
LAYOUTS = {
    "one group level": ((6,), (40,)),
    "three group levels": ((3, 4, 2), (9,)),
    "two member levels": ((4, 2), (3, 3)),
    "every part": ((5, 2), (30,)),
}
HOUR, NOW = 3_600_000_000, 1_700_000_000_000_000
TYPES = ("view", "cart", "purchase")
EVERY_PART = {
    "depth": 3,
    "types": TYPES,
    "typed": True,
    "longest_wait": 1e7,
    "orders": True,
    "repeats": True,
    "prior": 0.01,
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
        parts = EVERY_PART if layout == "every part" else {}
        network = Network(Shape((groups[0] + 1, *groups[1:]), WINDOW, **parts)).requires_grad_(False)
        for weight in network.parameters():
            weight += 0.1 * torch.randn_like(weight)
    content = Content.fit(SHOP[:KNOWN], ContentColumns(["title", "category"]))
    known = KnownItems(
        SHOP["id"][:KNOWN].combine_chunks().cast(pa.large_string()),
        sids[np.lexsort(sids.T[::-1])],
        0.3 * rng.standard_normal((KNOWN, network.shape.width), np.float32),
        rng.standard_normal(KNOWN, np.float32),
        *content.lookalikes(LOOKALIKES),
        rng.random((KNOWN, HABITS), np.float32),
    )
    return BuiltinModel(network, known, content, layout, {})


def context_of(history):
    """A list of rows gives a plain history, and one of (row, type, hours ago) a typed and timed one."""
    if isinstance(history, Context):
        return history
    if not len(history) or not isinstance(history[0], tuple):
        return Context(np.array(history, np.int64))
    rows, types, hours = zip(*history, strict=True)
    return Context(np.array(rows), types=types, times=NOW - (HOUR * np.array(hours)).astype(int), at=NOW)


def brute_force(model, placement, history):
    """The log-probability of each row's SID, in float64, with no notion of levels beyond a group's codes."""
    known, network, links = model.known, copy.deepcopy(model.network).double(), model.links(placement)
    group_levels, vectors = len(network.shape.group_codes), torch.tensor(known.vectors).double()
    (rows,), items, inputs, repeats = read_requests(
        links.items, known.habits[None], pack_contexts(network.shape, [context_of(history)])
    )
    tensors = (torch.tensor(each.astype(float) if each.dtype == np.float32 else each) for each in inputs)
    states, odds = network.encoder(vectors[items] * torch.tensor(items >= 0)[:, :, None], *tensors)
    state, codes = states[0, 0], torch.tensor(known.sids).long()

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
    pointers = [(sid, network.shape.prior) for sid in known.unlike_sids]
    if network.repeat_term:
        again = network.repeat_term(
            torch.tensor(repeats.features).double(), torch.tensor(repeats.moments), state[None]
        )
        pointers += zip(placement.sids[repeats.events], again[:, 0].exp().tolist(), strict=True)
    for row, (repeat, alike) in zip(rows[1:], odds[0, :, 0, 1:].exp().T.tolist(), strict=True):
        item, new = links.items[row], links.lists[row]
        likeness = network.likeness(torch.tensor(known.similarity[item])).numpy()
        pointers += [
            (placement.sids[row], repeat),
            *zip(known.sids[known.lookalikes[item]], alike * likeness, strict=True),
            *zip(links.list_sids[new], alike * links.list_likeness[new], strict=True),
        ]
    for sid, mass in pointers:
        masses[tuple(sid.tolist())] += float(mass)
        total += float(mass)
    return np.log([masses[tuple(sid)] / total for sid in placement.sids.tolist()])


def decode(model, placement, histories, decoder):
    contexts = list(map(context_of, histories))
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
    histories = [
        *HISTORIES,
        [KNOWN + 1],
        [4, KNOWN + 2, KNOWN + 29],
        VISITS,
        replace(context_of(VISITS), goal="cart"),
    ]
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
@pytest.mark.parametrize("layout", ["one group level", "every part"])
def test_a_history_scores_the_same_alone_as_in_a_batch(layout, decoder):
    model, histories = model_of(layout), [VISITS, *HISTORIES, VISITS[:4]]
    placement = model.place(SHOP)
    alone = [scores(model, placement, [history], decoder)[0] for history in histories]
    np.testing.assert_allclose(scores(model, placement, histories, decoder), alone, atol=1e-4)


@decoders
def test_the_sequence_of_an_orders_lines_changes_nothing_even_where_the_window_cuts_it(decoder):
    model, lines = model_of("every part"), [(row, "purchase", 50) for row in (8, 3, 70, 41, 12)]
    histories = [[*order, *VISITS[3:6]] for order in (lines, lines[::-1], [*lines[2:], *lines[:2]])]
    first, *others = scores(model, model.place(SHOP), histories, decoder)
    np.testing.assert_allclose(others, [first, first], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "part"),
    [({"types": ["view"] * len(VISITS)}, "typed"), ({"at": NOW + 500 * HOUR}, "longest_wait")],
)
def test_types_and_times_count_only_in_a_model_that_has_their_part(change, part):
    whole = model_of("every part")
    without = whole.changed(whole.network.reshaped(replace(whole.network.shape, **{part: 0})))
    both = [VISITS, replace(context_of(VISITS), **change)]
    assert np.abs(np.diff(scores(whole, whole.place(SHOP), both), axis=0)).max() > 0.01
    np.testing.assert_allclose(*scores(without, without.place(SHOP), both), atol=1e-5)


def test_a_model_without_its_types_and_times_scores_a_plain_history_as_before():
    whole = model_of("every part")
    encoder = (network := copy.deepcopy(whole.network)).encoder
    for table in (encoder.by_gap, encoder.by_wait):
        table[0] = 0  # As training leaves them.
    simpler = network.reshaped(replace(network.shape, typed=False, longest_wait=0.0))
    before, after = (scores(whole.changed(each), whole.place(SHOP), HISTORIES) for each in (network, simpler))
    np.testing.assert_allclose(after, before, atol=1e-4)


def test_a_goal_changes_the_scores_unless_the_model_does_not_know_it():
    model = model_of("every part")
    asked = [replace(context_of(VISITS), goal=goal) for goal in (None, "wish", "cart")]
    plain, unknown, known = scores(model, model.place(SHOP), asked)
    np.testing.assert_allclose(unknown, plain, atol=1e-5)
    assert np.abs(known - plain).max() > 0.01


def test_the_repeat_term_counts_what_lies_beyond_the_window():
    model, recent = model_of("every part"), list(range(20, 20 + WINDOW))
    bought, never = scores(model, model.place(SHOP), [[99] * 5 + recent, [98] * 5 + recent])
    assert bought[99] > never[99] + 0.01 and never[98] > bought[98] + 0.01


@decoders
def test_a_new_item_that_is_like_no_other_has_the_prior(decoder):
    model = model_of("every part").changed(copy.deepcopy(model_of("every part").network))
    model.network.code_output.bias[model.known.free_sid[0]] = -100  # As training leaves a code with no items.
    blank = pa.concat_tables([SHOP[:KNOWN], pa.table({"id": ["blank"]})], promote_options="default")
    (found,) = scores(model, model.place(blank), [[]], decoder)
    assert found[KNOWN] == pytest.approx(np.log(0.01 / (WITH_SPARES + 3 * 0.01)), abs=1e-4)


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


@pytest.mark.parametrize("layout", ["two member levels", "every part"])
def test_half_precision_stays_close(layout):
    model = model_of(layout)
    placement = model.place(SHOP)
    half, full = (
        scores(each, placement, [*HISTORIES, VISITS]) for each in (model.on("cpu", half=True), model)
    )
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
