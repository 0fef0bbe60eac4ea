"""What a worker reports of itself, and of the store's versions."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from espalier.engine.snapshot import Snapshot
from espalier.feed.entries import Rejection
from espalier.versions.folder import Version, number_of
from espalier.versions.follower import Follower


@dataclass(frozen=True)
class Status:
    version: int
    active_version: int
    model: str
    feed_position: str
    feed_lag_seconds: float
    feed_connected: bool
    feed_gap: bool
    items: int
    indexed: int
    pending: int
    unplaced: int
    rejected_entries: int
    recent_rejections: list[Rejection]
    refused_version: str | None
    warnings: list[str]

    @classmethod
    def of(cls, follower: Follower, warnings: list[str]) -> Self:
        replica, progress, refusal = follower.replica, follower.progress, follower.refusal
        gaps, error = replica.cursor.gaps, progress.error
        indexed, pending, unplaced = _count_states(replica.snapshot)
        return cls(
            version=replica.version.number,
            active_version=number_of(replica.active),
            model=replica.version.model,
            feed_position=str(progress.position),
            feed_lag_seconds=progress.lag,
            feed_connected=error is None,
            feed_gap=bool(gaps),
            items=indexed + pending + unplaced,
            indexed=indexed,
            pending=pending,
            unplaced=unplaced,
            rejected_entries=progress.rejected,
            recent_rejections=progress.rejections,
            refused_version=refusal.message if refusal else None,
            warnings=[
                *([error] if error else []),
                *(f"feed entries from {gap} may be lost; run `feed push --replace`" for gap in gaps),
                *warnings,
            ],
        )


@dataclass(frozen=True)
class Listed:
    """A version as `versions list` shows it."""

    number: int
    active: bool
    model: str
    created: str
    reason: str
    items: int
    indexed: int
    unplaced: int
    feed_position: str
    feed_gap: bool

    @classmethod
    def of(cls, version: Version, active: str) -> Self:
        return cls(
            number=version.number,
            active=version.name == active,
            model=version.model,
            created=version.created.strftime("%Y-%m-%dT%H:%M:%SZ"),
            reason=version.reason,
            items=version.items,
            indexed=version.indexed,
            unplaced=version.items - version.indexed,
            feed_position=str(version.cursor.position),
            feed_gap=bool(version.cursor.gaps),
        )


def _count_states(snapshot: Snapshot) -> tuple[int, int, int]:
    """How many items are indexed, pending and unplaced, for the default retriever."""
    index, present = snapshot.default.index, ~snapshot.catalog.deleted
    indexed = np.count_nonzero(index.order.permute(present))
    unplaced = np.count_nonzero(present[index.unplaced])
    return int(indexed), int(np.count_nonzero(present) - indexed - unplaced), int(unplaced)
