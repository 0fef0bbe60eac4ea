"""The step and the whole search on the device, with a table look-up as the model."""

import copy
import gc
from collections import Counter
from collections.abc import Callable
from functools import partial
from statistics import mean

import numpy as np
import torch
from torch import Tensor

from benchmarks import harness, shapes
from benchmarks.gpu.plan import Plan
from benchmarks.search_baselines import TableModel
from benchmarks.shapes import BATCH
from espalier.index.build import build_trie
from espalier.search.beam import Pass, decode
from espalier.search.constraints import pack
from espalier.search.gpu.check import check_step
from espalier.search.gpu.device import Launch, device_named
from espalier.search.gpu.kernel import FusedKernel
from espalier.search.gpu.staging import pack_levels, pack_queries
from espalier.search.gpu.step import FusedBeams, split_answer
from espalier.search.query import Query
from espalier.search.tensor import TensorBeams, TensorKernel

Figures = dict[str, float]


class Catalog:
    """Uniform random SIDs on the device, and one batch of queries, ready there for either kernel."""

    def __init__(self, plan: Plan, items: int) -> None:
        self.plan, self.device = plan, device_named(plan.device)
        self.sids = np.random.default_rng(0).integers(0, plan.vocab_size, (items, plan.depth), np.int32)
        self.trie, _ = build_trie(self.sids, plan.vocab_size)
        self.plain = TensorKernel(self.trie, plan.device)
        self.model = TableModel(plan.vocab_size)
        self.model.table = self.model.table.to(plan.device)

        queries = [Query(plan.beam, owner) for owner in range(BATCH)]
        reach = Pass(np.full(BATCH, plan.beam), np.full(BATCH, -np.inf, np.float32))
        asked = np.arange(BATCH), queries, pack(queries, items), reach
        self.batch = self.plain.batch(*asked)
        records = pack_queries(*asked, lambda _: 0, np.empty((BATCH, 0), np.int64))
        words = np.concatenate([pack_levels(self.plain.levels, self.plain.tails), *records])
        self.staged = torch.from_numpy(words).to(plan.device)

    def check(self) -> None:
        """A worker's start-up check: masks, exclusions, candidates and boosts, against the torch kernel."""
        check_step(FusedKernel(self.plain, self.device, None, Counter()), self.plain, normalized=False)

    def roots(self) -> FusedBeams:
        return FusedBeams(self.trie, self.staged, self.batch.owners, self.plan.beam, normalized=False)

    def median_ms(self, contenders: dict[str, Callable[[], object]]) -> Figures:
        def finished(run: Callable[[], object]) -> None:
            run()
            self.device.wait()

        waiting = {name: partial(finished, run) for name, run in contenders.items()}
        return harness.median_ms(waiting, self.plan.rounds)


