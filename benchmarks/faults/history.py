"""What a user's stored history must hold, may hold, and must not.

No call reads a history back. But a page lists the IDs in it that name no item, so each call that adds events
includes a marker: an event with an ID of that kind, used only once.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

MARKER = "marker-"


@dataclass(frozen=True)
class History:
    kept: frozenset[str] = frozenset()  # Acknowledged, and not erased since.
    doubtful: frozenset[str] = frozenset()  # Sent, or under an erasure, with no acknowledgement.

    def adding(self, ids: Iterable[str]) -> tuple[Self, Self]:
        """The history once these events are sent, and once they are acknowledged."""
        new = frozenset(ids)
        return type(self)(self.kept, self.doubtful | new), type(self)(self.kept | new, self.doubtful)

    def erasing(self) -> tuple[Self, Self]:
        return type(self)(doubtful=self.kept | self.doubtful), type(self)()

    def violations(self, unknown_ids: Iterable[str]) -> Iterator[tuple[str, str]]:
        found = {id for id in unknown_ids if id.startswith(MARKER)}
        for id in sorted(self.kept - found):
            if id.startswith(MARKER):
                yield "lost event", id
        for id in sorted(found - self.kept - self.doubtful):
            yield "lost erasure", id
