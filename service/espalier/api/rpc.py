"""The gRPC server: the table of routes again, with standard health and reflection."""

import asyncio
import math
from time import perf_counter
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection

from espalier.api import logs, protobuf, rpc_standard
from espalier.api.keys import Keys
from espalier.api.problems import TABLE, problem_for
from espalier.api.routes import ROUTES, Route
from espalier.api.rpc_core import Core, Exchange, Handler
from espalier.errors import Overloaded, TooLarge
from espalier.serving.calls import Call
from espalier.serving.messages import Problem, from_values
from espalier.serving.service import Service
from espalier.v1 import espalier_pb2

SERVICE = espalier_pb2.DESCRIPTOR.services_by_name["EspalierService"]

# A client looks our name up again only when a connection ends, and only then finds new workers. Calls in
# progress finish on the old connection, however long they take.
CONNECTION_SECONDS = 120.0
PING_SECONDS = 5.0  # Clients may ping every 10 s, and two pings can arrive closer than they were sent.
# Once no call has come for so long, clients have seen that the worker is stopping. Some never check.
QUIET_SECONDS, MOST_WAIT_SECONDS = 0.25, 2.0

_RECOMMEND = f"/{SERVICE.full_name}/Recommend"
_OVERLOADED = grpc.StatusCode[TABLE[Overloaded.code].grpc]
_IDENTIFYING = ("authorization", "origin")


class Server:
    """`core` has no port yet."""

    def __init__(self, service: Service, keys: Keys, shared: bool = False) -> None:
        self._service, self._keys = service, keys
        self._last_call = -math.inf
        options = {
            "grpc.so_reuseport": int(shared),  # By default it would silently share a port that is taken.
            # Above our own limit, so that a message a little too large is refused with our own error.
            "grpc.max_receive_message_length": min(2 * service.limits.max_body_bytes, 2**31 - 1),
            "grpc.max_connection_age_ms": round(1e3 * CONNECTION_SECONDS),
            "grpc.http2.min_ping_interval_without_data_ms": round(1e3 * PING_SECONDS),
            "grpc.keepalive_permit_without_calls": 1,
        }
        self.core = Core(options, self._choose)
        self._health = health.aio.HealthServicer()
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        self._handlers = {
            **{f"/{SERVICE.full_name}/{route.rpc}": self._handler(route) for route in ROUTES},
            **rpc_standard.handlers(self._health, names),
        }

    async def report_health(self) -> None:
        """Until it is cancelled."""
        statuses, reported = health_pb2.HealthCheckResponse, None
        while True:
            status = statuses.NOT_SERVING if self._service.why_unready() else statuses.SERVING
            if status != reported:
                for name in ("", SERVICE.full_name):
                    await self._health.set(name, status)
                reported = status
            await asyncio.sleep(0.05)

    async def turn_away(self) -> None:
        """Report NOT_SERVING for good, and wait for clients to act on it.

        gRPC cancels the calls that are on their way to a handler as it stops, so there must be none.
        """
        await self._health.enter_graceful_shutdown()
        if self._last_call == -math.inf:
            return
        self._last_call = told = perf_counter()
        while (left := min(self._last_call + QUIET_SECONDS, told + MOST_WAIT_SECONDS) - perf_counter()) > 0:
            await asyncio.sleep(left)

    def _choose(self, exchange: Exchange, ahead: int) -> Handler | None:
        """Under overload most calls end here, unread. `ahead` have been admitted, but are not yet queued."""
        lane = self._service.batcher.ordinary
        if exchange.method == _RECOMMEND and ahead >= lane.room:
            self._last_call = perf_counter()
            request_id = logs.request_id(exchange.metadata.get("x-request-id"))
            trailers = ("x-request-id", request_id), ("error-code", Overloaded.code)
            exchange.finish(_OVERLOADED, str(lane.refuse()), trailers)
            seconds = perf_counter() - exchange.arrived
            self._service.metrics.record_call("grpc", "recommend", Overloaded.code, seconds)
            return None
        if (handler := self._handlers.get(exchange.method)) is None:
            exchange.finish(grpc.StatusCode.UNIMPLEMENTED, "there is no such method; reflection lists them")
        return handler

    def _handler(self, route: Route) -> Handler:
        service, keys = self._service, self._keys
        method, name, limit = SERVICE.methods_by_name[route.rpc], route.name, service.limits.max_body_bytes
        takes, gives = GetMessageClass(method.input_type), GetMessageClass(method.output_type)

        async def handle(exchange: Exchange) -> None:
            given, call, outcome, cause = exchange.metadata, None, "cancelled", ""
            self._last_call = perf_counter()
            request_id = logs.begin_call(given.get("x-request-id"))
            try:
                # gRPC does not show us the Host. Every call is a POST, on which a browser names its origin.
                headers = {each.encode(): given[each].encode() for each in _IDENTIFYING if each in given}
                # This task is cancelled when the caller leaves, or the caller's deadline passes.
                call = Call(keys.identify(headers), exchange.seconds_left())
                admitted = route.admit(call.caller)
                if (data := await exchange.read()) is None:
                    return
                if len(data) > limit:
                    raise TooLarge(f"the message is over the limit max_body_bytes of {limit:,}")
                message: Any = from_values(protobuf.decode(data, takes), admitted.request)
                answer = protobuf.encode(await admitted.handle(service, call, message), gives)
                exchange.finish(trailers=(("x-request-id", request_id),), message=answer)
                outcome = "ok"
            except Exception as error:
                problem = problem_for(call.caller if call else None, error)
                outcome, cause = problem.code, str(error)
                _refuse(exchange, problem, request_id)
            finally:
                seconds = perf_counter() - exchange.arrived
                service.metrics.record_call("grpc", name, outcome, seconds)
                logs.log_call("grpc", name, outcome, call, seconds, cause)

        return handle


def _refuse(exchange: Exchange, problem: Problem, request_id: str) -> None:
    trailers = {
        "x-request-id": request_id,
        "error-code": problem.code,
        "error-field": problem.field,
        "error-column": problem.column,
    }
    present = tuple([(name, str(value)) for name, value in trailers.items() if value is not None])
    exchange.finish(grpc.StatusCode[TABLE[problem.code].grpc], problem.detail, present)
