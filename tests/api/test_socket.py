"""What the HTTP protocol writes, with transports that record it."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import uvicorn
from uvicorn.server import ServerState

from espalier.api.protocol import http_protocol
from espalier.api.server import UVICORN
from espalier.serving.lane import Lane
from espalier.serving.metrics import Metrics

REQUEST = b"POST /v1/recommend HTTP/1.1\r\nhost: localhost\r\ncontent-length: 2\r\n%b\r\n{}"


async def answer(scope, receive, send):
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"4")]})
    await send({"type": "http.response.body", "body": b"page"})


def writes_of(*bursts, room):
    """For each burst of requests, which arrive within one turn of the loop: each connection's writes."""
    service = SimpleNamespace(batcher=SimpleNamespace(ordinary=Lane(room, 64, 0.1)), metrics=Metrics())
    protocol, config, state = http_protocol(service), uvicorn.Config(answer, **UVICORN), ServerState()

    async def arrive(requests):
        transports = [
            Mock(**{"get_extra_info.return_value": None, "is_closing.return_value": False}) for _ in requests
        ]
        for transport, request in zip(transports, requests, strict=True):
            connection = protocol(config, state, {})
            connection.connection_made(transport)
            for part in request if isinstance(request, list) else [request]:
                connection.data_received(part)
        await asyncio.sleep(0)
        while state.tasks:
            await asyncio.gather(*state.tasks)
            await asyncio.sleep(0)
        return [[call.args[0] for call in transport.write.call_args_list] for transport in transports]

    return [asyncio.run(arrive(requests)) for requests in bursts]


def test_a_burst_is_admitted_only_as_far_as_the_queue_has_room():
    for burst in writes_of([REQUEST % b""] * 4, [REQUEST % b""] * 4, room=2):
        assert [writes[0][9:12] for writes in burst] == [b"200", b"200", b"429", b"429"]


def test_an_answer_is_one_write_unless_an_interim_response_might_come_first():
    ((plain, waiting),) = writes_of([REQUEST % b"", REQUEST % b"expect: 100-continue\r\n"], room=2)
    assert len(plain) == 1 and plain[0].endswith(b"\r\n\r\npage")
    assert len(waiting) > 1 and b"".join(waiting[-2:]) == plain[0]


def test_only_a_whole_request_that_stands_alone_is_refused_at_the_socket():
    """The application decides on the others, and this one answers them all."""
    plain = REQUEST % b""
    carrying = plain.replace(b"2\r\n\r\n{}", b"%d\r\n\r\n" % len(plain))
    others = [
        REQUEST % b"Origin: https://shop.example\r\n",
        REQUEST % b"connection: close\r\n",
        [plain[:-1], plain[-1:]],
        [carrying, plain],  # A body that looks like a request.
        plain + plain,
    ]
    (burst,) = writes_of([*others, plain, REQUEST % b"content-length: 3\r\n", plain], room=0)
    statuses = [[write[9:12] for write in writes] for writes in burst]
    assert statuses == [[b"200"]] * 4 + [[b"200", b"200"], [b"429"], [b"400"], [b"429"]]
