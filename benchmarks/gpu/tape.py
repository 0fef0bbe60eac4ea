"""The GPU's code path with the device's work left out: each graph gives back an answer that was recorded.

It uses only what commit 4395135 has too, so that both checkouts are timed by the same code.
"""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any
from unittest import mock

import numpy as np
import torch

from espalier.search.gpu import loading, step
from espalier.search.gpu.graphs import Bucket
from espalier.search.gpu.kernel import FusedKernel
from espalier.search.tensor import TensorKernel

DEVICE = "cpu:0"
_CALLS = 5  # In one turn. The first follows the other contender, and so finds cold caches.


@contextmanager
def unchecked() -> Iterator[None]:
    """Load a kernel without its start-up check, since no Triton kernel is going to run."""
    with mock.patch.multiple(loading, check_step=mock.DEFAULT, check_model=mock.DEFAULT):
        yield


def record(kernel: FusedKernel, batch: Callable[[], list[Any]]) -> tuple[Callable[[], object], list[Bucket]]:
    """What repeats `batch` with the host's work alone, and the graphs that it replays.

    The answers are real: the torch kernel computes them once.
    """
    runner, plain, launch = kernel.graphs, TensorKernel(kernel.trie), kernel._launch
    runner._staging.words = runner._staging.words.to("meta")  # The copy to the device is the device's work.
    buckets, answers = [], []

    def recording(decoder: Any, group: np.ndarray, queries: Any, constraints: Any, reach: Any) -> Any:
        widths = np.where(np.isin(np.arange(len(queries)), group), reach.widths, 0)
        found = plain.run(decoder, queries, constraints, reach._replace(widths=widths))
        buckets.append(bucket := runner.bucket_for(decoder, Bucket(len(group), int(widths.max()))))
        answers.append(torch.zeros(sum(step._spans(*bucket)), dtype=torch.int32))
        counts, pruned, *columns = (field.numpy() for field in step.split_answer(answers[-1], *bucket))
        counts[: len(group)], pruned[: len(group)] = np.diff(found.offsets)[group], found.pruned[group]
        kept = (np.arange(bucket.width) < counts[:, None]).ravel()
        for column, values in zip(columns, (found.items, found.scores, found.bounds), strict=True):
            column[kept] = values
        return launch(decoder, group, queries, constraints, reach)

    runner._graphs = dict.fromkeys(runner._graphs, lambda: answers[-1])
    with mock.patch.object(kernel, "_launch", recording):
        expected = batch()
    graphs = dict.fromkeys(runner._graphs, partial(next, cycle(answers)))

    def replay() -> list[Any]:
        runner._graphs = graphs
        return batch()

    if not answers or replay() != expected or not all(page.items for page in expected):
        raise SystemExit("the recorded answers do not give the same pages")
    return replay, buckets


def collect_as_a_worker() -> None:
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


def turn_seconds(batch: Callable[[], object]) -> float:
    """The median CPU time of a few batches, which includes freeing their pages."""
    times = []
    for _ in range(_CALLS):
        started = time.thread_time()
        batch()
        times.append(time.thread_time() - started)
    return float(np.median(times))
