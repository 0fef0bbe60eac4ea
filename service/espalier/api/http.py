"""The HTTP application: plain ASGI, so that uvicorn or any other host can serve it.

Each route of the table becomes one `Endpoint`. FastAPI finds the endpoint for a path, and serves the
documentation and the console. A recommend request goes to its endpoint directly, past FastAPI's layers.
"""

import asyncio
from collections.abc import Awaitable, Sequence
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any, TypeAlias
from urllib.parse import parse_qsl

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from espalier.api import logs, monitoring, openapi, storefront
from espalier.api.keys import Keys
from espalier.api.monitoring import refusal
from espalier.api.problems import ERROR_HEADERS, problem_for
from espalier.api.routes import ROUTES, Route
from espalier.errors import InvalidInput, NotFound, NotReady, TooLarge, WrongMethod
from espalier.serving.calls import Call
from espalier.serving.messages import Export, Problem, from_json, from_values
from espalier.serving.service import Service

Headers: TypeAlias = list[tuple[bytes, bytes]]

ARRIVED = "espalier.arrived"  # In a request's scope, where the host knows: when it came, by `perf_counter`.

_JSON = (b"content-type", b"application/json")
_PROBLEM = (b"content-type", b"application/problem+json")
_encode = msgspec.json.Encoder().encode

# Watching for a caller who leaves takes a second task. Most calls end sooner than this, and never need one.
_WATCH_AFTER = 0.05


class _Disconnected(Exception):
    """The caller closed the connection."""


class Endpoint:
    def __init__(self, route: Route, service: Service, keys: Keys, only_if_ready: bool) -> None:
        self._route = route
        self._name = route.name
        self._service = service
        self._keys = keys
        self._only_if_ready = only_if_ready and route.scope == "query"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, call, cause = scope.get(ARRIVED) or perf_counter(), None, ""
        given: dict[bytes, bytes] = dict(scope["headers"])
        request_id = logs.begin_call(given.get(b"x-request-id", b"").decode("latin-1"))
        try:
            call = Call(self._keys.identify(given))
            route = self._route.admit(call.caller)
            if self._only_if_ready and (reason := self._service.why_unready()):
                raise NotReady(reason)
            if self._name == "recommend" and not self._service.batcher.ordinary.room:
                raise self._service.batcher.ordinary.refuse()  # Before any work is spent on it.
            message = await self._read(route, scope, given, receive)
            answer = await _while_connected(route.handle(self._service, call, message), receive)
            outcome, (status, headers, body) = "ok", _success(answer, call, started)
        except _Disconnected:
            outcome, status, headers, body = "cancelled", 499, [], b""
        except Exception as error:
            problem, cause = problem_for(call.caller if call else None, error), str(error)
            outcome, (status, headers, body) = problem.code, _failure(problem)
        headers += (b"content-length", b"%d" % len(body)), (b"x-request-id", request_id.encode())
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})
        seconds = perf_counter() - started
        self._service.metrics.record_call("http", self._name, outcome, seconds)
        logs.log_call("http", self._name, outcome, call, seconds, cause)

    async def _read(self, route: Route, scope: Scope, headers: dict[bytes, bytes], receive: Receive) -> Any:
        in_path = scope.get("path_params")
        body = await _read_body(headers, receive, self._service.limits.max_body_bytes) or b"{}"
        if route.method != "POST":
            in_query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
            return from_values(in_query | (in_path or {}), route.request, strict=False)
        if scope["query_string"]:
            raise InvalidInput("this route takes its fields in a JSON body, not in the URL")
        if in_path:
            return from_values(from_json(body, dict[str, Any]) | in_path, route.request, strict=False)
        return from_json(body, route.request)


async def _read_body(headers: dict[bytes, bytes], receive: Receive, limit: int) -> bytes:
    chunks, size, declared = [], 0, int(headers.get(b"content-length", 0))
    while max(size, declared) <= limit:
        event = await receive()
        if event["type"] == "http.disconnect":
            raise _Disconnected
        chunks.append(event.get("body", b""))
        size += len(chunks[-1])
        if size <= limit and not event.get("more_body"):
            return b"".join(chunks)
    raise TooLarge(f"the body is over the limit max_body_bytes of {limit:,}")


