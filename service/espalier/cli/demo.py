"""`espalier demo`."""

import json
import secrets
import shlex
import tempfile
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from espalier.cli.process_options import LogLevel
from espalier.cli.serve import assemble
from espalier.errors import InvalidInput

if TYPE_CHECKING:
    from espalier.api.server import Setup
    from espalier.serving.parent import Main

_KIND = "demo shop"
_TRAIN_EVERY = "20s"
_SCOPES = {"storefront": ["query"], "operator": ["query", "users", "write", "admin"]}


def command(
    folder: Annotated[Path, typer.Option(help="Where the shop's files, model and store go.")] = Path(
        "espalier-demo"
    ),
    size: Annotated[
        int, typer.Option(envvar="ESPALIER_DEMO_SIZE", min=100, help="The number of items in a new shop.")
    ] = 2000,
    epochs: Annotated[
        int, typer.Option(envvar="ESPALIER_DEMO_EPOCHS", min=1, help="How long its model trains.")
    ] = 8,
    prepare: Annotated[
        bool, typer.Option("--prepare", help="Make the shop and a keys.json for `serve`, and do not serve.")
    ] = False,
    shoppers: Annotated[
        bool,
        typer.Option(
            "--shoppers",
            help="Simulate shoppers, retrain on them and run an experiment, in a temporary store.",
        ),
    ] = False,
    http_port: Annotated[int, typer.Option(envvar="ESPALIER_HTTP_PORT", min=0, max=65535)] = 8080,
    grpc_port: Annotated[int, typer.Option(envvar="ESPALIER_GRPC_PORT", min=0, max=65535)] = 50051,
) -> None:
    """Make up a shop, train a model on it, and serve it. A second run picks up where the first left off."""
    if prepare and shoppers:
        raise InvalidInput("--shoppers needs the service, so it cannot go with --prepare")
    shop = folder / "shop"
    if not shop.exists():
        _make_shop(shop, size, epochs)
    if prepare:
        _make_keys(folder / "keys.json")
        typer.echo(f"The shop is in {shop}, and its keys are in {folder / 'keys.json'}.")
    elif shoppers:
        _simulate(shop, http_port, grpc_port)
    else:
        _serve(shop, str(folder / "store"), http_port, grpc_port)


def _serve(shop: Path, store: str, http_port: int, grpc_port: int) -> None:
    from espalier.api.server import serve

    history = _history(shop)
    serve(_setup(shop, store, http_port, grpc_port), lambda url: typer.echo(_welcome(url, shop, history)))


def _simulate(shop: Path, http_port: int, grpc_port: int) -> None:
    """The store is new and temporary, since even the demo's own may have been put to real use."""
    from espalier.api.workers import serve_workers
    from espalier.cli.simulation import simulate

    history = _history(shop)
    with tempfile.TemporaryDirectory(prefix="espalier-simulated-") as store:

        def on_ready(url: str) -> "dict[str, Main]":
            typer.echo(_welcome(url, shop, history))
            return {"shoppers": partial(simulate, url, store)}

        serve_workers(_setup(shop, store, http_port, grpc_port, _TRAIN_EVERY), on_ready)


def _history(shop: Path) -> list[str]:
    from espalier.folders import read_manifest

    return list(read_manifest(shop, _KIND, 1, verify=False)["history"])


def _setup(shop: Path, store: str, http_port: int, grpc_port: int, train_every: str | None = None) -> "Setup":
    from espalier.api import storefront
    from espalier.api.keys import Keys

    typer.echo("Starting the service. The first start compiles its kernels.", err=True)
    setup: Setup = assemble(
        model=shop / "model",
        items=shop / "items.csv",
        data_dir=store,
        http_port=http_port,
        grpc_port=grpc_port,
        device="cpu",
        train_every=train_every,
        log_level=LogLevel.WARNING,
    )
    return replace(setup, keys=Keys(storefront=storefront.new_key()))


def _make_shop(path: Path, size: int, epochs: int) -> None:
    import pyarrow.csv

    from espalier.files import write_items
    from espalier.folders import new_folder, write_manifest
    from espalier.training.fit import train
    from espalier.training.settings import Settings
    from espalier.training.synthetic import make_shop

    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    shop = make_shop(items=size, users=2 * size, now=today)
    typer.echo(
        f"Training on a made-up shop: {len(shop.items):,} items, {len(shop.events):,} events.", err=True
    )
    with new_folder(path, _KIND) as draft:
        write_items(shop.items, draft / "items.csv")
        pyarrow.csv.write_csv(
            shop.events.rename_columns(["user_id", "item_id", "time"]), draft / "events.csv"
        )
        train(shop.events, shop.items, Settings(epochs=epochs)).save(draft / "model")
        write_manifest(draft, _KIND, 1, {"history": shop.events["item"][:2].to_pylist()})


def _make_keys(path: Path) -> None:
    """Keys that are there stay, since clients hold them."""
    if path.exists():
        return
    keys = [{"name": name, "key": secrets.token_hex(24), "scopes": can} for name, can in _SCOPES.items()]
    draft = path.with_suffix(".draft")
    draft.touch(mode=0o600)
    draft.write_text(json.dumps(keys, indent=1) + "\n")
    draft.rename(path)


def _welcome(url: str, shop: Path, history: list[str]) -> str:
    request = {
        "history": history,
        "k": 3,
        "filter": "price < 50 AND NOT on_sale",
        "fields": ["title", "price"],
    }
    return f"""
Espalier is serving. Paste this into another terminal:

  curl {url}/v1/recommend -d {shlex.quote(json.dumps(request))}

  Shop     {url}/shop/
  Console  {url}/
  API      {url}/docs
  Files    {shop}

Ctrl-C stops it."""
