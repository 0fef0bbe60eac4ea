"""Which items, or users, may be written to now."""

import random
from collections.abc import Iterable

LATE_SECONDS = 5  # With every fault undone, a write that failed has landed by then, or never will.


class Turns:
    """Each key gets one write between two audits, so no later write can hide the loss of an earlier one.

    A write that failed may still land. Its key waits until it cannot, so a key's writes have one order.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self._free = set(keys)
        self._acknowledged: set[str] = set()
        self._failed: dict[str, float | None] = {}  # When the first audit after the failure began.

    def take(self, draws: random.Random, preferred: Iterable[str] = ()) -> str | None:
        if not (keys := self._free.intersection(preferred) or self._free):
            return None
        self._free.remove(key := draws.choice(sorted(keys)))
        return key

    def end(self, key: str, acknowledged: bool) -> None:
        if acknowledged:
            self._acknowledged.add(key)
        else:
            self._failed[key] = None

    def begin_audit(self, now: float) -> set[str]:
        """The keys to `release` once that audit is over."""
        began = {key: now if then is None else then for key, then in self._failed.items()}
        self._failed = {key: then for key, then in began.items() if now - then < LATE_SECONDS}
        due, self._acknowledged = self._acknowledged | (began.keys() - self._failed.keys()), set()
        return due

    def release(self, keys: set[str]) -> None:
        self._free |= keys
