"""What a user can ask of a training run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from espalier.training.events import Split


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
