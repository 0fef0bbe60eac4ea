"""The host's CPU time for each request on a GPU worker, from item IDs to item IDs. It needs no GPU.

`host_us` is for beam 32, and `host_default_us` for default requests, with all the passes of their proofs.
"""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.gpu import tape
from benchmarks.gpu.engine import BEAM, make_items, make_requests, pages
from benchmarks.gpu.plan import FULL, QUICK, Plan
from benchmarks.random_model import random_model
from espalier.catalog.table import Catalog
from espalier.engine.retriever import Runtime
from espalier.engine.snapshot import Snapshot


def measure(plan: Plan, baseline: Path | None = None) -> tuple[dict[str, dict[str, float]], dict[str, float]]:
    harness.progress(f"host: {plan.shop:,} items")
    with ExitStack() as stack:
        theirs = baseline and stack.enter_context(_other_checkout(baseline.resolve(), plan))
        turns, figures = _own_turns(plan)
        if theirs:
            turns["host_4395135_us"] = theirs
        rounds = [{name: turn() for name, turn in turns.items()} for _ in range(plan.rounds)]
    figures |= {name: 1e6 * statistics.median(one[name] for one in rounds) / plan.batch for name in turns}
    if not baseline:
        return {"host_work": figures}, {}
    ratio = statistics.median(one["host_us"] / one["host_4395135_us"] for one in rounds)
    return {"host_work": figures}, {"host_over_4395135": ratio}


def _own_turns(plan: Plan) -> tuple[dict[str, Callable[[], float]], dict[str, float]]:
    items = make_items(plan.shop)
    model = random_model(items["id"], device=tape.DEVICE)
    snapshot = Snapshot.of(model, Catalog.from_arrow(items), Runtime(tape.DEVICE))
    with tape.unchecked():
        kernel = snapshot.default.kernel
    turns: dict[str, Callable[[], float]] = {}
    for name, beam in (("host_us", BEAM), ("host_default_us", None)):
        batch, buckets = tape.record(kernel, partial(pages, snapshot, make_requests(items, plan.batch, beam)))
        turns[name] = partial(tape.turn_seconds, batch)
    tape.collect_as_a_worker()
    return turns, {"default_beams_a_request": sum(queries * width for queries, width in buckets) / plan.batch}


@contextmanager
def _other_checkout(root: Path, plan: Plan) -> Iterator[Callable[[], float]]:
    command = [sys.executable, Path(__file__).with_name("host_4395135.py"), str(plan.shop), str(plan.batch)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(root / "service"), str(root)])}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables, text=True) as other:

        def turn() -> float:
            print(file=other.stdin, flush=True)
            if not (line := other.stdout.readline()):
                raise SystemExit(f"the baseline ended; is {root} a checkout of 4395135?")
            return float(line)

        yield turn


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--baseline", type=Path, help="a checkout of commit 4395135, to time in turns")
    options = flags.parse_args()
    harness.use_one_core()
    harness.report(*measure(QUICK if options.quick else FULL, options.baseline), options.json)


if __name__ == "__main__":
    main()
