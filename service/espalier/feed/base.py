"""What we ask of the store that holds the feed, the active version's name and the builder's lease."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from espalier.catalog.schema import shown
from espalier.errors import InvalidInput

# A read stops at the first of these limits, but returns at least one entry if there is one.
CHUNK_ENTRIES = 512
CHUNK_BYTES = 1 << 20


class Position(NamedTuple):
    """An entry's ID, as Redis Streams make them: when it was appended, and a count within the millisecond."""

    millis: int = 0
    sequence: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([0-9]{1,20})(?:-([0-9]{1,20}))?", text)
        if match is None:
            raise InvalidInput(f"{shown(text)} is not a feed position, which looks like 1767225600000-0")
        return cls(int(match[1]), int(match[2] or 0))

    def __str__(self) -> str:
        return f"{self.millis}-{self.sequence}"


START = Position()


Mark = tuple[Position, int]  # Tells an entry from another at its position, within one process.


class Entry(NamedTuple):
    position: Position
    fields: Mapping[bytes, bytes]

    @property
    def mark(self) -> Mark:
        return self.position, hash(tuple(self.fields.items()))


@dataclass(frozen=True, slots=True)
class FeedState:
    """The state of a feed at one instant. What does not exist yet is empty, zero or START."""

    store_id: str
    pointer: str  # The name of the version to serve, and after a dot the store's format.
    epoch: Position  # The `_epoch` entry that was appended when the feed last lost its newest entries.
    added: int  # How many entries were ever appended.
    removed: int  # How many of those are gone.
    first: Position  # The oldest entry that is left.
    last: Position  # The newest entry ever appended, even if it is gone.
    deleted: Position  # The newest entry that was taken out of the middle, as XDEL does.
    restarted: bool = False  # Whether a restart may have lost entries, and no epoch has begun since.

    @property
    def active(self) -> str:
        return self.pointer.partition(".")[0]


@dataclass(frozen=True, slots=True)
class Chunk:
    """What one read returns: consecutive entries, and the feed's state at that moment."""

    state: FeedState
    anchored: bool  # Whether the entry that the read started after is still there.
    entries: list[Entry]
    more: bool  # Whether more entries follow, which did not fit.
    source: str = field(default="", compare=False)  # It changes whenever another server may have answered.
    confirmed: bool = field(default=True, compare=False)  # False if a failover might still lose it.


class Feed(ABC):
    """Each method is atomic and thread-safe, and works or raises StoreUnavailable in bounded time."""

    @abstractmethod
    def append(self, fields: Mapping[str, str]) -> Position:
        """Add one entry. It is never sent twice, so after an error it may or may not be there."""

    @abstractmethod
    def read(self, after: Position, most: int = CHUNK_ENTRIES) -> Chunk:
        """The entries that follow `after`, with the state that tells whether any are missing."""

    def state(self) -> FeedState:
        return self.read(Position(2**63 - 1)).state  # No entry comes after that position.

    @abstractmethod
    def wait(self, after: Position, seconds: float) -> None:
        """Return once there may be an entry after `after`, or `seconds` have passed."""

    @abstractmethod
    def trim(self, before: Position) -> None:
        """Drop the entries that are older than `before`."""

    def is_full(self) -> bool:
        """Whether entries are refused for lack of room that a trim could make."""
        return False

    @abstractmethod
    def acquire(self, holder: str, seconds: float) -> bool:
        """Take the lease for `seconds` if it is free, or extend it if `holder` has it."""

    @abstractmethod
    def release(self, holder: str) -> None:
        """Give up the lease, if `holder` still has it."""

    @abstractmethod
    def publish(self, holder: str, parent: str, store_id: str, name: str, fields: Mapping[str, str]) -> bool:
        """If `holder` has the lease and the pointer is `parent`, set it to `name` and append `fields`."""

    @abstractmethod
    def restore(self, store_id: str, name: str) -> None:
        """Set the pointer to `name`, unless it sorts after that, or the feed belongs to another store."""

    @abstractmethod
    def begin_epoch(self, seen: Position, after: Position, fields: Mapping[str, str]) -> None:
        """If the epoch is still `seen`, begin a new one by appending `fields` at a position past `after`."""

    def confirm(self) -> None:
        """Return only if a failover would keep every entry that can be read now."""
        return

    def confirm_read(self, source: str, position: Position) -> bool:
        """As `confirm`, for what `source` gave up to `position`. False if the server may have changed."""
        return True

    @abstractmethod
    def warnings(self) -> list[str]:
        """The ways in which this store can lose an acknowledged entry. Raises InvalidInput if it is unfit."""

    @abstractmethod
    def close(self) -> None: ...
