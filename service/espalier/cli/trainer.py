"""`espalier trainer`."""

from contextlib import closing, suppress
from typing import Annotated

import typer

from espalier.cli.default_store import DEFAULT_DATA_DIR
from espalier.cli.process_options import (
    STORE,
    DataDirFlag,
    LogLevel,
    LogLevelFlag,
    MetricsHostFlag,
    MetricsPortFlag,
    NamespaceFlag,
    VolatileFlag,
    flag,
    seconds_of,
)
from espalier.errors import InvalidInput, StoreUnavailable
from espalier.serving.signals import stop_signal
from espalier.trainer.settings import TrainerSettings
from espalier.versions.settings import StoreSettings

TRAINING = "Training"


def command(
    *,
    every: Annotated[str | None, flag("every", "Train this often, such as 24h.", TRAINING)] = None,
    once: Annotated[
        bool,
        typer.Option("--once", help="Train now, and exit. It overrides --every.", rich_help_panel=TRAINING),
    ] = False,
    max_events: Annotated[
        int, flag("max-events", "Learn from no more than this many, the newest.", TRAINING, min=1000)
    ] = TrainerSettings.max_events,
    device: Annotated[str, flag("device", "auto, cpu, cuda or cuda:N.", TRAINING)] = "auto",
    data_dir: DataDirFlag = DEFAULT_DATA_DIR,
    redis: Annotated[str | None, flag("redis", "The workers' Redis URL, if they have one.", STORE)] = None,
    history_redis: Annotated[str | None, flag("history-redis", "The workers' own, if any.", STORE)] = None,
    namespace: NamespaceFlag = StoreSettings.namespace,
    allow_volatile_redis: VolatileFlag = False,
    metrics_port: MetricsPortFlag = None,
    host: MetricsHostFlag = "127.0.0.1",
    log_level: LogLevelFlag = LogLevel.INFO,
) -> None:
    """Refresh the live model from the event log, and publish the result if it is no worse."""
    if every is None and not once:
        raise InvalidInput("give --every, such as --every 24h, or --once")
    period = None if once or every is None else seconds_of(every)
    if redis is None:
        _require_embedded_store(data_dir)
    stop = stop_signal()  # Before the imports, which take seconds.

    import structlog
    from prometheus_client import REGISTRY

    from espalier.api import logs
    from espalier.cli.metrics_port import serve_metrics
    from espalier.events.stores import open_log
    from espalier.serving.devices import choose_device
    from espalier.trainer.refresh import Stopped
    from espalier.trainer.schedule import Trainer, be_first_to_be_killed
    from espalier.versions.store import Store

    logs.configure(log_level)
    be_first_to_be_killed()
    settings = TrainerSettings(max_events, choose_device(device))
    store = Store(StoreSettings(data_dir, redis, namespace, allow_volatile_redis=allow_volatile_redis))
    with (
        closing(store.feed),
        closing(open_log(data_dir, history_redis or redis, namespace, allow_volatile_redis)) as log,
    ):
        trainer = Trainer(store, log, settings, REGISTRY, stop, lambda each: typer.echo(each.summary()))
        if period is None:
            try:
                trainer.once()
            except Stopped:
                typer.echo("Interrupted: nothing was published.", err=True)
                raise typer.Exit(130) from None
            return
        with suppress(StoreUnavailable):  # The loop waits out an outage. A wrong store ends the command.
            store.reconcile()
        port = serve_metrics(host, metrics_port)
        structlog.get_logger().info("ready", data_dir=store.folder.location, metrics_port=port)
        trainer.run(period)


def _require_embedded_store(data_dir: str) -> None:
    """Opening a folder without --redis would start a second feed in it, apart from the workers' own."""
    from espalier.versions.folder import VersionFolder
    from espalier.versions.store import FEED_FILE

    folder = VersionFolder(data_dir)
    if folder.local and not (folder.local / FEED_FILE).exists():
        raise InvalidInput(
            f"{folder.location} holds no embedded store: give the --data-dir and any --redis of `serve`"
        )
