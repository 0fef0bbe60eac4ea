"""What each further worker adds to `espalier serve`: answers, and memory. `benchmarks.serving` reports it."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import harness
from benchmarks.load import OK, Driver
from tests.support.server import Server

CORES = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Host:
    per_second: float
    per_cpu_second: float  # It stays fair where the driver shares a core with the workers.
    pss_mib: float  # Of every process, with the parent and the builder.


def serving(folder: Path, workers: int, *flags: object) -> Server:
    """On the last cores, one for each worker. The driver has the first."""
    harness.progress(f"--workers {workers}")
    return Server(
        folder, "--workers", workers, *flags, preexec_fn=lambda: os.sched_setaffinity(0, CORES[-workers:])
    )


def measure_host(server: Server, connect: Callable[[int, int], Driver], callers: int, seconds: float) -> Host:
    """`connect` takes a port and a number of connections."""
    processes = [parent := psutil.Process(server.process.pid), *parent.children()]
    with contextlib.closing(connect(int(server.url.rpartition(":")[2]), callers)) as driver:
        driver.patience = 0.01
        driver.closed_loop(callers, seconds / 4)
        before = _cpu_seconds(processes)
        run = driver.closed_loop(callers, seconds)
        spent = _cpu_seconds(processes) - before
    pss = sum(process.memory_full_info().pss for process in processes)
    return Host(run.per_second, run.statuses[OK] / spent, pss / 2**20)


def own_mib(pid: int) -> float:
    """Resident memory without the pages of files, which the OS may drop at any time and so hide a leak."""
    memory = psutil.Process(pid).memory_info()
    return (memory.rss - memory.shared) / 2**20


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
