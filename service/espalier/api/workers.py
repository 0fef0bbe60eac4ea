"""`serve --workers N`: which processes a host runs, and the order in which they start."""

import signal
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import structlog

from espalier.api.ports import reserved
from espalier.api.server import Setup, run_worker
from espalier.serving.link import Link
from espalier.serving.metrics import Metrics
from espalier.serving.parent import STOP_SIGNALS, WORKER, Main, Parent
from espalier.versions.background import lower_priority
from espalier.versions.builder import Builder
from espalier.versions.store import Store

STOP_SECONDS = 15.0  # What a child gets to stop, beyond --linger and --drain.


def serve_workers(setup: Setup) -> None:
    """Serve until SIGTERM or SIGINT. The first worker starts alone, since it may seed or edit the store."""
    log = structlog.get_logger()
    with ExitStack() as stack:
        setup = replace(setup, ports=stack.enter_context(reserved(setup.ports)))
        parent = stack.enter_context(Parent(setup.ports.linger + setup.ports.drain + STOP_SECONDS))
        # Edits to the files take effect at a restart, and not whenever a worker happens to be replaced.
        later = replace(setup, settings=replace(setup.settings, model=None, items=None))
        join = partial(_work, later, True)
        parent.start(WORKER, join, first=partial(_work, setup, False))
        if parent.await_ready() is not None:
            for _ in range(setup.workers - 1):
                parent.start(WORKER, join)
            for role, main in _one_for_each_host(later).items():
                parent.start(role, main)
        if (where := parent.await_ready()) is not None:
            log.info("ready", **where, workers=setup.workers)
            parent.keep_running()
    log.info("stopped")


def _one_for_each_host(setup: Setup) -> dict[str, Main]:
    """Each runs as a child of its own, by role. The parent replaces it, stops it and merges its metrics."""
    return {} if setup.settings.redis else {"builder": partial(_build, setup)}


def _work(setup: Setup, joining: bool, link: Link) -> None:
    settings = replace(setup.settings, embeds_builder=False, fetched=link.folder / "fetched")
    service = replace(setup, settings=settings).service()
    link.registry, service.metrics.of_host = service.metrics.registry, link.all_metrics
    run_worker(service, setup.keys, setup.ports, lambda where: link.ready(**where), joining)


def _build(setup: Setup, link: Link) -> None:
    stop, metrics = threading.Event(), Metrics()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    lower_priority()
    link.registry, store = metrics.registry, Store(setup.settings)
    with closing(store.feed):
        link.ready()
        Builder(store, metrics.record_event).run(stop)
