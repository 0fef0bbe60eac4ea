"""gRPC's C core, driven from our event loop. The core does HTTP/2, TLS, deadlines and connections.

This takes the place of `grpc.aio.server`, which costs three times as much for a call, and asks the core for
one call at a time. Under load the others then wait in the core, where nothing can time or refuse them.

The core reports all that happens as events on a completion queue. The loop empties that queue itself. Only
when it is empty does a thread block on it, to wake the loop with the next event.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any, TypeAlias

import grpc
import structlog
from grpc._cython import cygrpc

from espalier.errors import TooLarge

Handler: TypeAlias = Callable[["Exchange"], Coroutine[Any, Any, None]]
Trailers: TypeAlias = tuple[tuple[str, str], ...]

REFUSALS_A_TURN = 64  # In one turn of the loop, so that answers go out meanwhile.
MOST_WAITING = 16_384  # Calls that wait for a turn. The core holds as many again, and cancels any more.
# Watching for a caller who leaves takes another event. Most calls end sooner than this, and need none.
WATCH_AFTER = 0.05

_OPEN_REQUESTS = 16  # The core hands over a call only in answer to a request for one.
_NO_DEADLINE = 1e9  # Seconds. The core gives a call with no deadline one that is further off than this.
_NO_EVENT = cygrpc.CompletionType.queue_timeout


class Exchange:
    """One call. An event's tag is the function that takes the event, or None if nothing need be done."""

    __slots__ = ("_call", "_deadline", "_headed", "_reading", "_watched", "arrived", "metadata", "method")

    def __init__(self, event: Any, arrived: float) -> None:
        details = event.call_details
        self.method: str = details.method.decode("latin-1")
        self.metadata: dict[str, Any] = dict(event.invocation_metadata)
        self.arrived = arrived  # By `perf_counter`.
        self._call, self._deadline = event.call, details.deadline
        self._headed = self._watched = False
        self._reading: asyncio.Future[Any] | None = None

    def seconds_left(self) -> float | None:
        left: float = self._deadline - time.time()
        return max(left, 1e-6) if left < _NO_DEADLINE else None

    def read_ahead(self) -> None:
        self._reading = self._start(cygrpc.ReceiveMessageOperation(0))

    async def read(self) -> bytes | None:
        """The next message, or None if the caller sends no more. Raises TooLarge past the core's limit."""
        reading, self._reading = self._reading or self._start(cygrpc.ReceiveMessageOperation(0)), None
        if not (event := await reading).success:  # The read succeeds even if the caller has left.
            raise TooLarge("the message is far over the limit max_body_bytes")
        message: bytes | None = event.batch_operations[0].message()
        return message

    async def write(self, message: bytes) -> None:
        """One message of a stream."""
        await self._start(*self._head(), cygrpc.SendMessageOperation(message, 0))

    def finish(
        self,
        code: grpc.StatusCode = grpc.StatusCode.OK,
        details: str = "",
        trailers: Trailers = (),
        message: bytes | None = None,
    ) -> None:
        """Only the first call of this counts."""
        if self._call is None:
            return
        operations = self._head()
        if message is not None:
            operations.append(cygrpc.SendMessageOperation(message, 0))
        text = details.encode(errors="replace")
        operations.append(cygrpc.SendStatusFromServerOperation(trailers, code.value[0], text, 0))
        if not self._watched:
            operations.append(cygrpc.ReceiveCloseOnServerOperation(0))
        self._call.start_server_batch(operations, None)
        self._call = None  # The core cannot stop while anything, such as a traceback, holds a call.

    def watch(self, task: asyncio.Task[None]) -> None:
        """Cancel `task` if the caller leaves, or the deadline passes."""

        def closed(event: Any) -> None:
            if self._call is not None and event.batch_operations[0].cancelled():
                task.cancel()

        if self._call is not None:
            self._watched = True
            self._call.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(0),), closed)

    def _head(self) -> list[Any]:
        headed, self._headed = self._headed, True
        return [] if headed else [cygrpc.SendInitialMetadataOperation(None, 0)]

    def _start(self, *operations: Any) -> asyncio.Future[Any]:
        """The future gives the event that reports them all done."""
        future = asyncio.get_running_loop().create_future()
        self._call.start_server_batch(operations, partial(_complete, future))
        return future


def _complete(future: asyncio.Future[Any], event: Any) -> None:
    if not future.cancelled():
        future.set_result(event)


