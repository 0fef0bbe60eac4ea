"""What the heads of this process have done while serving. The totals only rise, across model swaps too."""

from dataclasses import dataclass


@dataclass
class Work:
    states: int = 0
    rows_opened: int = 0  # Output rows scored in float32, summed over states.
    fallbacks: int = 0  # States for which a bounded head gave up and scored every row.


WORK = Work()
