"""Imported checkpoints against `transformers.generate` with a Python trie, and their heads against torch.

Both sides have the same float32 weights, one core and histories of 10 items. The first full run trains the
two checkpoints, which takes about ten minutes, and keeps them in --cache. --quick leaves them untrained, and
so measures the dense head alone. A ratio without a beam in its name is the lower of the two beams'.
"""

import random
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.checkpoint_baseline import (
    Generate,
    History,
    ask,
    check_head,
    snapshot_with,
    time_requests,
    warm_up,
)
from benchmarks.checkpoint_recipes import Recipe, causal_recipe, checkpoint_for, t5_recipe
from espalier.engine.snapshot import Snapshot
from espalier.files import read_sids
from espalier.models.heads.dense import Head
from espalier.models.heads.fitting import fit_clusters
from espalier.models.heads.trials import TOP, HeadTiming, try_heads
from espalier.models.hf import library
from espalier.models.hf.importing import HeadOptions, import_checkpoint
from espalier.models.hf.model import Scoring
from espalier.models.hf.prompts import PromptFormat

BEAMS = (20, 50)
HISTORY = 10
HEAD_ROWS = (1, 20, 128)

Figures = dict[str, float]


def baseline(recipe: Recipe, folder: Path, histories: list[History]) -> Generate:
    """Its tokens come from the text, and owe nothing to the import."""
    tokenizer, spellings = library.load_tokenizer(folder), recipe.spellings()
    texts = ["".join(sid) + recipe.ending.format(eos=tokenizer.eos_token) for sid in spellings.values()]
    answers = map(tuple, tokenizer(texts, add_special_tokens=False).input_ids)
    return Generate(
        library.load_network(folder, "cpu", "float32"),
        dict(zip(spellings, answers, strict=True)),
        {history: tokenizer.encode(recipe.prompt(spellings, history)) for history in histories},
    )


def beam_states(snapshot: Snapshot, histories: list[History]) -> Tensor:
    """The states that real requests send to the head, in random order."""
    seen: list[Tensor] = []

    class Recorder(Head):
        def log_partition(self, states: Tensor):
            seen.append(states.clone())
            return super().log_partition(states)

    model = snapshot.default.model
    recording = snapshot_with(model, Recorder(model.head.layer), model.ids.to_pylist())
    for history in histories:
        ask(recording, history, BEAMS[0])
    states = torch.cat(seen)
    return states[torch.randperm(len(states), generator=torch.Generator().manual_seed(0))]


def time_head(head: Head, states: Tensor, rows: int) -> Figures:
    """log Z, which is what decoding asks of a head, and the exact top TOP."""
    weight, halved = head.layer.weight, head.layer.weight.bfloat16()
    tasks = {
        "fp32": lambda some: (some @ weight.T).logsumexp(1),
        "bf16": lambda some: (some.bfloat16() @ halved.T).float().logsumexp(1),
        "certified": head.log_partition,
        "fp32_top": lambda some: (some @ weight.T).topk(TOP),
        "certified_top": lambda some: head.top_k(some, TOP),
    }
    batches = states[: len(states) // rows * rows].split(rows)[:15]
    for some in batches:
        check_head(head, some)

    def turn(task: Callable[[Tensor], object]) -> Callable[[], object]:
        upcoming = cycle(batches)
        return lambda: task(next(upcoming))

    times = harness.median_ms({name: turn(task) for name, task in tasks.items()}, 15 if rows < 100 else 7)
    return {f"rows{rows}_{name}_ms": taken for name, taken in times.items()}


def describe(trial: HeadTiming) -> Figures:
    figures = {
        "ms_for_32_states": trial.milliseconds,
        "rows_opened": trial.opened,
        f"rows_opened_for_top{TOP}": trial.opened_for_top,
        "fallback_rate": trial.fallback_rate,
        "median_log_z_width": trial.width,
        "median_bound_slack": trial.slack,
        "median_radius": trial.radii and trial.radii[0],
    }
    return {f"{trial.head.name}_{name}": value for name, value in figures.items() if value is not None}


@torch.inference_mode()
def measure(recipe: Recipe, folder: Path, rounds: int, quick: bool) -> tuple[dict[str, Figures], Figures]:
    name, sids = recipe.name, read_sids(recipe.sids)
    form = PromptFormat(recipe.template, recipe.separator, HISTORY, ending=recipe.ending)
    options = HeadOptions("dense" if quick else "auto")
    imported = import_checkpoint(
        str(folder), sids.ids, sids.codes, sids.spellings, form, Scoring(), options, progress=harness.progress
    )
    model = imported.model
    heads = {"dense": Head(model.head.layer)}
    if not quick:
        heads["certified"] = imported.trials[1].head
    snapshots = {kind: snapshot_with(model, head, sids.ids) for kind, head in heads.items()}

    histories = random.Random(1).sample(
        [tuple(seen) for seen, _ in recipe.examples if len(seen) == HISTORY], 30
    )
    generate = baseline(recipe, folder, histories[:rounds])
    warm_up(generate, snapshots)
    requests: Figures = {
        "vocabulary": len(model.head.layer),
        "prompt_tokens": len(generate.prompts[histories[0]]),
        "fixed_prefix_tokens": 0 if name == "t5" else len(model.layout.fixed_prefix),
    }
    ratios = {}
    for beam in BEAMS:
        harness.progress(f"{name}: beam {beam}")
        requests |= time_requests(generate, snapshots, beam)
    for kind in snapshots:
        label = f"{name}_vs_generate" if kind == "dense" else f"{name}_certified_vs_generate"
        gains = {b: requests[f"beam{b}_generate_ms"] / requests[f"beam{b}_{kind}_ms"] for b in BEAMS}
        ratios |= {label: min(gains.values())} | {f"{label}_beam{b}": gain for b, gain in gains.items()}
    if quick:
        return {name: requests}, ratios

    harness.progress(f"{name}: the heads alone")
    states = beam_states(snapshots["dense"], histories[-8:])
    alone: Figures = {}
    for rows in HEAD_ROWS:
        alone |= time_head(heads["certified"], states, rows)
        for rival in ("fp32", "bf16"):
            gain = alone[f"rows{rows}_{rival}_ms"] / alone[f"rows{rows}_certified_ms"]
            ratios[f"{name}_head_vs_{rival}_rows{rows}"] = gain
    bounds: Figures = {}
    layer, always = model.head.layer, torch.tensor(model.layout.scored_tokens)
    cluster = fit_clusters(layer, always, model.scoring.epsilon, len(layer) * 3 // 200 + 1)
    for trial in try_heads([*heads.values(), cluster], states[:256]):
        bounds |= describe(trial)
    title = f"{name}: the {heads['certified'].name} head alone"
    return {name: requests, title: alone, f"{name}: bounds on real beams": bounds}, ratios


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--cache", type=Path, default=Path.home() / ".cache/espalier/checkpoints")
    flags.add_argument("--only", choices=["t5", "causal"], help="measure one of the checkpoints")
    options = flags.parse_args()
    harness.use_one_core()
    library.silence()
    sections, ratios = {}, {}
    for name, make, rounds in (("t5", t5_recipe, (5, 21)), ("causal", causal_recipe, (1, 5))):
        if options.only in (None, name):
            recipe = make(options.data)
            folder = checkpoint_for(recipe, options.cache, trained=not options.quick)
            figures, gains = measure(recipe, folder, rounds[not options.quick], options.quick)
            sections, ratios = sections | figures, ratios | gains
    harness.report(sections, ratios, options.json)


if __name__ == "__main__":
    main()
