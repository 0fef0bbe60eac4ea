"""What histories need of a store: a record for each user, replaced only if it has not changed."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Swap(NamedTuple):
    user: str
    old: bytes | None
    new: bytes


class Store(Protocol):
    """Any thread may call. Calls block for a few seconds at most, and raise only StoreUnavailable."""

    def get(self, users: Sequence[str]) -> list[bytes | None]: ...

    def swap(self, swaps: Sequence[Swap], seconds: float) -> list[str]:
        """Keep each new record for `seconds`. Return the users whose record was no longer the old one."""

    def delete(self, user: str) -> None: ...

    def close(self) -> None: ...
