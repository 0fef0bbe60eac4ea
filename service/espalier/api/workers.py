"""`serve --workers N` or `--train-every`: which processes a host runs, and the order in which they start."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import structlog

from espalier.api.ports import reserved
from espalier.api.server import Setup, Where, run_worker
from espalier.serving.link import Link
from espalier.serving.metrics import Metrics
from espalier.serving.parent import WORKER, Main, Parent
from espalier.serving.signals import stop_signal
from espalier.trainer.settings import TrainerSettings
from espalier.versions.background import lower_priority
from espalier.versions.builder import Builder
from espalier.versions.store import Store

STOP_SECONDS = 15.0  # What a child gets to stop, beyond --linger and --drain.


def serve_workers(setup: Setup, on_ready: Callable[[str], dict[str, Main]] = lambda _: {}) -> None:
    """Serve until SIGTERM or SIGINT. The first worker starts alone, since it may seed or edit the store.

    `on_ready` gets the HTTP address, and returns any other children to run, by role.
    """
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
            for role, main in on_ready(where["http"]).items():
                parent.start(role, main)
            parent.keep_running()
    log.info("stopped")


def _one_for_each_host(setup: Setup) -> dict[str, Main]:
    """Each runs as a child of its own, by role. The parent replaces it, stops it and merges its metrics."""
    roles: dict[str, Main] = {} if setup.settings.redis else {"builder": partial(_build, setup)}
    if setup.train_every:
        roles["trainer"] = partial(_train, setup, setup.train_every)
    return roles


def _work(setup: Setup, joining: bool, link: Link) -> None:
    settings = replace(setup.settings, embeds_builder=False, fetched=link.folder / "fetched")
    service = replace(setup, settings=settings).service()
    link.registry, service.metrics.of_host = service.metrics.registry, link.all_metrics

    def ready(where: Where) -> None:
        link.loop = asyncio.get_running_loop()
        link.ready(**where)

    run_worker(service, setup.keys, setup.ports, ready, joining)


def _build(setup: Setup, link: Link) -> None:
    stop, metrics = stop_signal(), Metrics()
    lower_priority()
    link.registry, store = metrics.registry, Store(setup.settings)
    with closing(store.feed):
        link.ready()
        Builder(store, metrics.record_event).run(stop)


def _train(setup: Setup, every: float, link: Link) -> None:
    from espalier.trainer.schedule import Trainer, be_first_to_be_killed  # No worker needs scikit-learn.

    stop = stop_signal()
    lower_priority()
    be_first_to_be_killed()
    store = Store(replace(setup.settings, device="cpu", half=False))  # A GPU's memory is the worker's.
    with closing(store.feed), closing(setup.open_log()) as log:
        trainer = Trainer(store, log, TrainerSettings(), link.registry, stop)
        link.ready()
        trainer.run(every)
