"""Load for the serving benchmark. Both drivers poll bare sockets, so they cost less than any server."""

import itertools
import select
import socket
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

OK, OVERLOADED = "ok", "overloaded"


@dataclass
class Run:
    seconds: float
    latencies: list[float] = field(default_factory=list)  # Of the full answers that came within `seconds`.
    seconds_left: list[float] = field(default_factory=list)  # When each of those came.
    statuses: Counter[str] = field(default_factory=Counter)  # Of every response, also those that came later.

    @property
    def per_second(self) -> float:
        return len(self.latencies) / self.seconds

    def ms(self, quantile: float) -> float:
        return 1e3 * float(np.quantile(self.latencies, quantile))

    def last(self, seconds: float) -> "Run":
        """The answers of so many seconds at its end."""
        kept = [place for place, left in enumerate(self.seconds_left) if left < seconds]
        return Run(seconds, [self.latencies[place] for place in kept])


class Driver(ABC):
    """Sends `requests` in rotation over loopback, with at most `most_calls` unanswered."""

    def __init__(
        self,
        port: int,
        requests: Sequence[bytes],
        is_full: Callable[[bytes], bool],
        connections: int,
        most_calls: int,
    ) -> None:
        self._requests, self._is_full, self._most_calls = itertools.cycle(requests), is_full, most_calls
        self.patience = 0.0  # Seconds that a poll may sleep. A driver that shares its core must not spin.
        self._poll = select.epoll()
        self._sockets: dict[int, socket.socket] = {}
        for _ in range(connections):
            link = socket.create_connection(("127.0.0.1", port))
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets[link.fileno()] = link
            self._poll.register(link, select.EPOLLIN)
        self._due: dict[object, float] = {}  # By call.

    def close(self) -> None:
        for link in self._sockets.values():
            link.close()
        self._poll.close()

    def closed_loop(self, callers: int, seconds: float) -> Run:
        """Each caller sends again as soon as it is answered. Enough of them find a server's peak."""
        run, end = Run(seconds), perf_counter() + seconds
        while (now := perf_counter()) < end:
            while len(self._due) < callers:
                self._due[self._send(next(self._requests))] = now
            self._exchange(run, end)
        return self._drain(run, end)

    def open_loop(self, per_second: float, seconds: float) -> Run:
        """Poisson arrivals that wait for no answer. Latency runs from when a request was due, not sent."""
        gaps = np.random.default_rng(0).exponential(1 / per_second, round(per_second * seconds))
        run, start = Run(seconds), perf_counter()
        arrivals, end = deque((start + gaps.cumsum()).tolist()), start + seconds
        while (now := perf_counter()) < end:
            while arrivals and arrivals[0] <= now and len(self._due) < self._most_calls:
                self._due[self._send(next(self._requests))] = arrivals.popleft()
            self._exchange(run, end)
        return self._drain(run, end)

    def burst(self, calls: int) -> Run:
        """All at once, and then no more."""
        run, start = Run(0), perf_counter()
        for _ in range(calls):
            self._due[self._send(next(self._requests))] = start
        self._drain(run, start + 60)
        run.seconds = perf_counter() - start
        return run

    @abstractmethod
    def _send(self, request: bytes) -> object:
        """Begin a call, and name it."""

    @abstractmethod
    def _read(self, number: int, received: bytes) -> list[tuple[object, str, bytes]]:
        """The calls that these bytes from a connection end, each with its status and its answer."""

    def _exchange(self, run: Run, end: float) -> None:
        for number, _ in self._poll.poll(self.patience):
            if not (received := self._sockets[number].recv(1 << 16)):
                raise ConnectionError("the server closed a connection")
            for call, status, answer in self._read(number, received):
                due, now = self._due.pop(call), perf_counter()
                run.statuses[status] += 1
                if status == OK and now <= end and self._is_full(answer):
                    run.latencies.append(now - due)
                    run.seconds_left.append(end - now)

    def _drain(self, run: Run, end: float) -> Run:
        while self._due:
            if perf_counter() > end + 60:
                raise TimeoutError(f"{len(self._due)} requests were never answered")
            self._exchange(run, end)
        return run


def http_request(path: str, body: bytes | None = None) -> bytes:
    if body is None:
        return f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode()
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


class HttpDriver(Driver):
    """One call at a time on each connection."""

    def __init__(
        self, port: int, requests: Sequence[bytes], is_full: Callable[[bytes], bool], connections: int
    ) -> None:
        super().__init__(port, requests, is_full, connections, most_calls=connections)
        self._idle = list(self._sockets)
        self._partial: dict[int, bytes] = {}

    def _send(self, request: bytes) -> object:
        number = self._idle.pop()
        self._sockets[number].sendall(request)
        return number

    def _read(self, number: int, received: bytes) -> list[tuple[object, str, bytes]]:
        data = self._partial.pop(number, b"") + received
        head, blank_line, body = data.partition(b"\r\n\r\n")
        if not blank_line or len(body) < int(head.partition(b"content-length:")[2].partition(b"\r")[0]):
            self._partial[number] = data
            return []
        self._idle.append(number)
        status = head[9:12].decode()
        return [(number, {"200": OK, "429": OVERLOADED}.get(status, status), body)]
