"""The gRPC server: the table of routes again, with standard health and reflection."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from espalier.api import logs, protobuf
from espalier.api.keys import Keys
from espalier.api.problems import TABLE, problem_for
from espalier.api.routes import ROUTES, Route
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

_IDENTIFYING = ("authorization", "origin")


class Server:
    """`grpc` is a server with no port yet."""

    def __init__(self, service: Service, keys: Keys) -> None:
        self._service, self._keys = service, keys
        self._last_call = -math.inf
        options = {
            "grpc.so_reuseport": 0,  # Or a second server would silently share a port that is taken.
            # Above our own limit, so that a message a little too large is refused with our own error.
            "grpc.max_receive_message_length": min(2 * service.limits.max_body_bytes, 2**31 - 1),
            "grpc.max_connection_age_ms": round(1e3 * CONNECTION_SECONDS),
            "grpc.http2.min_ping_interval_without_data_ms": round(1e3 * PING_SECONDS),
            "grpc.keepalive_permit_without_calls": 1,
        }
        self.grpc = grpc.aio.server(options=list(options.items()))
        # With no (de)serialisers, a handler gets and gives bytes, and can refuse bad ones like any fault.
        handlers = {route.rpc: grpc.unary_unary_rpc_method_handler(self._handler(route)) for route in ROUTES}
        self.grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)]
        )
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection(
            [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc
        )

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

    def _handler(self, route: Route) -> Callable[[bytes, Any], Awaitable[bytes]]:
        service, keys = self._service, self._keys
        method, name, limit = SERVICE.methods_by_name[route.rpc], route.name, service.limits.max_body_bytes
        takes, gives = GetMessageClass(method.input_type), GetMessageClass(method.output_type)

        async def handle(data: bytes, context: Any) -> bytes:
            started, call, outcome, cause = perf_counter(), None, "cancelled", ""
            self._last_call = started
            given = dict(context.invocation_metadata())
            request_id = logs.begin_call(given.get("x-request-id"))
            try:
                if name == "recommend" and not service.batcher.room:
                    raise Overloaded("the queue holds all that max_queue allows")
                # gRPC does not show us the Host. Every call is a POST, on which a browser names its origin.
                headers = {each.encode(): given[each].encode() for each in _IDENTIFYING if each in given}
                # gRPC cancels this task when the caller leaves, or the caller's deadline passes.
                call = Call(keys.identify(headers), context.time_remaining())
                if route.scope:
                    call.caller.require(route.scope)
                if len(data) > limit:
                    raise TooLarge(f"the message is over the limit max_body_bytes of {limit:,}")
                message: Any = from_values(protobuf.decode(data, takes), route.request)
                answer = protobuf.encode(await route.handle(service, call, message), gives)
                context.set_trailing_metadata((("x-request-id", request_id),))
                outcome = "ok"
                return answer
            except Exception as error:
                problem = problem_for(call.caller if call else None, error)
                outcome, cause = problem.code, str(error)
                _refuse(context, problem, request_id)
                return b""
            finally:
                seconds = perf_counter() - started
                service.metrics.record_call("grpc", name, outcome, seconds)
                logs.log_call("grpc", name, outcome, call, seconds, cause)

        return handle


def _refuse(context: Any, problem: Problem, request_id: str) -> None:
    context.set_code(grpc.StatusCode[TABLE[problem.code].grpc])
    context.set_details(problem.detail)
    trailers = {
        "x-request-id": request_id,
        "error-code": problem.code,
        "error-field": problem.field,
        "error-column": problem.column,
    }
    context.set_trailing_metadata(
        [(name, str(value)) for name, value in trailers.items() if value is not None]
    )
