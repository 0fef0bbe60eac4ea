"""The calls that a user token may make. Each holds its message to that user, and makes the key's call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from espalier.catalog.event_types import VIEW, usual_name
from espalier.catalog.schema import shown
from espalier.engine.answers import Page
from espalier.engine.messages import EventType, Name, RecommendRequest, Strict, Time
from espalier.errors import Forbidden
from espalier.events.messages import Event
from espalier.serving import messages, operations, queries, users
from espalier.serving.calls import Call, Token
from espalier.serving.service import Service

# An event is dropped if its user has one with that ID. A token's IDs are set apart, or it could claim the ID
# of an order before the shop reports it.
_OWN_IDS = "\0user token\0"


class TokenEvent(Strict):
    """An `Event` that need not name its user. A field that `Event` gains stays closed to tokens."""

    item_id: Name
    user_id: Name | None = None
    time: Time | None = None
    event_id: Name | None = None
    type: EventType | None = None
    value: float | None = None
    quantity: float | None = None
    recommendation_id: Name | None = None


class TokenEvents(Strict):
    events: list[TokenEvent] = []  # noqa: RUF012


async def recommend(service: Service, call: Call, asked: RecommendRequest) -> Page:
    return await queries.recommend(service, call, _own_request(_act_for(call), asked))


async def recommend_each(service: Service, call: Call, requests: Sequence[Any]) -> list[Page | BaseException]:
    return await queries.recommend_each(service, call, requests, partial(_own_request, _act_for(call)))


async def get_item(service: Service, call: Call, asked: messages.ById) -> messages.CatalogItem:
    _act_for(call)
    return await operations.get_item(service, call, asked)


async def add_events(service: Service, call: Call, added: TokenEvents) -> messages.Accepted:
    """Events that are then refused count too, so the allowance also bounds the work of checking them."""
    token = _act_for(call)
    token.allowances.spend(token.user, len(added.events), token.events_per_minute)
    events = [_own_event(token, event, f"events[{place}]") for place, event in enumerate(added.events)]
    service.view(call).require(service.inventory.snapshot, [event.item_id for event in events])
    return await users.add_events(service, call, messages.Events(events))


def _act_for(call: Call) -> Token:
    """A token's own caller has no scope. Only here does its call get those of the key."""
    token = call.caller.token
    assert token is not None
    call.caller = token.key
    return token


def _own_request(token: Token, asked: RecommendRequest) -> RecommendRequest:
    asked.user_id = _own_user(token, asked.user_id, "user_id")
    return asked


def _own_user(token: Token, named: str | None, field: str) -> str:
    if named is not None and named != token.user:
        raise Forbidden(f"{field}: a user token is only for the user in its `sub`")
    return token.user


def _own_event(token: Token, event: TokenEvent, field: str) -> Event:
    """It has no time, so the store gives it the time of its arrival."""
    user, type = _own_user(token, event.user_id, f"{field}.user_id"), usual_name(event.type or VIEW)
    if type not in token.event_types:
        allowed = ", ".join(token.event_types) or "none"
        raise Forbidden(f"{field}.type: {shown(type)} is not among the key's token_events: {allowed}")
    if event.value is not None:
        raise Forbidden(f"{field}.value: a user token cannot report money")
    if (event.quantity or 0) < 0:
        raise Forbidden(f"{field}.quantity: a user token cannot report a negative one, which makes a return")
    return Event(
        user,
        event.item_id,
        event_id=event.event_id and _OWN_IDS + event.event_id,
        type=type,
        quantity=event.quantity,
        recommendation_id=event.recommendation_id,
    )
