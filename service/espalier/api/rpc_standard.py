"""gRPC's standard health and reflection services. The library's own servicers give the answers."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from espalier.api.rpc_core import Exchange, Handler
from espalier.errors import TooLarge


class _Aborted(Exception):
    pass


class _Context:
    """What the health servicer uses of a `grpc.aio.ServicerContext`."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    async def write(self, message: Any) -> None:
        await self._exchange.write(message.SerializeToString())

    async def abort(self, code: grpc.StatusCode, details: str = "") -> None:
        self._exchange.finish(code, details)
        raise _Aborted


def handlers(checks: health.aio.HealthServicer, services: Sequence[str]) -> dict[str, Handler]:
    """By method. Reflection lists `services`."""
    mirror = reflection.ReflectionServicer(services)

    async def reflect(request: Any, context: _Context) -> Any:
        return next(mirror.ServerReflectionInfo([request], context))

    return {
        f"/{health.SERVICE_NAME}/Check": _each_message(health_pb2.HealthCheckRequest, checks.Check),
        f"/{health.SERVICE_NAME}/Watch": _each_message(health_pb2.HealthCheckRequest, checks.Watch),
        f"/{reflection.SERVICE_NAME}/ServerReflectionInfo": _each_message(
            reflection_pb2.ServerReflectionRequest, reflect
        ),
    }


def _each_message(takes: Any, answer: Callable[[Any, _Context], Awaitable[Any]]) -> Handler:
    """A unary call is a stream of one message. A watch writes its own answers, and never returns."""

    async def handle(exchange: Exchange) -> None:
        context = _Context(exchange)
        with suppress(_Aborted, TooLarge):
            while (data := await exchange.read()) is not None:
                try:
                    request = takes.FromString(data)
                except DecodeError:
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"this is not a {takes.__name__}")
                if (message := await answer(request, context)) is not None:
                    await context.write(message)
            exchange.finish()

    return handle
