"""Recall and NDCG, where each ranking has one right answer."""

from typing import Any

import numpy as np

from espalier.arrays import Floats, Ints

CUTOFFS = (1, 5, 10, 20)
_Z_95 = 1.96


def recall(ranked: Ints, wanted: Ints, k: int) -> Floats:
    """For each row of `ranked` [events, places], whether its item of `wanted` is in the first `k`."""
    return np.asarray((ranked[:, :k] == wanted[:, None]).any(1), float)


def ndcg(ranked: Ints, wanted: Ints, k: int) -> Floats:
    return np.asarray((ranked[:, :k] == wanted[:, None]) @ (1 / np.log2(2 + np.arange(k))))


def summarise(ranked: Ints, wanted: Ints, users: Ints, eligible: int) -> dict[str, Any]:
    """Each metric by name, the share of `eligible` items in any top 10, and 95% `intervals` by name."""
    measured = {
        f"{metric.__name__}@{k}": metric(ranked, wanted, k) for metric in (recall, ndcg) for k in CUTOFFS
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
