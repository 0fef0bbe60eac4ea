"""`espalier experiments`."""

import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

import espalier
from espalier.cli.service_options import DEFAULT_URL, KeyFlag, UrlFlag
from espalier.cli.versions import DataDir, Json, add_model
from espalier.errors import InvalidInput

if TYPE_CHECKING:
    from espalier.experiments.messages import Interval

app = typer.Typer(help="Start, read and stop a running service's experiments.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="An experiment from `experiments list`.")]


@app.command()
def start(
    file: Annotated[Path | None, typer.Argument(help="The experiment as JSON. Flags win over it.")] = None,
    name: Annotated[str | None, typer.Option(help="A name that no experiment has had.")] = None,
    placement: Annotated[str | None, typer.Option(help="The placement whose requests it covers.")] = None,
    model: Annotated[
        str | None,
        typer.Option(help="Test this model against the live one: a folder, or a name in the store."),
    ] = None,
    data_dir: DataDir = None,
    url: UrlFlag = DEFAULT_URL,
    key: KeyFlag = None,
) -> None:
    """Start an experiment. An arm's model may be a folder, which is copied into the store."""
    from espalier.serving.messages import from_values

    fields = _read_fields(file) if file else {}
    arms = model and [{"name": "control"}, {"name": "new", "model": model}]
    fields |= {
        each: value for each, value in {"name": name, "placement": placement, "arms": arms}.items() if value
    }
    if not file and len(fields) < 3:
        raise InvalidInput("give a JSON file, or all of --name, --placement and --model")
    new = from_values(fields, espalier.NewExperiment)
    with espalier.Client(url, key) as client:
        for arm in new.arms:
            if arm.model and Path(arm.model).is_dir():
                arm.model = add_model(client, Path(arm.model), data_dir)
        started = client.start_experiment(new)
    described = ", ".join(f"{arm.name} (model {arm.model})" for arm in started.arms)
    typer.echo(f"Started {started.name} on the placement {started.placement}: {described}.")


@app.command("list")
def list_experiments(json: Json = False, url: UrlFlag = DEFAULT_URL, key: KeyFlag = None) -> None:
    """All experiments so far, newest first."""
    with espalier.Client(url, key) as client:
        experiments = client.experiments()
    if json:
        typer.echo(msgspec.json.encode({"experiments": experiments}))
        return
    rows = [("name", "placement", "started", "state", "arms")]
    for each in experiments:
        state = f"promoted {each.promoted}" if each.promoted else "stopped" if each.stopped else "running"
        arms = ", ".join(arm.name for arm in each.arms)
        rows.append((each.name, each.placement, f"{each.started:%Y-%m-%dT%H:%M:%SZ}", state, arms))
    _print_table(rows)


@app.command()
def show(name: Name, json: Json = False, url: UrlFlag = DEFAULT_URL, key: KeyFlag = None) -> None:
    """An experiment's results so far. They may be read as often as you like."""
    with espalier.Client(url, key) as client:
        results = client.experiment(name)
    if json:
        typer.echo(msgspec.json.encode(results))
        return
    rows: list[Sequence[str]] = [("arm", "users", "pages", "clicks", "purchases", "value")]
    for arm in results.arms:
        counts = (f"{count:,}" for count in (arm.users, arm.pages, arm.clicks, arm.purchases))
        rows.append((arm.name, *counts, f"{arm.value:,.2f}"))
        if lift := arm.lift:
            rows.append(("  lift", "", "", _lift(lift.clicks), _lift(lift.purchases), _lift(lift.value)))
    _print_table(rows)
    typer.echo(f"\n{results.verdict}")


@app.command()
def stop(
    name: Name,
    promote: Annotated[str | None, typer.Option(help="Make this arm's model the live one.")] = None,
    url: UrlFlag = DEFAULT_URL,
    key: KeyFlag = None,
) -> None:
    """Stop an experiment. Its results are kept."""
    with espalier.Client(url, key) as client:
        stopped = client.stop_experiment(name, promote)
    typer.echo(f"Stopped {stopped.name}.")
    for arm in (arm for arm in stopped.arms if arm.name == promote):
        typer.echo(f"Model {arm.model} is live.")
        if arm.boosts or arm.slots or arm.caps or arm.goal or arm.shelf:
            typer.echo("Its rules, goal and shelf are not kept: add them to your requests.")


def _read_fields(file: Path) -> dict[str, object]:
    """A fault in the JSON is named by its line, since editors do not count bytes."""
    from espalier.serving.messages import from_json

    content = file.read_bytes().removeprefix(BOM_UTF8)
    try:
        return from_json(content, dict[str, object])
    except InvalidInput as error:
        if byte := re.search(r" \(byte (\d+)\)$", str(error)):
            line = 1 + content.count(b"\n", 0, int(byte[1]))
            raise InvalidInput(f"{file}, line {line}: {str(error)[: byte.start()]}") from None
        raise error.at(str(file)) from None


def _lift(interval: "Interval") -> str:
    if interval.estimate is None:
        return "not known yet"
    estimate, low, high = (
        "?" if each is None else f"{each:+.1%}" for each in msgspec.structs.astuple(interval)
    )
    return f"{estimate} ({low} to {high})"


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
