"""What a store remembers of its trainings: their figures, and so when the next is due."""

from datetime import datetime, timedelta
from enum import StrEnum
from itertools import takewhile
from typing import Annotated, Self, TypeAlias

import msgspec
from msgspec import Meta, Struct

from espalier.versions.folder import MODEL_NAME_LENGTH, VersionFolder

FILE = "trainings.json"
FORMAT = 1
KEPT = 200  # Trainings.
RETRY_SECONDS = 60.0

Timestamp: TypeAlias = Annotated[datetime, Meta(tz=True)]
# It becomes a path that is removed.
ModelName: TypeAlias = Annotated[str, Meta(pattern=f"^[0-9a-f]{{{MODEL_NAME_LENGTH}}}$")]


class Outcome(StrEnum):
    PUBLISHED = "published"
    WORSE = "worse"
    OVERTAKEN = "overtaken"  # The live model was changed meanwhile.
    WAITING = "waiting"  # For more events. It is not stored.
    FAILED = "failed"
    UNFINISHED = "unfinished"  # Stored at the start, so a kill leaves it.


class Figures(Struct, frozen=True):
    """One way of testing, and how the live model and the new one did."""

    cases: int
    live_ndcg: float
    new_ndcg: float
    live_recall: float
    new_recall: float


class Training(Struct, omit_defaults=True):
    started: Timestamp
    outcome: Outcome
    live: str  # The model that it refreshes.
    cause: str = ""  # Why nothing was published, unless the figures say it.
    events: int = 0  # Those of the log that it could use.
    tested_from: Timestamp | None = None
    tested_until: Timestamp | None = None
    figures: dict[str, Figures] = {}  # At 10 items, for `seen_filtered`, `seen_kept` or both.
    model: ModelName | None = None  # The new one, once it may be in the store.
    version: int | None = None
    seconds: float = 0.0

    def summary(self) -> str:
        """In plain words."""
        tests = "; ".join(
            f"NDCG@10 {each.new_ndcg:.4f} against the live model's {each.live_ndcg:.4f} "
            f"on {each.cases:,} cases, {name.replace('_', ' items ')}"
            for name, each in self.figures.items()
        )
        if self.outcome is Outcome.PUBLISHED:
            news = f"Published model {self.model} as version {self.version}, from {self.events:,} events."
        else:
            news = f"Kept model {self.live}: {self.cause}."
        return f"{news} {tests}." if tests else news


class Records(Struct):
    """Only the holder of the trainer's lease writes them."""

    format: int = FORMAT
    trainings: list[Training] = []  # Oldest first.
    # When the live model was first served, if it does not say how far its events went. Versions would tell,
    # but retention removes them.
    served_since: dict[str, Timestamp] = {}

    @classmethod
    def read(cls, folder: VersionFolder) -> Self:
        return folder.read_json(FILE, cls, FORMAT, "may be deleted") or cls()

    def write(self, folder: VersionFolder) -> None:
        del self.trainings[:-KEPT]
        folder.write_file(FILE, msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")

    @property
    def failures(self) -> int:
        """How many of the newest trainings in a row failed or broke off."""
        undone = (Outcome.FAILED, Outcome.UNFINISHED)
        return len(list(takewhile(lambda each: each.outcome in undone, reversed(self.trainings))))

    def seconds_until_due(self, every: float, now: datetime) -> float:
        """A period runs from the start of the last training, so a restart neither postpones nor adds one.

        One that did not finish is repeated at once, and then ever later: it may be what ran out of memory.
        """
        if not self.trainings or (last := self.trainings[-1].started) > now + timedelta(seconds=every):
            return 0.0  # The latter was written under a wrong clock.
        if self.failures:
            every = min(every, RETRY_SECONDS * (2 ** (self.failures - 1) - 1))
        return max(0.0, every - (now - last).total_seconds())
