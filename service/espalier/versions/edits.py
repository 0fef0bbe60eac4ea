"""What a restart does with a model or an item file that has changed since the store last saw it.

Only the edits count: what differs between the file as it was and as it is. So the rows that nobody touched
undo no live change. A store on one machine applies them. A shared one refuses a worker that brings edits
which it lacks, since that worker's files may as well be the oldest in the fleet as the newest.
"""

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import structlog

from espalier.catalog.apply import is_superseded
from espalier.catalog.changes import parse_change
from espalier.catalog.schema import Schema
from espalier.catalog.table import Catalog
from espalier.catalog.values import format_time, now_micros
from espalier.errors import Conflict, InvalidInput, StoreUnavailable
from espalier.feed import entries
from espalier.feed.push import Effects, Push, differences, saved_at, schema_after
from espalier.files import read_items
from espalier.versions.build import switch_model
from espalier.versions.folder import Version
from espalier.versions.replica import Replica
from espalier.versions.seen import Seen, SeenFile, items_digest, model_digest, seen_items
from espalier.versions.settings import Observer
from espalier.versions.store import Store

# More than `feed push` allows, since its --force needs a running service and this decides whether one starts.
MOST_LOST = 0.5
_CHANGES_AN_ENTRY = 500

logger = structlog.get_logger()


def take_edits(store: Store, observe: Observer) -> None:
    settings, seen = store.settings, Seen.read(store.folder)
    if settings.items and _is_there(settings.items, seen.items):
        digest = items_digest(settings.items, settings.files)
        if not digest or _is_new(store, digest, seen.items):
            table = (_take_items if seen.items.digests else _first_sight)(store, observe, settings.items)
            seen.items.note(settings.items, digest)
            _record(store, seen, table)
    if settings.model and _is_there(settings.model, seen.model):
        name = model_digest(settings.model)
        if _is_new(store, name, seen.model):
            if seen.model.digests:
                _take_model(store, observe, settings.model, name, seen.model)
            seen.model.note(settings.model, name)
            _record(store, seen)


def _is_there(path: Path, seen: SeenFile) -> bool:
    """The files may be removed once the store has them. Another path that is missing is a mistake."""
    if not path.exists() and seen.path not in ("", str(path.absolute())):
        raise InvalidInput(f"{path} does not exist")
    return path.exists()


def _is_new(store: Store, digest: str, seen: SeenFile) -> bool:
    return digest not in (seen.digests if store.settings.redis else seen.digests[:1])


def _record(store: Store, seen: Seen, items: pa.Table | None = None) -> None:
    try:
        seen.write(store.folder, items)
    except StoreUnavailable as error:  # A full disk must not stop a worker. The next start looks again.
        logger.warning("cannot record the files that were seen", cause=str(error))


def _first_sight(store: Store, _: Observer, path: Path) -> pa.Table | None:
    """A store that has no record of its files takes them as unchanged."""
    try:
        return read_items(path, store.settings.files, silence=None)
    except InvalidInput:  # Then an edit is compared with the catalog.
        return None


def _take_model(store: Store, observe: Observer, path: Path, name: str, seen: SeenFile) -> None:
    if name not in seen.digests and any(name in version.models for version in store.folder.history()):
        return  # It has been published by command. If it is not active, it was rolled back on purpose.
    command = f"`espalier versions publish --model {shlex.quote(str(path))}`"
    if store.settings.redis:
        raise Conflict(f"{path} has changed, and the store is shared: apply it with {command}")
    store.folder.add_model(path)
    try:
        switch_model(store, observe, partial(in_front, name), "new model", force=False)
    except Conflict as error:
        raise type(error)(f"{path}: {error} (start without --model, and use {command})") from None


def _take_items(store: Store, observe: Observer, path: Path) -> pa.Table:
    replica = Replica.load_sound(store, store.reconcile())
    replica.catch_up()
    catalog = replica.snapshot.catalog
    table = read_items(path, store.settings.files, catalog.schema, silence=None)
    edits, effects = _edits(seen_items(store.folder), table, catalog, saved_at(path))
    command = f"`espalier feed push {shlex.quote(str(path))} --replace`"
    if store.settings.redis:
        if not _has_taken(catalog, edits):
            raise Conflict(
                f"{path} has changed, and the store is shared: apply it with {command}, or leave --items out"
            )
        return table
    if excess := effects.excess(MOST_LOST):
        raise Conflict(
            f"{path} has changed, and would {excess}; if so, start without --items and use {command}"
        )
    edits.check()
    if edits.schema != catalog.schema:
        entries.with_attributes(catalog.schema, edits.schema, retype=True)
        store.append(entries.declared(edits.schema, retype=True))
        store.append(entries.stock_declared(edits.schema.stock or ""))
    # No edit beats a live change that came after the file was put in its place.
    placed = {"_as_of": format_time(min(path.stat().st_ctime_ns // 1000, now_micros()))}
    for records in edits.calls(_CHANGES_AN_ENTRY):
        store.append(entries.batch([placed | record for record in records]))
    if effects.added.any():  # Or the worker would turn ready without them.
        del replica, catalog
        switch_model(store, observe, lambda active: active.models, "new items", force=False)
    logger.info("applied the edits to the item file", file=str(path), items=len(edits))
    return table


def _edits(before: pa.Table | None, table: pa.Table, catalog: Catalog, saved: int) -> tuple[Push, Effects]:
    live = np.flatnonzero(~catalog.deleted)
    before = catalog.to_arrow(live) if before is None else before
    # An attribute that has been retyped since is compared as if it were new.
    stale = [name for name, kind in Schema.of(before).items() if catalog.schema.get(name) is not kind]
    edits, effects = differences(
        before.drop_columns(stale), table, schema_after(catalog.schema, table), saved
    )
    # An edit to one value of an item that has been deleted would bring it back with no others.
    in_catalog = pc.is_in(table["id"], catalog.to_arrow(live, ())["id"]).to_numpy()
    return edits.only(in_catalog | effects.added), replace(effects, dropped=[])


def _has_taken(catalog: Catalog, edits: Push) -> bool:
    """Whether the catalog holds each edit, or something later than the file."""
    if dict(edits.schema) != dict(catalog.schema):
        return False
    assert edits.as_of is not None
    for records in edits.calls(_CHANGES_AN_ENTRY):
        rows = catalog.rows([record["id"] for record in records])
        held = iter(catalog.to_arrow(rows[rows >= 0]).to_pylist())
        for row, record in zip(rows.tolist(), records, strict=True):
            change, item = parse_change(record, catalog.schema, now_micros()), next(held) if row >= 0 else {}
            absent = row < 0 or bool(catalog.deleted[row])
            same = (
                absent
                if change.delete
                else not absent and all(item[name] == record[name] for name in change.fields)
            )
            if not same and (row < 0 or not is_superseded(catalog, row, change, edits.as_of, "")):
                return False
    return True


def in_front(model: str, active: Version) -> tuple[str, ...]:
    """The models of a version that serves `model`, and rolls back to what `active` served."""
    return (model, *(other for other in active.models if other != model))
