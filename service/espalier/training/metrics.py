"""Recall and NDCG, where each case wants a set of items."""

from typing import Any

import numpy as np

from espalier.arrays import Floats, Ints
from espalier.training.cases import Cases

CUTOFFS = (1, 5, 10, 20)
_Z_95 = 1.96


def recall(ranked: Ints, cases: Cases, k: int) -> Floats:
    """For each row of `ranked` [cases, places], the share of its case's distinct items in the first `k`."""
    found, wanted = _gains(ranked, cases, np.ones(k))
    return found / wanted


def ndcg(ranked: Ints, cases: Cases, k: int) -> Floats:
    discounts = 1 / np.log2(2 + np.arange(k))
    found, wanted = _gains(ranked, cases, discounts)
    return np.asarray(found / discounts.cumsum()[np.minimum(wanted, k) - 1])


def summarise(ranked: Ints, cases: Cases, users: Ints, eligible: int) -> dict[str, Any]:
    """Each metric by name, the share of `eligible` items in any top 10, and 95% `intervals` by name."""
    measured = {
        f"{metric.__name__}@{k}": metric(ranked, cases, k) for metric in (recall, ndcg) for k in CUTOFFS
    }
    top = ranked[:, :10]
    return {
        **{name: float(values.mean()) for name, values in measured.items()},
        "coverage@10": len(np.unique(top[top >= 0])) / eligible,
        "intervals": {name: interval(values, users) for name, values in measured.items()},
    }


def interval(values: Floats, users: Ints) -> tuple[float, float]:
    """A normal interval for the mean. One user's events are alike, so users are the independent samples."""
    mean = float(values.mean())
    deviations = np.bincount(np.unique(users, return_inverse=True)[1], values - mean)
    margin = _Z_95 * float(np.linalg.norm(deviations)) / len(values)
    return max(mean - margin, 0.0), min(mean + margin, 1.0)


def _gains(ranked: Ints, cases: Cases, worth: Floats) -> tuple[Floats, Ints]:
    """For each case, the total `worth` [k] of its wanted items' places, and how many it wants."""
    numbers, places = cases.distinct()
    hits = ranked[numbers, : len(worth)] == cases.items[places, None]
    return np.asarray(np.bincount(numbers, hits @ worth), float), np.bincount(numbers)
