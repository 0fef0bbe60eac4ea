"""For the serving benchmark: a worker that logs pages and runs an experiment, against a plain one."""

import contextlib
import statistics
from collections.abc import Callable
from pathlib import Path

import msgspec
import psutil

from benchmarks import harness, workloads
from benchmarks.load import OK, HttpDriver, http_request
from espalier import Arm, Event, NewExperiment
from espalier.versions.folder import VersionFolder
from tests.support.server import Server

USERS, CALLERS, K = 2000, 128, 10


def measure(
    start: Callable[..., Server],
    folder: Path,
    shop: workloads.Workload,
    filter: str,
    rounds: int,
    seconds: float,
) -> dict[str, float]:
    """`start` takes a folder and flags. A worker is suspended out of turn, so it archives in its own."""
    harness.progress("with and without the log and an experiment")
    users = {f"user-{number}": history for number, history in enumerate(shop.histories[:USERS])}
    bodies = [{"user_id": user, "placement": "home", "k": K, "filter": filter} for user in users]
    sent = [http_request("/v1/recommend", msgspec.json.encode(body)) for body in bodies]
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(start(folder / name, *flags))
            for name, flags in {"plain": ["--no-page-log"], "logged": []}.items()
        }
        events = [Event(user, item) for user, history in users.items() for item in history]
        for server in servers.values():
            client = stack.enter_context(server.client())
            for first in range(0, len(events), 5000):
                client.add_events(events[first : first + 5000])
        # The same weights under another name, so that both arms cost what the plain worker's model does.
        shop.model.changed(record={"copy": True}).save(folder / "copy")
        copy = VersionFolder(str(folder / "logged/data")).add_model(folder / "copy")
        client.start_experiment(NewExperiment("benchmark", "home", [Arm("control"), Arm("copy", model=copy)]))

        rates, answered = {name: [] for name in servers}, 0
        for _ in range(rounds):
            for name, server in servers.items():
                (other,) = [
                    psutil.Process(each.process.pid) for each in servers.values() if each is not server
                ]
                port = int(server.url.rpartition(":")[2])
                driver = HttpDriver(port, sent, lambda body: body.count(b'"score"') == K, CALLERS)
                other.suspend()
                run = driver.closed_loop(CALLERS, seconds)
                other.resume()
                driver.close()
                rates[name].append(run.per_second)
                answered += run.statuses[OK] * (name == "logged")
        if (logged := sum(arm.pages for arm in client.experiment("benchmark").arms)) != answered:
            raise AssertionError(f"{answered:,} pages were answered, and {logged:,} logged")
    # The mean, since the log is archived in only some of the turns.
    return {f"{name}_per_second": statistics.mean(each) for name, each in rates.items()}
