"""`espalier versions`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

import espalier
from espalier.cli.service_options import DEFAULT_URL, KeyFlag, UrlFlag
from espalier.errors import InvalidInput

if TYPE_CHECKING:
    from espalier.versions.messages import Version

app = typer.Typer(help="List a running service's versions, and change its model.", no_args_is_help=True)

Force = Annotated[bool, typer.Option("--force", help="Go on even if over 1% of items would be unplaced.")]
DataDir = Annotated[
    str | None,
    typer.Option(
        envvar="ESPALIER_DATA_DIR", help="The service's data folder, if it has another name from here."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command("list")
def list_versions(
    json: Json = False,
    url: UrlFlag = DEFAULT_URL,
    key: KeyFlag = None,
) -> None:
    """The versions that the store keeps, newest first. A star marks the active one."""
    with espalier.Client(url, key) as client:
        listed = client.versions()
    if json:
        typer.echo(msgspec.json.encode(listed))
        return
    typer.echo(f"  {'version':<9}{'created':<22}{'model':<16}{'items':>12}{'unplaced':>10}  reason")
    for version in listed.versions:
        typer.echo(
            f"{'*' if version.active else ' '} {version.number:<9}{version.created:<22}{version.model:<16}"
            f"{version.items:>12,}{version.unplaced:>10,}  {version.reason}"
            f"{' (feed gap)' if version.feed_gap else ''}"
        )


@app.command()
def activate(
    number: Annotated[int, typer.Argument(help="A version from `versions list`.", min=1)],
    force: Force = False,
    url: UrlFlag = DEFAULT_URL,
    key: KeyFlag = None,
) -> None:
    """Serve that version's model, over today's catalog."""
    with espalier.Client(url, key) as client:
        _report(client.activate(number, force))


@app.command()
def rollback(force: Force = False, url: UrlFlag = DEFAULT_URL, key: KeyFlag = None) -> None:
    """Serve the previous model, over today's catalog."""
    with espalier.Client(url, key) as client:
        _report(client.rollback(force))


@app.command()
def publish(
    model: Annotated[Path, typer.Option(help="A model folder.")],
    data_dir: DataDir = None,
    force: Force = False,
    url: UrlFlag = DEFAULT_URL,
    key: KeyFlag = None,
) -> None:
    """Copy a model into the store, and serve it over today's catalog."""
    with espalier.Client(url, key) as client:
        _report(client.publish(add_model(client, model, data_dir), force))


def add_model(client: "espalier.Client", model: Path, data_dir: str | None) -> str:
    """Copy a model into the service's store, and return its name there."""
    from espalier.versions.folder import VersionFolder

    theirs = client.versions().data_dir
    folder = VersionFolder(data_dir or theirs)
    if folder.identity() is None:
        raise InvalidInput(
            f"{folder.location} holds no store: give --data-dir as this machine reaches the service's"
        )
    return folder.add_model(model)


def _report(version: "Version") -> None:
    typer.echo(
        f"Serving version {version.number}: model {version.model}, "
        f"{version.indexed:,} items indexed, {version.unplaced:,} unplaced."
    )
