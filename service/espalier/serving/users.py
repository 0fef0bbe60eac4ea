"""The calls about users and their events."""

from espalier.events.messages import EventExport, History, Merge, UserQuery, Users
from espalier.serving import messages
from espalier.serving.calls import Call
from espalier.serving.service import Service


async def add_events(service: Service, call: Call, added: messages.Events) -> messages.Accepted:
    service.limits.check("max_changes", "the length of events", len(added.events))
    async with service.deadline(call):
        with service.waiting_for("histories"):
            await service.histories.append(added.events)
    return messages.Accepted(len(added.events))


async def erase_user(service: Service, call: Call, user: messages.ById) -> messages.Nothing:
    async with service.deadline(call):
        with service.waiting_for("histories"):
            await service.histories.erase(user.id)
    return messages.Nothing()


async def list_users(service: Service, call: Call, query: UserQuery) -> Users:
    raise NotImplementedError


async def get_user(service: Service, call: Call, user: messages.ById) -> History:
    raise NotImplementedError


async def merge_user(service: Service, call: Call, merge: Merge) -> messages.Nothing:
    raise NotImplementedError


async def export_events(service: Service, call: Call, asked: EventExport) -> messages.Export:
    raise NotImplementedError
