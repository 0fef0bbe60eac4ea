"""A whole worker on the GPU's code path: the feed, swaps, and a version that is refused."""

import os

import httpx

from espalier.models import folder
from espalier.search.gpu import graphs, loading
from espalier.search.gpu.device import device_named
from espalier.versions.builder import Builder
from tests.gpu.shops import DEVICE
from tests.inventory.workers import ALL, EAGER, Site, eventually, hide, new_item
from tests.support.server import Server

# For the server's process: once a file exists, every call fails, as after an illegal access.
STICKY_ERROR = """
import os, torch
from espalier.search.gpu import device, loading

def call(self):
    if os.path.exists(os.environ["POISON"]):
        raise torch.AcceleratorError("CUDA error: an illegal memory access\\nSome advice")
    return self.turn

device.Device.wait = device.Device.current = call
loading.check_step = loading.check_model = lambda *_: None
"""


def test_it_follows_stock_and_versions_and_keeps_serving_past_one_that_does_not_fit(tmp_path, monkeypatch):
    with Site(tmp_path) as site:
        for check in ("check_step", "check_model"):  # Seconds, in the interpreter.
            monkeypatch.setattr(loading, check, lambda *_: None)
        runners, runner_for = [], graphs.runner_for
        monkeypatch.setattr(graphs, "runner_for", lambda *given: runners.append(1) or runner_for(*given))
        worker = site.worker(device=DEVICE)
        assert len(runners) == 1  # The build of the first version asked for none.
        runner = worker.snapshot.default.kernel.graphs
        worker.change(hide("A"))
        assert worker.served() == ALL - {"A"}

        worker.change(new_item("G"))
        worker.reach_version(2)
        assert worker.served() == ALL - {"A"} | {"G"}
        assert worker.snapshot.default.kernel.graphs is runner

        monkeypatch.setattr(device_named(DEVICE), "free_bytes", lambda _: 0)
        worker.change(new_item("H"), hide("B"))
        eventually(lambda: ("swap", "refused") in worker.events)
        assert worker.snapshot.version == 2
        assert worker.served() == ALL - {"A", "B"} | {"G", "H"}  # The last is a newcomer.


def test_a_builder_of_its_own_loads_no_model_on_the_workers_device(tmp_path, monkeypatch):
    with Site(tmp_path) as site:
        worker, places, load = site.worker(embeds_builder=False), [], folder.load_model
        worker.change(new_item("G"))
        monkeypatch.setattr(
            folder,
            "load_model",
            lambda path, device, half: places.append((device, half)) or load(path, device),
        )
        store = site.store(device="cuda", half=True, build=EAGER)
        Builder(store, lambda *_: None).step()
        assert (places, len(store.folder.published())) == ([("cpu", False)], 2)


def test_after_a_sticky_error_it_turns_unready_and_exits(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STICKY_ERROR)
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])),
        "POISON": str(tmp_path / "poison"),
        "TRITON_INTERPRET": "1",
    }
    settings = Site(tmp_path).settings
    flags = "--model", settings.model, "--items", settings.items, "--device", "cpu:0", "--linger", 3
    with Server(tmp_path, *flags, env=variables) as server, httpx.Client(base_url=server.url) as client:
        assert client.get("/readyz").status_code == 200
        (tmp_path / "poison").touch()
        assert client.post("/v1/recommend", json={"timeout_ms": 60_000}).status_code == 503
        assert client.get("/readyz").status_code == 503
        assert server.process.wait(60) == 1
        assert server.log_path.read_text().endswith("new process: CUDA error: an illegal memory access\n")
