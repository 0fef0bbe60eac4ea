"""Starting and stopping an experiment, each as a change to what the next version serves."""

from datetime import UTC, datetime

from msgspec.structs import replace

from espalier.catalog.schema import shown
from espalier.errors import Conflict, InvalidInput, NotFound
from espalier.versions.build import Served
from espalier.versions.folder import Version, in_front
from espalier.versions.messages import Experiment, NewExperiment

CONSOLE_PLACEMENT = "console"  # An experiment there would count an operator's trials as shoppers' pages.


def find(experiments: tuple[Experiment, ...], name: str) -> Experiment:
    for experiment in experiments:
        if experiment.name == name:
            return experiment
    raise NotFound(f"there is no experiment named {shown(name)}")


def started(new: NewExperiment, active: Version) -> Served:
    if new.placement == CONSOLE_PLACEMENT:
        raise InvalidInput(f"{shown(new.placement)} is the console's own; choose another").at("placement")
    if new.placement != new.placement.strip():
        raise InvalidInput("it has a space at one end, so requests would not match it").at("placement")
    if len({arm.name for arm in new.arms}) < len(new.arms):
        raise InvalidInput("two arms have one name").at("arms")
    for other in active.experiments:
        # Logged pages name their experiment, so a name is never used twice. Some disks ignore its case.
        if other.name.lower() == new.name.lower():
            raise Conflict(f"there has been an experiment named {shown(other.name)}; choose another name")
        if other.placement == new.placement and not other.stopped:
            raise Conflict(
                f"{shown(other.name)} is running on the placement {shown(new.placement)}; stop it first"
            )
    arms = [replace(arm, model=arm.model or active.model) for arm in new.arms]
    experiment = Experiment(new.name, new.placement, arms, datetime.now(UTC))
    return Served(active.models, (*active.experiments, experiment))


def stopped(name: str, promote: str | None, active: Version) -> Served:
    experiment, models = find(active.experiments, name), active.models
    if experiment.stopped:
        raise Conflict(f"{shown(name)} has already been stopped")
    if promote is not None:
        if (model := next((arm.model for arm in experiment.arms if arm.name == promote), None)) is None:
            raise InvalidInput(f"{shown(name)} has no arm named {shown(promote)}").at("promote")
        models = in_front(model, active)
    ended = replace(experiment, stopped=datetime.now(UTC), promoted=promote)
    return Served(models, tuple(ended if each is experiment else each for each in active.experiments))
