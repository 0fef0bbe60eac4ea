"""The calls that start, stop and read experiments, and reports."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import duckdb
import msgspec

from espalier.catalog.values import now_micros
from espalier.engine.resolve import resolve
from espalier.errors import Damaged, InvalidInput, StoreUnavailable
from espalier.experiments import attribution, lifecycle, messages
from espalier.experiments.assignment import rules_of
from espalier.experiments.results import results_of, results_read_from
from espalier.serving.batcher import COSTLY
from espalier.serving.calls import Call
from espalier.serving.messages import Nothing
from espalier.serving.service import Service
from espalier.versions.messages import Experiment, NewExperiment

T = TypeVar("T")

FORMAT = 1


class _Final(msgspec.Struct):
    """A stopped experiment's results as they are stored, so that they outlast the log."""

    format: int
    results: messages.Results


async def start_experiment(service: Service, call: Call, new: NewExperiment) -> Experiment:
    call.caller.require_whole_catalog()
    inventory = service.inventory
    for number, arm in enumerate(new.arms):
        try:  # An arm that cannot be served would fail its users' requests, so each gets a trial.
            service.limits.check_request(rules := rules_of(arm))
            schema, limits = inventory.snapshot.catalog.schema, service.limits.filters
            request = await service.in_thread("parsing", resolve, rules, schema, None, limits)
            await service.batcher.submit(service.run_batch, request, COSTLY, Call(call.caller))
        except InvalidInput as error:
            raise error.at(f"arms[{number}]") from None
        if arm.model:
            await service.in_thread("browsing", inventory.folder.require_model, arm.model)
    start = partial(lifecycle.started, new)
    version = await service.in_thread("versions", inventory.switch, start, f"start {new.name}")
    return version.experiments[-1]


async def list_experiments(service: Service, call: Call, _: Nothing) -> messages.Experiments:
    call.caller.require_whole_catalog()
    async with service.deadline(call):
        return messages.Experiments(
            [*await service.in_thread("browsing", service.inventory.experiments)][::-1]
        )


async def get_experiment(service: Service, call: Call, asked: messages.ByName) -> messages.Results:
    call.caller.require_whole_catalog()
    experiments = await service.in_thread("browsing", service.inventory.experiments)
    return await _results(service, lifecycle.find(experiments, asked.name))


async def stop_experiment(service: Service, call: Call, asked: messages.Stop) -> Experiment:
    call.caller.require_whole_catalog()
    stop = partial(lifecycle.stopped, asked.name, asked.promote)
    version = await service.in_thread("versions", service.inventory.switch, stop, f"stop {asked.name}")
    experiment = lifecycle.find(version.experiments, asked.name)
    with suppress(StoreUnavailable, Damaged):  # It has stopped all the same, and a later look stores them.
        await _results(service, experiment)
    return experiment


async def get_report(service: Service, call: Call, asked: messages.ReportQuery) -> messages.Report:
    call.caller.require_whole_catalog()
    since = attribution.report_reads_from(asked.days, now := now_micros())
    return await _from_log(
        service, since, lambda db: attribution.report(db, asked.days, now, service.products)
    )


async def _results(service: Service, experiment: Experiment) -> messages.Results:
    folder, key = service.inventory.folder, f"experiments/{experiment.name}.json"
    read = partial(folder.read_json, key, _Final, FORMAT, "is counted again from the log if you remove it")
    if experiment.stopped and (final := await service.in_thread("browsing", read)):
        return final.results
    products, since = service.products, results_read_from(experiment)
    results = await _from_log(service, since, lambda db: results_of(db, experiment, now_micros(), products))
    with suppress(StoreUnavailable):  # On a full disk, a later look stores them.
        if experiment.stopped:
            await service.in_thread(
                "browsing", folder.write_file, key, msgspec.json.encode(_Final(FORMAT, results))
            )
    return results


async def _from_log(service: Service, since: int, query: Callable[[duckdb.DuckDBPyConnection], T]) -> T:
    """A query can take longer than the default deadline, which so does not apply."""

    def read() -> T:
        with service.histories.log.reading(max(since, 0)) as db:
            return query(db)

    with suppress(StoreUnavailable):  # On a full disk, what is in the log can still be read.
        await service.pages.write()
    return await service.in_thread("queries", read)
