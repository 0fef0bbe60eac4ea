"""`espalier events`."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from espalier.cli.file_options import EVENT_FLAGS, file_flags
from espalier.cli.service_options import DEFAULT_URL, KeyFlag, UrlFlag
from espalier.errors import EspalierError, InvalidInput

if TYPE_CHECKING:
    import pyarrow as pa

    from espalier.api.client import Client
    from espalier.events.messages import Event
    from espalier.files import FileOptions
    from espalier.files.events import EventFile

app = typer.Typer(help="Load, export and erase users' events.", no_args_is_help=True)

_LONGEST_ID = 1024
_SAMPLE = 1000  # Events.


@app.command()
@file_flags(EVENT_FLAGS)
def push(
    file: Annotated[Path, typer.Argument(help="An event file, as `espalier train` takes.")],
    *,
    url: UrlFlag = DEFAULT_URL,
    key: KeyFlag = None,
    batch_size: Annotated[int, typer.Option(help="Events in one call.", min=1)] = 2000,
    allow_unknown_items: Annotated[
        bool, typer.Option("--allow-unknown-items", help="Push even if the catalog lacks most of the items.")
    ] = False,
    files: "FileOptions",
) -> None:
    """Add a file's events to stored histories and the event log. Pushing it again adds nothing."""
    import pyarrow.compute as pc

    from espalier.api.client import Client
    from espalier.files.events import read_event_file

    with Client(url, key) as client:
        client.add_events([])  # A wrong address or key shows before a long file is read.
        log = read_event_file(file, files, guests=False)
        table = _with_catalog_ids(client, log)
        _check(table, file)
        if not allow_unknown_items:
            _check_items(client, table, file)
        sent = 0
        for batch in _batches(_events(table), batch_size):
            try:
                client.add_events(batch)
            except EspalierError as error:
                error.args = (
                    f"{error} ({sent:,} of {len(table):,} events are in; it is safe to push again)",
                )
                raise
            sent += len(batch)
    typer.echo(f"Pushed {sent:,} events for {pc.count_distinct(table['user']).as_py():,} users.")


@app.command()
def erase(
    user: Annotated[str, typer.Argument(help="A user ID.")], url: UrlFlag = DEFAULT_URL, key: KeyFlag = None
) -> None:
    """Erase a user's history and logged events. Their earlier events are dropped if they are sent again."""
    from espalier.api.client import Client

    if not user:
        raise InvalidInput("the user ID is empty")
    with Client(url, key) as client:
        client.erase_user(user)
    typer.echo("Erased.")


@app.command()
def export(
    out: Annotated[Path, typer.Option(help="A .parquet file.")],
    since: Annotated[
        str | None, typer.Option(help="Only events from this date, RFC 3339 time or Unix time on.")
    ] = None,
    user: Annotated[str | None, typer.Option(help="Only this user's events.")] = None,
    url: UrlFlag = DEFAULT_URL,
    key: KeyFlag = None,
) -> None:
    """Write the event log to a file that `espalier train` reads."""
    import pyarrow.parquet as pq

    from espalier.api.client import Client
    from espalier.events.scratch import private_file

    if out.suffix.lower() != ".parquet":
        raise InvalidInput(f"--out must name a .parquet file, not {out}")
    if user == "":
        raise InvalidInput("the user ID is empty")
    start = None if since is None else _time_of(since)
    with private_file(out) as draft, Client(url, key) as client:
        draft.write_bytes(client.export_events(start, user))
    typer.echo(f"Wrote {pq.read_metadata(out).num_rows:,} events to {out}.")


def _time_of(text: str) -> datetime | float:
    """Eight digits are a date, as in 20260301."""
    with suppress(ValueError):
        if len(text) == 8 or not text.replace(".", "", 1).isdigit():
            return datetime.fromisoformat(text)
        return float(text)
    raise InvalidInput(f"--since takes a time such as 2026-03-01 or 2026-03-01T12:00:00Z, not {text!r}")