def time_steps(catalog: Catalog, host_trie: dict | None = None) -> Figures:
    """Each branching level alone, on the beams that a search brings to it. Its logits are ready."""
    beams, recorder, repeats = catalog.roots(), catalog.device.recorder(), catalog.plan.repeats
    ours, theirs = {}, {}
    for level in range(len(catalog.trie.levels)):
        (logits,) = catalog.model.logits(beams.owners, beams.codes, range(level, level + 1))
        before = copy.copy(beams)
        beams.branch(level, logits)
        # The partial keeps alive the tensors whose addresses the graph holds.
        work = partial(_branch, before, level, logits, repeats)
        ours[f"level{level}_ms"] = work, recorder.capture(work)
        if host_trie:
            mask = theirs[str(level)] = partial(_mask_on_host, host_trie, before.codes[:, :level], logits)
            parents, kept = (_scores_in(one.answer, len(one.owners) // BATCH) for one in (before, beams))
            _agree("the Python trie", kept, (parents.view(-1, 1) + mask()).view(BATCH, -1))
    times = catalog.median_ms({name: replay for name, (_, replay) in ours.items()} | theirs)
    figures = {name: times[name] / repeats for name in ours}
    figures["step_ms"] = mean(figures.values())
    if host_trie:
        figures["host_step_ms"] = mean(times[name] for name in theirs)
    return figures


def _branch(before: FusedBeams, level: int, logits: Tensor, repeats: int) -> Tensor:
    for _ in range(repeats):
        beams = copy.copy(before)  # A step leaves the old state as it is.
        beams.branch(level, logits)
    return beams.answer


def _mask_on_host(root: dict, prefixes: Tensor, logits: Tensor) -> Tensor:
    """The usual constraint: beams to the host, a walk down nested dictionaries, and a mask back."""
    allowed = np.zeros(logits.shape, np.bool_)
    for row, prefix in enumerate(prefixes.tolist()):
        node = root
        for code in prefix:
            node = node[code]
        allowed[row, list(node)] = True
    return logits.log_softmax(1).masked_fill(~torch.from_numpy(allowed).to(logits.device), -torch.inf)


def time_search(catalog: Catalog) -> Figures:
    """A whole pass as one graph, by each kernel."""
    plan, trie, model = catalog.plan, catalog.trie, catalog.model
    rival = torch.compile(decode, fullgraph=True, dynamic=False) if plan.compile else decode

    def fused() -> Tensor:
        decode(trie, model, beams := catalog.roots())
        return beams.answer

    def plain() -> Tensor:
        rival(trie, model, beams := TensorBeams(catalog.plain, catalog.batch, plan.beam, False, plain=True))
        return beams.scores

    recorder = catalog.device.recorder()
    graphs: dict[str, Launch] = {"fused_ms": recorder.capture(fused), "torch_ms": recorder.capture(plain)}
    ours = _scores_in(graphs["fused_ms"](), plan.beam)
    _agree("the torch kernel", ours, graphs["torch_ms"]())
    return catalog.median_ms(graphs)


def _scores_in(answer: Tensor, rows: int) -> Tensor:
    """[queries, rows], with -inf for an empty row."""
    counts, _, _, scores, _ = split_answer(answer, BATCH, rows)
    empty = torch.arange(rows, device=counts.device) >= counts[:, None]
    return scores.view(BATCH, rows).masked_fill(empty, -torch.inf)


def _agree(rival: str, ours: Tensor, theirs: Tensor) -> None:
    """Our scores must be the best of theirs. Items that share a prefix are one beam to a Python trie."""
    for kept, offered in zip(ours, theirs, strict=True):
        kept = kept[kept > -torch.inf].unique()
        best = offered.topk(max(1, len(kept))).values
        if not torch.isclose(best[:, None], kept, rtol=0, atol=1e-3).any(1).all():
            raise SystemExit(f"{rival} kept other beams than the fused kernel")


def measure(plan: Plan) -> tuple[dict[str, Figures], Figures]:
    figures: dict[int, Figures] = {}
    for items in sorted({plan.small, plan.host, plan.paper, plan.large}):
        harness.progress(f"search: {items:,} items")
        catalog = Catalog(plan, items)
        if items in (plan.paper, plan.large):
            catalog.check()
        host_trie = shapes.dict_trie(catalog.sids) if items == plan.host else None
        gc.freeze()  # Or every contender would pay for walks over the dictionaries.
        figures[items] = time_steps(catalog, host_trie)
        if items == plan.paper:
            figures[items] |= time_search(catalog)
    small, host, paper, large = (figures[items] for items in (plan.small, plan.host, plan.paper, plan.large))
    ratios = {
        "step_ms": paper["step_ms"],
        "search_vs_torch_compiled" if plan.compile else "search_vs_torch": paper["torch_ms"]
        / paper["fused_ms"],
        "step_vs_host_trie": host["host_step_ms"] / host["step_ms"],
        "step_large_over_small": large["step_ms"] / small["step_ms"],
    }
    return {f"search, {items:,} items": section for items, section in figures.items()}, ratios
