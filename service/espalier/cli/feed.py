"""`espalier feed`."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from espalier.cli.file_options import ITEM_FLAGS, file_flags
from espalier.cli.service_options import DEFAULT_URL, KeyFlag, UrlFlag
from espalier.errors import Conflict, EspalierError, Forbidden, InvalidInput

if TYPE_CHECKING:
    import pyarrow as pa

    from espalier.api.client import Client
    from espalier.catalog.schema import Schema
    from espalier.feed.push import Effects, Push
    from espalier.files import FileOptions
    from espalier.serving.messages import Changed

app = typer.Typer(help="Change a running service's catalog, or write it out.", no_args_is_help=True)


@app.command()
@file_flags(ITEM_FLAGS)
def push(
    file: Annotated[Path, typer.Argument(help="Changes to items or, with --replace, the whole catalog.")],
    *,
    replace: Annotated[
        bool, typer.Option("--replace", help="Make the catalog equal the file, by sending what differs.")
    ] = False,
    as_of: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="When the file was true: an ISO 8601 time, or `now`. --replace takes when it was saved.",
        ),
    ] = None,
    keep_availability: Annotated[
        bool, typer.Option("--keep-availability", help="Leave the catalog's stock as it is.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would change, and stop.")] = False,
    max_removed: Annotated[
        float,
        typer.Option(
            help="The share of items that --replace may remove, sell out or clear values of.", min=0, max=1
        ),
    ] = 0.1,
    force: Annotated[bool, typer.Option("--force", help="Go past --max-removed.")] = False,
    batch_size: Annotated[int, typer.Option(help="Changes in one call.", min=1)] = 500,
    url: UrlFlag = DEFAULT_URL,
    key: KeyFlag = None,
    files: "FileOptions",
) -> None:
    """Send a file's changes. The whole file is checked before any is sent."""
    from espalier.api.client import Client
    from espalier.catalog.schema import Schema
    from espalier.feed.push import differences, saved_at, schema_after
    from espalier.files import read_items

    time, mending = _time(as_of), None
    with Client(url, key) as client:
        known = Schema(client.schema(), client.stock_attribute())
        if replace:
            wanted, before = read_items(file, files, known, silence=None), client.status()
            changes, effects = differences(
                _catalog(client),
                wanted,
                schema_after(known, wanted),
                saved_at(file) if time is None else time,
                keep_availability=keep_availability,
                everything=before.feed_gap,
            )
            if not force and (excess := effects.excess(max_removed)):
                raise Conflict(
                    f"{file} would {excess}, which is over --max-removed {max_removed:g}; "
                    "nothing was sent, and --force sends it"
                )
            if before.feed_gap and (keep_availability or wanted["available"].null_count == len(wanted)):
                typer.echo("The feed gap stays open, since no stock is sent.")
            elif before.feed_gap:
                mending = before.feed_position
        else:
            changes = _read_changes(file, files, known, keep_availability, time)
        try:
            changes.check()
        except InvalidInput as error:
            raise error.at(str(file)) from None
        position = _declare(client, known, changes.schema, dry_run)
        outcome = _forecast(client, changes, replace) if dry_run else _send(client, changes, batch_size)
        if replace:
            typer.echo(_replace_summary(changes, effects, outcome))
        else:
            typer.echo(_summary(changes, outcome))
        if outcome.superseded:
            remedy = " (--as-of now overrides them)" * replace
            typer.echo(f"Newer changes were kept for {_some(outcome.superseded)}{remedy}.")
        position = outcome.feed_position or position
        if dry_run:
            typer.echo("Dry run: nothing was sent.")
        elif mending:
            position = client.close_gap(mending)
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
    url: UrlFlag = DEFAULT_URL,
    key: KeyFlag = None,
) -> None:
    """Write the catalog out, in a form that `feed push --replace` takes back."""
    from espalier.api.client import Client
    from espalier.files import write_items

    with Client(url, key) as client:
        write_items(_catalog(client, version), out)


def _catalog(client: "Client", version: int | None = None) -> "pa.Table":
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pq.read_table(pa.BufferReader(client.export(version)))
    parents = [field for field in table.schema if field.name.startswith("_")]
    schema = _schema(table).arrow  # Parquet renames the field inside a list.
    return table.cast(pa.schema([*schema, *parents], schema.metadata))


def _schema(table: "pa.Table") -> "Schema":
    from espalier.catalog.schema import Schema

    return Schema.of(table.select([name for name in table.column_names if not name.startswith("_")]))


def _time(text: str | None) -> int | None:
    from espalier.catalog.schema import Kind
    from espalier.catalog.values import from_text, now_micros

    try:
        time = now_micros() if text == "now" else from_text(Kind.TIME, text or "")
    except InvalidInput as error:
        raise error.at("--as-of") from None
    return time if isinstance(time, int) else None


