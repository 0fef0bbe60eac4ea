"""Filters up to the size limit, made by repeating and splicing pieces of the language.

Usage: python -m tests.fuzz.filters SEED ROUNDS
"""

import numpy as np

from espalier.catalog.filters.parser import DEFAULT_LIMITS, parse
from espalier.catalog.masks import warm_up
from tests.fuzz.caps import fuzz, pick
from tests.support.catalog import SCHEMA, Masks, table_of

PARAMS = {"ids": [str(n) for n in range(9000)], "ns": list(range(999)), "t": "x" * 9000, "d": "1d", "z": None}
CONDITIONS = [
    "sale",
    "price < 1e308",
    "price NOT BETWEEN cost AND -.5",
    "id IN :ids",
    "price IN (:ns, 1, cost)",
    "'1' IN :ids",
    ":t IN tags",
    "brand >= 'it''s'",
    "added IN (now(), now() - :d, '0001-01-01')",
    "added > '9999-12-31' + 99999w",
    ":z IS NULL",
]
AROUND = [("(", ")"), ("NOT ", ""), ("NOT (", " OR sale)"), ("(sale AND ", ")")]
PIECES = [*"()'`\",:-+.e9\n\0é٣\ud800", "''", " - 1d", " NOT", " IN", " AND", " OR", "now(", ":ids", "1,"]


def some_filter(random):
    parts = []
    for _ in range(pick(random, [1, 2, 10, 500])):
        (before, after), depth = pick(random, AROUND), pick(random, [0, 0, 0, 1, 15])
        parts.append(before * depth + pick(random, CONDITIONS) + after * depth)
    text = pick(random, [" AND ", " OR "]).join(parts)
    for _ in range(pick(random, [0, 0, 1, 3])):
        at = random.integers(len(text) + 1)
        text = text[:at] + pick(random, PIECES) * pick(random, [1, 1, 2, 40, 1500, 8000]) + text[at:]
    if len(text) > DEFAULT_LIMITS.size:
        text = text[: DEFAULT_LIMITS.size].rpartition(pick(random, [" OR ", " AND ", "("]))[0]
    return text


def main():
    warm_up()
    items = table_of([{"id": "1", "price": 1, "brand": "z", "sale": True, "tags": ["x"]}, {"id": "b"}])
    masks = Masks(items, len(items), 1 << 20)

    def attempt(random):
        filter = parse(some_filter(random), PARAMS, SCHEMA)
        assert masks.get(filter).flags().tolist() == masks.passes(filter, np.arange(2)).tolist()

    fuzz(attempt, most_seconds=10)


if __name__ == "__main__":
    main()
