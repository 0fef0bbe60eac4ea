"""Health, readiness and metrics: beside the API, where details need `admin`, or on a port of their own."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from espalier.api.origins import check_host
from espalier.api.problems import ERROR_HEADERS, problem_for
from espalier.errors import EspalierError, Forbidden, NotReady
from espalier.serving.calls import ANYONE, Caller
from espalier.serving.service import Service

Identify = Callable[[Mapping[bytes, bytes]], Caller]


def add_routes(app: FastAPI, service: Service, identify: Identify) -> None:
    """`identify` takes a request's headers."""

    @app.get("/healthz")
    async def healthy() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def ready(request: Request) -> Response:
        if (reason := service.why_unready()) is None:
            return Response(msgspec.json.encode({"status": "ready"}), media_type="application/json")
        caller = None
        with suppress(EspalierError):  # A load balancer has no key, and needs only the status.
            caller = identify(dict(request.scope["headers"]))
        return refusal(NotReady(reason), caller)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        try:
            caller = identify(dict(request.scope["headers"]))
        except EspalierError as error:
            return refusal(error)
        if not caller.is_operator:
            needs = "the scope 'admin' over the whole catalog; --metrics-port needs no key"
            return refusal(Forbidden(f"metrics need {needs}"))
        return Response(await service.metrics.text(), media_type=CONTENT_TYPE_LATEST)


def create_app(service: Service, on_loopback: bool) -> FastAPI:
    """What --metrics-port serves. It asks for no key, so only its address keeps it private."""

    def identify(headers: Mapping[bytes, bytes]) -> Caller:
        if on_loopback:
            check_host(headers)
        return ANYONE

    app = FastAPI(openapi_url=None)
    add_routes(app, service, identify)
    return app


def refusal(error: Exception, caller: Caller | None = None, **headers: str) -> Response:
    problem = problem_for(caller, error)
    headers |= {name.decode(): value.decode() for name, value in ERROR_HEADERS.get(problem.status, ())}
    return Response(msgspec.json.encode(problem), problem.status, headers, "application/problem+json")
