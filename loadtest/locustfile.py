"""Shoppers over REST and gRPC, and a stockroom that churns the inventory under them.

    locust --locustfile loadtest/locustfile.py [--users 20] [--run-time 60s] [RestUser] [GrpcUser] [ChurnUser]

It exits with 1 after a wrong answer, a failed call or a missed threshold.
"""

import json
import logging
import random
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from locust import User, constant_throughput, events, task
from locust.argument_parser import LocustArgumentParser
from locust.env import Environment
from locust.runners import LocalRunner

from loadtest.fleet import CallFailed, Fleet, Worker
from loadtest.ledger import Item, Ledger
from loadtest.traffic import FIELDS, Fields, Traffic

MOST_ITEMS = 20_000  # Of a larger catalog, the ledger holds the first so many.
MOST_CHANGED = 40  # Items that differ from their first state at any time.
NEW_ITEM_SECONDS = 5


@events.init_command_line_parser.add_listener
def add_flags(parser: LocustArgumentParser) -> None:
    def flag(name: str, default: Any, kind: type, help: str) -> None:
        variable = f"LOCUST_{name.upper().replace('-', '_')}"
        parser.add_argument(f"--{name}", default=default, type=kind, env_var=variable, help=help)

    flag("targets", "http://127.0.0.1:8080,127.0.0.1:50051", str, "'URL,GRPC_ADDRESS' for each worker")
    flag("keys", None, str, "The service's key file. The first key that may query and write is used")
    flag("pace", 5.0, float, "Calls a second by each user")
    flag("p99-ms", 250.0, float, "The threshold for recommendations")
    flag("staleness", 10.0, float, "Seconds in which a change must reach every worker")
    flag("store-outage", 0.0, float, "Seconds for which a write that the store refuses is sent again")
    flag("report", None, str, "A file for the outcome, as JSON")
    parser.set_defaults(headless=True, only_summary=True, num_users=20, spawn_rate=20, run_time=60)
    parser.set_defaults(stop_timeout=60)  # A write that is under way ends before the catalog is put back.


class Run:
    """What all users share."""

    def __init__(self, environment: Environment) -> None:
        self.environment, self.options = environment, environment.parsed_options
        self.fleet = Fleet(self.options.targets.split(), _read_key(self.options.keys))
        self.ledger = Ledger(dict(_read_catalog(self.fleet.choose())))
        self.traffic = Traffic({id: item.fields for id, item in self.ledger.items.items()})
        self.on_show: deque[str] = deque(maxlen=50)  # The items that led the latest pages.
        self.undo: dict[str, Fields] = {}  # For each changed item, the change that puts it back.
        self.violations: Counter[str] = Counter()
        self.versions: set[int] = set()
        self.retried_writes = 0

    def timed(self, transport: str, name: str, call: Callable[[], Any]) -> Any:
        """The answer, or None after a failure. locust is told of both."""
        start, answer, failure = time.perf_counter(), None, None
        try:
            answer = call()
        except CallFailed as error:
            failure = error
        ms = 1e3 * (time.perf_counter() - start)
        self.environment.events.request.fire(
            request_type=transport, name=name, response_time=ms, response_length=0, exception=failure
        )
        return answer

    def recommend(self, transport: str, send: Callable[[Worker, dict[str, Any]], Any]) -> None:
        ask, ledger = self.traffic.ask(), self.ledger
        body, as_of = ask.body(), time.monotonic() - self.options.staleness
        if ledger.position and random.random() < 0.5:  # Such a page gets no allowance for lag.
            body["min_feed_position"], as_of = ledger.position, ledger.acknowledged
        if page := self.timed(transport, "recommend", lambda: send(self.fleet.choose(), body)):
            self.versions.add(page["version"])
            self.on_show.extend(item["id"] for item in page["items"][:1])
            for kind, detail in ledger.violations(ask, page, as_of):
                self.violations[kind] += 1
                if self.violations[kind] <= 10:
                    logging.error("%s over %s, at %s: %s", kind, transport, page["feed_position"], detail)

    def write(self, changes: list[Fields]) -> bool:
        """Whether the changes were acknowledged."""
        self.ledger.sending(changes)
        if answer := self.timed("http", "write", lambda: self._write_through_outage(changes)):
            self.ledger.acknowledge(changes, answer["feed_position"], time.monotonic())
        return bool(answer)

    def _write_through_outage(self, changes: list[Fields]) -> Any:
        end = time.monotonic() + self.options.store_outage
        while True:
            try:
                return self.fleet.choose().http("POST", "/v1/items", {"items": changes})
            except CallFailed as error:
                if str(error) != "store_unavailable" or time.monotonic() > end:
                    raise
            self.retried_writes += 1
            time.sleep(0.5)

    def outcome(self) -> dict[str, Any]:
        entries = self.environment.stats.entries.values()
        calls = {f"{each.method} {each.name}": each for each in entries if each.num_requests}
        p99 = {name: each.get_response_time_percentile(0.99) for name, each in calls.items()}
        slow = [name for name in calls if name.endswith("recommend") and p99[name] > self.options.p99_ms]
        faults = [
            *(f"{kind}: {count}" for kind, count in self.violations.items()),
            *(f"{name}: {each.num_failures} failed" for name, each in calls.items() if each.num_failures),
            *(f"{name}: p99 is {p99[name]} ms, over {self.options.p99_ms:g}" for name in slow),
            *(f"the load test raised {each['msg']}" for each in self.environment.runner.exceptions.values()),
            *([] if calls else ["no call was made"]),
        ]
        return {
            "calls": {name: each.num_requests for name, each in calls.items()},
            "p99_ms": p99,
            "versions_served": len(self.versions),
            "retried_writes": self.retried_writes,
            "faults": faults,
        }


