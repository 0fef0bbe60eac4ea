"""What was understood of an item file and an event file, in counts."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.catalog.schema import Schema
from espalier.files.events import EventFile
from espalier.files.items import ItemFile
from espalier.files.sheet import flags
from espalier.files.variants import can_be_shown, is_variant


@dataclass(frozen=True)
class ItemSummary:
    layout: str
    products: int
    variants: int
    available: int  # Products that can be recommended.
    attributes: dict[str, str]

    @classmethod
    def of(cls, file: ItemFile) -> "ItemSummary":
        table, variants = file.table, int(is_variant(file.table).sum())
        available = int(can_be_shown(table).sum())
        return cls(file.layout, len(table) - variants, variants, available, Schema.of(table).to_json())


@dataclass(frozen=True)
class EventSummary:
    layout: str
    rows: int  # Those that are events, of any type.
    users: int
    items: int
    types: dict[str, int]
    skipped: dict[str, int]
    matched: float | None  # None with no item file.

    @classmethod
    def of(cls, file: EventFile, events: pa.Table, matched: float | None) -> "EventSummary":
        """`events` are the file's, with the products that they count for."""
        counts = (
            events["type"].drop_null().value_counts().to_pylist() if "type" in events.column_names else []
        )
        types = {each["values"]: each["counts"] for each in sorted(counts, key=lambda each: -each["counts"])}
        users, items = (pc.count_distinct(events[name]).as_py() for name in ("user", "item"))
        return cls(file.layout, len(events), users, items, types, dict(file.sheet.skipped), matched)


def why_unavailable(file: ItemFile) -> dict[str, int]:
    """The products that cannot be recommended, each under the first reason that it has."""
    left, counts = ~can_be_shown(file.table) & ~is_variant(file.table), {}
    for reason, ids in file.hidden.items():
        these = left & flags(pc.is_in(file.table["id"], ids))
        counts[reason], left = np.count_nonzero(these), left & ~these
    counts["nothing in stock"] = np.count_nonzero(left)
    return {reason: int(count) for reason, count in counts.items() if count}
