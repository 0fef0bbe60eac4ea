"""The calls about users and their events."""

from contextlib import suppress
from itertools import compress

from espalier.catalog.values import format_time
from espalier.engine.times import micros_of
from espalier.errors import InvalidInput, NotReady
from espalier.events.export import write_events
from espalier.events.incoming import UNDATED
from espalier.events.messages import EventExport, History, KeptEvent, Merge, UserQuery, Users
from espalier.events.scratch import scratch
from espalier.events.workspace import translating_errors
from espalier.serving import messages
from espalier.serving.calls import Call
from espalier.serving.service import Service


async def add_events(service: Service, call: Call, added: messages.Events) -> messages.Accepted:
    service.limits.check("max_changes", "the length of events", len(added.events))
    async with service.deadline(call):
        with service.waiting_for("histories"):
            await service.histories.append(added.events)
    items = [event.item_id for event in added.events]
    with suppress(NotReady):  # Events are taken before there is a catalog.
        items = service.products(items)
    service.trending.add(added.events, items)
    return messages.Accepted(len(added.events))


async def erase_user(service: Service, call: Call, user: messages.ById) -> messages.Nothing:
    async with service.deadline(call):
        with service.waiting_for("histories"):
            await service.histories.erase(user.id)
    return messages.Nothing()


async def list_users(service: Service, call: Call, query: UserQuery) -> Users:
    call.caller.require("admin")
    service.limits.check("max_changes", "limit", query.limit)
    async with service.deadline(call):
        return Users(*await service.in_thread("users", service.histories.users, query.cursor, query.limit))


async def get_user(service: Service, call: Call, user: messages.ById) -> History:
    """An unknown user has no events. A key with a filter gets only those of the items that it sees."""
    async with service.deadline(call):
        events = await service.in_thread("users", service.histories.events, user.id)
    if (view := service.view(call)).key_filter is not None:
        events = list(
            compress(events, view.rows(service.inventory.snapshot, [each.item for each in events]) >= 0)
        )
    times = [None if event.time == UNDATED else format_time(event.time) for event in events]
    return History(
        [
            KeptEvent(event.item, time, event.type or None, event.value, event.quantity)
            for event, time in zip(events, times, strict=True)
        ]
    )


async def merge_user(service: Service, call: Call, merge: Merge) -> messages.Nothing:
    async with service.deadline(call):
        with service.waiting_for("histories"):
            await service.histories.merge(merge.id, merge.from_)
    return messages.Nothing()


async def export_events(service: Service, call: Call, asked: EventExport) -> messages.Export:
    """An export can take minutes, so the default deadline does not apply."""
    call.caller.require_whole_catalog()
    try:
        since = 0 if asked.since is None else micros_of(asked.since)
    except InvalidInput as error:
        raise error.at("since") from None

    def export() -> bytes:
        log = service.histories.log
        with translating_errors(), scratch(log.archive.work) as folder:
            write_events(log, path := folder / "events.parquet", since, asked.user)
            return path.read_bytes()

    return messages.Export(await service.in_thread("queries", export))
