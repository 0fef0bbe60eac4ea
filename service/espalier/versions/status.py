"""What a worker reports of itself, and of the store's versions."""

import numpy as np

from espalier.engine.snapshot import Snapshot
from espalier.versions import messages
from espalier.versions.folder import Version, number_of
from espalier.versions.follower import Follower


def status_of(follower: Follower, warnings: list[str]) -> messages.Status:
    replica, progress, refusal = follower.replica, follower.progress, follower.refusal
    gaps, error = replica.cursor.gaps, progress.error
    stuck = progress.unconfirmed
    indexed, newcomers, pending, unplaced = _count_states(replica.snapshot)
    return messages.Status(
        version=replica.version.number,
        active_version=number_of(replica.active),
        model=replica.version.model,
        feed_position=str(progress.position),
        feed_lag_seconds=progress.lag,
        feed_connected=error is None,
        feed_gap=bool(gaps),
        items=indexed + pending + unplaced,
        indexed=indexed,
        newcomers=newcomers,
        pending=pending,
        unplaced=unplaced,
        rejected_entries=progress.rejected,
        recent_rejections=progress.rejections,
        refused_version=refusal.message if refusal else None,
        warnings=[
            *([error] if error else []),
            *([f"entries after feed_position are applied, but not confirmed: {stuck}"] if stuck else []),
            *(f"feed entries from {gap} may be lost; run `feed push --replace`" for gap in gaps),
            *warnings,
        ],
    )


def listed(version: Version, active: str) -> messages.Version:
    """A version as `versions list` shows it. `active` is the active version's name."""
    return messages.Version(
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
        can_roll_back=len(version.models) > 1,
    )


def _count_states(snapshot: Snapshot) -> tuple[int, int, int, int]:
    """How many items are indexed, newcomers among those, pending and unplaced, for the default retriever."""
    admitted = snapshot.default.admitted_rows  # First, so that the catalog has them all.
    index, present = snapshot.default.index, snapshot.catalog.live_products
    newcomers = int(np.count_nonzero(present[admitted]))
    indexed = np.count_nonzero(index.order.permute(present)) + newcomers
    unplaced = np.count_nonzero(present[index.unplaced])
    return int(indexed), newcomers, int(np.count_nonzero(present) - indexed - unplaced), int(unplaced)
