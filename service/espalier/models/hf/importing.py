"""Importing a checkpoint: lay out its prompts, choose its head, and check scores against the library's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from espalier.arrays import Floats, Ints
from espalier.errors import InvalidInput
from espalier.models.base import Context, Placement
from espalier.models.heads.dense import Head
from espalier.models.heads.fitting import fit_clusters, fit_int8
from espalier.models.heads.trials import HeadTiming, try_heads
from espalier.models.hf import library
from espalier.models.hf.layout import Layout
from espalier.models.hf.model import CheckpointModel, Scoring
from espalier.models.hf.prompts import Prompter, PromptFormat

_ANSWERS_PER_HISTORY = 16
_TRIAL_STATES = 160
_AS_READ = {"clean_up_tokenization_spaces": False}  # Or a space before a comma would be hidden.


@dataclass(frozen=True)
class HeadOptions:
    name: str = "auto"  # The faster of dense and int8. Or one by name: dense, cluster, int8.
    clusters: int | None = None  # By default 1.5% of the vocabulary.
    spherical: bool = False
    calibration_states: int = 5000
    threads: int = 1  # As many as the server will have.


@dataclass(frozen=True)
class Comparison:
    """Our scores less those of the library's forward pass."""

    scores: int
    dense_gap: float  # The largest difference with the dense head,
    head_gap: float  # and with the chosen head,
    tolerance: float  # which declared at most this much.


@dataclass(frozen=True)
class Imported:
    model: CheckpointModel
    trials: list[HeadTiming]
    comparison: Comparison
    prompt: str  # A sample, decoded from the tokens that the network will read.
    answer: str
    warnings: list[str]  # Signs that the prompt is not the one of training.


def import_checkpoint(
    checkpoint: str,
    ids: Sequence[str],
    codes: Ints,
    spellings: Sequence[Mapping[int, str]],
    form: PromptFormat,
    scoring: Scoring,
    heads: HeadOptions,
    *,
    tokenizer: str | None = None,
    chat_template: str | None = None,
    device: str = "cpu",
    progress: Callable[[str], object] = lambda _: None,
) -> Imported:
    """Item `ids[i]` has the SID `codes[i]`, padded with -1. `spellings` gives each level's tokens by code."""
    if scoring.normalize == "sids" and heads.name not in ("auto", "dense"):
        raise InvalidInput(f"--normalize sids leaves the {heads.name} head no rows to bound")
    folder = library.find_checkpoint(checkpoint)
    config = library.load_config(folder)
    words = library.load_tokenizer(library.find_checkpoint(tokenizer) if tokenizer else folder)
    words.chat_template = chat_template or words.chat_template
    prompter = Prompter(form, words, codes, spellings, _decoder_start(config))
    layout = prompter.layout()
    _check_fits(layout, form, config, words)

    progress("Scoring samples with the library's own forward pass")
    histories, items = _samples(len(codes), form.history_length)
    kept = layout.scored_tokens if scoring.normalize == "sids" else None
    network = library.load_network(folder, device, scoring.precision)
    expected = np.array(
        [[_plain_score(network, prompter, seen, item, kept) for item in items] for seen in histories]
    )

    model = CheckpointModel(folder, network, form, layout, scoring, pa.array(ids, pa.string()), codes)
    placement = model.place(pa.table({"id": pa.array(ids, pa.string())}))
    dense_gap, _ = _compare(model, placement, histories, items, expected)
    trials = []
    if heads.name != "dense" and len(layout.scored_tokens) < len(model.head.layer):
        trials = _calibrate(model, placement, heads, progress)
        wanted = [trial for trial in trials if heads.name in ("auto", trial.head.name)]
        model.head = min(wanted, key=lambda trial: trial.milliseconds).head
        model.head_device = torch.device(device).type if heads.name == "auto" else None
    head_gap, tolerance = _compare(model, placement, histories, items, expected)
    prompt = words.decode(layout.prompt(model.sids[: min(2, model.window)]), **_AS_READ)
    answer = words.decode(layout.answer(model.sids[-1]), **_AS_READ)
    comparison = Comparison(expected.size, dense_gap, head_gap, tolerance)
    return Imported(model, trials, comparison, prompt, answer, prompter.warnings())


def _decoder_start(config: Any) -> int | None:
    if not config.is_encoder_decoder:
        return None
    start = getattr(config, "decoder_start_token_id", None)
    return int((config.pad_token_id or 0) if start is None else start)  # T5 starts with its padding token.


