"""`espalier check`."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from espalier.cli.file_options import EVENT_FLAGS, ITEM_FLAGS, file_flags
from espalier.errors import InvalidInput

if TYPE_CHECKING:
    from espalier.files import FileOptions
    from espalier.files.events import EventFile
    from espalier.files.items import ItemFile
    from espalier.files.summary import EventSummary, ItemSummary

_MOST_NAMES = 12  # In one line of the table. --json has them all.


@file_flags(ITEM_FLAGS, EVENT_FLAGS)
def command(
    *,
    items: Annotated[Path | None, typer.Option(help="The catalog.")] = None,
    events: Annotated[Path | None, typer.Option(help="Who took which item, and when.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    files: "FileOptions",
) -> None:
    """Read files as the other commands do, and say what was understood. Nothing is written."""
    from espalier.files.events import read_event_file
    from espalier.files.items import read_item_file
    from espalier.files.matching import check_items_match, share_listed, with_products
    from espalier.files.summary import EventSummary, ItemSummary

    if items is None and events is None:
        raise InvalidInput("name a file with --items, --events or both")
    report: dict[str, object] = {"items": None, "events": None}
    lines, catalog = [], None
    if items is not None:
        catalog = read_item_file(items, files)
        report["items"] = asdict(listed := ItemSummary.of(catalog))
        lines += _table(items, _item_rows(catalog, listed))
    if events is not None:
        log = read_event_file(events, files)
        named, matched = log.events, None
        if catalog is not None:
            named = with_products(log, named, catalog)
            matched = share_listed(named["item"], catalog.table["id"])
            try:
                check_items_match(catalog, named["item"])
            except InvalidInput as error:
                typer.echo(f"warning: train would stop here: {error}", err=True)
        report["events"] = asdict(logged := EventSummary.of(log, named, matched))
        lines += _table(events, _event_rows(log, logged))
    typer.echo(json.dumps(report, indent=1) if as_json else "\n".join(lines))


def _item_rows(file: "ItemFile", summary: "ItemSummary") -> dict[str, str]:
    from espalier.catalog.schema import Schema
    from espalier.files.summary import why_unavailable

    stock = Schema.of(file.table).stock
    return {
        "Layout": summary.layout,
        "Columns": _pairs(file.chosen),
        "Products": f"{summary.products:,}",
        "Variants": f"{summary.variants:,}",
        "Available": f"{summary.available:,}",
        "Unavailable": _pairs(why_unavailable(file)),
        "Stock changes": f"set {stock} or available" if stock else "set available",
        "Attributes": _pairs(summary.attributes),
        "Rows skipped": _pairs(file.sheet.skipped),
    }


def _event_rows(file: "EventFile", summary: "EventSummary") -> dict[str, str]:
    matched = summary.matched
    return {
        "Layout": summary.layout,
        "Columns": _pairs(file.chosen),
        "Events": f"{summary.rows:,}",
        "Users": f"{summary.users:,}",
        "Guests": _guests(file),
        "Items": f"{summary.items:,}",
        "Types": _pairs(summary.types),
        "Rows skipped": _pairs(summary.skipped),
        "In the catalog": "" if matched is None else f"{round(matched * summary.rows):,} ({matched:.1%})",
    }


def _guests(file: "EventFile") -> str:
    if not file.events["user"].null_count:
        return ""
    orders = file.events["order"].filter(file.events["user"].is_null())
    return _pairs({"orders": len(orders.unique()), "events": len(orders)}) + " (for training alone)"


def _table(path: Path, rows: Mapping[str, str]) -> list[str]:
    return [str(path), *(f"  {name:<16}{value}" for name, value in rows.items() if value)]


def _pairs(values: Mapping[str, str | int | None]) -> str:
    given = {
        name: f"{value:,}" if isinstance(value, int) else value for name, value in values.items() if value
    }
    more = [f"and {len(given) - _MOST_NAMES:,} more"] * (len(given) > _MOST_NAMES)
    return "; ".join([*(f"{name}: {value}" for name, value in islice(given.items(), _MOST_NAMES)), *more])
