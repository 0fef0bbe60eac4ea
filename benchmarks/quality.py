"""Recall@10 and NDCG@10 on public data sets: `espalier train` with its defaults, beside simple rules."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from benchmarks import harness

if TYPE_CHECKING:
    import pyarrow as pa

    from benchmarks.quality_protocols import Protocol
    from espalier.training.evaluation import Trial

T = TypeVar("T")

_SETS = ("beauty", "ml-1m", "grocery", "google-store")
_QUICK_EVENTS = 5000


@dataclass(frozen=True)
class Run:
    """One data set, and what is asked of it."""

    folder: Path
    options: argparse.Namespace

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    def read(self) -> "tuple[Protocol, pa.Table, Trial]":
        """The protocol, the table that the trial's log was made of, and the trial."""
        import numpy as np

        from benchmarks.quality_protocols import PROTOCOLS, files_in, some_users
        from espalier.cli.train import read_log
        from espalier.files import FileOptions
        from espalier.training.events import EventLog

        log, catalog = read_log(*files_in(self.folder), FileOptions())
        events = EventLog.of(log, catalog)
        if self.options.events:
            events = events.only(some_users(events, self.options.events))
            events = events.with_items(np.unique(events.items))
        protocol = PROTOCOLS[self.options.protocol or self.name]
        return protocol, log, protocol.trial(events, self.options.validation)

    def prepare(self, scratch: Path) -> tuple[str, list[str]]:
        """The name of the model that is needed, and the flags that train it.

        A split by user has one model for validation and test. Late visitors need one for each.
        """
        import pyarrow.parquet as pq

        from benchmarks.quality_protocols import as_file, files_in
        from espalier.files import write_items

        protocol, log, trial = self.read()
        (events, items), options = files_in(self.folder), self.options
        if options.events or protocol.split is None:
            events = scratch / "events.parquet"
            pq.write_table(as_file(log, trial.events if protocol.split else trial.training), events)
        if options.events or items is None:
            write_items(trial.events.catalog, items := scratch / "items.parquet")
        chosen = {name: getattr(options, name) for name in ("events", "epochs", "seed")}
        parts = [self.name, *(f"{name}-{value}" for name, value in chosen.items() if value)]
        parts += ["validation"] * (options.validation and protocol.split is None)
        flags = chosen | {"events": events, "items": items, "split": protocol.split}
        return "-".join(parts), [f"--{name}={value}" for name, value in flags.items() if value]

    def measure(self, model_folder: Path | None) -> dict[str, Any]:
        from espalier.training.evaluation import baselines_for, measure_baselines

        protocol, _, trial = self.read()
        measured = _measure_model(model_folder, trial, protocol.filter_seen) if model_folder else {}
        if self.options.only != "model":
            rivals = baselines_for(trial)
            if protocol.rule:
                rivals["rule"] = replace(rivals["own_counts"], choices=[protocol.rule])
            measured |= measure_baselines(rivals, trial, protocol.filter_seen)
        figures = {"tested_on": "validation" if self.options.validation else "test", "cases": len(trial.test)}
        for name, each in measured.items():
            figures |= {f"{name}_{metric}": each[metric] for metric in ("recall@10", "ndcg@10")}
        if ours := measured.get("model"):
            margin = ours["intervals"]["recall@10"][1] - ours["recall@10"]
            figures |= {"model_recall@10_margin": margin, "certified": ours["certified"]}
        return figures


def _measure_model(folder: Path, trial: "Trial", filter_seen: bool) -> dict[str, Any]:
    """Where several types are wanted, `model` is asked for the first. The other requests are also shown."""
    from espalier.models.builtin.model import BuiltinModel
    from espalier.models.folder import load_model
    from espalier.training.evaluation import measure_model
    from espalier.training.ranking import Ranker

    model = load_model(folder, "cpu")
    if not (isinstance(model, BuiltinModel) and trial.is_new_to(model)):
        raise SystemExit(f"{folder} was not trained on this set's training events alone; remove it")
    ranker = Ranker.of(model, trial.events, trial.eligible, "cpu")
    requests = {"model": trial.goals} | {f"model_for_{goal}": (goal,) for goal in trial.goals[1:]}
    requests |= {"model_with_no_goal": ()} if trial.goals else {}
    return {
        name: measure_model(ranker, replace(trial, goals=goals), filter_seen)
        for name, goals in requests.items()
    }


