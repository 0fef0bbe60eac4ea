"""The parent of a host's processes: it starts them, replaces any that end or hang, and merges their metrics.

Children are forked, so they share the 200 MiB that importing torch and numba takes. That is safe only because
the parent starts no thread, opens no store and never starts gRPC. Whatever needs those runs as a child.

uvicorn's supervisor starts each process afresh, and gunicorn's has one kind of child and no line to it.
"""

import gc
import math
import multiprocessing
import shutil
import signal
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from time import monotonic
from typing import Any, Self, TypeAlias

import structlog
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from espalier.errors import EspalierError
from espalier.serving.link import Link, Topic
from espalier.serving.signals import STOP_SIGNALS
from espalier.serving.totals import merged, without_gauges

Main: TypeAlias = Callable[[Link], None]
"""A child's work. It calls `link.ready`, and returns after SIGTERM."""

WORKER = "worker"
METRICS_SECONDS = 1.0  # A child that has not answered by then is counted as it last was.
# A worker that is silent for so many checks is killed. They are counted, so a host that slept kills none.
CHECK_SECONDS, MOST_SILENT_CHECKS = 5.0, 12
# A replacement waits while its place keeps failing: twice as long each time, until one has lasted.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, LASTING_SECONDS = 0.1, 10.0, 10.0

logger = structlog.get_logger()


@dataclass
class _Place:
    """What one child after another fills."""

    role: str
    main: Main
    pause: float = 0.0
    due: float = math.inf  # When to start a replacement.


@dataclass
class _Child:
    place: _Place
    process: BaseProcess
    started: float = field(default_factory=monotonic)
    ready: dict[str, Any] | None = None  # What it said as it turned ready.
    failure: str | None = None
    families: list[Metric] = field(default_factory=list)
    metrics_due: float = 0.0  # While it owes its metrics, when the wait for them ends.
    asking: bool = False  # Whether it waits for everyone's metrics.
    silent_checks: int = 0  # Since the ping that it has yet to answer.


