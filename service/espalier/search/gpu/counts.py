"""What the GPU path of this process has done. The totals only rise, across swaps too."""

from dataclasses import dataclass


@dataclass
class Counts:
    graph_replays: int = 0
    graph_misses: int = 0  # Passes that had no graph, and launched their kernels one by one.
    failed_checks: int = 0  # Versions left to the torch kernel, because the fused path failed its check.


COUNTS = Counts()
