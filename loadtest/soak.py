"""Two workers and a builder on one Redis, under locust, through churn, swaps and restarts. All on loopback.

It exits with 1 after a wrong answer, a failed call on a ready worker, or growing memory.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.workers import own_mib
from espalier import Client
from loadtest.stack import Stack, program

SETTINGS = {"ESPALIER_LINGER": "5", "OMP_NUM_THREADS": "1"}
OUTAGE_SECONDS = 3
MOST_GROWTH = 1.1
# Shares of the run. Memory is compared between two spans in which the workers are the same processes.
ROLLING_RESTART, REDIS_RESTART = 0.15, 0.55
MODEL_SWAPS = (0.05, 0.1, 0.35, 0.4, 0.45, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9)
EARLY, LATE = (0.4, 0.5), (0.9, 1.0)


class Soak:
    def __init__(self, stack: Stack) -> None:
        self._stack, self._other = stack, stack.folder / "other"
        self._watched = {each.log.stem: each for each in (stack.builder, *stack.workers)}
        self._done: Counter[str] = Counter()
        self._faults: list[str] = []

    def prepare(self) -> None:
        self._stack.up(**SETTINGS)
        _espalier("demo", "--prepare", "--epochs=1", f"--folder={self._other}")  # For its model.

    def run(self, seconds: int, users: int) -> dict[str, Any]:
        plan: list[tuple[float, Callable[[], None]]] = [
            (ROLLING_RESTART, self.restart_workers),
            (REDIS_RESTART, self.restart_redis),
            *((share, self.swap_model) for share in MODEL_SWAPS),
        ]
        plan.sort(key=lambda step: step[0])
        # No latency threshold: a request with min_feed_position may wait for Redis to come back.
        limits = "--store-outage=30", "--p99-ms=inf"
        locust = self._stack.start_locust(f"--run-time={seconds}s", f"--users={users}", *limits)
        start, memory = time.monotonic(), []
        while (share := (time.monotonic() - start) / seconds) < 1:
            if plan and plan[0][0] <= share:
                action = plan.pop(0)[1]
                print(f"{share * seconds:4.0f} s: {action.__name__}", file=sys.stderr, flush=True)
                action()
                self._done[action.__name__] += 1
            memory.append((share, {name: own_mib(each.process.pid) for name, each in self._watched.items()}))
            time.sleep(1)
        if locust.wait(120):
            print(locust.log.read_text(), file=sys.stderr)
        outcome = json.loads((self._stack.folder / "locust.json").read_text())
        faults = outcome.pop("faults") + [f"no time was left for {action.__name__}" for _, action in plan]
        mib = self._compare(memory)
        return {**outcome, "done": self._done, "early_and_late_mib": mib, "faults": faults + self._faults}

    def restart_workers(self) -> None:
        for worker in self._stack.workers:
            if status := worker.stop():
                self._faults.append(f"{worker.log.stem} exited with {status}")
            worker.start(**SETTINGS).until_healthy()

    def restart_redis(self) -> None:
        self._stack.redis.kill()
        time.sleep(OUTAGE_SECONDS)
        self._stack.redis.start().until_healthy()

    def swap_model(self) -> None:
        url, key = self._stack.workers[0].url(), self._stack.key("operator")
        if self._done["swap_model"] == 0:
            model = self._other / "shop/model"
            _espalier("versions", "publish", f"--model={model}", f"--url={url}", f"--key={key}")
            return
        with Client(url, key) as client:
            newest, *older = client.versions().versions
            client.activate(next(version.number for version in older if version.model != newest.model))

    def _compare(self, memory: list[tuple[float, dict[str, float]]]) -> dict[str, list[int]]:
        spans = [[mib for share, mib in memory if low <= share < high] for low, high in (EARLY, LATE)]
        if not all(spans):
            self._faults.append("the run was too short to compare memory")
            return {}
        medians = {
            name: [round(statistics.median(mib[name] for mib in span)) for span in spans]
            for name in self._watched
        }
        for name, (early, late) in medians.items():
            if late > MOST_GROWTH * early:
                self._faults.append(f"{name} grew from {early} to {late} MiB")
        return medians


def _espalier(*arguments: str) -> None:
    subprocess.run([program("espalier"), *arguments], stdout=sys.stderr, check=True, timeout=600)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--seconds", type=int, default=600)
    flags.add_argument("--users", type=int, default=11, help="each makes 5 calls a second; one is the churn")
    options = flags.parse_args()
    with tempfile.TemporaryDirectory(prefix="espalier-soak-") as folder, Stack(Path(folder), 2) as stack:
        soak = Soak(stack)
        soak.prepare()
        outcome = soak.run(options.seconds, options.users)
    print(json.dumps(outcome, indent=1))
    sys.exit(1 if outcome["faults"] else 0)


if __name__ == "__main__":
    main()
