"""`espalier train`."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from espalier.cli.file_options import EVENT_FLAGS, ITEM_FLAGS, file_flags
from espalier.cli.interrupts import Interrupts
from espalier.errors import InvalidInput

if TYPE_CHECKING:
    import pyarrow as pa
    from rich.progress import Progress

    from espalier.files import FileOptions, SidMap
    from espalier.models.builtin.model import BuiltinModel

EventsFile = Annotated[Path, typer.Option(help="Who took which item, and when.")]
ItemsFile = Annotated[Path | None, typer.Option(help="The catalog. Its text is what places new items.")]
DeviceFlag = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]


@file_flags(ITEM_FLAGS, EVENT_FLAGS)
def command(
    *,
    events: Annotated[
        Path | None,
        typer.Option(help="Who took which item, and when. Without it, the model goes by content."),
    ] = None,
    items: ItemsFile = None,
    out: Annotated[Path, typer.Option(help="The model folder to write.")],
    save_items: Annotated[
        Path | None,
        typer.Option(help="With no --items, write the log's items, titles and prices here, to serve."),
    ] = None,
    sids: Annotated[Path | None, typer.Option(help="Your own SIDs, in place of learned ones.")] = None,
    previous: Annotated[
        Path | None, typer.Option("--from", help="A model to refresh. Its items keep their SIDs.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="By default, chosen from the data.")] = None,
    holdout: Annotated[
        bool, typer.Option("--holdout", help="Keep each user's last two events for validation and test.")
    ] = False,
    split: Annotated[
        Literal["last", "time", "basket"] | None,
        typer.Option(
            help="What to hold out: each user's last events or last orders, or the newest events of all. "
            "Implies --holdout."
        ),
    ] = None,
    cold: Annotated[
        float, typer.Option(help="Also hold out this share of items, the newest by `added`, for eval --cold.")
    ] = 0.0,
    text_columns: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="What describes an item. By default, all text and lists."),
    ] = None,
    embedding_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="A column of your own vectors, such as [0.1, 0.2].")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
    device: DeviceFlag = "auto",
    files: "FileOptions",
) -> None:
    """Train on an event log, or on a catalog alone. A model in --out stays until the run has finished."""
    import pyarrow as pa

    from espalier.files import write_items
    from espalier.files.items import read_item_file
    from espalier.files.sheet import snake_case
    from espalier.files.variants import products_alone
    from espalier.folders import MANIFEST, check_replaceable
    from espalier.models.folder import KIND
    from espalier.serving.devices import choose_device
    from espalier.training.events import Split
    from espalier.training.fit import train
    from espalier.training.settings import Settings

    unfinished = Path(f"{out.resolve()}.unfinished")
    check_replaceable(out, KIND)
    check_replaceable(unfinished, KIND)
    so_far = unfinished if (out / MANIFEST).exists() else out
    device, origin = choose_device(device), _origin(sids, previous, files)
    settings = Settings(
        split=Split(split or "last") if holdout or split or cold else None,
        cold=cold,
        epochs=epochs,
        seed=seed,
        text_columns=None
        if text_columns is None
        else tuple(filter(None, map(snake_case, text_columns.split(",")))),
        embedding_column=embedding_column and snake_case(embedding_column),
    )
    if save_items and (items or previous):
        raise InvalidInput(
            "--save-items writes the items of the event log, so it cannot go with --items or --from"
        )
    known = origin.ids if origin is not None and previous else None
    if events is None:
        log, catalog = None, items and products_alone(read_item_file(items, files).table)
    else:
        log, catalog = read_log(events, items, files, known, partial=previous is not None)
        if save_items:
            write_items(pa.table({"id": log["item"].unique()}) if catalog is None else catalog, save_items)
        if origin is not None and (source := sids or previous):
            check_known(log, origin.ids, source)

    def keep(model: "BuiltinModel") -> None:
        with interrupts.held():
            model.save(so_far)
            epoch = model.record["epoch"]
            interrupts.farewell = f"Interrupted: {so_far} holds the best model so far, from epoch {epoch}."

    with (
        Interrupts("Interrupted: there was no model to keep yet.") as interrupts,
        progress_bars() as progress,
    ):
        model = train(log, catalog, settings, origin=origin, device=device, progress=progress, on_best=keep)
        with interrupts.held():
            model.save(out)
            shutil.rmtree(unfinished, ignore_errors=True)
            interrupts.farewell = f"Interrupted: {out} holds the finished model."
    if model.record["epoch"] == 0:
        typer.echo(f"Training did not better {previous} on validation, so its weights are kept.", err=True)
    typer.echo(f"Wrote {out}: {_summary(model)}")


def _summary(model: "BuiltinModel") -> str:
    record, shape = model.record, model.network.shape
    if not record["events"]:
        return f"{len(model.ids):,} items and no events, so it goes by content."
    validation = record.get("validation", {})
    figures = "".join(
        f", validation {name} {validation[name]:.4f}" for name in ("recall@10", "ndcg@10") if validation
    )
    parts = {"types": shape.typed, "times": shape.timed, "repeat buying": shape.repeats}
    read = [f"a window of {shape.window} events", *(name for name, has in parts.items() if has)]
    sizes = f"{len(model.ids):,} items, {record['events']:,} events"
    goals = f" Its goals: {', '.join(shape.types)}." if len(shape.types) > 1 else ""
    return f"{sizes}, epoch {record['epoch']}{figures}.\nIt uses {', '.join(read)}.{goals}"


def read_log(
    events: Path,
    items: Path | None,
    files: "FileOptions",
    known: "pa.Array | Sequence[str] | None" = None,
    *,
    partial: bool = False,
) -> "tuple[pa.Table, pa.Table | None]":
    """The events, each of a product, and the table of products. A `partial` one may list new items alone.

    With no item file, the log describes the items, but for those that a model has `known` by other content.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    from espalier.files import logged_items
    from espalier.files.events import read_event_file
    from espalier.files.items import read_item_file
    from espalier.files.matching import check_items_match, with_products
    from espalier.files.variants import products_alone

    file = read_event_file(events, files, logged_items.COLUMNS if items is None else ())
    log = file.positive()  # Training would drop the others silently, and they must not count as matches.
    if items is None:
        drawn = logged_items.logged_items(file)
        if known is not None:
            drawn = drawn.filter(pc.invert(pc.is_in(drawn["id"], pa.array(known).cast(pa.string()))))
        return log, drawn if len(drawn) and drawn.num_columns > 1 else None
    catalog = read_item_file(items, files)
    log = with_products(file, log, catalog)
    check_items_match(catalog, log["item"], partial=partial)
    return log, products_alone(catalog.table)


