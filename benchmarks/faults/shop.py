"""The service's users: they ask for pages, change items and send events, and check all that they are told.

They use only the HTTP API. The ledger's moments are feed positions, so a page is held to every change up to
the position that it claims, with no allowance for lag.
"""

import itertools
import math
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import httpx
import msgspec

from benchmarks.faults.history import MARKER, History
from benchmarks.faults.turns import Turns
from benchmarks.faults.variants import VariantLedger
from loadtest.ledger import Item
from loadtest.traffic import Fields, Traffic

PAGES_A_CALL = 64
USERS, NEW_ITEMS = 250, 100
SPLIT_EVERY = 4  # One product in so many has variants.
LONGEST_HISTORY = 100  # Well within what the service keeps.
TIMEOUT_SECONDS, HANG_UP_SECONDS = 60, 0.002
# What the API promises while something is down. Any other error is a violation.
REFUSALS = {"store_unavailable", "not_ready", "deadline_exceeded", "overloaded"}


def moment(position: str) -> float:
    millis, sequence = map(int, position.split("-"))
    return millis << 32 | sequence


class Shop:
    """Safe to use from any thread. Each method that takes a worker's `url` makes one call to it."""

    def __init__(self, key: str) -> None:
        self.counts: Counter[str] = Counter()
        self.violations: Counter[str] = Counter()
        self.examples: list[str] = []
        self._http = httpx.Client(headers={"authorization": f"Bearer {key}"}, trust_env=False)
        self._lock = threading.RLock()
        self._write_timeout = TIMEOUT_SECONDS
        self._on_show: deque[str] = deque(maxlen=50)
        self._histories = {f"shopper-{number}": History() for number in range(USERS)}
        self._user_turns, self._markers = Turns(self._histories), itertools.count()

    def open(self, catalog: dict[str, Any], seed: int) -> None:
        self._first_ids = sorted(catalog)
        items = {id: Item(item["fields"], item["available"]) for id, item in catalog.items()}
        self._ledger = VariantLedger(items, self._first_ids[::SPLIT_EVERY])
        self._traffic = Traffic({id: item["fields"] for id, item in catalog.items()}, seed)
        new = [f"new-{number}" for number in range(NEW_ITEMS)]
        self._item_turns = Turns([*catalog, *self._ledger.parents, *new])

    def add_variants(self, url: str, seed: int) -> bool:
        """Before any other write. Each product's first variant by ID is left to arrive during the run."""
        draws, ledger = random.Random(seed), self._ledger
        changes = [self._variant(id, draws) for ids in ledger.variants.values() for id in ids[1:]]
        if answer := self.call("POST", f"{url}/v1/items", {"items": changes}):
            ledger.split_at = moment(answer["feed_position"])
            ledger.sending(changes)
            ledger.acknowledge(changes, answer["feed_position"], ledger.split_at)
        return bool(answer)

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def hanging_up(self) -> Iterator[None]:
        """Writers close their connections before the answer comes."""
        self._write_timeout = HANG_UP_SECONDS
        yield
        self._write_timeout = TIMEOUT_SECONDS

    def note(self, violations: Iterable[tuple[str, str]], where: str) -> None:
        with self._lock:
            for kind, detail in violations:
                self.violations[kind] += 1
                if self.violations[kind] <= 5:
                    self.examples.append(f"{kind}, {where}: {detail}")

    def call(self, method: str, url: str, body: object = None, seconds: float = TIMEOUT_SECONDS) -> Any:
        """The answer, or None after a failure."""
        content = None if body is None else msgspec.json.encode(body)
        try:
            response = self._http.request(
                method, url, content=content, timeout=httpx.Timeout(TIMEOUT_SECONDS, read=seconds)
            )
        except httpx.TransportError:
            return self._count("calls cut off")
        answer = msgspec.json.decode(response.content)
        return answer if response.is_success else self._refused(answer, url)

    def recommend(self, url: str, draws: random.Random) -> bool:
        with self._lock:
            asks = [self._traffic.ask() for _ in range(PAGES_A_CALL)]
            users = draws.sample(sorted(self._histories), PAGES_A_CALL // 8)
            before = [self._histories[user] for user in users]
            least = self._ledger.position if draws.random() < 0.5 else None
        for number, history in enumerate(before):  # Naming the doubtful items leaves one right answer.
            doubtful = [id for id in sorted(history.doubtful) if not id.startswith(MARKER)]
            asks[number] = replace(asks[number], history=asks[number].history + doubtful)
        bodies = [
            ask.body() | {"user_id": user, "min_feed_position": least, "timeout_ms": 3000}
            for ask, user in itertools.zip_longest(asks, users)
        ]
        if (answer := self.call("POST", f"{url}/v1/recommend/batch", {"requests": bodies})) is None:
            return False
        with self._lock:
            for ask, page, user, history in itertools.zip_longest(asks, answer["responses"], users, before):
                if "error" in page:
                    self._refused(page["error"], url)
                    continue
                where, as_of = f"{url} at {page['feed_position']}", moment(page["feed_position"])
                if user and "history_unavailable" not in page["notices"]:
                    if self._histories[user] is not history:  # Either history would be right.
                        continue
                    self.note(history.violations(page["unknown_ids"]), f"{user} on {url}")
                    ask = replace(ask, history=[*ask.history, *history.kept])
                if least and as_of < moment(least):
                    self.note([("page behind min_feed_position", least)], where)
                self.note(self._ledger.violations(ask, page, as_of), where)
                self._on_show.extend(item["variant_id"] or item["id"] for item in page["items"][:1])
                self.counts["pages checked"] += 1
                self.counts["variants checked"] += sum(bool(item["variant_id"]) for item in page["items"])
        return True

    def change_items(self, url: str, draws: random.Random) -> bool:
        """One item that is being recommended, and one other."""
        with self._lock:
            ids = [self._item_turns.take(draws, preferred) for preferred in (self._on_show, ())]
            changes = [self._change(id, draws) for id in ids if id]
            self._ledger.sending(changes)
        answer = changes and self.call("POST", f"{url}/v1/items", {"items": changes}, self._write_timeout)
        with self._lock:
            if answer:
                self._ledger.acknowledge(changes, answer["feed_position"], moment(answer["feed_position"]))
            for change in changes:
                self._item_turns.end(change["id"], bool(answer))
                self.counts["changes acknowledged" if answer else "changes in doubt"] += 1
                if answer and change["id"] in self._ledger.parents:
                    self.counts["variants' changes acknowledged"] += 1
        return bool(answer)

    def change_history(self, url: str, draws: random.Random) -> bool:
        with self._lock:
            if (user := self._user_turns.take(draws)) is None:
                return False
            history = self._histories[user]
            if draws.random() < 0.25 or len(history.kept | history.doubtful) > LONGEST_HISTORY:
                what, request = "erasures", ("DELETE", f"{url}/v1/users/{user}", None)
                self._histories[user], acknowledged = history.erasing()
            else:
                ids = [f"{MARKER}{next(self._markers)}", draws.choice(self._first_ids)]
                events = [{"user_id": user, "item_id": id} for id in ids]
                what, request = "event calls", ("POST", f"{url}/v1/events", {"events": events})
                self._histories[user], acknowledged = history.adding(ids)
        done = self.call(*request, self._write_timeout) is not None
        with self._lock:
            if done:
                self._histories[user] = acknowledged
            self._user_turns.end(user, done)
            self.counts[f"{what} acknowledged" if done else f"{what} in doubt"] += 1
        return done

    def catalog(self, url: str) -> dict[str, Any] | None:
        items, cursor = {}, {}
        while listed := self.call("GET", f"{url}/v1/items?{httpx.QueryParams(limit=1000, **cursor)}"):
            items |= {item["id"]: item for item in listed["items"]}
            if not listed.get("next_cursor"):
                return items
            cursor = {"cursor": listed["next_cursor"]}
        return None

    @contextmanager
    def auditing(self) -> Iterator[None]:
        """What was written before this began may be written to again once it ends."""
        with self._lock:
            due = {
                turns: turns.begin_audit(time.monotonic()) for turns in (self._item_turns, self._user_turns)
            }
        yield
        with self._lock:
            for turns, keys in due.items():
                turns.release(keys)

    def audit_items(self, urls: list[str]) -> bool:
        """Compare each worker's whole catalog with the ledger. False if one could not be read."""
        with self._lock:
            position, as_of = self._ledger.position, self._ledger.acknowledged
        catalogs = []
        for url in urls:
            request = {"min_feed_position": position, "timeout_ms": 3000}
            if not (self.call("POST", f"{url}/v1/recommend", request) and (catalog := self.catalog(url))):
                return False
            catalogs.append(catalog)
        with self._lock:
            for url, catalog in zip(urls, catalogs, strict=True):
                self.note((("lost change", each) for each in self._ledger.lost_changes(catalog, as_of)), url)
            for id, item in self._ledger.items.items():  # From here on, pages must not pass these over.
                states = {catalog.get(id, {}).get("state") for catalog in catalogs}
                if not item.indexed and item.since <= as_of and states == {"indexed"}:
                    self._ledger.items[id] = replace(item, indexed=True)
        return True

    def audit_histories(self, url: str) -> bool:
        with self._lock:
            before = dict(self._histories)
        requests = [{"user_id": user, "k": 1, "candidates": []} for user in before]
        answer = self.call("POST", f"{url}/v1/recommend/batch", {"requests": requests})
        if not answer or any("error" in page or page["notices"] for page in answer["responses"]):
            return False
        with self._lock:
            for (user, history), page in zip(before.items(), answer["responses"], strict=True):
                if self._histories[user] is history:
                    self.note(history.violations(page["unknown_ids"]), f"{user} on {url}")
        return True

    def _change(self, id: str, draws: random.Random) -> Fields:
        item = self._ledger.items.get(id)
        price = round(draws.lognormvariate(3.2, 0.8), 2)
        if item is None or item.deleted or item.since == math.inf:
            # All of it is sent, so that it ends the same whatever became of the change before.
            if id in self._ledger.parents:
                return self._variant(id, draws)
            like = item or self._ledger.items[draws.choice(self._first_ids)]
            return {"id": id, **like.fields, "available": True, "price": price}
        if not item.available:
            return {"id": id, "available": True}
        (change,) = draws.choices([{"available": False}, {"price": price}, {"_delete": True}], [45, 50, 5])
        return {"id": id, **change}

    def _variant(self, id: str, draws: random.Random) -> Fields:
        """Half of them take their product's price."""
        price = draws.choice([None, round(draws.lognormvariate(3.2, 0.8), 2)])
        return {"id": id, "_parent": self._ledger.parents[id], "available": True, "price": price}

    def _refused(self, problem: dict[str, Any], url: str) -> None:
        if problem["code"] in REFUSALS:
            self._count(f"refused as {problem['code']}")
        else:
            self.note([("unexpected error", str(problem))], url)

    def _count(self, what: str) -> None:
        with self._lock:
            self.counts[what] += 1
