"""What a trainer can be told."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainerSettings:
    max_events: int = 5_000_000  # Only the newest are read, which bounds memory.
    device: str = "cpu"