def check_known(log: "pa.Table", ids: "pa.Array | Sequence[str]", source: Path) -> None:
    """Refuse events that name their items otherwise than a model or a SID file does."""
    import pyarrow as pa

    from espalier.catalog.schema import shown
    from espalier.files.matching import HARDLY_ANY, share_listed

    known = pa.array(ids)
    if (share := share_listed(log["item"], known)) < HARDLY_ANY:
        raise InvalidInput(
            f"{source} knows the item of {share:.0%} of the events: its IDs are like "
            f"{shown(known[0].as_py())}, and theirs like {shown(log['item'][0].as_py())}; "
            "is --item-column right? For a shop's orders, give its product export as --items"
        )


def progress_bars() -> "Progress":
    """On stderr, so that stdout holds the result alone."""
    from rich.console import Console
    from rich.progress import Progress

    return Progress(console=Console(stderr=True, highlight=False, markup=False), transient=True)


def _origin(sids: Path | None, previous: Path | None, files: "FileOptions") -> "SidMap | BuiltinModel | None":
    from espalier.files import read_sids
    from espalier.folders import read_manifest
    from espalier.models.builtin.model import load
    from espalier.models.folder import FORMAT, KIND

    if previous is None:
        return read_sids(sids, files) if sids else None
    if sids:
        raise InvalidInput("--from keeps the model's own SIDs, so it cannot go with --sids")
    manifest = read_manifest(previous, KIND, FORMAT)
    if manifest.get("family") != "builtin":
        raise InvalidInput(
            f"--from needs a model that espalier train made, and {previous} is an imported one"
        )
    return load(previous, manifest, "cpu", False)
