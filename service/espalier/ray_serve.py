"""Workers as Ray Serve replicas: `serve run espalier.ray_serve:build gpus=4`.

Each replica is the worker of `espalier serve`, with its ESPALIER_* settings, behind Ray's HTTP proxy.
"""

import asyncio
import gc
import os
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from typing import Annotated, Any

import msgspec
import structlog
import typer
from ray import serve
from starlette.types import ASGIApp

from espalier.cli.serve import assemble
from espalier.errors import InvalidInput, NotReady

METRICS_PORTS = 32  # Replicas that share a machine take the first free port of so many.


class Arguments(msgspec.Struct, forbid_unknown_fields=True):
    gpus: Annotated[int, msgspec.Meta(ge=0)] = 0  # One replica for each.
    replicas: Annotated[int, msgspec.Meta(ge=1)] = 2  # Without GPUs.
    metrics_port: Annotated[int, msgspec.Meta(ge=0, le=65_535 - METRICS_PORTS)] = 9180


class RayWorker:
    """Ray sends no request until the constructor returns, which is when the worker is ready."""

    async def __init__(self, variables: Mapping[str, str], metrics_port: int) -> None:  # type: ignore[misc]
        os.environ.update(variables)
        flags = typer.Typer(add_completion=False)
        flags.command()(assemble)
        setup = flags([], standalone_mode=False)
        self._service, self._keys, self._ports = setup.service(), setup.keys, setup.ports
        self._running = AsyncExitStack()
        self._running.push_async_callback(self._service.close)
        await self._service.start()
        gc.collect()
        gc.freeze()  # Or a full collection would walk all of torch and numba, and stall requests.
        structlog.get_logger().info("ready", metrics_port=await self._serve_metrics(metrics_port))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        # These modules load torch, which the deploying process can do without.
        from espalier.api.http import create_app

        # Ray's proxy knows nothing of /readyz, so a replica that is past --max-staleness must refuse.
        return create_app(self._service, self._keys, self._ports.cors_origins, only_if_ready=True)

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if fault := await asyncio.to_thread(self._service.inventory.snapshot.device_fault):
            raise NotReady(fault)

    async def __del__(self) -> None:
        if hasattr(self, "_running"):
            await self._running.aclose()

    async def _serve_metrics(self, first: int) -> int:
        """Through the proxy, each scrape would reach another replica's counters."""
        from espalier.api.server import serving_metrics

        for port in range(first, first + METRICS_PORTS):
            with suppress(InvalidInput):
                metrics = serving_metrics(self._service, self._ports, port)
                return await self._running.enter_async_context(metrics)
        raise InvalidInput(f"no port from {first} to {port} is free for metrics")


def build(given: Mapping[str, Any]) -> Any:
    """The application. This process's ESPALIER_* variables go to every replica."""
    try:
        arguments = msgspec.convert(given, Arguments, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"the arguments are gpus or replicas, and metrics_port: {error}") from None
    if arguments.gpus and "replicas" in given:
        raise InvalidInput("give gpus or replicas, not both: each GPU gets one replica")
    variables = {name: value for name, value in os.environ.items() if name.startswith("ESPALIER_")}
    if not variables.get("ESPALIER_REDIS"):
        raise InvalidInput("set ESPALIER_REDIS: replicas share one feed")
    if not variables.get("ESPALIER_KEYS"):
        raise InvalidInput("set ESPALIER_KEYS: Ray's proxy may be open to other machines")
    if variables.get("ESPALIER_TLS_CERT"):
        raise InvalidInput("unset ESPALIER_TLS_CERT: it cannot encrypt Ray's proxy, so set up TLS there")
    if variables.get("ESPALIER_TRAIN_EVERY"):
        raise InvalidInput("unset ESPALIER_TRAIN_EVERY: a replica runs no trainer, so run `espalier trainer`")
    deployment = serve.deployment(
        serve.ingress()(RayWorker),
        name="worker",
        num_replicas=arguments.gpus or arguments.replicas,
        ray_actor_options={"num_cpus": 1, "num_gpus": min(1, arguments.gpus)},
        # Ray's default of 5 would cap every batch. This leaves queueing and shedding to the worker.
        max_ongoing_requests=1 << 16,
        logging_config={"enable_access_log": False},  # A path can hold a user's ID.
    )
    device = {"ESPALIER_DEVICE": "cuda" if arguments.gpus else "cpu"}
    return deployment.bind(variables | device, arguments.metrics_port)
