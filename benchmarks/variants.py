"""What variants add to a request, and whether a change to one costs more in a larger catalog.

Both are timed in the engine, with no transport, which would cost the contenders alike and hide a difference.
"""

import itertools
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import harness, workloads
from espalier.arrays import Bools
from espalier.catalog.apply import apply_changes
from espalier.catalog.changes import Change
from espalier.catalog.filters.parser import parse
from espalier.catalog.masks import MaskCache
from espalier.catalog.schema import PARENT
from espalier.engine.answers import Page
from espalier.engine.messages import RecommendRequest
from espalier.engine.recommend import recommend
from espalier.engine.request import Request
from espalier.engine.snapshot import Snapshot

SIZES = ["XS", "S", "M", "L", "XL"]
IN_STOCK = 0.7
FILTER = "size = 'M' AND price < 60"
CACHED = [None, "price < 60", FILTER]  # The masks that a change has to reach.
BATCHES, CHANGE_BATCHES = (1, 32), (1, 100)

Figures = dict[str, float]


class Shop:
    """Each product has a variant in each size, which has its own stock and takes the product's price."""

    def __init__(self, products: int) -> None:
        self.workload = workloads.made_up(products, ["title", "brand", "price"])
        items, rng = self.workload.items, np.random.default_rng(0)
        parents = items["id"].take(np.arange(products).repeat(len(SIZES)))
        sizes = pa.array(SIZES).take(np.tile(np.arange(len(SIZES)), products))
        self.stock: Bools = rng.random(len(sizes)) < IN_STOCK
        self.ids = pc.binary_join_element_wise(parents, sizes, "/").combine_chunks()
        variants = pa.table({"id": self.ids, "available": self.stock.copy(), "size": sizes, PARENT: parents})
        self.snapshot = self._served(pa.concat_tables([items, variants], promote_options="default"))

    def plain(self) -> Snapshot:
        """The same products as plain items, each in size M and with that size's stock."""
        items, stock = self.workload.items, self.stock[SIZES.index("M") :: len(SIZES)]
        sized = items.append_column("size", pa.repeat("M", len(items)))
        return self._served(sized.append_column("available", pa.array(stock)))

    def _served(self, items: pa.Table) -> Snapshot:
        return workloads.Workload(self.workload.model, items, []).snapshot()


def asking(snapshot: Snapshot, histories: list[list[str]], batch: int) -> Callable[[], list[Page]]:
    filter, turns = parse(FILTER, None, snapshot.catalog.schema), itertools.cycle(histories)

    def ask() -> list[Page]:
        asked = [RecommendRequest(next(turns), k=10, fields=["title", "price"]) for _ in range(batch)]
        return recommend(snapshot, [Request(each, filter) for each in asked]).pages

    return ask


def requests(shop: Shop, rounds: int) -> Figures:
    snapshots, histories = {"plain": shop.plain(), "variants": shop.snapshot}, shop.workload.histories
    for plain, page in zip(*(asking(each, histories, 64)() for each in snapshots.values()), strict=True):
        expected = [(item.id, f"{item.id}/M", item.fields) for item in plain.items]
        if page.exhausted or [(item.id, item.variant_id, item.fields) for item in page.items] != expected:
            raise AssertionError(f"the pages differ: {plain} and {page}")
    figures = {}
    for batch in BATCHES:
        contenders = {name: asking(snapshot, histories, batch) for name, snapshot in snapshots.items()}
        for name, ms in harness.median_ms(contenders, max(20, rounds // batch), max(1, 8 // batch)).items():
            figures[f"request_{name}_batch_{batch}_us"] = 1e3 * ms / batch
    return figures


def changing(shop: Shop, batch: int, calls: int) -> Callable[[], None]:
    """Each call turns over the stock of `batch` variants, drawn at random, and patches the cached masks."""
    catalog, masks = shop.snapshot.catalog, shop.snapshot.masks
    filters = [text and parse(text, None, catalog.schema) for text in CACHED]
    drawn, changes = np.random.default_rng(batch).integers(len(shop.stock), size=batch * calls), []
    for number, id in zip(drawn.tolist(), shop.ids.take(drawn).to_pylist(), strict=True):
        shop.stock[number] ^= True
        changes.append(Change(id, {"available": bool(shop.stock[number])}))
    batches = (changes[start : start + batch] for start in range(0, len(changes), batch))

    def change() -> None:
        apply_changes(catalog, next(batches), 1, "")
        for filter in filters:
            masks.get(filter)

    return change


def require_patched(shop: Shop) -> None:
    snapshot = shop.snapshot
    catalog, order = snapshot.catalog, snapshot.default.order
    if not np.array_equal(catalog.available[catalog.rows(shop.ids.to_pylist())], shop.stock):
        raise AssertionError("a change was not applied")
    fresh = MaskCache(catalog, [order], snapshot.runtime.mask_bytes)
    for text in CACHED:
        filter = text and parse(text, None, catalog.schema)
        if not np.array_equal(fresh.get(filter).bitmaps[order].words, snapshot.default.mask(filter).words):
            raise AssertionError(f"the patched mask of {text} differs from a new one")


def changes(shops: dict[str, Shop], rounds: int) -> Figures:
    figures = {}
    for batch in CHANGE_BATCHES:
        turns, calls = (rounds, 8) if batch == 1 else (rounds // 2, 1)
        contenders = {name: changing(shop, batch, turns * calls) for name, shop in shops.items()}
        for name, ms in harness.median_ms(contenders, turns, calls).items():
            figures[f"change_{name}_batch_{batch}_us"] = 1e3 * ms / batch
    for shop in shops.values():
        require_patched(shop)
    return figures


def measure(products: int, rounds: int) -> tuple[Figures, Figures]:
    """The figures, and their ratios."""
    harness.progress(f"{products:,} products with {len(SIZES) * products:,} variants")
    shop = Shop(products)
    got = requests(shop, rounds) | changes({"small": Shop(products // 10), "large": shop}, rounds)
    ratios = {}
    for name, over, under, batches in (
        ("request_variants_over_plain", "request_variants", "request_plain", BATCHES),
        ("variant_change_growth", "change_large", "change_small", CHANGE_BATCHES),
    ):
        for batch in batches:
            ratio = got[f"{over}_batch_{batch}_us"] / got[f"{under}_batch_{batch}_us"]
            ratios[name if batch == 1 else f"{name}_batched"] = ratio
    return got, ratios
