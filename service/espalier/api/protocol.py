"""uvicorn's HTTP protocol, with less work at the socket for a recommend request.

Under overload most requests are refused, and every microsecond spent on a refusal is taken from an answer.
So they are refused here, before uvicorn has parsed them. An answer goes out in one write, not two.
"""

import asyncio
from functools import cache
from time import perf_counter
from typing import Any

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from espalier.api.http import ARRIVED
from espalier.api.problems import problem_of
from espalier.errors import Overloaded
from espalier.serving.service import Service

_RECOMMEND = b"POST /v1/recommend HTTP/1.1\r\n"


class _Turn:
    """What has come in this turn of the loop, on any connection."""

    def __init__(self, service: Service) -> None:
        self._lane, self._metrics = service.batcher.ordinary, service.metrics
        self.began = 0.0  # All that it reads had arrived by then. It is 0 between turns.
        self.room = 0  # Those that are admitted reach the queue only in the next turn, so they count here.
        self.refused: list[asyncio.Transport] = []

    def begin(self, loop: asyncio.AbstractEventLoop) -> None:
        self.began, self.room = perf_counter(), self._lane.room
        loop.call_soon(self._end)

    def _end(self) -> None:
        """Refusals go out only now. Callers who retry at once would otherwise keep the turn from ending."""
        began, self.began = self.began, 0.0
        if refused := self.refused:
            self.refused, response = [], _response(str(self._lane.refuse(len(refused))))
            for transport in refused:
                if not transport.is_closing():
                    transport.write(response)
            self._metrics.record_call("http", "recommend", "overloaded", perf_counter() - began, len(refused))


@cache
def _response(cause: str) -> bytes:
    body = msgspec.json.encode(problem_of(Overloaded(cause)))
    head = b"HTTP/1.1 429 Too Many Requests\r\ncontent-type: application/problem+json\r\nretry-after: 1\r\n"
    return b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)


class _Framing:
    """uvicorn's parser again, with no work for each header. It only finds where requests end."""

    def __init__(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._begun = self._kept_alive = 0

    def is_one_request(self, data: bytes) -> bool:
        """Whether `data` is one whole request and no more, after which its connection stays open."""
        self._begun = self._kept_alive = 0
        try:
            self._parser.feed_data(data)
            if self._begun == self._kept_alive == 1:
                return True
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            pass
        self._parser = httptools.HttpRequestParser(self)
        return False

    def on_message_begin(self) -> None:
        self._begun += 1

    def on_message_complete(self) -> None:
        self._kept_alive += self._parser.should_keep_alive()


def http_protocol(service: Service) -> type[asyncio.Protocol]:
    turn, framing = _Turn(service), _Framing()

    class Protocol(HttpToolsProtocol):
        between_requests = True
        renewed = 0.0  # When a refusal last put off the closing of an idle connection.

        def data_received(self, data: bytes) -> None:
            if not turn.began:
                turn.begin(self.loop)
            if turn.room > 0 or not self._may_refuse(data):
                super().data_received(data)
                return
            turn.refused.append(self.transport)
            if turn.began > self.renewed + 1 or self.timeout_keep_alive_task is None:
                self.renewed = turn.began
                self.on_response_complete()

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self.between_requests = False
            self.scope[ARRIVED] = turn.began  # type: ignore[literal-required]

        def on_headers_complete(self) -> None:
            plain = self.url == b"/v1/recommend" and self.parser.get_method() == b"POST"
            plain = plain and not (self.expect_100_continue or self.parser.should_upgrade())
            super().on_headers_complete()
            if plain:
                turn.room -= 1
                self.cycle.transport = _OneWrite(self.transport)  # type: ignore[assignment]

        def on_message_complete(self) -> None:
            super().on_message_complete()
            self.between_requests = True

        def _may_refuse(self, data: bytes) -> bool:
            """The application refuses all others, such as a browser's, whose answer needs CORS headers."""
            return (
                self.between_requests
                and (self.cycle is None or self.cycle.response_complete)
                and not self.flow.write_paused
                and data.startswith(_RECOMMEND)
                and b"\norigin:" not in data.lower()
                and framing.is_one_request(data)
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
