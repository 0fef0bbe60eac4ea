"""A whole worker on the GPU's code path: the feed, swaps, and a version that is refused."""

from espalier.search.gpu import loading
from espalier.search.gpu.device import device_named
from tests.gpu.shops import DEVICE
from tests.inventory.workers import ALL, Site, eventually, hide, new_item


def test_it_follows_stock_and_versions_and_keeps_serving_past_one_that_does_not_fit(tmp_path, monkeypatch):
    with Site(tmp_path) as site:
        worker = site.worker(device=DEVICE)
        graphs = worker.snapshot.default.kernel.graphs
        monkeypatch.setattr(loading, "check_step", lambda *_: None)  # Seconds, in the interpreter.
        worker.change(hide("A"))
        assert worker.served() == ALL - {"A"}

        worker.change(new_item("G"))
        worker.reach_version(2)
        assert worker.served() == ALL - {"A"} | {"G"}
        assert worker.snapshot.default.kernel.graphs is graphs

        monkeypatch.setattr(device_named(DEVICE), "free_bytes", lambda _: 0)
        worker.change(new_item("H"), hide("B"))
        eventually(lambda: ("swap", "refused") in worker.events)
        assert worker.snapshot.version == 2
        assert worker.served() == ALL - {"A", "B"} | {"G"}
