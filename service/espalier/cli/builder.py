"""`espalier builder`."""

from contextlib import closing, suppress
from typing import Annotated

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
)
from espalier.errors import StoreUnavailable
from espalier.serving.signals import stop_signal
from espalier.versions.settings import BuildPolicy, Observer, StoreSettings

WHEN, KEEP = "When to build", "What to keep"


def command(
    *,
    redis: Annotated[str, flag("redis", "The workers' Redis URL.", STORE)],
    data_dir: DataDirFlag = DEFAULT_DATA_DIR,
    namespace: NamespaceFlag = StoreSettings.namespace,
    allow_volatile_redis: VolatileFlag = False,
    lease: Annotated[
        float, flag("lease", "Seconds for which a dead builder holds up the others.", STORE, min=0.1)
    ] = BuildPolicy.lease,
    debounce: Annotated[
        float, flag("debounce", "Build once no new item has come for this many seconds.", WHEN, min=0)
    ] = BuildPolicy.debounce,
    max_delay: Annotated[
        float, flag("max-delay", "Or once a new item has waited this many seconds.", WHEN, min=0)
    ] = BuildPolicy.max_delay,
    checkpoint_changes: Annotated[
        int, flag("checkpoint-changes", "Or after this many other changes.", WHEN, min=1)
    ] = BuildPolicy.max_changes,
    checkpoint_age: Annotated[
        float, flag("checkpoint-age", "Or once the first of those is this many seconds old.", WHEN, min=0)
    ] = BuildPolicy.max_age,
    keep_versions: Annotated[
        int, flag("keep-versions", "The newest versions.", KEEP, min=2)
    ] = BuildPolicy.keep_versions,
    keep_hours: Annotated[
        int, flag("keep-hours", "One version an hour, for this many hours.", KEEP, min=0)
    ] = BuildPolicy.keep_hours,
    metrics_port: MetricsPortFlag = None,
    host: MetricsHostFlag = "127.0.0.1",
    log_level: LogLevelFlag = LogLevel.INFO,
) -> None:
    """Build versions from the feed. Any number of builders can run."""
    stop = stop_signal()  # Before the imports, which take seconds.

    import structlog

    from espalier.api import logs
    from espalier.cli.metrics_port import serve_metrics
    from espalier.versions.builder import Builder
    from espalier.versions.store import Store

    logs.configure(log_level)
    policy = BuildPolicy(
        debounce, max_delay, checkpoint_changes, checkpoint_age, lease, keep_versions, keep_hours=keep_hours
    )
    store = Store(
        StoreSettings(data_dir, redis, namespace, allow_volatile_redis=allow_volatile_redis, build=policy)
    )
    with closing(store.feed):
        with suppress(StoreUnavailable):  # The loop waits out an outage. A wrong store ends the command.
            store.reconcile()
        observe, port = _observer(), serve_metrics(host, metrics_port)
        structlog.get_logger().info("ready", data_dir=store.folder.location, metrics_port=port)
        Builder(store, observe).run(stop)


def _observer() -> Observer:
    from prometheus_client import Counter, Gauge

    builds = Counter("espalier_builds", "Versions that this process tried to build", ["outcome"])
    last = Gauge("espalier_last_build_seconds", "How long the last successful build took")
    unremoved = Counter("espalier_retention_failures", "Builds that could not remove old versions")
    for outcome in ("ok", "failed", "fenced"):
        builds.labels(outcome)

    def observe(kind: str, outcome: str, seconds: float) -> None:
        if kind == "retention":
            unremoved.inc()
            return
        builds.labels(outcome).inc()
        if outcome == "ok":
            last.set(seconds)

    return observe
