"""Making one version: from a catalog as the feed has left it, with the same model or another."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import numpy as np
import structlog

from espalier.arrays import Bools
from espalier.catalog.stored import save_catalog
from espalier.engine.index import Index
from espalier.engine.retriever import Retriever, Runtime
from espalier.engine.shelves import SHELVES
from espalier.engine.snapshot import Snapshot
from espalier.errors import Conflict, StoreUnavailable
from espalier.feed import entries
from espalier.feed.base import Position
from espalier.feed.lease import Fenced, leased
from espalier.versions.folder import Identity, Version, pinned
from espalier.versions.messages import Experiment
from espalier.versions.reindex import reindex
from espalier.versions.replica import Replica
from espalier.versions.retention import prune
from espalier.versions.settings import Observer
from espalier.versions.store import Store, pointer_to

MOST_UNPLACED = 0.01  # The share of available items that a new model may leave out, unless it is forced.
MOST_STRANGERS = 0.5  # The same for those that it knows nothing of.

logger = structlog.get_logger()


@dataclass(frozen=True)
class BuildPlan:
    """What the next version is made of."""

    base: Replica  # Its catalog, which no other thread may change meanwhile, and the SIDs that it has given.
    parent: str  # The version that must still be active when this one is published.
    models: tuple[str, ...]  # The one to serve by default, and then those that rollbacks return to.
    reason: str
    experiments: tuple[Experiment, ...] = ()
    check: Callable[[Snapshot], None] = lambda _: None  # May refuse the result.


class Served(NamedTuple):
    """What a version serves over its catalog."""

    models: tuple[str, ...]  # As in a `BuildPlan`.
    experiments: tuple[Experiment, ...]


@contextmanager
def building(store: Store, observe: Observer) -> Iterator[str]:
    """Hold the lease for one build, remove the versions that it makes needless, and report how it ended.

    Raises Busy if another has the lease.
    """
    store.require_migrated()
    with leased(store.feed, store.settings.build.lease) as holder:
        start, outcome = time.monotonic(), "failed"
        try:
            yield holder
            _prune(store, observe)
            outcome = "ok"
        except Fenced:
            outcome = "fenced"
            raise
        finally:
            observe("build", outcome, time.monotonic() - start)


def build(store: Store, holder: str, plan: BuildPlan) -> Replica:
    """Index, store and publish a version, and then drop the entries that it makes needless."""
    base, default = plan.base, plan.models[0]
    models = {name: store.model(name) for name in (default, *sorted(pinned(plan.experiments)))}
    # Only a new model's trial request runs anything, and it would use a graph once.
    runtime = Runtime(store.settings.device, store.settings.mask_bytes, eager=True)
    built = Snapshot(*reindex(base.snapshot, models), runtime)
    plan.check(built)
    for name in models.keys() - base.snapshot.retrievers.keys():
        _require_servable(built.retrievers[name])
    version = Version(
        name=store.folder.next_name(plan.parent),
        models=plan.models[: store.settings.build.keep_models],
        sid_map=models[default].sid_map,
        cursor=base.cursor,
        created=datetime.now(UTC),
        reason=plan.reason,
        items=int(np.count_nonzero(built.catalog.live_products)),
        indexed=built.default.order.size,
        beside={name: model.sid_map for name, model in models.items() if name != default},
        experiments=plan.experiments,
    )
    replica = _publish(store, holder, plan, version, built)
    logger.info("published", version=version.number, reason=version.reason, items=version.items)
    if plan.parent:
        _trim(store, base.version.cursor.position)
    return replica


def switch_model(
    store: Store, observe: Observer, choose: Callable[[Version], tuple[str, ...]], reason: str, force: bool
) -> Version:
    """Publish today's catalog with the models that `choose` picks, given the active version."""
    return switch(store, observe, lambda active: Served(choose(active), active.experiments), reason, force)


def switch(
    store: Store, observe: Observer, choose: Callable[[Version], Served], reason: str, force: bool
) -> Version:
    """As `switch_model`, with the experiments too."""
    with building(store, observe) as holder:
        active = store.reconcile()
        base = Replica.load_sound(store, active)
        models, experiments = choose(_with_experiments(base.version, base.newest_experiments(active), store))
        new = {models[0], *pinned(experiments)} - base.version.served.keys()
        base.catch_up()
        started = [each for each in experiments if not each.stopped and each not in base.version.experiments]
        check = partial(_check_switch, started, set() if force else new)
        return build(store, holder, BuildPlan(base, active, models, reason, experiments, check)).version


