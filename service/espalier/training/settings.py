"""What a user can ask of a training run, and the defaults that follow from the data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from espalier.training.events import EventLog, Split


@dataclass(frozen=True)
class Settings:
    split: Split | None = None  # How to hold out validation and test events.
    cold: float = 0.0  # The share of items, newest first, to keep out of training.
    epochs: int | None = None  # If given, all of them run.
    seed: int = 0
    text_columns: Sequence[str] | None = None  # By default, every attribute of text or lists.
    embedding_column: str | None = None

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        """Those in a model's record of its training."""
        stored = cls(**record.get("settings", {}))
        return replace(stored, split=stored.split and Split(stored.split))

    def following(self, earlier: Self) -> Self:
        """With the content columns of an earlier run, unless these settings name their own."""
        if self.text_columns is not None or self.embedding_column:
            return self
        return replace(self, text_columns=earlier.text_columns, embedding_column=earlier.embedding_column)


def plan_window(events: EventLog) -> int:
    """Long enough for the whole history of nine events in ten, within bounds that keep requests quick."""
    return int(np.clip(np.quantile(np.arange(len(events)) - events.firsts, 0.9), 16, 64))


def plan_batch(events: EventLog) -> int:
    """Events in a step. A small log still gets dozens of steps in each epoch."""
    return int(np.clip(len(events) // 64, 64, 1024))


def plan_epochs(events: EventLog, refreshing: bool) -> int:
    """Fewer for a longer log, so that time grows with its square root, and fewer again in a refresh."""
    epochs = min(6000 / math.sqrt(len(events)), 20)
    return max(3, round(epochs / 2 if refreshing else epochs))


def plan_validation(events: EventLog) -> int:
    """The most events to rank after each epoch, which keeps that a small part of the run."""
    return int(np.clip(len(events) // 16, 1000, 10_000))