class Core:
    """`choose` gives a new call's handler, or finishes the call at once and gives None.

    It is also told how many handlers it has given in this turn of the loop. None of those has run yet.
    """

    def __init__(self, options: Mapping[str, int], choose: Callable[[Exchange, int], Handler | None]) -> None:
        pending = ("grpc.server.max_pending_requests", "grpc.server.max_pending_requests_hard_limit")
        settings = {**dict.fromkeys(pending, MOST_WAITING), **options}
        self._choose, self._loop = choose, asyncio.get_running_loop()
        self._events = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple((name.encode(), value) for name, value in settings.items()), False)
        self._server.register_completion_queue(self._events)
        self._waiting: deque[Exchange] = deque()
        self._tasks: dict[Exchange, asyncio.Task[None]] = {}
        self._unwatched: set[Exchange] = set()
        self._watching: asyncio.TimerHandle | None = None
        self._block: SimpleQueue[bool] = SimpleQueue()  # Tells the thread to wait for an event, or to end.
        self._accepting = False
        self._stopped = asyncio.Event()

    def bind(self, address: str, tls: tuple[bytes, bytes] | None = None) -> int:
        """The port, or 0 if it cannot be had. `tls` is a private key and its certificate."""
        credentials = [grpc.ssl_server_credentials([tls])._credentials] if tls else []
        return int(self._server.add_http2_port(address.encode(), *credentials))

    def start(self) -> None:
        self._server.start()
        self._accepting = True
        for _ in range(_OPEN_REQUESTS):
            self._server.request_call(self._events, self._events, self._accept)
        threading.Thread(target=self._wake_loop, name="grpc", daemon=True).start()
        self._block.put(True)

    async def stop(self, grace: float) -> None:
        """Close the port, and give the calls in progress `grace` seconds."""
        if not self._accepting:
            return
        self._accepting = False
        self._server.shutdown(self._events, lambda _: self._stopped.set())
        too_late = self._loop.call_later(grace, self._server.cancel_all_calls)
        await self._stopped.wait()
        too_late.cancel()

    def _wake_loop(self) -> None:
        while self._block.get():
            self._loop.call_soon_threadsafe(self._turn, [self._events.poll()])

    def _turn(self, events: list[Any]) -> None:
        try:
            self._handle_events(events)
            if self._begin_calls():
                self._handle_events([])  # Most messages came with their calls, so no handler waits for one.
        finally:
            if self._waiting:
                self._loop.call_soon(self._turn, [])
            else:
                self._block.put(not self._stopped.is_set())

    def _handle_events(self, events: list[Any]) -> None:
        """Those given, which it drops so that they hold no call, and then those in the queue."""
        while len(self._waiting) < MOST_WAITING or events:
            event = events.pop() if events else self._events.poll(0)
            if event.completion_type == _NO_EVENT:
                return
            if event.tag is not None:
                event.tag(event)

    def _accept(self, event: Any) -> None:
        if self._accepting:
            self._server.request_call(self._events, self._events, self._accept)
        if event.success:
            self._waiting.append(Exchange(event, perf_counter()))

    def _begin_calls(self) -> int:
        waiting, begun, refused = self._waiting, 0, 0
        # Of a backlog, the newest go first. If there is room for only a few, those are the best to answer.
        backlog = len(waiting) > REFUSALS_A_TURN
        while waiting and refused < REFUSALS_A_TURN:
            exchange = waiting.pop() if backlog and not refused else waiting.popleft()
            if (handler := self._choose(exchange, begun)) is None:
                refused += 1
                continue
            exchange.read_ahead()
            self._tasks[exchange] = self._loop.create_task(self._run(handler, exchange))
            self._unwatched.add(exchange)
            begun += 1
        if begun and self._watching is None:
            self._watching = self._loop.call_later(WATCH_AFTER, self._watch_calls)
        return begun

    async def _run(self, handler: Handler, exchange: Exchange) -> None:
        try:
            await handler(exchange)
        except Exception:
            structlog.get_logger().exception("internal error")
            exchange.finish(grpc.StatusCode.INTERNAL, "an internal error, which the log describes")
        finally:
            exchange.finish(grpc.StatusCode.CANCELLED, "the call ended before its message came")
            del self._tasks[exchange]
            self._unwatched.discard(exchange)

    def _watch_calls(self) -> None:
        self._watching = None
        while self._unwatched:
            exchange = self._unwatched.pop()
            exchange.watch(self._tasks[exchange])
