"""The load test's own record of the catalog, against which it checks every page.

It assumes that nobody else writes. An item in mid-change may rightly be seen either way, so a page
is held only to the changes that were acknowledged before a given moment. A moment is any number that
orders changes: a time, or a position in the feed.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from loadtest.traffic import Ask, Fields


@dataclass(frozen=True)
class Item:
    fields: Fields
    available: bool
    indexed: bool = True  # A new item may be served from some version on, but it never has to be.
    since: float = -math.inf  # When its last change was acknowledged; infinite until then.
    deleted: bool = False


class Ledger:
    def __init__(self, items: Mapping[str, Item]) -> None:
        self.items = dict(items)
        self.position: str | None = None  # Of the last write, and when that was acknowledged.
        self.acknowledged = -math.inf

    def sending(self, changes: Iterable[Fields]) -> None:
        for change in changes:
            before = self.items.get(change["id"], Item({}, available=False, indexed=False))
            fields = {name: change[name] for name in change.keys() - {"id", "available", "_delete"}}
            deleted = change.get("_delete", False)
            available = change.get("available", before.available) and not deleted
            self.items[change["id"]] = Item(
                {**before.fields, **fields}, available, before.indexed and not deleted, math.inf, deleted
            )

    def acknowledge(self, changes: Iterable[Fields], position: str, now: float) -> None:
        for change in changes:
            self.items[change["id"]] = replace(self.items[change["id"]], since=now)
        if now >= self.acknowledged:
            self.position, self.acknowledged = position, now

    def lost_changes(self, listed: Mapping[str, Mapping[str, Any]], as_of: float) -> Iterator[str]:
        """How a listing of the whole catalog, by ID, differs from the acknowledged changes."""
        for id, item in self.items.items():
            found = listed.get(id)
            expected = None if item.deleted else (item.available, item.fields)
            if item.since <= as_of and expected != (found and (found["available"], found["fields"])):
                yield f"{id} should be {expected}, and is {found}"

    def violations(self, ask: Ask, page: Mapping[str, Any], as_of: float) -> Iterator[tuple[str, str]]:
        """The kind and the detail of each way in which `page` is wrong."""
        ids = [item["id"] for item in page["items"]]
        if len(set(ids)) < len(ids):
            yield "duplicate item", str(ids)
        if len(ids) > ask.k or page["exhausted"] != (len(ids) < ask.k):
            yield "wrong count", f"{len(ids)} items for k {ask.k}, with exhausted {page['exhausted']}"
        for id, served in zip(ids, page["items"], strict=True):
            known = self.items.get(id)
            settled = known if known and known.since <= as_of else None
            if id in ask.history:
                yield "item from the history", id
            if settled and not settled.available:
                yield "sold-out item", id
            if not all(map(ask.filter.passes, [served["fields"], *([settled.fields] if settled else [])])):
                yield "item outside the filter", f"{id} for {ask.filter.text} {ask.filter.params}"
            elif settled and not served["fields"].items() <= settled.fields.items():
                yield "stale item", f"{id} has {served['fields']}, and should have {settled.fields}"
        if len(ids) < ask.k and (missing := self._eligible(ask, as_of) - set(ids)):
            yield "short page", f"{len(ids)} of {ask.k} items, without {min(missing)}"

    def _eligible(self, ask: Ask, as_of: float) -> set[str]:
        return {
            id
            for id, item in self.items.items()
            if item.available and item.indexed and item.since <= as_of and ask.filter.passes(item.fields)
        } - set(ask.history)