def _check_fits(layout: Layout, form: PromptFormat, config: Any, words: library.Tokenizer) -> None:
    text = layout.opening + layout.between + layout.closing + layout.empty + layout.start
    if (token := max(text + layout.scored_tokens)) >= config.vocab_size:
        raise InvalidInput(
            f"the token {words.convert_ids_to_tokens(token)!r} has the ID {token}, but the checkpoint has "
            f"only {config.vocab_size} embeddings; the tokenizer is not the one that it was trained with"
        )
    history = form.history_length * (len(layout.code_tokens) + len(layout.between)) - len(layout.between)
    length = len(layout.opening) + history + len(layout.closing) + len(layout.tokens) - 1
    if (limit := library.longest_sequence(config)) and length > limit:
        raise InvalidInput(
            f"a history of {form.history_length} items makes {length} tokens, and the checkpoint reads "
            f"at most {limit}; lower --history-length"
        )


def _samples(items: int, window: int) -> tuple[list[Ints], Ints]:
    """Histories of different lengths, and items to score after each."""
    generator = np.random.default_rng(0)
    histories: list[Ints] = [generator.integers(items, size=size) for size in (window, 1, (window + 1) // 2)]
    return histories, generator.integers(items, size=4)


@torch.inference_mode()
def _plain_score(
    network: library.Transformer, prompter: Prompter, history: Ints, item: int, kept: list[int] | None
) -> float:
    """From the text onwards, so that a fault in the layout shows too."""
    answer = prompter.answer(item)
    log_probs = library.plain_log_probs(network, prompter.prompt(history), prompter.start, answer)
    if kept is not None:
        log_probs -= log_probs[:, kept].logsumexp(1, keepdim=True)
    return float(log_probs[range(len(answer)), answer].sum())


def _compare(
    model: CheckpointModel, placement: Placement, histories: list[Ints], items: Ints, expected: Floats
) -> tuple[float, float]:
    """The largest difference from `expected` [histories, items], and the largest declared tolerance."""
    if not np.isfinite(expected).all():
        raise InvalidInput("the checkpoint's own forward pass gives scores that are not finite")
    decoder = model.encode(placement, list(map(Context, histories)))
    device, sids = model.head.layer.weight.device, placement.sids[items]
    owners = torch.arange(len(histories), device=device).repeat_interleave(len(items))
    codes = torch.from_numpy(sids).to(device, torch.int64).repeat(len(histories), 1)
    scores = torch.zeros(len(owners), device=device)
    for code, logits in zip(codes.T, decoder.logits(owners, codes, range(sids.shape[1])), strict=True):
        scores += logits.gather(1, code.clamp(min=0)[:, None])[:, 0].where(code >= 0, 0)
    gaps = scores.cpu().numpy().reshape(expected.shape) - expected
    tolerance = max(decoder.tolerance(owner, sids) for owner in range(len(histories)))
    rounding, worst = library.ROUNDING[library.PRECISIONS[model.scoring.precision]], float(np.abs(gaps).max())
    if not (gaps.min() >= -rounding and gaps.max() <= tolerance + rounding):
        raise InvalidInput(
            f"with the {model.head.name} head, scores differ from the library's by up to {worst:.3g}; "
            "this checkpoint uses a feature that is not supported"
        )
    return worst, tolerance


@torch.inference_mode()
def _calibrate(
    model: CheckpointModel, placement: Placement, options: HeadOptions, progress: Callable[[str], object]
) -> list[HeadTiming]:
    layer, epsilon = model.head.layer, model.scoring.epsilon
    always = torch.tensor(model.layout.scored_tokens, device=layer.weight.device)
    heads: list[Head] = [model.head]
    if options.name == "cluster":
        clusters = options.clusters or len(layer) * 3 // 200 + 1
        progress(f"Clustering {len(layer):,} output rows")
        heads.append(fit_clusters(layer, always, epsilon, clusters, spherical=options.spherical))
    else:
        progress(f"Calibrating the int8 head on {options.calibration_states:,} states")
        heads.append(
            fit_int8(layer, always, epsilon, sample_states(model, placement, options.calibration_states, 1))
        )
    progress("Timing the heads")
    states, threads = sample_states(model, placement, _TRIAL_STATES, 2), torch.get_num_threads()
    try:
        torch.set_num_threads(options.threads)
        return try_heads(heads, states)
    finally:
        torch.set_num_threads(threads)


def sample_states(model: CheckpointModel, placement: Placement, count: int, seed: int) -> Tensor:
    """States as the head meets them, in random order: after made-up histories, along real SIDs."""
    generator = np.random.default_rng(seed)
    in_order = np.lexsort(placement.sids.T[::-1])
    found: list[Tensor] = []
    while sum(map(len, found)) < count:
        # Some users keep to one corner of the catalog, and so do their beams. Others roam.
        reach = int(len(in_order) ** generator.uniform(0.5, 1)) + 1
        length = generator.integers(1, model.window + 1)
        near = generator.integers(len(in_order)) + generator.integers(
            reach, size=length + _ANSWERS_PER_HISTORY
        )
        history, answers = np.split(in_order[near % len(in_order)], [length])
        decoder = model.forest(placement, [Context(history)])
        found.append(decoder.states(np.zeros_like(answers), placement.sids[answers]))
    states = torch.cat(found)
    return states[generator.permutation(len(states))[:count].tolist()]
