"""The gRPC server: the table of routes again, with standard health and reflection."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from time import perf_counter
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from espalier.api import logs, protobuf
from espalier.api.keys import Keys
from espalier.api.problems import TABLE, problem_of
from espalier.api.routes import ROUTES, Route
from espalier.errors import Overloaded, TooLarge
from espalier.serving.calls import Call
from espalier.serving.messages import Problem, from_values
from espalier.serving.service import Service
from espalier.v1 import espalier_pb2

SERVICE = espalier_pb2.DESCRIPTOR.services_by_name["EspalierService"]


def create_server(
    service: Service, keys: Keys
) -> tuple[grpc.aio.Server, Callable[[], Coroutine[Any, Any, None]]]:
    """A server with no port yet, and a function that reports the health of `service` until cancelled."""
    options = {
        "grpc.so_reuseport": 0,  # Or a second server would silently share a port that is taken.
        # Above our own limit, so that a message a little too large is refused in our words.
        "grpc.max_receive_message_length": min(2 * service.limits.max_body_bytes, 2**31 - 1),
    }
    server = grpc.aio.server(options=list(options.items()))
    # With no (de)serialisers, a handler gets and gives bytes, and can refuse bad ones like any other fault.
    handlers = {
        route.rpc: grpc.unary_unary_rpc_method_handler(_handler(route, service, keys)) for route in ROUTES
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )

    async def report_health() -> None:
        statuses, reported = health_pb2.HealthCheckResponse, None
        while True:
            status = statuses.NOT_SERVING if service.why_unready() else statuses.SERVING
            if status != reported:
                for name in ("", SERVICE.full_name):
                    await checks.set(name, status)
                reported = status
            await asyncio.sleep(0.05)

    return server, report_health


def _handler(route: Route, service: Service, keys: Keys) -> Callable[[bytes, Any], Awaitable[bytes]]:
    method, name, limit = SERVICE.methods_by_name[route.rpc], route.name, service.limits.max_body_bytes
    takes, gives = GetMessageClass(method.input_type), GetMessageClass(method.output_type)

    async def handle(data: bytes, context: Any) -> bytes:
        started, call, outcome = perf_counter(), None, "cancelled"
        given = dict(context.invocation_metadata())
        request_id = logs.begin_call(given.get("x-request-id"))
        try:
            if name == "recommend" and not service.batcher.room:
                raise Overloaded("the queue holds all that max_queue allows")
            # gRPC cancels this task when the caller leaves, or the caller's deadline passes.
            call = Call(keys.identify(given.get("authorization", "").encode()), context.time_remaining())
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
            problem = problem_of(error)
            outcome = problem.code
            _refuse(context, problem, request_id)
            return b""
        finally:
            seconds = perf_counter() - started
            service.metrics.record_call("grpc", name, outcome, seconds)
            logs.log_call("grpc", name, outcome, call, seconds)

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
