"""`espalier demo --shoppers`: simulated shoppers, then the trainer's first model, then an experiment."""

import threading
import time
from pathlib import Path

import typer

from espalier.api.client import Client
from espalier.cli.shoppers import PLACEMENT, PREFIX, Shoppers
from espalier.errors import Conflict
from espalier.serving.link import Link
from espalier.serving.signals import stop_signal
from espalier.trainer.records import Records
from espalier.versions.folder import VersionFolder
from espalier.versions.messages import Arm, NewExperiment

EXPERIMENT = f"{PREFIX}retraining"
SHOPPING_SECONDS = 600.0
_ROUND_SECONDS = 2.0  # Between two looks at what the trainer and the experiment have come to.
_RUSH_VISITS = 200  # In a round, until the trainer has enough events.
_USUAL_VISITS = 20  # This leaves the trainer a core, and lets the intervals be watched as they narrow.


def simulate(url: str, store: str, link: Link) -> None:
    """Run as a child of the demo, whose new `store` the service at `url` must have."""
    stop = stop_signal()
    link.ready()
    with Client(url) as client:
        if Path(client.versions().data_dir).resolve() != Path(store).resolve():
            raise Conflict(f"{url} is not the demo's own service, so no shoppers are sent there")
        try:
            _shop(client, VersionFolder(store), stop)
        except Exception:
            if not stop.is_set():  # The worker is told to stop at the same time.
                raise
    stop.wait()


def _shop(client: Client, folder: VersionFolder, stop: threading.Event) -> None:
    shoppers, old = Shoppers(client), client.versions().versions[-1].model
    started, winner = any(each.name == EXPERIMENT for each in client.experiments()), None
    typer.echo(
        "\nSimulated shoppers have come, who like other items than the model has learned. The trainer waits "
        "for their events. Nothing that they do is kept once the demo stops."
    )
    end = time.monotonic() + SHOPPING_SECONDS
    while (began := time.monotonic()) < end:
        for _ in range(_USUAL_VISITS if Records.read(folder).trainings else _RUSH_VISITS):
            shoppers.visit()
        if not started and (new := client.versions().versions[0].model) != old:
            arms = [Arm("old", model=old), Arm("new", model=new)]
            client.start_experiment(NewExperiment(EXPERIMENT, PLACEMENT, arms))
            started = True
            typer.echo(f"The trainer published model {new}. The experiment {EXPERIMENT} tests it.")
        elif started and not winner and (winner := (results := client.experiment(EXPERIMENT)).winner):
            typer.echo(f"{results.verdict} You can stop the experiment in the console.")
        if stop.wait(began + _ROUND_SECONDS - time.monotonic()):
            return
    typer.echo("The simulated shoppers have left. The service runs until Ctrl-C.")
