"""Imported models against `generate`, and the output heads. Weights are random, so nothing is downloaded."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import transformers

from benchmarks import harness
from benchmarks.checkpoint_baseline import Generate, check_head, snapshot_with, time_requests, warm_up
from benchmarks.gpu.plan import REHEARSAL, Plan
from espalier.engine.retriever import Runtime
from espalier.models.heads.cluster import ClusterHead
from espalier.models.heads.dense import Head, OutputLayer
from espalier.models.heads.fitting import fit_int8
from espalier.models.heads.trials import try_heads
from espalier.models.hf import library
from espalier.models.hf.layout import Layout
from espalier.models.hf.model import CheckpointModel, Scoring
from espalier.models.hf.prompts import PromptFormat
from espalier.search.gpu.device import device_named

Figures = dict[str, float]

ITEMS, LEVELS, CODES, HISTORY, EOS = 12_000, 4, 256, 10, 1
CONFIGS = {
    "t5": transformers.T5Config(
        vocab_size=33_000,
        d_model=128,
        d_ff=1024,
        d_kv=64,
        num_heads=6,
        num_layers=4,
        decoder_start_token_id=0,
    ),
    "causal": transformers.Qwen2Config(  # Qwen2-0.5B
        vocab_size=151_936,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ),
    "tiny": transformers.GPT2Config(vocab_size=1100, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3),
}


def race(plan: Plan, name: str, folder: Path) -> Figures:
    config, random = CONFIGS[name], np.random.default_rng(0)
    seq2seq = config.is_encoder_decoder
    torch.manual_seed(0)
    with torch.device(plan.device):
        family = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
        family.from_config(config).save_pretrained(folder)
    opening = [] if seq2seq else list(range(3, 70))
    code_tokens = np.arange(config.vocab_size)[-LEVELS * CODES :].reshape(LEVELS, CODES).tolist()
    layout = Layout(opening, [], [2], [*opening, 2], [0] * seq2seq, code_tokens, [EOS], [LEVELS])
    codes = np.unique(random.integers(0, CODES, (min(ITEMS, plan.shop), LEVELS), np.int32), axis=0)
    ids = list(map(str, range(len(codes))))

    network = library.load_network(folder, plan.device, "float32")
    model = CheckpointModel(folder, network, PromptFormat(), layout, Scoring(), pa.array(ids), codes)
    started = time.perf_counter()
    snapshots = {"dense": snapshot_with(model, model.head, ids, Runtime(plan.device))}
    figures = {"capture_and_check_seconds": time.perf_counter() - started}
    if plan is not REHEARSAL:
        snapshots["eager"] = snapshot_with(model, model.head, ids, Runtime(plan.device, eager=True))
    histories = random.integers(len(ids), size=(plan.histories, HISTORY))
    generate = Generate(
        library.load_network(folder, plan.device, "float32"),
        {id: tuple(layout.answer(sid)) for id, sid in zip(ids, model.sids, strict=True)},
        {tuple(map(str, rows)): layout.prompt(codes[rows]) for rows in histories},
    )
    warm_up(generate, snapshots)
    counts = device_named(plan.device).counts
    replays = counts["graph_replays"]
    for beam in plan.beams:
        figures |= time_requests(generate, snapshots, beam)
    if counts["graph_replays"] - replays != len(plan.beams) * len(generate.prompts):
        raise SystemExit("not every request was answered by one graph")
    return figures


def time_heads(plan: Plan) -> Figures:
    """A made-up layer on which both bounds can prune: its rows cluster, and its first rows have the mass."""
    (rows, width), epsilon = plan.head, Scoring().epsilon
    torch.manual_seed(0)
    with torch.device(plan.device):
        always, clusters = torch.arange(rows // 100), torch.arange(rows) // 64
        weight = torch.randn(rows // 64, width)[clusters] + 0.05 * torch.randn(rows, width)
        layer = OutputLayer(weight * 2 / width**0.5, torch.zeros(rows).index_fill_(0, always, 12))
        calibration, states = torch.randn(5000, width), torch.randn(160, width)
    groups = clusters.index_fill(0, always, -1).unique(return_inverse=True)[1] - 1
    heads = [Head(layer), ClusterHead(layer, epsilon, groups), fit_int8(layer, always, epsilon, calibration)]
    figures = {}
    for trial in try_heads(heads, states):
        check_head(trial.head, states)
        figures[f"{trial.head.name}_ms_for_32_states"] = trial.milliseconds
        figures[f"{trial.head.name}_rows_opened"] = trial.opened
    return figures


def measure(plan: Plan) -> tuple[dict[str, Figures], Figures]:
    library.silence()
    sections, ratios = {}, {}
    for name in plan.networks:
        harness.progress(f"checkpoints: {name}")
        with tempfile.TemporaryDirectory() as folder:
            times = sections[name] = race(plan, name, Path(folder))
        gains = (times[f"beam{beam}_generate_ms"] / times[f"beam{beam}_dense_ms"] for beam in plan.beams)
        ratios[f"{name}_vs_generate"] = min(gains)
    harness.progress("checkpoints: the heads")
    heads = sections["heads"] = time_heads(plan)
    for name in ("cluster", "int8"):
        ratios[f"{name}_head_vs_dense"] = heads["dense_ms_for_32_states"] / heads[f"{name}_ms_for_32_states"]
    return sections, ratios
