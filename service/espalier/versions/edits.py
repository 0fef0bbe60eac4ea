"""What a restart does with a model or an item file that has changed since the store last saw it.

Only the edits count: what differs between the file as it was and as it is. So the rows that nobody touched
undo no live change. A store on one machine applies them. A shared one refuses a worker that brings edits
which it lacks, since that worker's files may as well be the oldest in the fleet as the newest.
"""

import shlex
from collections.abc import Iterator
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
from espalier.catalog.table import DELETE, Catalog
from espalier.catalog.values import format_time, now_micros
from espalier.errors import Conflict, InvalidInput, StoreUnavailable
from espalier.feed import entries
from espalier.feed.push import Effects, Push, Record, differences, saved_at, schema_after
from espalier.files import read_items
from espalier.files.matching import check_model_knows_products
from espalier.versions.build import switch_model
from espalier.versions.folder import in_front
from espalier.versions.replica import Replica
from espalier.versions.seen import Seen, SeenFile, items_digest, model_digest, seen_items
from espalier.versions.settings import Observer
from espalier.versions.store import Store

# More than `feed push` allows, since its --force needs a running service and this decides whether one starts.
MOST_LOST = 0.5
_IDS_LOGGED = 20

logger = structlog.get_logger()


def take_edits(store: Store, observe: Observer) -> None:
    settings, seen = store.settings, Seen.read(store.folder)
    if settings.items and _is_there(settings.items, seen.items):
        digest = items_digest(settings.items, settings.files)
        if not digest or _is_new(store, digest, seen.items):
            if seen.items.digests:
                table = _take_items(store, observe, settings.items, seen)
            else:
                try:
                    table = _first_sight(store, settings.items)
                except StoreUnavailable as error:  # As in `_record`.
                    logger.warning("cannot record the files that were seen", cause=str(error))
                    return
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


def _first_sight(store: Store, path: Path) -> pa.Table | None:
    """A store that has no record of its files takes them as unchanged.

    It has no record of its stock attribute either, which the file settles as it would for a new store.
    """
    try:
        table = read_items(path, store.settings.files, silence=None)
    except InvalidInput:  # Then an edit is compared with the catalog.
        return None
    own = Schema.of(table)
    if own.stock:
        known = _current(store).snapshot.catalog.schema
        if known.stock is None and known.get(own.stock) is own[own.stock]:
            store.append(entries.stock_declared(own.stock))
            logger.info("availability now follows an attribute", attribute=own.stock)
    return table


def _current(store: Store) -> Replica:
    replica = Replica.load_sound(store, store.reconcile())
    replica.catch_up()
    return replica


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


def _take_items(store: Store, observe: Observer, path: Path, seen: Seen) -> pa.Table:
    replica, saved = _current(store), saved_at(path)
    catalog = replica.snapshot.catalog
    table = read_items(path, store.settings.files, catalog.schema, silence=None)
    edits, effects = _edits(seen_items(store.folder), table, catalog, saved)
    command = f"`espalier feed push {shlex.quote(str(path))} --replace`"
    if store.settings.redis:
        # A deployment renews a file's time, so a change that seems older may have followed the file's push.
        if dict(edits.schema) != dict(catalog.schema) or any(
            _lacking(catalog, edits, min(saved, seen.items.time))
        ):
            raise Conflict(
                f"{path} has changed, and the store is shared: apply it with {command}, or leave --items out"
            )
        _report_kept(path, list(_lacking(catalog, edits, saved)))
        return table
    if excess := effects.excess(MOST_LOST):
        raise Conflict(
            f"{path} has changed, and would {excess}; if so, start without --items and use {command}"
        )
    edits.check()
    model = _model_to_serve(store, seen.model) or replica.version.model
    check_model_knows_products(path, store.settings.files, table, store.model(model).ids)
    if edits.schema != catalog.schema:
        entries.with_attributes(catalog.schema, edits.schema, retype=True)
        store.append(entries.declared(edits.schema, retype=True))
        store.append(entries.stock_declared(edits.schema.stock or ""))
    # No edit beats a live change that came after the file was put in its place. That was after the
    # previous file was seen, even if a link was turned to it, which leaves its own times as they were.
    placed = min(max(path.stat().st_ctime_ns // 1000, seen.items.time), now_micros())
    earlier, lost = set(seen.edit_times), []
    for records in edits.calls(entries.CHANGES_AN_ENTRY):
        dated = []
        for row, record in zip(catalog.rows([each["id"] for each in records]).tolist(), records, strict=True):
            change = parse_change(record, edits.schema, now_micros())
            as_of = None if change.delete else change.as_of
            time, kept = as_of or placed, record
            if row >= 0 and as_of is not None:
                time, kept = _after_earlier_edits(catalog, row, record, time, earlier)
            if row >= 0 and (kept != record or is_superseded(catalog, row, change, time, "")):
                lost.append(record["id"])
            dated.append(kept | {"_as_of": format_time(time)})
        store.append(entries.batch(dated))
    seen.note_edit_times(saved, placed)
    if effects.added.any():  # Or the worker would turn ready without them.
        del replica, catalog
        switch_model(store, observe, lambda active: active.models, "new items", force=False)
    logger.info("applied the edits to the item file", file=str(path), items=len(edits) - len(set(lost)))
    _report_kept(path, lost)
    return table


def _model_to_serve(store: Store, seen: SeenFile) -> str | None:
    """The model that this start goes on to publish, if it brings a changed one."""
    path = store.settings.model
    if path and path.exists() and seen.digests and _is_new(store, model_digest(path), seen):
        return store.folder.add_model(path)
    return None


def _after_earlier_edits(
    catalog: Catalog, row: int, record: Record, saved: int, edit_times: set[int]
) -> tuple[int, Record]:
    """The time and the content of a record that is as old as its file.

    A file replaces the one before it even if it is older, as a restored copy is. So the record is moved up
    to the earlier edits in its way, without the stock if a live change has set that since it was saved.
    """
    clocks = {name: catalog.clock(row, name) for name in (DELETE, *record)}
    time = max([saved, *(clock for clock in clocks.values() if clock in edit_times)])
    stock = record.keys() & {"available", catalog.schema.stock}
    if time > saved and any(clocks[name] > saved and clocks[name] not in edit_times for name in stock):
        record = {name: value for name, value in record.items() if name not in stock}
    return time, record


def _report_kept(path: Path, ids: list[str]) -> None:
    if ids := list(dict.fromkeys(ids)):
        logger.warning(
            "live changes were kept in place of edits to the item file",
            file=str(path),
            items=len(ids),
            ids=ids[:_IDS_LOGGED],
        )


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


def _lacking(catalog: Catalog, edits: Push, since: int) -> Iterator[str]:
    """The items with an edit of which the catalog holds neither the value nor a change after `since`."""
    for records in edits.calls(entries.CHANGES_AN_ENTRY):
        rows = catalog.rows([record["id"] for record in records])
        held = iter(catalog.to_arrow(rows[rows >= 0]).to_pylist())
        for row, record in zip(rows.tolist(), records, strict=True):
            change, item = parse_change(record, catalog.schema, now_micros()), next(held) if row >= 0 else {}
            absent = row < 0 or bool(catalog.deleted[row])
            if change.delete or absent:
                parts = [] if change.delete and absent else [change]
            else:
                differing = [name for name in change.fields if item.get(name) != record[name]]
                parts = [replace(change, fields={name: change.fields[name]}) for name in differing]
            if any(row < 0 or not is_superseded(catalog, row, part, since, "") for part in parts):
                yield change.id
