"""uvicorn's HTTP protocol, with less work at the socket for a recommend request.

Under overload most requests are refused, and every microsecond spent on a refusal is taken from an answer.
So they are refused here, before uvicorn has made a task for them. An answer goes out in one write, not two.
"""

import asyncio
from types import SimpleNamespace
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from espalier.api.problems import problem_of
from espalier.errors import Overloaded
from espalier.serving.service import Service

_BODY = msgspec.json.encode(problem_of(Overloaded("the queue holds all that max_queue allows")))
_REFUSAL = (
    b"HTTP/1.1 429 Too Many Requests\r\ncontent-type: application/problem+json\r\nretry-after: 1\r\n"
    b"content-length: %d\r\n\r\n%b" % (len(_BODY), _BODY)
)


def http_protocol(service: Service) -> type[asyncio.Protocol]:
    # Stands in for uvicorn's record of an exchange. Since it is complete, the request's body is dropped.
    answered: Any = SimpleNamespace(
        response_complete=True, response_started=True, message_event=asyncio.Event()
    )

    class Protocol(HttpToolsProtocol):
        admitted = 0  # In this turn of the loop, on any connection. They reach the queue only in the next.

        def on_headers_complete(self) -> None:
            if not self._is_plain_recommend():
                super().on_headers_complete()
            elif Protocol.admitted >= service.batcher.room and not self._needs_cors():
                self.cycle = answered
                self.transport.write(_REFUSAL)
                self.on_response_complete()
                service.metrics.record_call("http", "recommend", "overloaded", 0.0)
            else:
                super().on_headers_complete()
                self.cycle.transport = _OneWrite(self.transport)  # type: ignore[assignment]
                if not Protocol.admitted:
                    self.loop.call_soon(setattr, Protocol, "admitted", 0)
                Protocol.admitted += 1

        def _needs_cors(self) -> bool:
            return b"origin" in dict(self.headers)

        def _is_plain_recommend(self) -> bool:
            """Whether the answer is one head and one body, which may be written now."""
            return (
                self.url == b"/v1/recommend"
                and self.parser.get_method() == b"POST"
                and (self.cycle is None or self.cycle.response_complete)
                and self.parser.should_keep_alive()
                and not (self.expect_100_continue or self.flow.write_paused or self.parser.should_upgrade())
            )

    return Protocol


class _OneWrite:
    """The transport of one exchange. It holds the head back until the body comes."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.write(self._head + data)
        else:
            self._head = data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
