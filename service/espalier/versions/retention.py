"""Which versions and models are kept."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from espalier.errors import StoreUnavailable
from espalier.versions.folder import Version, VersionFolder
from espalier.versions.settings import BuildPolicy


def retained(history: Sequence[Version], policy: BuildPolicy, now: datetime) -> list[Version]:
    """The part of `history`, which runs oldest first, that a rollback or an undo may need."""
    keep = list(history[-max(2, policy.keep_versions) :])

    last_use = {version.model: version for version in history}
    recent = sorted(last_use.values(), key=lambda version: version.name)[-policy.keep_models :]
    keep += recent + [last_use[model] for model in history[-1].models if model in last_use]

    # Keeping the version that was active on each hour, not one made within it, means that a catalog
    # which was quiet for days still has its last good state when a bad feed sets off many builds.
    hour = now.replace(minute=0, second=0, microsecond=0)
    for mark in (hour - timedelta(hours=back) for back in range(policy.keep_hours)):
        keep.append(next((version for version in reversed(history) if version.created <= mark), history[0]))
    return [version for version in history if version in keep]


def prune(folder: VersionFolder, policy: BuildPolicy) -> None:
    """Remove what is not retained, and what failed builds left. One refusal does not stop the rest.

    Nothing past the last published version is touched, so this is safe even without the lease.
    """
    if not (history := folder.history()):
        return
    active = history[-1]
    kept = retained(history, policy, active.created)
    in_use = {model for version in kept for model in (*version.served, *active.models)}
    unused = {model for version in history for model in version.served} - in_use
    needless = {name for name in folder.names() if name < active.name} - {version.name for version in kept}
    refusals = []
    for model in sorted(unused):
        try:
            folder.remove_model(model)
        except StoreUnavailable as error:
            refusals.append(error)
            # Only these versions name the model, so they stay until a later build can remove it.
            needless -= {version.name for version in history if model in version.served}
    for name in sorted(needless):
        try:
            folder.remove(name)
        except StoreUnavailable as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
