"""How far a replica has read the feed, and which entries it has missed.

A read from a trimmed or recreated stream skips the missing entries with no error. So a cursor counts the
entries that it has passed, and compares its count with the feed's own at every read.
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
        """Whether the feed has lost entries that this cursor has seen, and no epoch records that yet.

        It was flushed, deleted or restored from an older copy. A new epoch tells all other replicas.
        """
        state = chunk.state
        if chunk.anchored or self.position == START or state.epoch > self.position:
            return False
        if state.last < self.position:
            return True
        if START < state.first < self.position:
            return state.deleted < self.position
        return self.count is not None and state.removed < self.count

    def is_lost(self, chunk: Chunk) -> bool:
        """Whether the feed has lost this cursor's last entry, other than by a trim."""
        return self.is_past_the_end(chunk) or (not chunk.anchored and chunk.state.epoch > self.position)

    def is_cut_off(self, state: FeedState) -> bool:
        """Whether some entry that follows this cursor is gone, given that its count is known."""
        trimmed = self.count is not None and state.removed > self.count
        return trimmed or max(state.epoch, state.deleted) > self.position

    def after(self, chunk: Chunk) -> Self:
        """The cursor once `chunk`, which was read from here, has been applied."""
        state, gaps, count = chunk.state, self.gaps, self.count
        if self.is_cut_off(state) or (count is None and not chunk.anchored):
            oldest = START if chunk.anchored else state.last if state.first == START else state.first
            gap = Gap(self.position, max(state.epoch, state.deleted, oldest))
            if gap.after < gap.until and not any(gap.within(known) for known in gaps):
                gaps += (gap,)
            count = None
        if not chunk.more:
            return type(self)(state.last, state.added, gaps, self.sid_map)
        count = None if count is None else count + len(chunk.entries)
        return type(self)(chunk.entries[-1].position, count, gaps, self.sid_map)

    def with_gaps_closed(self, since: Position) -> Self:
        """The cursor once the whole catalog has been sent again, starting after `since`."""
        return replace(self, gaps=tuple(gap for gap in self.gaps if gap.until > since))

    def covers(self, other: Self) -> bool:
        """Whether this cursor, which has come at least as far, has seen every entry that `other` has."""
        return all(
            gap.after >= other.position or any(gap.within(known) for known in other.gaps) for gap in self.gaps
        )
