"""Which parts a built-in model has, and how large they are. Training chooses them from the log."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

MEMORY = 1000  # The newest events that the repeat term counts.
MOST_TYPES = 8
_MOST_WINDOW = 1024


@dataclass(frozen=True)
class Shape:
    """The defaults are a model that reads a sequence of items and nothing else."""

    group_codes: tuple[int, ...]  # Codes at each of the leading SID levels, which together name a group.
    window: int  # The newest events that attention reads.
    width: int = 64
    heads: int = 2
    hidden: int = 256
    depth: int = 1  # Attention blocks.
    types: tuple[str, ...] = ()  # The types of event that it can predict.
    typed: bool = False  # Whether it reads the types of a history's events.
    longest_wait: float = 0.0  # Seconds. It reads times unless this is 0, and a longer absence as this one.
    orders: bool = False  # Whether events with one time are one order, whose lines have no sequence.
    repeats: bool = False  # Whether it has the repeat term.
    prior: float = 0.0  # The mass of a new item that is like no known one, where the generator's is 1.

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        shape = cls(**{**stored, **{name: tuple(stored.get(name, ())) for name in ("group_codes", "types")}})
        if not (0 < shape.window <= _MOST_WINDOW and 0 < shape.depth <= 8 and len(shape.types) <= MOST_TYPES):
            raise ValueError("the network is too large")
        if not (shape.longest_wait >= 0 and 0 <= shape.prior <= 1):
            raise ValueError("the network's longest wait or prior is out of range")
        return shape

    @property
    def timed(self) -> bool:
        return self.longest_wait > 0

    @property
    def memory(self) -> int:
        """The newest events that any part reads."""
        return max(MEMORY, self.window) if self.repeats else self.window