def _read_changes(
    file: Path, files: "FileOptions", known: "Schema", keep_availability: bool, as_of: int | None
) -> "Push":
    from espalier.catalog.schema import Schema, shown, suggestion
    from espalier.feed.entries import with_attributes
    from espalier.feed.push import Push
    from espalier.files import read_changes
    from espalier.files.sheet import letters

    table, named = read_changes(file, files, known)
    own = _schema(table)
    for name, kind in own.items():
        if name not in known and letters(name) not in map(letters, files.types):
            raise InvalidInput(
                f"{file}: unknown attribute {shown(name)} (--types {name}={kind} adds it)"
                f"{suggestion(name, known)}"
            )
    schema = Schema(with_attributes(known, own, retype=False), own.stock or known.stock)
    if keep_availability:
        named |= {name: rows & False for name, rows in named.items() if name in ("available", schema.stock)}
    return Push(table, named, schema, as_of=as_of)


def _declare(client: "Client", known: "Schema", wanted: "Schema", dry_run: bool) -> str | None:
    declared = {name: kind for name, kind in wanted.items() if known.get(name) != kind}
    for name, kind in declared.items():
        typer.echo(f"{'Retyped' if name in known else 'New'} attribute: {name} ({kind})")
    stock = None if wanted.stock == known.stock else wanted.stock or ""
    if stock is not None:
        typer.echo(f"Availability now follows {stock or 'no attribute'}.")
    if dry_run or wanted == known:
        return None
    return client.change_schema(declared, bool(declared.keys() & known.keys()), stock)


def _send(client: "Client", changes: "Push", batch_size: int) -> "Changed":
    from espalier.serving.messages import Changed

    outcome, sent = Changed(""), set[str]()
    for call in changes.calls(batch_size):
        try:
            answer = client.change_items(call)
        except EspalierError as error:
            progress = f"{len(sent):,} of {len(changes):,} changes are in; it is safe to push again"
            error.args = (f"{error} ({progress})",)
            raise
        sent.update(record["id"] for record in call)
        outcome.feed_position = answer.feed_position
        outcome.superseded += answer.superseded
        outcome.unknown_ids += answer.unknown_ids
    if changes.as_of is not None and (again := changes.undated_deletions(outcome.superseded)).removed:
        answer, retried = _send(client, again, batch_size), set(again.removed)
        outcome.feed_position = answer.feed_position
        outcome.superseded = [id for id in outcome.superseded if id not in retried] + answer.superseded
    return outcome


def _forecast(client: "Client", changes: "Push", replace: bool) -> "Changed":
    """What a dry run can know of the outcome. A key that may not export learns nothing."""
    import pyarrow.compute as pc

    from espalier.serving.messages import Changed

    outcome = Changed("")
    if not replace:
        with suppress(Forbidden):
            ids = changes.table["id"].filter(changes.rows)
            outcome.unknown_ids = ids.filter(pc.invert(pc.is_in(ids, _catalog(client)["id"]))).to_pylist()
    return outcome


def _summary(changes: "Push", outcome: "Changed") -> str:
    if not len(changes):
        return "Nothing to change."
    changed = len(changes) - len({*outcome.unknown_ids, *outcome.superseded})
    summary = f"Items: {changed:,} changed, {len(outcome.unknown_ids):,} unknown. {_fields(changes)}"
    if outcome.unknown_ids:
        summary += (
            f"\nUnknown to the catalog: {_some(outcome.unknown_ids)}. "
            "A new ID is added, unless its change is a sell-out."
        )
    return summary


def _replace_summary(changes: "Push", effects: "Effects", outcome: "Changed") -> str:
    if not len(changes):
        return "Nothing to change."
    changed = len(changes) - effects.added.sum() - effects.removed
    applied = ~changes.rows_of(outcome.superseded)
    added, restocked, sold_out = (
        (rows & applied).sum() for rows in (effects.added, effects.restocked, effects.sold_out)
    )
    cleared = ", ".join(f"{name} {count:,}" for name, count in effects.cleared_by_attribute.items())
    return (
        f"Items: {added:,} added, {changed:,} changed, {effects.removed:,} removed. {_fields(changes)}\n"
        f"Stock: {restocked:,} restocked, {sold_out:,} sold out. Values cleared: {cleared or 'none'}."
    )


def _fields(changes: "Push") -> str:
    fields = ", ".join(f"{name} {rows.sum():,}" for name, rows in changes.named.items() if rows.any())
    return f"Fields set: {fields or 'none'}."


def _some(ids: list[str]) -> str:
    from espalier.catalog.schema import shown
    from espalier.files.sheet import listed

    return f"{len(ids):,} {'ID' if len(ids) == 1 else 'IDs'} ({listed(map(shown, ids[:6]), 5)})"
