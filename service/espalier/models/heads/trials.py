"""Measuring heads on states that they were not fitted to, in order to pick the fastest."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from espalier.models.heads.bounded import BoundedHead
from espalier.models.heads.cluster import ClusterHead
from espalier.models.heads.dense import Head

BEAM = 32  # States in a timed call.
TOP = 10
_ROUNDS = 5


@dataclass(frozen=True)
class HeadTiming:
    head: Head
    milliseconds: float  # For log Z of BEAM states.
    opened: float  # The mean share of rows scored in float32 for log Z,
    opened_for_top: float  # and for the exact top TOP.
    fallback_rate: float
    width: float  # The median width of the interval around log Z.
    slack: float | None  # For the median row, how far its group's ceiling is above its best logit.
    radii: tuple[float, float] | None  # That of the median row's cluster, and the largest.


def try_heads(heads: Sequence[Head], states: Tensor) -> list[HeadTiming]:
    """The heads take turns on each beam of `states`, so that a busy machine slows them alike."""
    beams = states.split(BEAM)[:_ROUNDS]
    seconds = [[_fastest_call(head, beam) for head in heads] for beam in beams]
    return [
        _describe(head, states, 1e3 * sum(taken) * BEAM / sum(map(len, beams)))
        for head, taken in zip(heads, zip(*seconds, strict=True), strict=True)
    ]


def _fastest_call(head: Head, states: Tensor) -> float:
    def call() -> float:
        start = time.perf_counter()
        head.log_partition(states).low.cpu()  # The copy waits for a GPU.
        return time.perf_counter() - start

    return min(call(), call())


def _describe(head: Head, states: Tensor, milliseconds: float) -> HeadTiming:
    partition, rows = head.log_partition(states), len(head.layer)
    slack = radii = None
    if isinstance(head, BoundedHead):
        sample = states[:BEAM]
        pairs = zip(head.bounds(sample).ceiling, head.layer.logits(sample), strict=True)
        heights = torch.stack([ceiling - head.group_max(logits) for ceiling, logits in pairs])
        slack = float(heights.mean(0).repeat_interleave(head.sizes).median())
    if isinstance(head, ClusterHead):
        radii = float(head.radii.repeat_interleave(head.sizes).median()), float(head.radii.max())
    return HeadTiming(
        head,
        milliseconds,
        opened=float(partition.opened.double().mean()) / rows,
        opened_for_top=float(head.top_k(states, min(TOP, rows)).opened.double().mean()) / rows,
        fallback_rate=float(partition.fell_back.double().mean()),
        width=float((partition.high - partition.low).median()),
        slack=slack,
        radii=radii,
    )
