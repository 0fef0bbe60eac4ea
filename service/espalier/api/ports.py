"""Where a worker listens, and how several share their ports."""

import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from espalier.api.keys import Keys
from espalier.api.origins import is_loopback
from espalier.errors import InvalidInput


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
    shared: bool = False  # Whether a parent has reserved the ports, for each of its workers to listen on.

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

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET


def listen(ports: Ports, port: int, what: str) -> socket.socket:
    with _naming_failure(ports, port, what):
        return socket.create_server(
            (ports.host, port), family=ports.family, backlog=2048, reuse_port=ports.shared
        )


@contextmanager
def reserved(ports: Ports) -> Iterator[Ports]:
    """Hold the ports for workers to share, and yield them with no 0 left. Linux deals out the connections."""
    with ExitStack() as stack:

        def reserve(port: int, what: str) -> int:
            holder = stack.enter_context(socket.socket(ports.family))
            with _naming_failure(ports, port, what):
                _reserve(holder, (ports.host, port))
            return int(holder.getsockname()[1])

        yield replace(
            ports,
            http_port=reserve(ports.http_port, "HTTP"),
            grpc_port=reserve(ports.grpc_port, "gRPC"),
            metrics_port=None if ports.metrics_port is None else reserve(ports.metrics_port, "metrics"),
            shared=True,
        )


def _reserve(holder: socket.socket, address: tuple[str, int]) -> None:
    """Bind without SO_REUSEPORT, which fails if anyone has the port, and only then let our workers in.

    The holder never listens, so it gets no connections.
    """
    if holder.family == socket.AF_INET6:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    try:
        holder.bind(address)
    except OSError:  # Perhaps only an earlier run's closed connections are in the way.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(address)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)


@contextmanager
def _naming_failure(ports: Ports, port: int, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = str(error.strerror).split(" (while")[0]
        raise InvalidInput(f"cannot serve {what} on {ports.address(port)}: {cause}") from None