def _train(flags: list[str], model: Path) -> dict[str, float]:
    """What the whole command cost, from reading the files to writing the model. A kept model is reused."""
    # The cost is written last, so that an interrupted run's model is never taken for a finished one.
    kept = model.with_name(f"{model.name}.json")
    if kept.exists() and model.exists():
        harness.progress(f"reusing {model}")
        return dict(json.loads(kept.read_text()))
    harness.progress(f"training {model}")
    kept.unlink(missing_ok=True)
    command = [sys.executable, "-m", "espalier", "train", *flags, f"--out={model}", "--device=cpu"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=sys.stderr) as training:
        _, status, usage = os.wait4(training.pid, 0)
    if status:
        raise SystemExit(f"training {model} failed")
    cost = {
        "training_seconds": time.perf_counter() - started,
        "training_cpu_seconds": usage.ru_utime + usage.ru_stime,
        "training_peak_gb": usage.ru_maxrss * 1024 / 1e9,
    }
    kept.write_text(json.dumps(cost))
    return cost


def _apart(step: Callable[[Any], T], argument: Any) -> T:
    """A child's peak memory starts at its parent's, so this process must never hold a data set."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(step, argument).result()


def _figures(run: Run) -> dict[str, Any]:
    if run.options.only == "baselines":
        return _apart(run.measure, None)
    with tempfile.TemporaryDirectory() as scratch:
        name, flags = _apart(run.prepare, Path(scratch))
        models = run.options.models or Path(scratch)
        models.mkdir(parents=True, exist_ok=True)
        cost = _train(flags, models / name)
        harness.progress(f"ranking {run.name}")
        return _apart(run.measure, models / name) | cost


def _ratios(sections: dict[str, dict[str, Any]]) -> dict[str, float]:
    ratios = {}
    for name, figures in sections.items():
        recalls = (value for key, value in figures.items() if _is_a_baselines_recall(key))
        if (best := max(recalls, default=0)) and "model_recall@10" in figures:
            ratios[f"{name}_over_best_baseline"] = figures["model_recall@10"] / best
    return ratios


def _is_a_baselines_recall(key: str) -> bool:
    return key.endswith("_recall@10") and not key.startswith("model")


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("folders", nargs="*", type=Path, help="data sets; by default, those under --data")
    flags.add_argument("--protocol", choices=_SETS, help="by default, each folder's name")
    flags.add_argument("--validation", action="store_true", help="measure without the test events")
    flags.add_argument("--models", type=Path, help="keep models in this folder, and reuse those that it has")
    flags.add_argument("--only", choices=("model", "baselines"))
    flags.add_argument("--events", type=int, help="take random users who have this many events together")
    flags.add_argument("--epochs", type=int)
    flags.add_argument("--seed", type=int)
    options = flags.parse_args()
    found = [options.data / name for name in _SETS if (options.data / name).is_dir()]
    if options.quick:
        options.events, options.epochs, found = (
            options.events or _QUICK_EVENTS,
            options.epochs or 1,
            found[:1],
        )
    runs = [Run(folder, options) for folder in options.folders or found]
    if not runs:
        flags.error(f"{options.data} has none of {', '.join(_SETS)}")
    if unknown := [run.name for run in runs if (options.protocol or run.name) not in _SETS]:
        flags.error(f"{unknown[0]} is no known set, so it needs --protocol")
    sections = {run.name: _figures(run) for run in runs}
    harness.report(sections, _ratios(sections), options.json)


if __name__ == "__main__":
    main()
