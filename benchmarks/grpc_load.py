"""Just enough of an HTTP/2 client (RFC 9113) for unary gRPC calls. gRPC's own costs more than the server."""

import itertools
import struct
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from benchmarks.load import OK, OVERLOADED, Driver, Run

RECOMMEND = "/espalier.v1.EspalierService/Recommend"

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_HEAD = struct.Struct("!IBI")  # The length and the type in one word, the flags, and the stream.
_FIRST_WINDOW, _FIRST_INDEX = 65_535, 62


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


@dataclass
class _Connection:
    unread: bytes = b""
    stream: int = -1  # The newest.
    window: int = _FIRST_WINDOW  # The bytes of messages that the server will take.
    unsent: deque[tuple[int, bytes]] = field(default_factory=deque)
    answers: dict[int, bytes] = field(default_factory=dict)


class GrpcDriver(Driver):
    """Calls share the connections, as they do on a channel. It ends when the server renews one."""

    def __init__(
        self,
        port: int,
        messages: Sequence[bytes],
        is_full: Callable[[bytes], bool],
        most_calls: int,
        connections: int = 1,
        method: str = RECOMMEND,
    ) -> None:
        framed = [struct.pack("!BI", 0, len(message)) + message for message in messages]
        super().__init__(port, framed, is_full, connections, most_calls)
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":path": method,
            ":authority": "localhost",
            "content-type": "application/grpc",
            "te": "trailers",
            "grpc-timeout": "60S",
        }
        # A connection's first call enters the headers in the server's table. Later ones give their places.
        self._spelled = b"".join(
            b"\x40%c%b%c%b" % (len(name), name.encode(), len(value), value.encode())
            for name, value in headers.items()
        )
        self._indexed = bytes(0x80 | _FIRST_INDEX + place for place in reversed(range(len(headers))))
        self._connections = {number: _Connection() for number in self._sockets}
        self._turns = itertools.cycle(self._connections)
        widest = _frame(_WINDOW, 0, 0, struct.pack("!I", 2**31 - 1 - _FIRST_WINDOW))
        for link in self._sockets.values():
            link.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(_SETTINGS, 0, 0) + widest)

    def _send(self, request: bytes) -> object:
        connection = self._connections[number := next(self._turns)]
        connection.stream += 2
        connection.unsent.append((connection.stream, request))
        return number, connection.stream

    def _exchange(self, run: Run, end: float) -> None:
        for number, connection in self._connections.items():
            frames = []
            while connection.unsent and len(connection.unsent[0][1]) <= connection.window:
                stream, message = connection.unsent.popleft()
                connection.window -= len(message)
                frames.append(
                    _frame(_HEADERS, _END_HEADERS, stream, self._indexed if stream > 1 else self._spelled)
                )
                frames.append(_frame(_DATA, _END_STREAM, stream, message))
            if frames:
                self._sockets[number].sendall(b"".join(frames))
        super()._exchange(run, end)

    def _read(self, number: int, received: bytes) -> list[tuple[object, str, bytes]]:
        connection, ended, at = self._connections[number], [], 0
        data = connection.unread + received
        while at + _HEAD.size <= len(data):
            word, flags, stream = _HEAD.unpack_from(data, at)
            if (stop := at + _HEAD.size + (word >> 8)) > len(data):
                break
            kind, payload, at = word & 0xFF, data[at + _HEAD.size : stop], stop
            if kind == _DATA:
                connection.answers[stream] = connection.answers.get(stream, b"") + payload
            elif kind == _HEADERS and flags & _END_STREAM:
                # gRPC's library spells out trailers that it does not know, and only a refusal has this one.
                status = (
                    OK
                    if b"error-code" not in payload
                    else OVERLOADED
                    if b"overloaded" in payload
                    else "error"
                )
                answer = connection.answers.pop(stream, b"")
                ended.append(((number, stream), status if answer or status != OK else "error", answer[5:]))
            elif (
                kind == _RESET
                and (call := (number, stream)) in self._due
                and call not in [each[0] for each in ended]
            ):
                ended.append((call, "reset", b""))
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                self._sockets[number].sendall(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
            elif kind == _WINDOW and not stream:
                connection.window += int.from_bytes(payload)
            elif kind == _GO_AWAY:
                raise ConnectionError(f"the server is closing a connection: {payload[8:]!r}")
        connection.unread = data[at:]
        return ended
