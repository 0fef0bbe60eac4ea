"""The part that a shop's own server plays for the demo's storefront: it signs tokens, and takes orders."""

import re
import secrets
import time
from collections.abc import Mapping

import jwt
from fastapi import FastAPI, Request, Response

from espalier.api.keys import KeyEntry
from espalier.api.monitoring import refusal
from espalier.api.origins import caller_without_keys
from espalier.api.tokens import ALGORITHM
from espalier.catalog.event_types import PURCHASE
from espalier.engine.messages import Name
from espalier.errors import EspalierError, Unauthenticated
from espalier.events.messages import Event
from espalier.serving import messages, operations, users
from espalier.serving.calls import Call
from espalier.serving.service import Service

PATH = "/shop"
TOKEN_SECONDS = 900

_COOKIE = "espalier_visitor"
_VISITOR = re.compile(r"visitor-[0-9a-f]{12}")


def new_key() -> KeyEntry:
    """For one run of the demo. A page that outlives it gets a new token."""
    return KeyEntry(
        "storefront",
        secrets.token_hex(24),
        ["query", "users"],
        attributes=["title", "brand", "category", "price"],
        token_secret=secrets.token_hex(32),
    )


def add_routes(app: FastAPI, service: Service, key: KeyEntry) -> None:
    @app.exception_handler(EspalierError)
    async def refused(_: Request, error: EspalierError) -> Response:
        return refusal(error)

    @app.post(f"{PATH}/token")
    async def token(request: Request) -> Response:
        _own_call(request)
        visitor = _visitor(request.cookies) or f"visitor-{secrets.token_hex(6)}"
        claims = {"sub": visitor, "exp": int(time.time()) + TOKEN_SECONDS}
        assert key.token_secret is not None
        response = Response(jwt.encode(claims, key.token_secret, ALGORITHM, {"kid": key.name}))
        response.set_cookie(_COOKIE, visitor, path=PATH, httponly=True, samesite="strict")
        return response

    @app.post(f"{PATH}/checkout")
    async def checkout(request: Request) -> Response:
        """A purchase and its price come from the shop, never from a browser."""
        call = _own_call(request)
        if (visitor := _visitor(request.cookies)) is None:
            raise Unauthenticated("the storefront needs its cookie")
        events = []
        for id in messages.from_json(await request.body(), list[Name]):
            price = (await operations.get_item(service, call, messages.ById(id))).fields.get("price")
            events.append(Event(visitor, id, type=PURCHASE, value=price))
        await users.add_events(service, call, messages.Events(events))
        return Response(status_code=204)


def _own_call(request: Request) -> Call:
    """Refuse a page from another site."""
    caller = caller_without_keys(dict(request.scope["headers"]))
    caller.require("users")
    return Call(caller)


def _visitor(cookies: Mapping[str, str]) -> str | None:
    visitor = cookies.get(_COOKIE, "")
    return visitor if _VISITOR.fullmatch(visitor) else None
