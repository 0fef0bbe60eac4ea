"""How far a reader has come in the feed, and which stretches it has missed.

A read from a trimmed or recreated stream skips ahead without a word. So a reader counts its entries,
and holds the count against the feed's own at every read.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from espalier.feed.base import START, Chunk, FeedState, Position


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
    count: int | None = 0  # Entries up to `position`. After a gap it is unknown until the feed's end.
    gaps: tuple[Gap, ...] = ()
    sid_map: str = ""  # The SID map that was active at `position`, which a bare `_sid` refers to.

    def is_past_the_end(self, chunk: Chunk) -> bool:
        """Whether the feed has lost entries that this reader has seen, and nobody has marked that yet.

        It was flushed, deleted or restored from an older copy. A new epoch tells all other readers.
        """
        head = chunk.head
        if chunk.anchored or self.position == START or head.epoch > self.position:
            return False
        if head.last < self.position:
            return True
        if START < head.first < self.position:
            return head.deleted < self.position
        return self.count is not None and head.removed < self.count

    def is_lost(self, chunk: Chunk) -> bool:
        """Whether the feed has lost this reader's last entry, other than by a trim, marked or not."""
        return self.is_past_the_end(chunk) or (not chunk.anchored and chunk.head.epoch > self.position)

    def is_cut_off(self, head: FeedState) -> bool:
        """Whether some entry that follows this cursor is gone, given that its count is known."""
        trimmed = self.count is not None and head.removed > self.count
        return trimmed or max(head.epoch, head.deleted) > self.position

    def after(self, chunk: Chunk) -> Self:
        """The cursor once `chunk`, which was read from here, has been applied."""
        head, gaps, count = chunk.head, self.gaps, self.count
        if self.is_cut_off(head) or (count is None and not chunk.anchored):
            oldest = START if chunk.anchored else head.last if head.first == START else head.first
            gap = Gap(self.position, max(head.epoch, head.deleted, oldest))
            if gap.after < gap.until and not any(gap.within(known) for known in gaps):
                gaps += (gap,)
            count = None
        if not chunk.more:
            return type(self)(head.last, head.added, gaps, self.sid_map)
        count = None if count is None else count + len(chunk.entries)
        return type(self)(chunk.entries[-1].position, count, gaps, self.sid_map)

    def mended(self, since: Position) -> Self:
        """The cursor once the whole catalog has been sent again, starting after `since`."""
        return replace(self, gaps=tuple(gap for gap in self.gaps if gap.until > since))

    def covers(self, other: Self) -> bool:
        """Whether this reader, which has come at least as far, has seen every entry that `other` has."""
        return all(
            gap.after >= other.position or any(gap.within(known) for known in other.gaps) for gap in self.gaps
        )
