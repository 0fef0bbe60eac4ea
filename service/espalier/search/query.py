"""What a search is asked, and what it answers. Items are positions in the trie's order."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from espalier.index.bitmap import Bitmap


@dataclass(slots=True)
class Query:
    k: int = 10
    owner: int = 0  # Which of the decoder's histories to continue.
    mask: Bitmap | None = None  # The items allowed; None allows all.
    exclude: Collection[int] = ()
    candidates: Collection[int] | None = None
    bonuses: Sequence[tuple[Bitmap, float]] = ()  # Each adds its number to the rank of its members.
    beam: int | None = None  # One plain pass of this width, in place of a search for proof.
    exact: bool = False  # A far larger budget for the proof.
    floor: float = -math.inf  # A search may leave out the items that rank below this.


@dataclass(slots=True)
class Result:
    """min(k, eligible) items, best first."""

    items: list[int]
    scores: list[float | None]  # Without bonuses. None where the model gave no finite score.
    proven: int  # How many of the first items are known to be the best.

    @property
    def certified(self) -> bool:
        return self.proven == len(self.items)
