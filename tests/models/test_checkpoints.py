"""Imported checkpoints, through the engine, against brute force by the library's own forward pass."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from espalier.engine.explain import explain
from espalier.engine.recommend import recommend
from espalier.models.base import Context
from espalier.models.folder import load_model
from espalier.models.hf import decoder, library, networks, t5_kernel
from espalier.models.hf.stack import Stack
from tests.support.checkpoints import KINDS
from tests.support.engine import ask
from tests.support.imported import HISTORIES, ROUNDING, WINDOW, assert_best, importer, pages, serve


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return importer(tmp_path_factory)


@pytest.mark.parametrize("name", [*KINDS, "t5 in torch", "t5-gated in torch"])
def test_every_score_is_the_librarys(made, name, monkeypatch):
    name, in_torch, _ = name.partition(" in torch")
    checkpoint, folder = made(name)
    if in_torch:
        monkeypatch.setattr(networks, "MOST_SMALL", 0)
        monkeypatch.delattr(t5_kernel, "run")
    elif name.startswith("t5"):
        monkeypatch.delattr(Stack, "__call__")
    snapshot = serve(load_model(folder), checkpoint.sids)
    for history, page, short in zip(HISTORIES, pages(snapshot, k=40), pages(snapshot, k=3), strict=True):
        expected = checkpoint.brute_force(history[-WINDOW:])
        assert page.score_tolerance == 0
        assert_best(page, expected, 40)
        assert_best(short, expected, 3)


@pytest.mark.parametrize("name", ["t5-gated", "qwen2"])
def test_an_answer_does_not_depend_on_its_batch_or_its_chunks(made, name, monkeypatch):
    checkpoint, folder = made(name)
    snapshot = serve(load_model(folder), checkpoint.sids)
    alone = [pages(snapshot, [history], k=5, beam=5)[0] for history in HISTORIES]
    monkeypatch.setattr(decoder, "_TOKENS_AT_ONCE", 7)
    for one, batched in zip(alone, pages(snapshot, k=5, beam=5), strict=True):
        assert [item.id for item in one.items] == [item.id for item in batched.items]
        assert [item.score for item in one.items] == pytest.approx(
            [item.score for item in batched.items], abs=ROUNDING
        )


@pytest.mark.parametrize(("name", "head"), [("t5", "int8"), ("qwen2", "int8"), ("qwen2", "cluster")])
def test_a_bounded_head_keeps_to_its_tolerance_and_exact_has_none(made, name, head):
    checkpoint, folder = made(name, head, epsilon=0.5)
    model = load_model(folder)
    assert model.head.name == head
    snapshot = serve(model, checkpoint.sids)
    requests = [ask(HISTORIES[0], k=10, exclude_history=False, exact=exact) for exact in (False, True)]
    answers = recommend(snapshot, requests)
    loose, exact = answers.pages
    states, opened = answers.counts["head_states"], answers.counts["head_rows_opened"]
    expected = checkpoint.brute_force(HISTORIES[0])
    assert_best(loose, expected, 10)
    assert_best(exact, expected, 10)
    assert exact.score_tolerance == 0
    assert loose.score_tolerance <= 0.5 * len(model.vocab_sizes)
    if head == "int8":
        assert loose.items[0].score > expected[loose.items[0].id] + ROUNDING
        assert 0 < opened < states * len(model.head.layer)


def test_the_prompt_is_read_once_and_each_prefix_once(made, monkeypatch):
    checkpoint, folder = made("llama")
    fed, run = [], Stack.__call__

    def counted(stack, tokens, *rest, **named):
        fed.append(len(tokens))
        return run(stack, tokens, *rest, **named)

    monkeypatch.setattr(Stack, "__call__", counted)
    model = load_model(folder)
    placement = model.place(pa.table({"id": list(checkpoint.sids)}))
    reader = model.encode(placement, [Context(np.array([0, 1]))])
    codes = torch.from_numpy(placement.sids).long()
    for _ in range(2):  # The second pass finds everything computed.
        list(reader.logits(torch.zeros(40, dtype=torch.int64), codes, range(5)))
    assert fed[:2] == [len("^Bought:"), 1 + 4 + 2 + 4 + len(". Next?\n")]
    assert fed[2:] == [
        len({tuple(sid[:length]) for sid in checkpoint.sids.values() for length in range(1, 5)})
    ]


def test_normalising_over_sid_tokens(made):
    checkpoint, folder = made("llama", normalize="sids")
    words = ["</s>", "<a_7>", *{token for sid in checkpoint.sids.values() for token in sid}]
    expected = checkpoint.brute_force(HISTORIES[0], among=checkpoint.tokenizer.convert_tokens_to_ids(words))
    assert_best(pages(serve(load_model(folder), checkpoint.sids), HISTORIES[:1], k=40)[0], expected, 40)


def test_a_new_item_needs_a_sid_that_the_checkpoint_can_spell(made):
    checkpoint, folder = made("qwen2")
    model = load_model(folder)
    new = {
        "new": [7, 0, 1],
        "no-token": [8, 0, 1],
        "gap": [3, 0, 1],
        "short": [7, 0],
        "long": [0] * 5,
        "none": [],
    }
    given = np.array([sid + [-1] * (6 - len(sid)) for sid in [[1, 1, 1]] * 40 + list(new.values())], np.int32)
    snapshot = serve(model, [*checkpoint.sids, *new], given)
    assert [snapshot.state(row, snapshot.default) for row in snapshot.catalog.rows(list(new))] == [
        "indexed"
    ] + ["unplaced"] * 5
    expected = checkpoint.brute_force(["new"], checkpoint.sids | {"new": ["<a_7>", "<b_0>", "<c_1>"]})
    assert_best(pages(snapshot, [["new"]], k=41)[0], expected, 41)

    explained = explain(snapshot, ask(["new"]), "new")
    assert explained.score == pytest.approx(expected["new"], abs=ROUNDING)
    again = model.place(pa.table({"id": ["copy"]}), given=np.array([[*explained.sid, -1]], np.int32))
    assert again.sids[0, :5].tolist() == explained.sid


@pytest.mark.parametrize("name", ["t5", "qwen2"])
def test_one_requests_nan_stays_out_of_the_others(made, name, monkeypatch):
    checkpoint, folder = made(name, "int8", epsilon=0.5)
    network = library.load_network(folder, "cpu", "float32")
    network.lm_head.weight = torch.nn.Parameter(network.lm_head.weight.clone(), requires_grad=False)
    network.get_input_embeddings().weight[checkpoint.tokenizer.convert_tokens_to_ids("<a_7>")] = torch.nan
    monkeypatch.setattr(library, "load_network", lambda *_: network)
    given = np.array([[7, 0, 1, 2]] * 41, np.int32)
    snapshot = serve(load_model(folder), [*checkpoint.sids, "poison"], given)
    broken, sound = pages(snapshot, [["poison"] * 4, ["item-1"]], k=5, exclude=["poison"])
    assert [item.source for item in broken.items] == ["fallback"] * 5
    assert (broken.certified, broken.score_tolerance) == (False, 0)
    assert_best(sound, checkpoint.brute_force(["item-1"]), 5)


@pytest.mark.parametrize("name", ["t5", "qwen2"])
def test_half_precision_is_close_and_drops_bounds_made_for_other_rows(made, name):
    checkpoint, folder = made(name, "int8", epsilon=0.5)
    model = load_model(folder, half=True)
    assert model.head.name == "dense"
    expected = checkpoint.brute_force(HISTORIES[0])
    page = pages(serve(model, checkpoint.sids), HISTORIES[:1], k=40)[0]
    assert {item.id: item.score for item in page.items} == pytest.approx(expected, rel=0.02)


def test_the_sid_map_names_the_sids_alone(made):
    assert load_model(made("t5")[1]).sid_map == load_model(made("llama")[1]).sid_map
    assert load_model(made("t5")[1]).sid_map != load_model(made("qwen2")[1]).sid_map


@pytest.mark.parametrize(
    ("number", "best"),
    [
        (1, {"item-8": -29.908, "item-36": -30.013, "item-24": -30.204, "item-18": -30.262}),
        (3, {"item-36": -29.227, "item-14": -29.275, "item-8": -29.581, "item-18": -29.635}),
    ],
)
def test_a_stored_import_gives_the_page_that_it_gave(number, best):
    model = load_model(Path(__file__).parents[1] / f"fixtures/imported-format-{number}")
    (page,) = pages(serve(model, model.ids.to_pylist()), [["item-3", "item-39"]], k=4)
    assert model.head.name == "int8"
    assert {item.id: item.score for item in page.items} == pytest.approx(best, abs=0.02)
