"""`espalier eval`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from espalier.cli.file_options import EVENT_FLAGS, ITEM_FLAGS, file_flags
from espalier.cli.interrupts import Interrupts
from espalier.cli.train import DeviceFlag, EventsFile, ItemsFile, check_known, progress_bars, read_log
from espalier.errors import InvalidInput

if TYPE_CHECKING:
    from espalier.files import FileOptions


@file_flags(ITEM_FLAGS, EVENT_FLAGS)
def command(
    *,
    folder: Annotated[Path, typer.Option("--model", help="The model folder.")],
    events: EventsFile,
    items: ItemsFile = None,
    split: Annotated[
        Literal["last", "time", "basket"] | None,
        typer.Option(
            help="Test each user's last event or last order, or the newest events of all. "
            "By default, as it was trained."
        ),
    ] = None,
    goal: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Test only events of this type, such as purchase.")
    ] = None,
    cold: Annotated[
        float, typer.Option(help="Rank only this share of items, the newest by `added`, untrained on them.")
    ] = 0.0,
    unseen: Annotated[
        bool, typer.Option("--unseen", help="Vouch that an imported model never trained on the test events.")
    ] = False,
    sample: Annotated[int, typer.Option(min=1, help="The most events, or orders, to test.")] = 100_000,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML page, with charts.")] = None,
    half: Annotated[
        bool, typer.Option("--half", help="Use half precision, and compare its rankings with full precision.")
    ] = False,
    device: DeviceFlag = "auto",
    files: "FileOptions",
) -> None:
    """Rank held-out events beside simple baselines. A model that may know them is trained anew first."""
    import numpy as np

    from espalier.models.builtin.model import BuiltinModel
    from espalier.models.folder import load_model
    from espalier.serving.devices import choose_device
    from espalier.training.evaluation import Trial, compare_rankings, evaluate, sweep_beams
    from espalier.training.events import EventLog, Split
    from espalier.training.fit import train
    from espalier.training.ranking import Ranker
    from espalier.training.report import TESTED, page
    from espalier.training.settings import Settings

    if report and (report.suffix.lower() not in (".html", ".htm") or not report.parent.is_dir()):
        raise InvalidInput(f"--report takes an .html file in a folder that exists, not {report}")
    device = choose_device(device)
    model = given = load_model(folder, device)
    trained = Settings.of(model.record) if isinstance(model, BuiltinModel) else Settings()
    tested = Split(split or trained.split or "last")
    if isinstance(model, BuiltinModel) and unseen:
        raise InvalidInput(f"--unseen is for imported models, and {folder} has a record of its training")
    if not isinstance(model, BuiltinModel) and not unseen:
        raise InvalidInput(
            f"{folder} is an imported model, with no record of what it was trained on; pass --unseen if that "
            f"left out {TESTED[tested]}"
        )
    log, catalog = read_log(events, items, files, model.ids)
    check_known(log, model.ids, folder)
    trial = Trial.of(EventLog.of(log, catalog), tested, cold, sample, goal)

    with Interrupts(), progress_bars() as progress:
        if isinstance(model, BuiltinModel) and not trial.is_new_to(model):
            progress.console.print(
                f"{folder} may know the events to be tested: training a copy without them."
            )
            wanted = replace(trained, split=tested, cold=cold)
            # Only content is lent, since SIDs are made from events. Its terms may be those of cold items.
            lender = None if cold else model
            log = log.take(np.sort(trial.events.rows))  # Without what follows a user's last goal.
            model = train(
                log, trial.events.catalog, wanted, device=device, progress=progress, content_of=lender
            )
            model = model.on(device, half=False)
        progress.add_task("Ranking", total=None)
        ranker = exact = Ranker.of(model, trial.events, trial.eligible, device)
        if half:
            halved = (
                model.on(device, half=True)
                if isinstance(model, BuiltinModel)
                else load_model(folder, device, half=True)
            )
            ranker = exact.with_model(halved)
        result = evaluate(ranker, trial) | {"copy": model is not given}
        if half:
            result["half"] = compare_rankings(ranker, exact, trial)
        if report:
            result["beams"] = sweep_beams(ranker, trial)
    _show(result, as_json)
    if report:
        title, placement = f"Evaluation of {folder.resolve().name}", ranker.index.placement
        curve = model.record.get("curve", []) if isinstance(model, BuiltinModel) else []
        report.write_text(page(title, result, curve, placement.sids[placement.placed]), "utf-8")


def _show(result: dict[str, Any], as_json: bool) -> None:
    from espalier.training.report import summary, tables

    if as_json:
        typer.echo(json.dumps(result, indent=1))
    else:
        typer.echo("\n".join(summary(result)))
        for table in tables(result):
            lines = (f"{name:<24}" + "".join(f"{cell:>16}" for cell in cells) for name, *cells in table)
            typer.echo("\n" + "\n".join(lines))
    for warning in result["warnings"]:
        typer.echo(f"warning: {warning}", err=True)
