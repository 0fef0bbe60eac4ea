"""A worker as a process: its sockets, its signals, and the order in which it starts and stops."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog
import uvicorn
import uvloop

from espalier.api import http, monitoring, rpc
from espalier.api.keys import Keys
from espalier.api.origins import is_loopback
from espalier.api.protocol import http_protocol
from espalier.errors import InvalidInput
from espalier.serving.service import Service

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


@dataclass(frozen=True)
class Ports:
    host: str = "127.0.0.1"
    http_port: int = 8080  # 0 lets the system choose.
    grpc_port: int = 50051
    cors_origins: Sequence[str] = ()
    tls_cert: Path | None = None
    tls_key: Path | None = None
    linger: float = 0.0  # Seconds from turning unready to closing the ports, for load balancers to notice.
    drain: float = 20.0  # Seconds that calls in progress then get.
    metrics_port: int | None = None  # For health and metrics, with neither keys nor TLS.

    def check(self, keys: Keys) -> None:
        if not keys and not is_loopback(self.host):
            raise InvalidInput(f"--host {self.host!r} is open to other machines, so it needs --keys")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidInput("--tls-cert and --tls-key go together")
        if self.tls_cert and self.tls_key:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.tls_cert, self.tls_key, "")
            except OSError as error:
                raise InvalidInput(
                    f"{self.tls_cert} and {self.tls_key} are not a PEM certificate and its key: {error}"
                ) from None

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again as it left, before gRPC had drained.


def serve(service: Service, keys: Keys, ports: Ports, on_ready: Callable[[str], None] | None = None) -> None:
    """Serve both transports until SIGTERM or SIGINT, then drain them. `on_ready` gets the HTTP address."""
    _allow_connections()
    uvloop.run(_serve(service, keys, ports, on_ready))


async def _serve(service: Service, keys: Keys, ports: Ports, on_ready: Callable[[str], None] | None) -> None:
    log, stop = structlog.get_logger(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(service.close)
        listener = stack.enter_context(_listen(ports, ports.http_port, "HTTP"))
        grpc_server = rpc.Server(service, keys)
        grpc_address = ports.address(_bind_grpc(grpc_server, ports))
        url = f"{'https' if ports.tls_cert else 'http'}://{ports.address(listener.getsockname()[1])}"
        http_server = create_http_server(service, keys, ports)
        where: dict[str, str | int] = {"http": url, "grpc": grpc_address}
        if (port := ports.metrics_port) is not None:
            where["metrics_port"] = await stack.enter_async_context(serving_metrics(service, ports, port))

        async def start() -> None:
            await service.start()
            gc.collect()
            gc.freeze()  # Or a full collection would walk all of torch and numba, and stall requests.
            gc.set_threshold(50_000)  # The usual 700 is reached by the live objects of one batch.
            log.info("ready", **where, version=service.inventory.snapshot.version)
            if on_ready:
                on_ready(url)

        reporting = asyncio.create_task(grpc_server.report_health())
        stack.callback(reporting.cancel)
        grpc_server.core.start()
        serving = asyncio.create_task(http_server.serve([listener]))
        log.info("listening", **where)
        starting = asyncio.create_task(start())
        starting.add_done_callback(lambda task: stop.set() if task.cancelled() or task.exception() else None)
        await stop.wait()

        service.draining = True
        if starting.cancel() or not starting.exception():
            log.info("draining")
            await asyncio.gather(asyncio.sleep(ports.linger), grpc_server.turn_away())
        log.info("closing")
        http_server.should_exit = True
        await asyncio.gather(serving, grpc_server.core.stop(ports.drain))
        with contextlib.suppress(asyncio.CancelledError):
            await starting  # Raises whatever kept the service from starting.
    log.info("stopped")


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
    with _listen(ports, port, "metrics") as listener:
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


def _listen(ports: Ports, port: int, what: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in ports.host else socket.AF_INET
    try:
        return socket.create_server((ports.host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).split(" (while")[0]
        raise InvalidInput(f"cannot serve {what} on {ports.address(port)}: {cause}") from None


def _bind_grpc(server: rpc.Server, ports: Ports) -> int:
    address, tls = ports.address(ports.grpc_port), None
    if ports.tls_cert and ports.tls_key:
        tls = ports.tls_key.read_bytes(), ports.tls_cert.read_bytes()
    if not (port := server.core.bind(address, tls)):
        raise InvalidInput(f"cannot serve gRPC on {address}: the port is taken, or not ours to use")
    return port
