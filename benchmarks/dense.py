"""Dense retrieval with the same encoder, by exact dot product and by FAISS, against the default request.

The dense contenders rank by the encoder's state and the model's item vectors, so their pages are not ours.
What is compared is latency, the index's memory, and how full the pages are. All take and give item IDs.
"""

import bisect
import itertools
from collections.abc import Callable

import faiss
import numpy as np

from benchmarks import harness, workloads
from espalier.engine.recommend import recommend
from espalier.engine.snapshot import Snapshot
from espalier.models.base import Context

K, SHARES, PROBES = 10, (1.0, 0.1, 0.01, 0.0001), 16
TUNED_RECALL = 0.95

Search = Callable[[list[str]], list[str]]  # From a history to a page.


class Dense:
    """Item vectors in the snapshot's row order, each with its bias as one more dimension."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, known, own = (
            snapshot,
            snapshot.default.model.known,
            snapshot.default.index.placement.inputs,
        )
        self.vectors = np.column_stack([known.vectors[own], known.biases[own]])
        lists, width = int(np.sqrt(len(own))), self.vectors.shape[1]
        self.query = np.ones(width, np.float32)
        self.ivf = faiss.index_factory(width, f"IVF{lists},Flat", faiss.METRIC_INNER_PRODUCT)
        self.ivf.train(self.vectors[:: max(1, len(own) // (50 * lists))])
        self.ivf.add(self.vectors)

    def encode(self, history: list[str]) -> tuple[np.ndarray, list[int]]:
        rows = self.snapshot.catalog.rows(history)
        decoder = self.snapshot.default.encode([Context(rows)])
        self.query[:-1] = decoder.reading.states[0]
        return self.query, rows.tolist()

    def page(self, ranked: np.ndarray, seen: list[int]) -> list[str]:
        return self.snapshot.catalog.ids([row for row in ranked.tolist() if row >= 0 and row not in seen][:K])

    def exact(self, eligible: np.ndarray) -> Search:
        """The filter's vectors are gathered once and kept, which is the best case for it."""
        rows = np.flatnonzero(eligible)
        vectors = self.vectors if eligible.all() else self.vectors[rows]

        def search(history: list[str]) -> list[str]:
            query, seen = self.encode(history)
            costs = vectors @ -query
            best = costs.argpartition(min(K + len(seen), len(rows) - 1))[: K + len(seen)]
            return self.page(rows[best[costs[best].argsort()]], seen)

        return search

    def approximate(self, eligible: np.ndarray, probes: int) -> Search:
        bits = np.packbits(eligible, bitorder="little")
        selector = None if eligible.all() else faiss.IDSelectorBitmap(bits)
        options = faiss.SearchParametersIVF(nprobe=probes, sel=selector)

        def search(history: list[str]) -> list[str]:
            query, seen = self.encode(history)
            return self.page(self.ivf.search(query[None], K + len(seen), params=options)[1][0], seen)

        return search


def shared(pages: list[list[str]], others: list[list[str]]) -> int:
    return sum(len({*one} & {*other}) for one, other in zip(pages, others, strict=True))


def tuned_probes(dense: Dense, eligible: np.ndarray, histories: list[list[str]]) -> int:
    """The fewest with which FAISS fills every page, and finds TUNED_RECALL of the exact search's items."""
    exact = list(map(dense.exact(eligible), histories))
    possible = sum(map(len, exact))

    def is_enough(probes: int) -> bool:
        pages = list(map(dense.approximate(eligible, probes), histories))
        return sum(map(len, pages)) == possible and shared(pages, exact) >= TUNED_RECALL * possible

    return bisect.bisect_left(range(dense.ivf.nlist), True, 1, key=is_enough)


def measure(dense: Dense, histories: list[list[str]], share: float, tuned: bool) -> dict[str, float]:
    snapshot = dense.snapshot
    filter = workloads.passing(share, snapshot)
    eligible = snapshot.default.mask(filter).flags()

    def ours(history: list[str]) -> list[str]:
        return [
            item.id for item in recommend(snapshot, [workloads.request(history, K, filter)]).pages[0].items
        ]

    contenders = {
        "espalier": ours,
        "exact": dense.exact(eligible),
        "faiss": dense.approximate(eligible, PROBES),
    }
    if tuned:
        contenders["faiss_tuned"] = dense.approximate(
            eligible, probes := tuned_probes(dense, eligible, histories)
        )
    pages = {name: list(map(search, histories)) for name, search in contenders.items()}
    left = (eligible.sum() - eligible[snapshot.catalog.rows(list({*seen}))].sum() for seen in histories)
    figures, possible = {}, sum(min(K, int(count)) for count in left)
    for name, found in pages.items():
        if not eligible[snapshot.catalog.rows([id for page in found for id in page])].all():
            raise SystemExit(f"{name} returned an item that fails the filter")
        figures[f"{name}_filled"] = sum(map(len, found)) / possible
    figures["faiss_recall"] = shared(pages["faiss"], pages["exact"]) / possible
    if tuned:
        figures["faiss_tuned_probes"] = probes
        figures["faiss_tuned_recall"] = shared(pages["faiss_tuned"], pages["exact"]) / possible
    answers = recommend(snapshot, [workloads.request(history, K, filter) for history in histories]).pages
    figures["espalier_certified"] = sum(page.certified for page in answers) / len(answers)

    def in_rotation(search: Search) -> Callable[[], object]:
        rotation = itertools.cycle(histories)
        return lambda: search(next(rotation))

    timed = {f"{name}_ms": in_rotation(search) for name, search in contenders.items()}
    return figures | harness.median_ms(timed, rounds=len(histories) // 20, calls=20)


def memory_mb(dense: Dense) -> dict[str, float]:
    """Beyond the model's item vectors, which the encoder needs in every case."""
    index = dense.snapshot.default.index
    ours = (index.trie, index.placement.sids, index.id_rank)
    return {
        "espalier": sum(part.nbytes for part in ours) / 1e6,
        "exact": 0.0,
        "faiss": faiss.serialize_index(dense.ivf).nbytes / 1e6,
        "item_vectors": index.model.known.vectors.nbytes / 1e6,
    }


def main() -> None:
    flags = workloads.parser(__doc__).parse_args()
    harness.use_one_core()
    faiss.omp_set_num_threads(1)
    large = {"100k": 10**5} if flags.quick else {"100k": 10**5, "1m": 10**6}
    shops = {"12k": workloads.beauty(flags.model, flags.data)}
    shops |= {name: workloads.made_up(size, []) for name, size in large.items()}
    sections, ratios = {}, {}
    for name, shop in shops.items():
        harness.progress(f"{name} items")
        dense = Dense(shop.with_lots().snapshot())
        sections[f"{name}, MB"] = memory_mb(dense)
        tuned = name == "12k"  # FAISS finds no clusters in the larger models' random vectors.
        for share in SHARES:
            percent = f"{100 * share:g}"
            got = sections[f"{name}, {percent}% eligible"] = measure(
                dense, shop.histories[:300], share, tuned
            )
            for rival in ("exact", "faiss", "faiss_tuned")[: 2 + tuned]:
                ratios[f"vs_{rival}_{name}_at_{percent}"] = got[f"{rival}_ms"] / got["espalier_ms"]
    harness.report(sections, ratios, flags.json)


if __name__ == "__main__":
    main()
