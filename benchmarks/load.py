"""Load for the serving benchmark. The HTTP driver polls bare sockets, so it costs less than any server."""

import asyncio
import itertools
import select
import socket
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter

import grpc
import numpy as np


@dataclass
class Run:
    seconds: float
    latencies: list[float] = field(default_factory=list)  # Of the full answers that came within `seconds`.
    statuses: Counter[int] = field(default_factory=Counter)  # Of every response, also those that came later.

    @property
    def per_second(self) -> float:
        return len(self.latencies) / self.seconds

    def ms(self, quantile: float) -> float:
        return 1e3 * float(np.quantile(self.latencies, quantile))


def http_request(path: str, body: bytes | None = None) -> bytes:
    if body is None:
        return f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode()
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


class HttpDriver:
    """Sends `requests` in rotation over loopback, with one call at a time on each connection."""

    def __init__(
        self, port: int, requests: Sequence[bytes], is_full: Callable[[bytes], bool], connections: int
    ):
        self._requests, self._is_full = itertools.cycle(requests), is_full
        self._poll = select.epoll()
        self._sockets: dict[int, socket.socket] = {}
        for _ in range(connections):
            link = socket.create_connection(("127.0.0.1", port))
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets[link.fileno()] = link
            self._poll.register(link, select.EPOLLIN)
        self._idle = list(self._sockets)
        self._due: dict[int, float] = {}
        self._partial: dict[int, bytes] = {}

    def close(self) -> None:
        for link in self._sockets.values():
            link.close()
        self._poll.close()

    def closed_loop(self, callers: int, seconds: float) -> Run:
        """Each caller sends again as soon as it is answered. Enough of them find a server's peak."""
        run, end = Run(seconds), perf_counter() + seconds
        while (now := perf_counter()) < end:
            while len(self._due) < callers:
                self._send(now)
            self._receive(run, end)
        return self._drain(run, end)

    def open_loop(self, per_second: float, seconds: float) -> Run:
        """Poisson arrivals that wait for no answer. Latency runs from when a request was due, not sent."""
        gaps = np.random.default_rng(0).exponential(1 / per_second, round(per_second * seconds))
        run, start = Run(seconds), perf_counter()
        arrivals, end = deque((start + gaps.cumsum()).tolist()), start + seconds
        while (now := perf_counter()) < end:
            while arrivals and arrivals[0] <= now and self._idle:
                self._send(arrivals.popleft())
            self._receive(run, end)
        return self._drain(run, end)

    def _send(self, due: float) -> None:
        number = self._idle.pop()
        self._due[number] = due
        self._sockets[number].sendall(next(self._requests))

    def _receive(self, run: Run, end: float) -> None:
        for number, _ in self._poll.poll(0):
            if not (received := self._sockets[number].recv(1 << 16)):
                raise ConnectionError("the server closed a connection")
            data = self._partial.pop(number, b"") + received
            head, blank_line, body = data.partition(b"\r\n\r\n")
            if not blank_line or len(body) < int(head.partition(b"content-length:")[2].partition(b"\r")[0]):
                self._partial[number] = data
                continue
            status, due, now = int(head[9:12]), self._due.pop(number), perf_counter()
            self._idle.append(number)
            run.statuses[status] += 1
            if status == 200 and now <= end and self._is_full(body):
                run.latencies.append(now - due)

    def _drain(self, run: Run, end: float) -> Run:
        while self._due:
            if perf_counter() > end + 60:
                raise TimeoutError(f"{len(self._due)} requests were never answered")
            self._receive(run, end)
        return run


def grpc_closed_loop(
    address: str,
    method: str,
    requests: Sequence[bytes],
    is_full: Callable[[bytes], bool],
    callers: int,
    seconds: float,
) -> Run:
    run, rotation = Run(seconds), itertools.cycle(requests)

    async def caller(call: grpc.aio.UnaryUnaryMultiCallable, end: float) -> None:
        while (sent := perf_counter()) < end:
            answer = await call(next(rotation), timeout=60)
            if (now := perf_counter()) <= end and is_full(answer):
                run.latencies.append(now - sent)

    async def drive() -> None:
        async with grpc.aio.insecure_channel(address) as channel:
            await channel.channel_ready()
            end = perf_counter() + seconds
            await asyncio.gather(*(caller(channel.unary_unary(method), end) for _ in range(callers)))

    asyncio.run(drive())
    return run
