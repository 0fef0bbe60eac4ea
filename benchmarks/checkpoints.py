"""Imported checkpoints against `transformers.generate` with a Python trie, and their heads against torch.

Both sides have the same float32 weights, one core and histories of 10 items. The first full run trains the
two checkpoints, which takes about ten minutes, and keeps them in --cache. --quick leaves them untrained, and
so measures the dense head alone. A ratio without a beam in its name is the lower of the two beams'.
"""

import copy
import random
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import pyarrow as pa
import torch
import transformers
from torch import Tensor

from benchmarks import harness
from benchmarks.checkpoint_recipes import Recipe, causal_recipe, checkpoint_for, t5_recipe
from espalier.catalog.files import read_sids
from espalier.catalog.table import ItemTable
from espalier.engine.index import build_index
from espalier.engine.recommend import recommend
from espalier.engine.requests import Page, Request
from espalier.engine.snapshot import Snapshot
from espalier.models.heads.dense import Head
from espalier.models.heads.trials import TOP, Trial, try_heads
from espalier.models.hf import library
from espalier.models.hf.importing import HeadOptions, import_checkpoint
from espalier.models.hf.model import CheckpointModel, Scoring
from espalier.models.hf.prompts import PromptFormat

BEAMS = (20, 50)
HISTORY = 10
HEAD_ROWS = (1, 20, 128)
ROUNDING = 2e-3

Figures = dict[str, float]


class Generate:
    """The usual way: the library's beam search, told by a dictionary which tokens may come next."""

    def __init__(self, recipe: Recipe, folder: Path, histories: list[list[str]]) -> None:
        self.network = library.load_network(folder, "cpu", "float32", plain=True)
        tokenizer, spellings = library.load_tokenizer(folder), recipe.spellings()
        self._eos = tokenizer.eos_token_id
        texts = ["".join(sid) + recipe.ending.format(eos=tokenizer.eos_token) for sid in spellings.values()]
        answers = map(tuple, tokenizer(texts, add_special_tokens=False).input_ids)
        self.answers = dict(zip(spellings, answers, strict=True))
        following = defaultdict(set)
        for answer in self.answers.values():
            for i, token in enumerate(answer):
                following[answer[:i]].add(token)
        self._trie = {prefix: sorted(tokens) for prefix, tokens in following.items()}
        self._depth = max(map(len, self.answers.values()))
        # Tokenizing is left out of its time.
        self.prompts = {
            tuple(history): tokenizer(recipe.prompt(spellings, history), return_tensors="pt").input_ids
            for history in histories
        }

    @torch.inference_mode()
    def __call__(self, history: list[str], beam: int) -> dict[tuple[int, ...], float]:
        """Each answer's tokens and its score, best first."""
        prompt = self.prompts[tuple(history)]
        start = 1 if self.network.config.is_encoder_decoder else prompt.shape[1]
        settings = transformers.GenerationConfig(
            num_beams=beam,
            num_return_sequences=beam,
            max_new_tokens=self._depth,
            length_penalty=0.0,
            eos_token_id=self._eos,
            pad_token_id=self._eos,
            decoder_start_token_id=0,
            use_cache=True,
            output_scores=True,
            return_dict_in_generate=True,
        )
        output = self.network.generate(
            prompt,
            settings,
            attention_mask=torch.ones_like(prompt),
            prefix_allowed_tokens_fn=lambda _, ids: self._trie.get(tuple(ids[start:].tolist()), [self._eos]),
        )
        answers = map(tuple, output.sequences[:, start:].tolist())
        return dict(zip(answers, output.sequences_scores.tolist(), strict=True))


def snapshot_with(model: CheckpointModel, head: Head, ids: list[str]) -> Snapshot:
    model = copy.copy(model)
    model.head = head
    items = ItemTable.from_arrow(pa.table({"id": ids, "available": [True] * len(ids)}))
    return Snapshot(model, build_index(model, items))


