"""How far a reader has come in the log, and which stretches it has missed.

A read from a trimmed or recreated stream skips ahead without a word. So a reader counts its entries,
and holds the count against the log's own at every read.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from espalier.inventory.log import START, Head, Page, Position


class Gap(NamedTuple):
    """Entries later than `after`, and no later than `until`, may be missing."""

    after: Position
    until: Position

    def within(self, other: "Gap") -> bool:
        return other.after <= self.after and self.until <= other.until

    def __str__(self) -> str:
        return f"{self.after} to {self.until}"


@dataclass(frozen=True, slots=True)
class Cursor:
    position: Position = START
    count: int | None = 0  # Entries up to `position`. After a gap it is unknown until the log's end.
    gaps: tuple[Gap, ...] = ()
    sid_map: str = ""  # The SID map that was active at `position`, which a bare `_sid` refers to.

    def is_past_the_end(self, page: Page) -> bool:
        """Whether the log has lost entries that this reader has seen, and nobody has marked that yet.

        It was flushed, deleted or restored from an older copy. A new epoch tells all other readers.
        """
        head = page.head
        if page.anchored or self.position == START or head.epoch > self.position:
            return False
        if head.last < self.position:
            return True
        if START < head.first < self.position:
            return head.deleted < self.position
        return self.count is not None and head.removed < self.count

    def is_lost(self, page: Page) -> bool:
        """Whether the log has lost this reader's last entry, other than by a trim, marked or not."""
        return self.is_past_the_end(page) or (not page.anchored and page.head.epoch > self.position)

    def is_cut_off(self, head: Head) -> bool:
        """Whether some entry that follows this cursor is gone, given that its count is known."""
        trimmed = self.count is not None and head.removed > self.count
        return trimmed or max(head.epoch, head.deleted) > self.position

    def after(self, page: Page) -> Self:
        """The cursor once `page`, which was read from here, has been applied."""
        head, gaps, count = page.head, self.gaps, self.count
        if self.is_cut_off(head) or (count is None and not page.anchored):
            oldest = START if page.anchored else head.last if head.first == START else head.first
            gap = Gap(self.position, max(head.epoch, head.deleted, oldest))
            if gap.after < gap.until and not any(gap.within(known) for known in gaps):
                gaps += (gap,)
            count = None
        if not page.more:
            return type(self)(head.last, head.added, gaps, self.sid_map)
        count = None if count is None else count + len(page.entries)
        return type(self)(page.entries[-1].position, count, gaps, self.sid_map)

    def mended(self, since: Position) -> Self:
        """The cursor once the whole catalog has been sent again, starting after `since`."""
        return replace(self, gaps=tuple(gap for gap in self.gaps if gap.until > since))

    def covers(self, other: Self) -> bool:
        """Whether this reader, which has come at least as far, has seen every entry that `other` has."""
        return all(
            gap.after >= other.position or any(gap.within(known) for known in other.gaps) for gap in self.gaps
        )