def _with_catalog_ids(client: "Client", log: "EventFile") -> "pa.Table":
    """The service takes a variant for its product, but knows no item by its SKU or its title."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from espalier.files.matching import SKU_NAMES, catalog_ids

    table = log.events
    try:
        if log.layout != "shopify" and client.schema().keys().isdisjoint(SKU_NAMES):
            return table
        catalog = pq.read_table(pa.BufferReader(client.export()))
    except EspalierError as error:  # Pushing needs no right to read the catalog.
        typer.echo(f"The file's items were not looked up by SKU: {error}", err=True)
        return table
    return table.set_column(1, "item", catalog_ids(log, table["item"], catalog))


def _check(table: "pa.Table", file: Path) -> None:
    """Refuse now what the service would refuse halfway through."""
    import pyarrow.compute as pc

    from espalier.catalog.event_types import LONGEST_TYPE
    from espalier.catalog.schema import shown
    from espalier.catalog.values import now_micros
    from espalier.events.incoming import check_time

    for name, most in {"user": _LONGEST_ID, "item": _LONGEST_ID, "type": LONGEST_TYPE}.items():
        if name not in table.column_names:
            continue
        if len(long := table[name].filter(pc.greater(pc.utf8_length(table[name]), most))):
            raise InvalidInput(f"{file}: the {name} {shown(long[0].as_py())} is over {most:,} characters")
    if "time" in table.column_names:
        try:
            check_time(pc.max(table["time"]).value, now_micros())
        except InvalidInput as error:
            raise error.at(str(file)) from None


def _check_items(client: "Client", table: "pa.Table", file: Path) -> None:
    """The service stores any item ID, so a wrong column would push real events out of every history."""
    import pyarrow.compute as pc

    from espalier.catalog.schema import shown
    from espalier.engine.messages import RecommendRequest

    newest = table[-_SAMPLE:]
    if "time" in table.column_names:
        newest = table.take(pc.top_k_unstable(table["time"], _SAMPLE))
    sample = newest["item"].unique().to_pylist()
    try:
        unknown = client.recommend(RecommendRequest(k=1, candidates=sample)).unknown_ids
    except EspalierError as error:  # Pushing needs neither the scope `query` nor a catalog.
        typer.echo(f"The file's items were not checked against the catalog: {error}", err=True)
        return
    if 2 * len(unknown) > len(sample):
        raise InvalidInput(
            f"{file}: the catalog lacks {len(unknown):,} of the newest {len(sample):,} items, such as "
            f"{shown(unknown[0])}; name the right --item-column, or pass --allow-unknown-items"
        )


def _events(table: "pa.Table") -> Iterator["Event"]:
    """By user, so that each history is written once, and with IDs by which a second push is recognised.

    An event is known by its item, its time, its type and how many such the user had before, so exports may
    overlap. A row with no time cannot be shown to be newer than an erasure or another event, so it counts as
    older. The file's own time says nothing of a row, since a copy or one more row renews it.
    """
    from espalier.events.incoming import UNDATED
    from espalier.events.messages import Event

    user, seen, long_ago = None, Counter[str](), datetime.fromtimestamp(UNDATED, UTC)
    for batch in table.sort_by("user").to_batches(10_000):  # The sort is stable.
        for row in batch.to_pylist():
            if row["user"] != user:
                user, seen = row["user"], Counter()
            time, type = row.get("time", long_ago), row.get("type")
            name = f"{time.isoformat()} {row['item']}"
            if type is not None:
                name = f"{type!r} {name}"
            seen[name] += 1
            id = hashlib.blake2s(f"{seen[name]} {name}".encode(), digest_size=12).hexdigest()
            yield Event(row["user"], row["item"], time, id, type, row.get("value"), row.get("quantity"))


def _batches(events: Iterable["Event"], size: int) -> Iterator[list["Event"]]:
    """A user's events share a call if they fit, since only there does a replay keep undated rows in turn."""
    batch: list[Event] = []
    for _, group in groupby(events, attrgetter("user_id")):
        own = list(group)
        if batch and len(batch) + len(own) > size:
            yield batch
            batch = []
        batch += own
        while len(batch) > size:
            yield batch[:size]
            del batch[:size]
    if batch:
        yield batch