def ask(snapshot: Snapshot, history: list[str], beam: int | None) -> Page:
    """A whole request to the engine, from item IDs to item IDs."""
    request = Request(history, k=beam or TOP, beam=beam, exclude_history=False)
    (page,) = recommend(snapshot, [request]).pages
    if isinstance(page, Exception):
        raise page
    return page


def agreement(page: Page, expected: dict[tuple[int, ...], float], generate: Generate) -> float:
    """The share of the page that `generate` found too. Their scores must agree within the tolerance."""
    answers = [generate.answers[item.id] for item in page.items]
    gaps = [item.score - expected[a] for item, a in zip(page.items, answers, strict=True) if a in expected]
    share = len(gaps) / len(answers)
    # A near-tie at the edge of the beam may fall either way.
    if share < 0.9 or min(gaps) < -ROUNDING or max(gaps) > page.score_tolerance + ROUNDING:
        raise SystemExit(f"the answers differ: {share:.0%} are shared, with score differences {gaps}")
    return share


def time_requests(generate: Generate, snapshots: dict[str, Snapshot], beam: int) -> Figures:
    """Each round is another history. The timed answers are the ones that are compared."""
    histories = list(map(list, generate.prompts))
    contenders = {"generate": generate} | {name: partial(ask, one) for name, one in snapshots.items()}
    answers = defaultdict(list)

    def turn(name: str) -> Callable[[], None]:
        upcoming = cycle(histories)
        return lambda: answers[name].append(contenders[name](next(upcoming), beam))

    times = harness.median_ms({name: turn(name) for name in contenders}, len(histories))
    figures = {f"beam{beam}_{name}_ms": taken for name, taken in times.items()}
    for name in snapshots:
        pairs = zip(answers[name], answers["generate"], strict=True)
        figures[f"beam{beam}_{name}_least_agreement"] = min(agreement(*pair, generate) for pair in pairs)
        figures[f"beam{beam}_{name}_largest_tolerance"] = max(page.score_tolerance for page in answers[name])
    return figures


def beam_states(snapshot: Snapshot, histories: list[list[str]]) -> Tensor:
    """The states that real requests send to the head, in random order."""
    seen: list[Tensor] = []

    class Recorder(Head):
        def log_partition(self, states: Tensor):
            seen.append(states.clone())
            return super().log_partition(states)

    recording = copy.copy(snapshot)
    recording.model = copy.copy(snapshot.model)
    recording.model.head = Recorder(snapshot.model.head.layer)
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
        exact, partition = tasks["fp32"](some), head.log_partition(some)
        if not ((partition.low - ROUNDING <= exact) & (exact <= partition.high + ROUNDING)).all():
            raise SystemExit(f"the {head.name} head's interval misses log Z")
        if (head.top_k(some, TOP).logits - tasks["fp32_top"](some).values).abs().max() > ROUNDING:
            raise SystemExit(f"the {head.name} head's top {TOP} is not the dense head's")

    def turn(task: Callable[[Tensor], object]) -> Callable[[], object]:
        upcoming = cycle(batches)
        return lambda: task(next(upcoming))

    times = harness.median_ms({name: turn(task) for name, task in tasks.items()}, 15 if rows < 100 else 7)
    return {f"rows{rows}_{name}_ms": taken for name, taken in times.items()}


def describe(trial: Trial) -> Figures:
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
        heads["certified"] = min(imported.trials[1:], key=lambda trial: trial.milliseconds).head
    snapshots = {kind: snapshot_with(model, head, list(sids.ids)) for kind, head in heads.items()}

    histories = random.Random(1).sample([seen for seen, _ in recipe.examples if len(seen) == HISTORY], 30)
    generate = Generate(recipe, folder, histories[:rounds])
    for contender in (generate, *(partial(ask, snapshot) for snapshot in snapshots.values())):
        contender(histories[0], 2)  # Compiles kernels, and touches the weights.
    requests: Figures = {
        "vocabulary": len(model.head.layer),
        "prompt_tokens": generate.prompts[tuple(histories[0])].shape[1],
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
    for trial in try_heads([trial.head for trial in imported.trials], states[:256]):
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
