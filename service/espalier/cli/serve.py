"""`espalier serve`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from espalier.cli.default_store import DEFAULT_DATA_DIR, default_store, note_store
from espalier.cli.file_options import ITEM_FLAGS, expanded, file_flags
from espalier.cli.process_options import STORE, LogLevel, NamespaceFlag, VolatileFlag, flag, seconds_of
from espalier.serving.limits import Limits

if TYPE_CHECKING:
    from espalier.api.server import Setup
    from espalier.files import FileOptions


def _limit_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Replace the parameter `limits` with a flag for each of its fields."""
    fields = dataclasses.fields(Limits)
    flags = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=Annotated[
                int, flag(field.name.replace("_", "-"), field.metadata["help"], "Limits", min=1)
            ],
        )
        for field in fields
    ]

    @functools.wraps(function)
    def with_limits(**given: Any) -> Any:
        limits = Limits(**{field.name: given.pop(field.name, field.default) for field in fields})
        return function(limits=limits, **given)

    return expanded(with_limits, "limits", flags)


NETWORK, ENGINE, USERS = "Network", "Engine", "Histories and the event log"


@_limit_flags
@file_flags(ITEM_FLAGS, environment=True)
def assemble(
    *,
    model: Annotated[Path | None, flag("model", "A model folder. A changed one takes effect.", STORE)] = None,
    items: Annotated[Path | None, flag("items", "An item file. Edits to it take effect.", STORE)] = None,
    data_dir: Annotated[
        str | None, flag("data-dir", "Where versions and models live.", STORE, show_default=DEFAULT_DATA_DIR)
    ] = None,
    redis: Annotated[
        str | None, flag("redis", "A Redis URL. Without one, the feed is embedded.", STORE)
    ] = None,
    namespace: NamespaceFlag = "espalier",
    allow_volatile_redis: VolatileFlag = False,
    max_staleness: Annotated[
        float | None, flag("max-staleness", "Turn unready at this feed lag, in seconds.", STORE, min=0)
    ] = None,
    keys: Annotated[Path | None, flag("keys", "A JSON list of API keys.", NETWORK)] = None,
    host: Annotated[str, flag("host", "Any address but loopback needs --keys.", NETWORK)] = "127.0.0.1",
    http_port: Annotated[int, flag("http-port", "0 takes any free port.", NETWORK, min=0, max=65535)] = 8080,
    grpc_port: Annotated[int, flag("grpc-port", "0 takes any free port.", NETWORK, min=0, max=65535)] = 50051,
    metrics_port: Annotated[
        int | None, flag("metrics-port", "For /metrics and probes, with no key.", NETWORK, min=0, max=65535)
    ] = None,
    cors_origin: Annotated[
        list[str] | None, flag("cors-origin", "An origin whose pages may call. Repeat for more.", NETWORK)
    ] = None,
    tls_cert: Annotated[Path | None, flag("tls-cert", "A PEM certificate, for both ports.", NETWORK)] = None,
    tls_key: Annotated[Path | None, flag("tls-key", "Its private key.", NETWORK)] = None,
    linger: Annotated[
        float, flag("linger", "Seconds to serve on, unready, after SIGTERM.", NETWORK, min=0)
    ] = 0,
    drain: Annotated[float, flag("drain", "Seconds that calls in progress then get.", NETWORK, min=0)] = 20,
    workers: Annotated[
        int, flag("workers", "Processes behind the ports. One uses a core.", ENGINE, min=1)
    ] = 1,
    device: Annotated[str, flag("device", "auto, cpu, cuda or cuda:N.", ENGINE)] = "auto",
    half: Annotated[bool, flag("half", "Run the model in half precision.", ENGINE)] = False,
    eager: Annotated[bool, flag("eager", "On a GPU, capture no CUDA graphs.", ENGINE)] = False,
    threads: Annotated[int, flag("threads", "Threads for torch. A large model gains.", ENGINE, min=1)] = 1,
    mask_mib: Annotated[int, flag("mask-mib", "Memory for cached filters.", ENGINE, min=1)] = 256,
    history_redis: Annotated[str | None, flag("history-redis", "Another server than --redis.", USERS)] = None,
    history_items: Annotated[
        int, flag("history-items", "Views and other events kept for a user.", USERS, min=1)
    ] = 200,
    history_purchases: Annotated[
        int, flag("history-purchases", "Purchases kept, and as many dislikes.", USERS, min=1)
    ] = 1000,
    history_days: Annotated[float, flag("history-days", "How long they are kept.", USERS, min=1e-6)] = 90,
    log_days: Annotated[float, flag("log-days", "How long events and pages are logged.", USERS, min=1)] = 400,
    trending_half_life: Annotated[str, flag("trending-half-life", "How fast a trend fades.", USERS)] = "6h",
    no_page_log: Annotated[bool, flag("no-page-log", "Log only the pages of experiments.", USERS)] = False,
    train_every: Annotated[
        str | None, flag("train-every", "Train from the event log this often, such as 1h.", ENGINE)
    ] = None,
    log_level: Annotated[LogLevel, flag("log-level", "`debug` logs every call.", "Options")] = LogLevel.INFO,
    limits: Limits,
    files: "FileOptions",
) -> "Setup":
    """Serve recommendations over HTTP and gRPC."""
    import torch

    from espalier.api import logs
    from espalier.api.keys import Keys
    from espalier.api.ports import Ports
    from espalier.api.server import Setup
    from espalier.events.stores import open_histories, open_log, open_trending
    from espalier.serving.devices import choose_device, choose_workers
    from espalier.versions.settings import StoreSettings

    logs.configure(log_level)
    known = Keys.read(keys) if keys else Keys()
    ports = Ports(
        host, http_port, grpc_port, cors_origin or (), tls_cert, tls_key, linger, drain, metrics_port
    )
    ports.check(known)
    torch.set_num_threads(threads)
    data_dir = data_dir or default_store(model, items)
    note_store(items, data_dir)
    settings = StoreSettings(
        data_dir=data_dir,
        redis=redis,
        namespace=namespace,
        allow_volatile_redis=allow_volatile_redis,
        model=model,
        items=items,
        files=files,
        device=choose_device(device),
        half=half,
        eager=eager,
        mask_bytes=mask_mib << 20,
        max_staleness=max_staleness,
    )
    histories = functools.partial(
        open_histories,
        data_dir,
        history_redis or redis,
        namespace,
        history_items,
        history_days * 86_400,
        allow_volatile_redis,
        history_purchases,
        log_days,
    )
    beside_histories = data_dir, history_redis or redis, namespace, allow_volatile_redis
    log = functools.partial(open_log, *beside_histories)
    trending = functools.partial(open_trending, *beside_histories, seconds_of(trending_half_life))
    every = None if train_every is None else seconds_of(train_every)
    return Setup(
        settings,
        histories,
        trending,
        limits,
        known,
        ports,
        log,
        choose_workers(workers, settings.device),
        every,
        not no_page_log,
    )


@functools.wraps(assemble)  # A Ray replica assembles the same worker, and brings its own sockets.
def command(**flags: Any) -> None:
    from espalier.api.server import serve
    from espalier.api.workers import serve_workers

    setup = assemble(**flags)
    if setup.workers > 1 or setup.train_every:
        serve_workers(setup)
    else:
        serve(setup)