class Parent:
    """Use it on the main thread. Leaving it stops every child, and kills those that take over `grace`."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._places: list[_Place] = []
        self._children: dict[Connection, _Child] = {}
        self._ended: list[Metric] = []  # The counts of children that have ended, so that no total falls.
        self._replaced = Counter[str]()
        self._stopping = False

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="espalier-"))
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno())
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping, deadline = True, monotonic() + self._grace
        for child in self._children.values():
            child.process.terminate()
        while self._children and monotonic() < deadline:
            self._step(deadline)
        for child in self._children.values():
            logger.error("killing a process that did not stop", role=child.place.role, pid=child.process.pid)
            child.process.kill()
            child.process.join()
        signal.set_wakeup_fd(-1)
        self._woken.close()
        self._waker.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self, role: str, main: Main, first: Main | None = None) -> None:
        """Keep one more child running. The first to fill its place may have other work."""
        self._places.append(place := _Place(role, main))
        self._replaced[role] += 0
        self._fork(place, first or main)

    def await_ready(self) -> dict[str, Any] | None:
        """What the first child said, once all are ready. None after a signal to stop.

        It raises the cause if any ends meanwhile.
        """
        while not self._stopping:
            if all(child.ready is not None for child in self._children.values()):
                return next(iter(self._children.values())).ready
            for child in self._step(math.inf):
                raise EspalierError(
                    child.failure or f"a {child.place.role} {_ending(child)} during the start"
                )
        return None

    def keep_running(self) -> None:
        """Until a signal to stop."""
        check_due = 0.0
        while not self._stopping:
            if check_due <= monotonic():
                self._check_workers()
                check_due = monotonic() + CHECK_SECONDS
            for place in self._places:
                if place.due <= monotonic():
                    self._replace(place)
            for child in self._step(min(check_due, *(place.due for place in self._places))):
                place, cause = child.place, child.failure or f"it {_ending(child)}"
                logger.error("replacing a process", role=place.role, pid=child.process.pid, cause=cause)
                lasted = child.ready is not None and monotonic() > child.started + LASTING_SECONDS
                _put_off(place, afresh=lasted)

    def _check_workers(self) -> None:
        """The system goes on dealing connections to a hung worker, for as long as it holds the ports."""
        for connection, child in self._children.items():
            if child.place.role == WORKER and child.ready is not None:
                if not child.silent_checks:
                    _send(connection, Topic.PING)
                elif child.silent_checks >= MOST_SILENT_CHECKS:
                    child.failure = f"it gave no answer for {MOST_SILENT_CHECKS * CHECK_SECONDS:g} s"
                    child.process.kill()
                child.silent_checks += 1

    def _replace(self, place: _Place) -> None:
        try:
            self._fork(place, place.main)
        except OSError as error:  # As when memory is short. The others serve on.
            logger.error("cannot start a process", role=place.role, cause=str(error))
            _put_off(place, afresh=False)
        else:
            place.due = math.inf
            self._replaced[place.role] += 1

    def _fork(self, place: _Place, main: Main) -> None:
        ours, theirs = multiprocessing.Pipe()
        inherited = [ours, *self._children, self._woken, self._waker]
        process = multiprocessing.get_context("fork").Process(
            target=_run_child, args=(main, theirs, self._folder, inherited), name=place.role
        )
        gc.freeze()  # A child's collector would write to every object that it inherits, and so copy it.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Until the child has dropped our handlers.
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            theirs.close()
        self._children[ours] = _Child(place, process)

    def _step(self, deadline: float) -> list[_Child]:
        """Wait for a message, a signal or `deadline`. Returns the children that have ended unbidden."""
        deadline = min(deadline, self._send_metrics())
        timeout = None if deadline == math.inf else max(0.0, deadline - monotonic())
        readable, ended = wait([self._woken, *self._children], timeout), []
        if self._woken in readable:
            self._woken.recv(64)
        for connection, child in list(self._children.items()):
            try:
                if connection in readable:
                    self._hear(child, *connection.recv())
            except (EOFError, OSError):
                del self._children[connection]
                connection.close()
                child.process.join()
                self._ended = merged([*self._ended, *without_gauges(child.families)])
                ended.append(child)
        return [] if self._stopping else ended

    def _hear(self, child: _Child, topic: Topic, value: Any) -> None:
        match topic:
            case Topic.READY:
                child.ready = value
                logger.info(f"{child.place.role} ready", pid=child.process.pid, **value)
            case Topic.FAILED:
                child.failure = value
            case Topic.OWN_METRICS:
                child.families, child.metrics_due = value or child.families, 0.0
            case Topic.PING:
                child.silent_checks = 0
            case Topic.ALL_METRICS:
                child.asking = True
                for connection, each in self._children.items():
                    if not each.metrics_due:
                        each.metrics_due = monotonic() + METRICS_SECONDS
                        _send(connection, Topic.OWN_METRICS)

    def _send_metrics(self) -> float:
        """Answer the children that ask, or else return when the wait for the others' metrics ends."""
        if (due := max((child.metrics_due for child in self._children.values()), default=0.0)) > monotonic():
            return due
        for connection, child in self._children.items():
            # Never to one that owes an answer, or each end could wait for the other to read.
            if child.asking and not child.metrics_due:
                child.asking = False
                _send(connection, Topic.ALL_METRICS, generate_latest(self))
        return math.inf

    def collect(self) -> Iterable[Metric]:
        """As a Prometheus collector. A replacement has no gauges until it serves."""
        children = list(self._children.values())
        serving = [child for child in children if child.ready is not None]
        families = list(self._ended)
        for child in children:
            families += (
                child.families if child.ready is not None or child.asking else without_gauges(child.families)
            )
        yield from merged(families)
        workers = sum(child.place.role == WORKER for child in serving)
        yield GaugeMetricFamily("espalier_workers", "Worker processes that serve behind these ports", workers)
        replaced = CounterMetricFamily(
            "espalier_replaced_processes", "Processes started anew", labels=["role"]
        )
        for role, count in self._replaced.items():
            replaced.add_metric([role], count)
        yield replaced


def _run_child(main: Main, connection: Connection, folder: Path, inherited: list[Any]) -> None:
    for end in inherited:  # Or no child would notice that the parent's ends have closed.
        end.close()
    signal.set_wakeup_fd(-1)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    link = Link(connection, folder)
    try:
        main(link)
    except Exception as error:
        if not isinstance(error, EspalierError | OSError):
            logger.exception("internal error")
        link.send(Topic.FAILED, str(error) or repr(error))
        sys.exit(1)
    link.send_metrics()


def _send(connection: Connection, topic: Topic, value: Any = None) -> None:
    with suppress(OSError):  # The next read finds that the child has ended.
        connection.send((topic, value))


def _put_off(place: _Place, afresh: bool) -> None:
    doubled = min(max(2 * place.pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
    place.pause = 0.0 if afresh else doubled
    place.due = monotonic() + place.pause


def _ending(child: _Child) -> str:
    code = child.process.exitcode or 0
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