async def _while_connected(work: Awaitable[Any], receive: Receive) -> Any:
    """Await `work`, and cancel it if the caller leaves."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    watchers: list[asyncio.Task[None]] = []

    async def watch() -> None:
        if (await receive())["type"] == "http.disconnect":
            task.cancel()

    timer = loop.call_later(_WATCH_AFTER, lambda: watchers.append(loop.create_task(watch())))
    try:
        return await work
    except asyncio.CancelledError:
        if watchers and watchers[0].done() and task.uncancel() == 0:
            raise _Disconnected from None
        raise
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()


def _success(answer: object, call: Call, started: float) -> tuple[int, Headers, bytes]:
    if isinstance(answer, Export):
        return 200, [(b"content-type", openapi.PARQUET.encode())], answer.parquet
    if call.seconds is None:
        return 200, [_JSON], _encode(answer)
    call.seconds["total"] = perf_counter() - started
    timing = _timing_format(tuple(call.seconds)) % tuple([1e3 * spent for spent in call.seconds.values()])
    return 200, [_JSON, (b"server-timing", timing)], _encode(answer)


@cache
def _timing_format(stages: tuple[str, ...]) -> bytes:
    return ", ".join(f"{stage};dur=%.3f" for stage in stages).encode()


def _failure(problem: Problem) -> tuple[int, Headers, bytes]:
    return problem.status, [_PROBLEM, *ERROR_HEADERS.get(problem.status, ())], _encode(problem)


def create_app(
    service: Service, keys: Keys, cors_origins: Sequence[str] = (), only_if_ready: bool = False
) -> ASGIApp:
    """The whole HTTP interface. Starting and closing `service` is the host's job.

    `only_if_ready` refuses queries while the worker is unready, for a host that does not stop sending them.
    """
    endpoints = {route: Endpoint(route, service, keys, only_if_ready) for route in ROUTES}
    others, recommend = _routed(endpoints), endpoints[ROUTES[0]]
    monitoring.add_routes(others, service, keys.identify)
    if keys.storefront:
        storefront.add_routes(others, service, keys.storefront)
        others.router.add_route(storefront.PATH, RedirectResponse(f"{storefront.PATH}/"))  # type: ignore[arg-type]
        others.mount(storefront.PATH, _files("shop"))

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        direct = scope.get("path") == "/v1/recommend" and scope.get("method") == "POST"
        await (recommend if direct else others)(scope, receive, send)

    if not cors_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=cors_origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["Authorization", "X-Request-ID"],
        expose_headers=["Server-Timing", "X-Request-ID", "Retry-After"],
    )


class _AnyText(PathConvertor):
    regex = "(?s:.+)"  # An ID may hold a slash, or a line break.


register_url_convertor("any_text", _AnyText())


def _routed(endpoints: dict[Route, Endpoint]) -> FastAPI:
    app = FastAPIOffline(title="Espalier", redoc_url=None, static_url="/docs/static", redirect_slashes=False)
    app.openapi = openapi.document  # type: ignore[method-assign]
    for route, endpoint in endpoints.items():
        path = route.path.replace("{id}", "{id:any_text}")
        app.router.add_route(path, endpoint, [route.method])  # type: ignore[arg-type]

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        if error.status_code == 405 and (allowed := ", ".join(sorted(_methods(app, request.scope)))):
            return refusal(WrongMethod(f"this path takes {allowed}"), allow=allowed)
        return refusal(NotFound("there is no such route; /docs lists them"))

    module = Path(__file__).with_name("espalier.js").read_bytes()

    @app.api_route("/espalier.js", methods=["GET", "HEAD"])
    async def browser_module() -> Response:
        # Any page may load it, so that one whose origin is not listed gets the module's own clear error.
        headers = {"access-control-allow-origin": "*", "cache-control": "max-age=600"}
        return Response(module, headers=headers, media_type="text/javascript")

    app.router.default = _files("console")
    return app


def _methods(app: FastAPI, scope: Scope) -> set[str]:
    fitting = [route for route in app.routes if route.matches(scope)[0] is Match.PARTIAL]
    return {method for route in fitting for method in getattr(route, "methods", ())}


def _files(folder: str) -> ASGIApp:
    files = StaticFiles(directory=Path(__file__).with_name(folder), html=True, check_dir=False)
    # A page runs only its own scripts, whatever an item's text holds, and no other page may frame it.
    policy = (b"content-security-policy", b"default-src 'self'; img-src 'self' data:; frame-ancestors 'none'")

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        async def with_policy(event: Any) -> None:
            if event["type"] == "http.response.start":
                event["headers"] = [*event["headers"], policy, (b"cache-control", b"no-cache")]
            await send(event)

        await files(scope, receive, with_policy)

    return app
