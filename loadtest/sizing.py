"""What one worker needs for a catalog of a given size: memory, storage, and CPU time at the socket.

The catalog has the demo shop's eight attributes. The model is untrained, but as large as a trained one.
"""

import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import httpx
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import typer
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import workloads
from benchmarks.load import HttpDriver, http_request
from benchmarks.serving import CALLERS, FILTER, K
from espalier.models.builtin.companions import Companions
from espalier.models.builtin.inputs import HABITS
from espalier.models.builtin.model import BuiltinModel
from espalier.training.inheritance import rows_in
from espalier.training.settings import Settings
from espalier.training.start import content_of_catalog
from tests.support.server import Server

SECONDS = 10
MIB = 2**20
COMPANIONS = 24  # For each item. Training keeps as many for all but the commonest few thousand.


def with_learned_parts(model: BuiltinModel, items: pa.Table) -> BuiltinModel:
    """Training also stores each item's content, habits and companions. Only the first is real here."""
    size, rng = len(items), np.random.default_rng(0)
    companions = Companions(
        starts=np.arange(size + 1) * COMPANIONS,
        items=rng.integers(size, size=size * COMPANIONS, dtype=np.int32),
        weights=rng.random(size * COMPANIONS, np.float32),
        baskets=np.ones(size, np.int32),
        bases=np.zeros(size, np.float32),
    )
    known = replace(model.known, habits=np.zeros((size, HABITS), np.float32), companions=companions)
    rows = rows_in(known.ids, items["id"].cast(pa.large_string()))
    content = content_of_catalog(items, Settings(), None).take(rows)
    return BuiltinModel(model.network, known, content, model.sid_map, model.record)


def write_shop(size: int, folder: Path) -> list[list[str]]:
    shop = workloads.made_up(size)
    with_learned_parts(shop.model, shop.items).save(folder / "model")
    pq.write_table(shop.items, folder / "items.parquet")
    return shop.histories


def answers_per_cpu_second(server: Server, histories: list[list[str]]) -> float:
    """Counting the worker's CPU time, not the clock's, keeps the figure fair on a busy machine."""
    bodies = ({"history": history, "k": K, "filter": FILTER} for history in histories)
    requests = [http_request("/v1/recommend", json.dumps(body).encode()) for body in bodies]
    port, worker = int(server.url.rpartition(":")[2]), psutil.Process(server.process.pid)
    with closing(HttpDriver(port, requests, lambda body: body.count(b'"score"') == K, CALLERS)) as driver:
        driver.closed_loop(CALLERS, 1)
        before = sum(worker.cpu_times()[:2])
        answers = len(driver.closed_loop(CALLERS, SECONDS).latencies)
        return answers / (sum(worker.cpu_times()[:2]) - before)


def mib_in(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / MIB


def measure(size: int, folder: Path) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # Its memory goes with it.
        histories = apart.submit(write_shop, size, folder).result()
    with Server(folder, "--model", folder / "model", "--items", folder / "items.parquet"):
        pass  # Seeding takes memory that other workers never need.
    with Server(folder) as server:
        rate = answers_per_cpu_second(server, histories)
        families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
        gauges = {family.name: family.samples[0].value for family in families if family.type == "gauge"}
    return {
        "items": size,
        "resident_mib": gauges["process_resident_memory_bytes"] / MIB,
        "index_mib": gauges["espalier_index_bytes"] / MIB,
        "stored_version_mib": mib_in(folder / "data/versions"),
        "stored_model_mib": mib_in(folder / "data/models"),
        "answers_per_cpu_second": rate,
    }


def main(sizes: Annotated[list[int], typer.Argument(min=1000, help="Numbers of items.")]) -> None:
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({name: round(value) for name, value in measure(size, Path(folder)).items()}))


if __name__ == "__main__":
    typer.run(main)