run: Run


@events.init.add_listener
def begin(environment: Environment, **_: Any) -> None:
    global run
    if not isinstance(environment.runner, LocalRunner):
        raise SystemExit("error: the checks need all users in one process")
    try:
        run = Run(environment)
    except (CallFailed, OSError, ValueError) as error:
        raise SystemExit(f"error: cannot start on {environment.parsed_options.targets}: {error}") from None


@events.quitting.add_listener
def finish(environment: Environment, **_: Any) -> None:
    # After a signal, locust gets here with the users still running, and a later change would never be undone.
    environment.runner.stop()
    if run.undo:
        run.write(list(run.undo.values()))
    outcome = run.outcome()
    for fault in outcome["faults"]:
        logging.error(fault)
    if run.options.report:
        Path(run.options.report).write_text(json.dumps(outcome))
    environment.process_exit_code = 1 if outcome["faults"] else 0


class Paced(User):
    abstract = True

    def wait_time(self) -> float:
        return constant_throughput(run.options.pace)(self)


class RestUser(Paced):
    weight = 2

    @task
    def recommend(self) -> None:
        run.recommend("http", lambda worker, body: worker.http("POST", "/v1/recommend", body))


class GrpcUser(Paced):
    @task
    def recommend(self) -> None:
        run.recommend("grpc", Worker.grpc_recommend)


class ChurnUser(Paced):
    """Sells out and reprices what is being recommended, adds items, and later undoes each change."""

    fixed_count = 1  # Writes are acknowledged in the order of their positions only if they take turns.

    def on_start(self) -> None:
        self._next_arrival = time.monotonic()

    @task
    def churn(self) -> None:
        due = list(run.undo.values())[:-MOST_CHANGED]
        shown = {id for id in run.on_show if id in run.ledger.items and run.ledger.items[id].indexed}
        untouched = sorted(shown - run.undo.keys())
        changes = due + [self._change(id) for id in random.sample(untouched, min(2, len(untouched)))]
        if shown and time.monotonic() >= self._next_arrival:
            self._next_arrival = time.monotonic() + NEW_ITEM_SECONDS
            changes.append(self._arrival(like=shown.pop()))
        if changes and run.write(changes):  # An undo that fails stays on the list, and is sent again.
            for change in due:
                del run.undo[change["id"]]

    def _change(self, id: str) -> Fields:
        item = run.ledger.items[id]
        run.undo[id] = {"id": id, "available": item.available, "price": item.fields["price"]}
        if random.random() < 0.6:
            return {"id": id, "available": False}
        return {"id": id, "price": round(random.lognormvariate(3.2, 0.8), 2)}

    def _arrival(self, like: str) -> Fields:
        id = f"load-{secrets.token_hex(6)}"
        run.undo[id] = {"id": id, "_delete": True}
        return {"id": id, "available": True, **run.ledger.items[like].fields}


def _read_key(path: str | None) -> str | None:
    if path is None:
        return None
    for key in json.loads(Path(path).read_text("utf-8-sig")):
        if {"query", "write"} <= set(key["scopes"]):
            return str(key["key"])
    raise ValueError(f"{path} has no key with the scopes query and write")


def _read_catalog(worker: Worker) -> Iterator[tuple[str, Item]]:
    if lacking := set(FIELDS) - worker.http("GET", "/v1/schema")["attributes"].keys():
        raise ValueError(f"the catalog has no {min(lacking)}; fit loadtest/traffic.py to its attributes")
    query = {"limit": 1000}
    for _ in range(MOST_ITEMS // 1000):
        listed = worker.http("GET", f"/v1/items?{urlencode(query)}")
        for item in listed["items"]:
            yield item["id"], Item(item["fields"], item["available"], item["state"] == "indexed")
        if not listed.get("next_cursor"):
            return
        query["cursor"] = listed["next_cursor"]
