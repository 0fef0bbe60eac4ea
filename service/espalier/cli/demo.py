"""`espalier demo`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

_KIND = "demo shop"


def command(
    folder: Annotated[Path, typer.Option(help="Where the shop's files, model and store go.")] = Path(
        "espalier-demo"
    ),
    http_port: Annotated[int, typer.Option(envvar="ESPALIER_HTTP_PORT", min=0, max=65535)] = 8080,
    grpc_port: Annotated[int, typer.Option(envvar="ESPALIER_GRPC_PORT", min=0, max=65535)] = 50051,
) -> None:
    """Make up a shop, train a model on it, and serve it. A second run picks up where the first left off."""
    import torch

    from espalier.api import logs
    from espalier.api.keys import Keys
    from espalier.api.server import Network, serve
    from espalier.catalog.files import read_items
    from espalier.folders import read_manifest
    from espalier.inventory.settings import Settings
    from espalier.serving.histories import open_histories
    from espalier.serving.limits import Limits
    from espalier.serving.service import Service

    shop, store = folder / "shop", str(folder / "store")
    if not shop.exists():
        _make_shop(shop)
    history = read_manifest(shop, _KIND, 1, verify=False)["history"]
    typer.echo("Starting the service. The first start compiles its kernels.", err=True)
    logs.configure("warning")
    torch.set_num_threads(1)
    settings = Settings(store, model=shop / "model", items=lambda: read_items(shop / "items.csv"))
    service = Service(settings, open_histories(store, None, "espalier", 200, 90 * 86_400), Limits())
    network = Network(http_port=http_port, grpc_port=grpc_port)
    serve(service, Keys(), network, lambda url: typer.echo(_welcome(url, shop, history)))


def _make_shop(path: Path) -> None:
    import pyarrow.csv

    from espalier.catalog.files import write_items
    from espalier.folders import new_folder, write_manifest
    from espalier.training.fit import train
    from espalier.training.synthetic import make_shop

    shop = make_shop()
    typer.echo(
        f"Training on a made-up shop: {len(shop.items):,} items, {len(shop.events):,} events.", err=True
    )
    with new_folder(path, _KIND) as draft:
        write_items(shop.items, draft / "items.csv")
        pyarrow.csv.write_csv(
            shop.events.rename_columns(["user_id", "item_id", "time"]), draft / "events.csv"
        )
        train(shop.events, shop.items).save(draft / "model")
        write_manifest(draft, _KIND, 1, {"history": shop.events["item"][:2].to_pylist()})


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

  Console  {url}/
  API      {url}/docs
  Files    {shop}

Ctrl-C stops it."""
