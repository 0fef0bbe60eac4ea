"""The calls about the catalog and the worker: items, the schema, versions and status."""

from collections.abc import Callable
from typing import Any

from espalier.arrays import Ints
from espalier.catalog.browse import find_items
from espalier.catalog.changes import parse_changes
from espalier.catalog.filters.tree import all_of
from espalier.catalog.schema import PARENT
from espalier.catalog.values import now_micros
from espalier.engine.resolve import read_filter
from espalier.engine.snapshot import Snapshot
from espalier.serving import messages
from espalier.serving.calls import Call, View
from espalier.serving.service import Service
from espalier.versions.messages import Status, Version


async def list_items(service: Service, call: Call, query: messages.ItemQuery) -> messages.ItemList:
    service.limits.check("max_k", "limit", query.limit)
    snapshot, view = service.inventory.snapshot, service.view(call)

    def find() -> messages.ItemList:
        filter = view.key_filter
        if query.filter:
            filter = all_of(
                filter, read_filter("filter", query.filter, {}, view.schema, service.limits.filters)
            )
        rows, cursor = find_items(snapshot.catalog, query.q, filter, view.schema, query.cursor, query.limit)
        return messages.ItemList(_describe(snapshot, view, rows), cursor)

    async with service.deadline(call):
        return await service.in_thread("browsing", find)


async def get_item(service: Service, call: Call, asked: messages.ById) -> messages.CatalogItem:
    snapshot, view = service.inventory.snapshot, service.view(call)
    return _describe(snapshot, view, view.require(snapshot, [asked.id]))[0]


def _describe(snapshot: Snapshot, view: View, rows: Ints) -> list[messages.CatalogItem]:
    catalog = snapshot.catalog
    columns = catalog.ids(rows), catalog.values(rows, list(view.schema)), catalog.ids(catalog.products(rows))
    return [
        messages.CatalogItem(
            id,
            bool(catalog.available[row]),
            snapshot.state(row, snapshot.default),
            fields,
            None if product == id else product,
        )
        for row, id, fields, product in zip(rows.tolist(), *columns, strict=True)
    ]


async def write_items(service: Service, call: Call, changes: messages.Changes) -> messages.Changed:
    service.limits.check("max_changes", "the length of items", len(changes.items))
    snapshot, view = service.inventory.snapshot, service.view(call)
    unknown: list[str] = []

    def write() -> str:
        if call.caller.restricted:
            parsed = parse_changes(changes.items, view.schema, now_micros())
            # A key with a filter may add no item, or it could tell hidden IDs from unknown ones.
            if view.key_filter is not None:
                parents = [str(id) for change in parsed if (id := change.fields.get(PARENT))]
                view.require(snapshot, [*(change.id for change in parsed), *parents])
        unknown.extend(service.inventory.absent(changes.items))
        return service.inventory.write(changes.items)

    position = (await _logged(service, call, write)).feed_position
    return messages.Changed(position, service.inventory.superseded(changes.items, position), unknown)


async def get_schema(service: Service, call: Call, _: messages.Nothing) -> messages.Attributes:
    schema = service.view(call).schema
    return messages.Attributes(schema.to_json(), schema.stock)


async def change_schema(service: Service, call: Call, change: messages.SchemaChange) -> messages.Written:
    call.caller.require_whole_catalog()
    return await _logged(
        service, call, lambda: service.inventory.change_schema(change.attributes, change.retype, change.stock)
    )


async def close_gap(service: Service, call: Call, replaced: messages.Replaced) -> messages.Written:
    call.caller.require_whole_catalog()
    return await _logged(service, call, lambda: service.inventory.close_gap(replaced.since))


async def _logged(service: Service, call: Call, append: Callable[[], str]) -> messages.Written:
    """Append to the feed, and answer once this worker has applied the entry."""
    async with service.deadline(call):
        with service.waiting_for("their changes"):  # Held throughout: a stored write is never "overloaded".
            position = await service.in_thread("writes", append)
            await service.reach(position)
    return messages.Written(position)


async def export_items(service: Service, call: Call, asked: messages.ExportRequest) -> messages.Export:
    call.caller.require_whole_catalog()
    return messages.Export(await service.in_thread("versions", service.inventory.export, asked.version))


async def list_versions(service: Service, call: Call, _: messages.Nothing) -> messages.Versions:
    call.caller.require_whole_catalog()
    async with service.deadline(call):
        versions = await service.in_thread("browsing", service.inventory.versions)
    return messages.Versions(versions, service.inventory.folder.location)


async def publish_model(service: Service, call: Call, asked: messages.Publish) -> messages.Built:
    return await _built(service, call, service.inventory.publish, asked.model, asked.force)


async def activate_version(service: Service, call: Call, asked: messages.Activate) -> messages.Built:
    return await _built(service, call, service.inventory.activate, asked.number, asked.force)


async def roll_back(service: Service, call: Call, asked: messages.Rollback) -> messages.Built:
    return await _built(service, call, service.inventory.rollback, asked.force)


async def _built(
    service: Service, call: Call, build: Callable[..., Version], *arguments: Any
) -> messages.Built:
    """A build can take minutes, so the default deadline does not apply."""
    call.caller.require_whole_catalog()
    return messages.Built(await service.in_thread("versions", build, *arguments))


async def get_status(service: Service, call: Call, _: messages.Nothing) -> Status:
    status = service.inventory.status()
    status.ready = service.why_unready() is None
    status.queue_depth = len(service.batcher)
    status.latency_ms = service.metrics.latency_ms()
    status.scopes = sorted(call.caller.scopes)
    if call.caller.restricted:
        status.items = status.indexed = status.newcomers = status.pending = status.unplaced = None
    if call.caller.restricted or not call.caller.scopes & {"write", "admin"}:
        status.recent_rejections = []
    if call.caller.is_operator:
        status.warnings += service.histories.warnings() + await service.histories.probe()
    else:
        status.warnings, status.refused_version = [], None
    return status
