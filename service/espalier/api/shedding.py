"""Refusing recommend requests at the socket while the queue is full.

Under overload most requests are refused, and every microsecond spent on a refusal is taken from an answer.
The application refuses them too, but only after uvicorn has made a task and made two writes for each.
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


def shedding_protocol(service: Service) -> type[asyncio.Protocol]:
    # Stands in for uvicorn's record of an exchange. Since it is complete, the request's body is dropped.
    answered: Any = SimpleNamespace(
        response_complete=True, response_started=True, message_event=asyncio.Event()
    )

    class Shedding(HttpToolsProtocol):
        def on_headers_complete(self) -> None:
            if service.batcher.full and self.url == b"/v1/recommend" and self._is_plain_post():
                self.cycle = answered
                self.transport.write(_REFUSAL)
                self.on_response_complete()
                service.metrics.record_call("http", "recommend", "overloaded", 0.0)
            else:
                super().on_headers_complete()

        def _is_plain_post(self) -> bool:
            """What needs more than the fixed refusal, such as CORS headers, is left to the application."""
            return (
                (self.cycle is None or self.cycle.response_complete)
                and self.parser.get_method() == b"POST"
                and self.parser.should_keep_alive()
                and not (self.expect_100_continue or self.flow.write_paused)
                and b"origin" not in dict(self.headers)
            )

    return Shedding
