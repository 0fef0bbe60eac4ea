"""A worker as a process: its sockets, its signals, and the order in which it starts and stops."""

import asyncio
import contextlib
import gc
import resource
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import structlog
import uvicorn
import uvloop

from espalier.api import http, monitoring, rpc
from espalier.api.keys import Keys
from espalier.api.origins import is_loopback
from espalier.api.ports import Ports, listen
from espalier.api.protocol import http_protocol
from espalier.errors import InvalidInput, NotReady
from espalier.events.histories import Histories
from espalier.events.log import Log
from espalier.events.trending import Trending
from espalier.serving.limits import Limits
from espalier.serving.service import Service
from espalier.serving.signals import STOP_SIGNALS
from espalier.versions.settings import StoreSettings

UVICORN: dict[str, Any] = {
    "http": "httptools",
    "ws": "none",
    "lifespan": "off",
    "log_config": None,
    "access_log": False,
    "proxy_headers": False,
    "server_header": False,
    "timeout_keep_alive": 75,  # Longer than a load balancer's, so that it never sends on a closing socket.
}

DEVICE_CHECK_SECONDS = 0.5

logger = structlog.get_logger()

Where: TypeAlias = dict[str, str | int]  # A worker's addresses and its version, as the log gives them.


@dataclass(frozen=True)
class Setup:
    """What the flags of `serve` come to. Nothing in it is open, so it can be taken across a fork."""

    settings: StoreSettings
    open_histories: Callable[[], Histories]
    open_trending: Callable[[], Trending]
    limits: Limits
    keys: Keys
    ports: Ports
    open_log: Callable[[], Log]
    workers: int = 1
    train_every: float | None = None  # Seconds.
    log_pages: bool = True

    def service(self) -> Service:
        return Service(
            self.settings, self.open_histories(), self.open_trending(), self.limits, self.log_pages
        )


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again as it left, before gRPC had drained.


def serve(setup: Setup, on_ready: Callable[[str], None] | None = None) -> None:
    """Be the host's only worker, in this process. `on_ready` gets the HTTP address."""

    def ready(where: Where) -> None:
        logger.info("ready", **where)
        if on_ready:
            on_ready(str(where["http"]))

    run_worker(setup.service(), setup.keys, setup.ports, ready)
    logger.info("stopped")


def run_worker(
    service: Service, keys: Keys, ports: Ports, on_ready: Callable[[Where], None], joining: bool = False
) -> None:
    """Serve both transports until SIGTERM or SIGINT, then drain them.

    If its GPU fails for good, it drains them too and raises NotReady, so that it is started anew.
    A worker that is `joining` others opens the ports only once it is ready, or it would refuse their calls.
    """
    _allow_connections()
    uvloop.run(_run(service, keys, ports, on_ready, joining))


async def _run(
    service: Service, keys: Keys, ports: Ports, on_ready: Callable[[Where], None], joining: bool
) -> None:
    stop, fault = asyncio.Event(), None
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(service.close)
        stack.callback((stopping := asyncio.create_task(stop.wait())).cancel)
        if joining and not await _start(service, stopping):
            return
        where = await stack.enter_async_context(_serving(service, keys, ports))
        if joining or await _start(service, stopping):
            on_ready(where | {"version": service.inventory.snapshot.version})
            fault = await _watch_device(service, stopping)
    if fault:
        raise NotReady(fault)


async def _watch_device(service: Service, stopping: asyncio.Task[Any]) -> str | None:
    """The device's fault, or None if a signal came first. An idle worker finds one too."""
    every = None if service.inventory.snapshot.runtime.device == "cpu" else DEVICE_CHECK_SECONDS
    while not (await asyncio.wait([stopping], timeout=every))[0]:
        if fault := await asyncio.to_thread(service.inventory.snapshot.device_fault):
            logger.error("the device has failed", cause=fault)
            return fault
    return None


async def _start(service: Service, stopping: asyncio.Task[Any]) -> bool:
    """False if a signal came first. It raises whatever kept the service from starting."""
    starting = asyncio.create_task(service.start())
    await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
    if starting.cancel():
        return False
    await starting
    gc.collect()
    gc.freeze()  # Or a full collection would walk all of torch and numba, and stall requests.
    # A request waits for the GIL about ten times, each for this long if a costly one has it.
    sys.setswitchinterval(0.0002)
    gc.set_threshold(50_000)  # The usual 700 is reached by the live objects of one batch.
    return True


@contextlib.asynccontextmanager
async def _serving(service: Service, keys: Keys, ports: Ports) -> AsyncIterator[Where]:
    """Open the ports, and drain them at the end. After a failure, they close with no lingering."""
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(listen(ports, ports.http_port, "HTTP"))
        grpc_server = rpc.Server(service, keys, ports.shared)
        grpc_address = ports.address(_bind_grpc(grpc_server, ports))
        url = f"{'https' if ports.tls_cert else 'http'}://{ports.address(listener.getsockname()[1])}"
        http_server = create_http_server(service, keys, ports)
        where: Where = {"http": url, "grpc": grpc_address}
        if (port := ports.metrics_port) is not None:
            where["metrics_port"] = await stack.enter_async_context(serving_metrics(service, ports, port))
        stack.callback(asyncio.create_task(grpc_server.report_health()).cancel)
        grpc_server.core.start()
        serving = asyncio.create_task(http_server.serve([listener]))
        logger.info("listening", **where)
        try:
            yield where
            service.draining = True
            logger.info("draining")
            await asyncio.gather(asyncio.sleep(ports.linger), grpc_server.turn_away())
        finally:
            logger.info("closing")
            service.draining = http_server.should_exit = True
            await asyncio.gather(serving, grpc_server.core.stop(ports.drain))


def create_http_server(service: Service, keys: Keys, ports: Ports) -> uvicorn.Server:
    settings: dict[str, Any] = UVICORN | {"http": http_protocol(service)}
    config = uvicorn.Config(
        http.create_app(service, keys, ports.cors_origins),
        ssl_certfile=ports.tls_cert,
        ssl_keyfile=ports.tls_key,
        timeout_graceful_shutdown=max(1, round(ports.drain)),
        **settings,
    )
    return _Uvicorn(config)


@contextlib.asynccontextmanager
async def serving_metrics(service: Service, ports: Ports, port: int) -> AsyncIterator[int]:
    """Yields the port. It answers on the API's own event loop, so a probe there sees that loop stall."""
    app = monitoring.create_app(service, is_loopback(ports.host))
    server = _Uvicorn(uvicorn.Config(app, timeout_graceful_shutdown=1, **UVICORN))
    with listen(ports, port, "metrics") as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await serving


def _allow_connections() -> None:
    """The usual soft limit of 1,024 files is reached before the queue is full."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


def _bind_grpc(server: rpc.Server, ports: Ports) -> int:
    address, tls = ports.address(ports.grpc_port), None
    if ports.tls_cert and ports.tls_key:
        tls = ports.tls_key.read_bytes(), ports.tls_cert.read_bytes()
    if not (port := server.core.bind(address, tls)):
        raise InvalidInput(f"cannot serve gRPC on {address}: the port is taken, or not ours to use")
    return port