def _with_experiments(version: Version, experiments: tuple[Experiment, ...], store: Store) -> Version:
    beside = {name: store.model(name).sid_map for name in pinned(experiments) - {version.model}}
    return replace(version, experiments=experiments, beside=beside)


def _publish(store: Store, holder: str, plan: BuildPlan, version: Version, built: Snapshot) -> Replica:
    """Returns the version as it was stored, whose memory is shared with the workers on this host."""
    parent = plan.parent
    try:
        with store.folder.writing(version) as draft:
            save_catalog(built.catalog, draft)
            for name, index in built.indexes.items():
                index.write(version.index_folder(draft, name))
            replica = Replica.mapped(store, version, draft)
        # A version that held entries which a failover lost would hide those that took their place.
        store.feed.confirm()
        chunk = store.feed.read(version.cursor.position, 1)
        if version.cursor.is_lost(chunk) or plan.base.missed_in_failover(chunk):
            raise Fenced("the feed has lost entries that the version holds")
        # A lease that merely lapsed can be taken again, since `publish` also checks the parent.
        if not store.feed.acquire(holder, store.settings.build.lease):
            raise Fenced("another builder has taken the lease")
        store_id = store.id if parent else _claim(store)
    except BaseException:
        with suppress(StoreUnavailable):
            store.folder.remove(version.name)
        raise
    # If this call fails, the version may be active all the same, so its files must stay.
    activated = entries.activated(version.sid_map)
    if not store.feed.publish(holder, pointer_to(parent), store_id, pointer_to(version.name), activated):
        with suppress(StoreUnavailable):  # Retention removes it later.
            store.folder.remove(version.name)
        raise Fenced("another builder has published a version")
    store.id = store_id
    store.folder.mark_published(version.name)  # The trim comes after this, so the folder has it for good.
    return replica


def _claim(store: Store) -> str:
    if store.reconcile():
        raise Fenced("another worker has seeded the store")
    identity = Identity(secrets.token_hex(8), store.settings.namespace)
    store.folder.claim(identity)
    return identity.id


def _trim(store: Store, previous: Position) -> None:
    """The feed is kept from the previous version on, which can then stand in for a damaged one."""
    try:
        store.feed.trim(previous)
    except StoreUnavailable as error:
        logger.warning("old entries stay until the next build", cause=str(error))


def _prune(store: Store, observe: Observer) -> None:
    try:
        prune(store.folder, store.settings.build)
    except StoreUnavailable as error:
        logger.error("old versions cannot be removed; the next build tries again", cause=str(error))
        observe("retention", "failed", 0)


def _require_servable(retriever: Retriever) -> None:
    """Running workers would refuse such a version, but none that started later could serve at all."""
    try:
        retriever.warm_up()
    except Exception as error:
        raise Conflict(f"the model failed a trial request: {' '.join(str(error).split())}") from error


def _check_switch(started: list[Experiment], models: set[str], built: Snapshot) -> None:
    for arm in (arm for experiment in started for arm in experiment.arms):
        SHELVES[arm.shelf].check(built.retriever(arm.model))
    for name in sorted(models):
        _require_most_placed(
            built.retrievers[name].index, built.catalog.available & built.catalog.live_products
        )


def _require_most_placed(index: Index, available: Bools) -> None:
    total, unplaced = np.count_nonzero(available), np.count_nonzero(available[index.unplaced])
    if unplaced > MOST_UNPLACED * total:
        raise Conflict(
            f"the model cannot place {unplaced:,} of {total:,} available items, which is over "
            f"{MOST_UNPLACED:.0%}; force it to serve without them"
        )
    strangers = np.count_nonzero(available[np.flatnonzero(index.model.strangers(index.placement))])
    if strangers > MOST_STRANGERS * total:
        raise Conflict(
            f"the model knows neither the IDs nor the content of {strangers:,} of {total:,} available items; "
            "is it this catalog's? Force it to serve them all with one score"
        )
