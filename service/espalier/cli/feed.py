"""`espalier feed`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from espalier.cli.file_options import ITEM_FLAGS, file_flags
from espalier.cli.service_options import DEFAULT_URL, Key, Url
from espalier.errors import Conflict, EspalierError, InvalidInput

if TYPE_CHECKING:
    import pyarrow as pa

    from espalier.api.client import Client
    from espalier.catalog.files import FileOptions
    from espalier.catalog.schema import Schema
    from espalier.inventory.push import Push

app = typer.Typer(help="Change a running service's catalog, or write it out.", no_args_is_help=True)


@app.command()
@file_flags(ITEM_FLAGS)
def push(
    file: Annotated[Path, typer.Argument(help="Changes to items or, with --replace, the whole catalog.")],
    *,
    replace: Annotated[
        bool, typer.Option("--replace", help="Make the catalog equal the file, by sending what differs.")
    ] = False,
    keep_availability: Annotated[
        bool, typer.Option("--keep-availability", help="Leave the catalog's stock as it is.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would change, and stop.")] = False,
    max_removed: Annotated[
        float, typer.Option(help="The share of the catalog that --replace may remove.", min=0, max=1)
    ] = 0.1,
    force: Annotated[bool, typer.Option("--force", help="Remove any number of items.")] = False,
    batch_size: Annotated[int, typer.Option(help="Changes in one call.", min=1)] = 500,
    url: Url = DEFAULT_URL,
    key: Key = None,
    files: "FileOptions",
) -> None:
    """Send a file's changes. The whole file is checked before any is sent."""
    from espalier.api.client import Client
    from espalier.catalog.files import read_items
    from espalier.catalog.schema import Schema
    from espalier.inventory.push import differences

    with Client(url, key) as client:
        known = Schema(client.schema())
        if replace:
            wanted = read_items(file, files, known)
            before = client.status()
            current = _catalog(client)
            changes = differences(
                current, wanted, keep_availability=keep_availability, everything=before.feed_gap
            )
            if not force and not len(changes.removed) <= max_removed * len(current):
                raise Conflict(
                    f"{file} would remove {len(changes.removed):,} of {len(current):,} items, which is over "
                    f"--max-removed {max_removed:g}; nothing was sent, and --force sends it"
                )
        else:
            changes = _read_changes(file, files, known, keep_availability)
        declared = {name: kind for name, kind in _schema(changes.table).items() if known.get(name) != kind}
        try:
            changes.check(Schema({**known, **declared}))
        except InvalidInput as error:
            raise error.at(str(file)) from None
        for name, kind in declared.items():
            typer.echo(f"{'Retyped' if name in known else 'New'} attribute: {name} ({kind})")
        typer.echo(_summary(changes, replace))
        if dry_run:
            typer.echo("Dry run: nothing was sent.")
            return
        position = client.change_schema(declared, retype=replace) if declared else None
        position = _send(client, changes, batch_size) or position
        if replace and before.feed_gap and keep_availability:
            typer.echo("The feed gap stays open, since stock was not sent.")
        elif replace and before.feed_gap:
            position = client.close_gap(before.feed_position)
            typer.echo("Sent every field, and closed the feed gap.")
    if position:
        typer.echo(f"Applied at feed position {position}.")


@app.command()
def export(
    out: Annotated[
        Path | None,
        typer.Option(help="A .csv, .tsv, .jsonl or .parquet file. By default, JSON Lines go to stdout."),
    ] = None,
    version: Annotated[int | None, typer.Option(help="The catalog as it was at this version.", min=1)] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Write the catalog out, in a form that `feed push --replace` takes back."""
    from espalier.api.client import Client
    from espalier.catalog.files import write_items

    with Client(url, key) as client:
        write_items(_catalog(client, version), out)


def _catalog(client: "Client", version: int | None = None) -> "pa.Table":
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pq.read_table(pa.BufferReader(client.export(version)))
    return table.cast(_schema(table).arrow)  # Parquet renames the field inside a list.


def _schema(table: "pa.Table") -> "Schema":
    from espalier.catalog.schema import Schema

    return Schema.of(table.select([name for name in table.column_names if not name.startswith("_")]))


def _read_changes(file: Path, files: "FileOptions", known: "Schema", keep_availability: bool) -> "Push":
    from espalier.catalog.files import read_changes
    from espalier.catalog.files.sheet import letters
    from espalier.catalog.schema import shown, suggestion
    from espalier.inventory.entries import with_attributes
    from espalier.inventory.push import Push

    table, named = read_changes(file, files, known)
    for name, kind in _schema(table).items():
        if name not in known and letters(name) not in map(letters, files.types):
            raise InvalidInput(
                f"{file}: unknown attribute {shown(name)} (--types {name}={kind} adds it)"
                f"{suggestion(name, known)}"
            )
    with_attributes(known, _schema(table), retype=False)
    if keep_availability:
        named["available"] = named["available"] & False
    return Push(table, named)


def _summary(changes: "Push", replace: bool) -> str:
    total, added, removed = len(changes), changes.added, len(changes.removed)
    if not total:
        return "Nothing to change."
    fields = ", ".join(f"{name} {rows.sum():,}" for name, rows in changes.named.items() if rows.any())
    counts = f"{added:,} added, {total - added - removed:,} changed, {removed:,} removed"
    return f"Items: {counts if replace else f'{total:,} changed'}. Fields set: {fields or 'none'}."


def _send(client: "Client", changes: "Push", batch_size: int) -> str | None:
    position, sent = None, 0
    for call in changes.calls(batch_size):
        try:
            position = client.write_items(call)
        except EspalierError as error:
            error.args = (f"{error} ({sent:,} of {len(changes):,} changes are in; it is safe to push again)",)
            raise
        sent += len(call)
    return position
