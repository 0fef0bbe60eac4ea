"""What histories need of a store: two records for each user, replaced only if neither has changed."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from espalier.events.stage import Stage


class Stored(NamedTuple):
    history: bytes | None
    erasure: bytes | None


class Write(NamedTuple):
    user: str
    old: Stored
    new: Stored
    logged: bytes = b""  # Its part of the entry that is staged with it.
    erases: bool = False


class HistoryStore(Protocol):
    """Any thread may call. Calls block for a few seconds at most, and raise StoreUnavailable or Damaged."""

    @property
    def stage(self) -> Stage: ...

    def histories(self, users: Sequence[str]) -> list[bytes | None]: ...

    def get(self, users: Sequence[str]) -> list[Stored]: ...

    def compare_and_set(self, writes: Sequence[Write], seconds: float, kind: str) -> list[str]:
        """Keep each new history for `seconds`, and each erasure for good, and stage one entry of `kind`.

        Return the users whose records were no longer the old ones. Nothing of theirs is written or staged,
        and the writes of a move fail together.
        """

    def users(self, cursor: str | None, most: int) -> tuple[list[str], str | None]:
        """Some of the users who have a history, and the cursor of the rest. A user may come twice."""

    def purge(self) -> None:
        """Take deleted histories out of the store's files, where that is in our power."""

    def check(self) -> list[str]:
        """The ways in which the store can lose an acknowledged write. It refuses one known to be unsafe."""

    def warnings(self) -> list[str]:
        """What is wrong with the store just now. It never blocks."""

    def close(self) -> None: ...


def hash_of(user: str) -> bytes:
    """What stands for a user where the ID must not be kept."""
    return hashlib.blake2s(user.encode(), digest_size=16).digest()
