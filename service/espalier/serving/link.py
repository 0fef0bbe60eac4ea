"""A child process's line to its parent: readiness, metrics, and the news that the parent is gone."""

import asyncio
import os
import shutil
import threading
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import structlog
from prometheus_client import CollectorRegistry


class Topic(Enum):
    """A message is a topic and a value."""

    READY = auto()  # From a child, with fields for the log.
    FAILED = auto()  # From a child, with the cause.
    OWN_METRICS = auto()  # The parent asks, and a child answers with its metric families.
    ALL_METRICS = auto()  # A child asks, and the parent answers with the text for /metrics.
    PING = auto()  # The parent asks, and a child's event loop answers.


class Link:
    """Any thread may use it. `folder` is scratch space that all of the parent's children share."""

    def __init__(self, connection: Connection, folder: Path) -> None:
        self.folder = folder
        self.registry = CollectorRegistry()  # A child that has metrics puts its own here.
        self.loop: asyncio.AbstractEventLoop | None = None  # A worker puts its own here, before `ready`.
        self._connection, self._sending = connection, threading.Lock()
        self._wanted: list[Future[bytes]] = []
        threading.Thread(target=self._listen, name="parent", daemon=True).start()

    def ready(self, **fields: object) -> None:
        self.send(Topic.READY, fields)

    def all_metrics(self) -> Future[bytes]:
        self._wanted.append(future := Future[bytes]())
        self.send(Topic.ALL_METRICS)
        return future

    def send_metrics(self) -> None:
        try:
            self.send(Topic.OWN_METRICS, list(self.registry.collect()))
        except Exception:  # The parent keeps the last ones, and this process must go on listening to it.
            structlog.get_logger().exception("cannot collect the metrics")
            self.send(Topic.OWN_METRICS)

    def send(self, topic: Topic, value: Any = None) -> None:
        with self._sending, suppress(OSError):  # `_listen` deals with a parent that is gone.
            self._connection.send((topic, value))

    def _listen(self) -> None:
        while True:
            try:
                topic, value = self._connection.recv()
            except (EOFError, OSError):
                # The parent was killed. Ending as abruptly frees the ports and the store for the next one.
                shutil.rmtree(self.folder, ignore_errors=True)
                os._exit(1)
            if topic is Topic.OWN_METRICS:
                self.send_metrics()
            if topic is Topic.PING and self.loop:
                with suppress(RuntimeError):  # The loop has closed, and the process is about to end.
                    self.loop.call_soon_threadsafe(self.send, Topic.PING)
            while topic is Topic.ALL_METRICS and self._wanted:
                if (future := self._wanted.pop(0)).set_running_or_notify_cancel():
                    future.set_result(value)
