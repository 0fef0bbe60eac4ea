"""What shoppers ask of the demo shop: a few items, filters and page sizes make up most of it."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Fields = Mapping[str, Any]

FIELDS = ["brand", "category", "price", "on_sale", "regions", "age_rating"]


@dataclass(frozen=True)
class Filter:
    """A filter, and what it means, written a second time so that the service does not mark its own work."""

    text: str | None
    params: Fields
    passes: Callable[[Fields], bool]


@dataclass(frozen=True)
class Ask:
    history: list[str]
    k: int
    filter: Filter
    boosted: bool = False

    def body(self) -> dict[str, Any]:
        body = {"history": self.history, "k": self.k, "fields": FIELDS}
        if self.filter.text:
            body |= {"filter": self.filter.text, "params": self.filter.params}
        return body | ({"boosts": [{"filter": "on_sale", "factor": 2}]} if self.boosted else {})


class Traffic:
    def __init__(self, catalog: Mapping[str, Fields], seed: int = 0) -> None:
        self._catalog, self._random = catalog, random.Random(seed)
        self._by_popularity = self._random.sample(sorted(catalog), len(catalog))

    def ask(self) -> Ask:
        length = min(100, int(self._random.expovariate(1 / 8)))  # One shopper in eight is new.
        history = [self._zipf(self._by_popularity) for _ in range(length)]
        (k,) = self._random.choices([10, 20, 50], [80, 15, 5])
        return Ask(history, k, self._filter(), boosted=self._random.random() < 0.1)

    def _filter(self) -> Filter:
        seen = self._catalog[self._zipf(self._by_popularity)]
        brand, category = seen["brand"], seen["category"]
        region = self._zipf(["US", "DE", "GB", "FR"])
        most = self._zipf([50, 25, 100, *range(5, 200)])  # The long tail keeps missing the filter cache.

        def is_cheap(item: Fields) -> bool:
            return item["price"] is not None and item["price"] < most

        return self._zipf(
            [
                Filter(None, {}, lambda _: True),
                Filter(
                    ":region IN regions AND age_rating < 18",
                    {"region": region},
                    lambda item: region in item["regions"] and item["age_rating"] < 18,
                ),
                Filter("category = :it", {"it": category}, lambda item: item["category"] == category),
                Filter("price < :most", {"most": most}, is_cheap),
                Filter(  # Often fewer than k items pass.
                    "brand = :it AND on_sale AND price < :most",
                    {"it": brand, "most": most},
                    lambda item: item["brand"] == brand and item["on_sale"] and is_cheap(item),
                ),
            ]
        )

    def _zipf(self, ranked: Sequence[Any]) -> Any:
        """The choice of rank r has a chance of about 1 / r."""
        return ranked[int((len(ranked) + 1) ** self._random.random()) - 1]
