"""What every benchmark shares: its flags, one pinned core, interleaved timing and the report."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--quick", action="store_true", help="a smaller run that ends within 45 s")
    flags.add_argument("--json", action="store_true", help="print one JSON object")
    flags.add_argument(
        "--data", type=Path, default=Path("../shared/data"), help="the folder of public data sets"
    )
    return flags


def use_one_core() -> None:
    """Pin this process, and the threads that it starts from now on, to one core."""
    import torch

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)


def median_ms(
    contenders: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1
) -> dict[str, float]:
    """Each contender's median time per call. They take turns, so that noise falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            for _ in range(calls):
                start = time.perf_counter()
                run()
                times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(taken) for name, taken in times.items()}


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def report(sections: Mapping[str, Mapping[str, Any]], ratios: Mapping[str, float], as_json: bool) -> None:
    """Print flat sections of figures, then the ratios."""
    everything = {**sections, "ratios": ratios}
    if as_json:
        print(json.dumps(everything, indent=1))
        return
    for title, figures in everything.items():
        print(f"\n{title}")
        for name, value in figures.items():
            print(f"  {name:<44}{value:>12.4g}" if isinstance(value, float) else f"  {name:<44}{value!s:>12}")
