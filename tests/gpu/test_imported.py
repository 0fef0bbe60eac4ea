"""Imported checkpoints on the GPU's path. With no GPU, Triton's interpreter runs the fused kernel."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from espalier.index.trie import END
from espalier.models.base import Context
from espalier.models.folder import load_model
from espalier.models.heads import dense
from espalier.models.hf import networks, static
from espalier.search.gpu import graphs, loading, step
from espalier.search.gpu.graphs import Bucket, read_and_search
from espalier.search.tensor import TensorKernel
from tests.gpu.shops import DEVICE
from tests.gpu.test_engine import passes_of
from tests.gpu.test_static import Launches, OnlyOn
from tests.support.imported import HISTORIES, ROUNDING, WINDOW, assert_best, importer, pages, serve


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return importer(tmp_path_factory)


@pytest.fixture(autouse=True)
def as_for_a_real_checkpoint(monkeypatch):
    monkeypatch.setattr(static, "_SHORTEST", 4)  # These short prompts get several lengths too.
    monkeypatch.setattr(networks, "MOST_SMALL", 0)  # A GPU runs a T5 in torch.
    monkeypatch.setattr(loading, "check_step", lambda *_: None)  # It does not involve the model.


def assert_best_pages(snapshot, checkpoint, histories, k, **options):
    for history, page in zip(histories, pages(snapshot, histories, k=k, **options), strict=True):
        assert_best(page, checkpoint.brute_force(history[-WINDOW:]), k)


@pytest.mark.parametrize(
    ("name", "branching"), [("t5", 1), ("t5-gated", 2), ("qwen2", 2), ("qwen3", 1), ("gpt2", 4)]
)
def test_a_graphs_decoder_gives_the_librarys_scores(made, name, branching, monkeypatch):
    """Each request's rows hold every item, in a new order at each call, as beams change places."""
    monkeypatch.setattr(static, "_LOGITS_AT_ONCE", 100_000)
    checkpoint, folder = made(name)
    model, generator = load_model(folder, DEVICE), np.random.default_rng(0)
    placement = model.place(pa.table({"id": list(checkpoint.sids)}))
    contexts = [Context(np.array([int(id[5:]) for id in history], np.int64)) for history in HISTORIES]
    deferred = model.encode(placement, contexts)
    decoder = deferred.encoder(torch.tensor(deferred.inputs, device=DEVICE))

    (items, depth), owners = placement.sids.shape, np.arange(len(HISTORIES)).repeat(len(placement.sids))
    scores = np.zeros((len(HISTORIES), items))
    for levels in [range(level, level + 1) for level in range(branching)] + [range(branching, depth)]:
        rows = np.concatenate([generator.permutation(items) for _ in HISTORIES])
        codes = placement.sids[rows].astype(np.int64)
        answers = decoder.logits(*(torch.tensor(array, device=DEVICE) for array in (owners, codes)), levels)
        for code, logits in zip(codes.T[levels], answers, strict=True):
            scores[owners, rows] += np.where(code == END, 0, logits.cpu().numpy()[np.arange(len(rows)), code])
    for history, own in zip(HISTORIES, scores, strict=True):
        assert own == pytest.approx(list(checkpoint.brute_force(history[-WINDOW:]).values()), abs=ROUNDING)


@pytest.mark.parametrize(
    ("name", "half"), [("t5", False), ("t5-gated", True), ("qwen2", False), ("qwen3", True), ("gpt2", False)]
)
def test_all_that_a_graph_holds_runs_on_tensors_without_data(made, name, half, monkeypatch):
    checkpoint, folder = made(name)
    index, mode = serve(load_model(folder), checkpoint.sids).default.index, OnlyOn("meta")
    monkeypatch.setattr(dense, "Groups", lambda *_: None)  # It reads tensors back as a model loads.
    encoder = load_model(folder, "meta", half=half).encode(index.placement, [Context(np.arange(3))]).encoder
    launches, bucket = Launches(mode), Bucket(4, 32)
    for kernel in ("_expand", "_select", "_follow"):
        monkeypatch.setattr(step, kernel, launches)
    staged = torch.empty(1 << 20, dtype=torch.int64, device="meta")
    with mode:
        answer = read_and_search(index.trie, encoder, staged, bucket, encoder.lengths[-1])
    assert launches.count == index.trie.depth + len(index.trie.levels)
    assert len(step.split_answer(answer, *bucket)[2]) == bucket.queries * bucket.width


@pytest.mark.parametrize("name", ["t5-gated", "qwen2"])
def test_pages_come_from_the_graphs_of_their_prompts_length(made, name, monkeypatch):
    checkpoint, folder = made(name)
    snapshot = serve(load_model(folder, DEVICE), checkpoint.sids, device=DEVICE)
    lengths, run = [], graphs.GraphRunner.run
    monkeypatch.setattr(graphs.GraphRunner, "run", lambda *given: lengths.append(given[2]) or run(*given))
    for histories in (HISTORIES[:3], HISTORIES[3:]):  # Three leave a row of their bucket idle.
        replays, misses = passes_of(assert_best_pages, snapshot, checkpoint, histories, 8)
        assert (replays > 0, misses) == (True, 0)
    assert lengths[0] > lengths[-1]


def test_a_pass_too_large_for_a_graph_is_a_counted_miss(made, monkeypatch):
    monkeypatch.setattr(static, "_GRAPH_BYTES", 1 << 19)
    checkpoint, folder = made("qwen3")
    snapshot = serve(load_model(folder, DEVICE), checkpoint.sids, device=DEVICE)
    for histories, passes in ((HISTORIES[:1], (1, 0)), (HISTORIES[:3], (0, 1))):
        assert passes_of(assert_best_pages, snapshot, checkpoint, histories, 1) == passes


def test_a_bounded_head_has_no_graphs_and_both_kernels_serve_it(made):
    checkpoint, folder = made("qwen2", "int8", epsilon=0.5)
    snapshot = serve(load_model(folder, DEVICE), checkpoint.sids, device=DEVICE)
    assert (snapshot.default.model.head.name, snapshot.default.kernel.graphs) == ("int8", None)
    for kernel in (snapshot.default.kernel, TensorKernel(snapshot.default.index.trie, DEVICE)):
        snapshot.default.segment.kernel = kernel
        assert_best_pages(snapshot, checkpoint, HISTORIES[:2], 8)
