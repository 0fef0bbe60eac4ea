"""Sorting SIDs and building the trie: time, peak memory and size, on one core."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks import harness, shapes
from espalier.index.build import build_trie
from espalier.index.trie import Trie

DICT_LIMIT = 1_000_000  # A dict trie takes about 1.4 kB per item at this shape.


def build(builder: str, sids: np.ndarray | int, vocab_size: int) -> dict[str, float]:
    """Runs in a process of its own, so that its peak memory, the input included, is its alone."""
    build_trie(np.arange(vocab_size).reshape(-1, 4), vocab_size)  # Compile, or load from the cache.
    sids = shapes.uniform_sids(sids) if isinstance(sids, int) else sids
    function = {
        "espalier": build_trie,
        "authors": shapes.authors_index,
        "dict": lambda s, _: shapes.dict_trie(s),
    }
    started = time.perf_counter()
    built = function[builder](sids, vocab_size)
    figures = {"seconds": time.perf_counter() - started}
    figures["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    if builder == "espalier":
        check(*built, sids)
        figures["bytes_per_item"] = built[0].nbytes / len(sids)
    elif builder == "authors":
        figures["bytes_per_item"] = sum(np.asarray(part).nbytes for part in built) / len(sids)
    return figures


def check(trie: Trie, order: np.ndarray, sids: np.ndarray) -> None:
    """Read a sample of items back out of the trie."""
    items = np.random.default_rng(1).integers(0, trie.size, 10_000)
    columns = [level.codes[np.searchsorted(level.starts, items, "right") - 1] for level in trie.levels[:-1]]
    read = np.column_stack([*columns, trie.levels[-1].codes[items], trie.tails[items]])
    if trie.size != len(sids) or not np.array_equal(read, sids[order[items]]):
        raise SystemExit("the trie does not hold the SIDs that it was given")


def main() -> None:
    flags = harness.parser(__doc__).parse_args()
    harness.use_one_core()
    items = 1_000_000 if flags.quick else 20_000_000
    catalogs = {f"{items:,} uniform": (items, shapes.VOCAB_SIZE)}
    if items > DICT_LIMIT:
        catalogs[f"{DICT_LIMIT:,} uniform"] = (DICT_LIMIT, shapes.VOCAB_SIZE)
    if (beauty := shapes.beauty_sids(flags.data)) is not None:
        catalogs["Beauty"] = (beauty, 256)

    sections: dict[str, dict[str, float]] = {}
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    for title, (sids, vocab_size) in catalogs.items():
        fits = not isinstance(sids, int) or sids <= DICT_LIMIT
        for builder in ["espalier"] + ["authors"] * shapes.HAS_AUTHORS + ["dict"] * fits:
            harness.progress(f"{title}: {builder}")
            figures = fresh.submit(build, builder, sids, vocab_size).result()
            sections.setdefault(title, {}).update({f"{builder}_{name}": figures[name] for name in figures})

    largest = next(iter(sections.values()))
    ratios = {"trie_bytes_per_item": largest["espalier_bytes_per_item"]}
    for baseline in ("authors", "dict"):
        if f"{baseline}_seconds" in largest:
            ratios[f"build_vs_{baseline}"] = largest[f"{baseline}_seconds"] / largest["espalier_seconds"]
    harness.report(sections, ratios, flags.json)


if __name__ == "__main__":
    main()
