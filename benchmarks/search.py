"""One whole beam search on one core, with a table look-up as the model and log-softmax included."""

import gc

import numpy as np
import torch

from benchmarks import harness, shapes
from benchmarks import search_baselines as baselines
from benchmarks.shapes import BATCH, BEAM
from espalier.index.bitmap import Bitmap
from espalier.index.build import build_trie
from espalier.search import tensor
from espalier.search.beam import Kernel, decode
from espalier.search.cpu import CpuKernel
from espalier.search.proof import beam_search
from espalier.search.query import Query

DICT_LIMIT = 1_000_000


def compiled_search(kernel: Kernel, model: baselines.TableModel, queries: list[Query]) -> baselines.Search:
    """Our torch kernel with its whole pass as one compiled graph."""
    compiled = torch.compile(decode, fullgraph=True, dynamic=False)

    def run() -> object:
        tensor.decode = compiled
        try:
            return beam_search(kernel, model, queries)
        finally:
            tensor.decode = decode

    return run


def measure(sids: np.ndarray, vocab_size: int, compile: bool, rounds: int) -> dict[str, float]:
    trie, order = build_trie(sids, vocab_size)
    fused, eager, model = CpuKernel(trie), tensor.TensorKernel(trie), baselines.TableModel(vocab_size)
    plain = [Query(BEAM, owner, beam=BEAM) for owner in range(BATCH)]
    random = np.random.default_rng(1)
    eligible = random.random(trie.size) < 0.01
    mask, exclude = Bitmap(eligible), random.choice(np.flatnonzero(eligible), 100, replace=False).tolist()
    filtered = [Query(BEAM, owner, mask, exclude, beam=BEAM) for owner in range(BATCH)]

    ours = {
        "espalier": lambda: beam_search(fused, model, plain),
        "torch_eager": lambda: beam_search(eager, model, plain),
    }
    if compile:
        ours["torch_compiled"] = compiled_search(eager, model, plain)
    others = {"dict_trie": baselines.with_dict_trie(sids, model)} if len(sids) <= DICT_LIMIT else {}
    if shapes.HAS_AUTHORS:
        index = shapes.authors_index(sids, vocab_size)
        others["authors_torch_eager"] = baselines.with_authors_torch(index, trie.depth, model, False)
        if compile:
            others["authors_torch_compiled"] = baselines.with_authors_torch(index, trie.depth, model, True)
        others["authors_jax"] = baselines.with_authors_jax(index, trie.depth, model)

    pages = [result.items for result in ours["espalier"]()]
    for name, run in ours.items():
        agree(name, pages, [result.items for result in run()], 1.0)
    # Their beams hold prefixes to the end, and ours hold items, two of which may share a prefix.
    expected = [list(map(tuple, sids[order[page]].tolist())) for page in pages]
    for name, run in others.items():
        agree(name, expected, [list(map(tuple, np.asarray(page).tolist())) for page in run()], 0.9)
    both = ([one.items for one in beam_search(kernel, model, filtered)] for kernel in (fused, eager))
    agree("torch_eager, filtered", *both, 1.0)

    owners = torch.arange(BATCH).repeat_interleave(BEAM)
    codes = torch.from_numpy(sids[order[np.concatenate(pages)]]).long()
    extras = {
        "espalier_filtered": lambda: beam_search(fused, model, filtered),
        "model_alone": lambda: sum(len(rows) for rows in model.logits(owners, codes, range(1, trie.depth))),
    }
    gc.freeze()  # Or every contender would pay for walks over the dict trie.
    return harness.median_ms(ours | others | extras, rounds, calls=5)


def agree(name: str, expected: list, pages: list, least: float) -> None:
    for ours, theirs in zip(expected, pages, strict=True):
        if (share := len(set(ours) & set(theirs)) / len(set(ours))) < least:
            raise SystemExit(f"{name} found only {share:.0%} of our answer")


def ratios(times: dict[str, float]) -> dict[str, float]:
    rivals = {name: ms for name, ms in times.items() if not name.startswith(("espalier", "model"))}
    return {f"vs_{name}": ms / times["espalier"] for name, ms in rivals.items()} | {
        "vs_fastest_baseline": min(rivals.values()) / times["espalier"],
        "filtered_over_plain": times["espalier_filtered"] / times["espalier"],
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--items", type=int, help="in place of 20M, or of 1M with --quick")
    flags = parser.parse_args()
    harness.use_one_core()
    items = flags.items or (1_000_000 if flags.quick else 20_000_000)
    # Compiling takes most of a minute per search, so only the largest catalog of a full run has it.
    catalogs = [(f"{items:,} uniform", shapes.uniform_sids(items), shapes.VOCAB_SIZE, not flags.quick)]
    if items > DICT_LIMIT:
        catalogs.append(
            (f"{DICT_LIMIT:,} uniform", shapes.uniform_sids(DICT_LIMIT), shapes.VOCAB_SIZE, False)
        )
    if (beauty := shapes.beauty_sids(flags.data)) is not None:
        catalogs.append(("Beauty", beauty, 256, False))

    sections = {}
    for title, sids, vocab_size, compile in catalogs:
        harness.progress(title)
        sections[f"{title}, ms"] = measure(sids, vocab_size, compile, 10 if flags.quick else 30)
    headline, *rest = map(ratios, sections.values())
    sections |= {f"{title}, ratios": figures for (title, *_), figures in zip(catalogs[1:], rest, strict=True)}
    harness.report(sections, headline, flags.json)


if __name__ == "__main__":
    main()
