"""A load test that is cut short leaves the catalog as it found it."""

import signal
import subprocess
from functools import partial

import pytest

from loadtest.stack import ROOT, program, wait_until
from tests.support.server import Server
from tests.support.shop import trained_shop

# At this pace the churn never rests, so it would write again while the undo is on its way.
FLAGS = "--users=2", "--pace=1000", "--run-time=5m", "--p99-ms=inf", "RestUser", "ChurnUser"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server.of(trained_shop(), tmp_path_factory.mktemp("load")) as server:
        yield server


@pytest.mark.parametrize("interrupt", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_an_interrupted_load_test_puts_the_catalog_back(server, interrupt):
    def catalog():
        with server.client() as client:
            return {item.id: (item.available, item.fields) for item in client.items(limit=1000).items}

    before = catalog()
    command = [program("locust"), "--locustfile=loadtest/locustfile.py", f"--targets={server.url}", *FLAGS]
    heed = partial(signal.signal, interrupt, signal.SIG_DFL)  # A shell's background job ignores SIGINT.
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, preexec_fn=heed) as locust:
        try:
            wait_until(lambda: sum(before.get(id) != now for id, now in catalog().items()) >= 20, "churn")
            locust.send_signal(interrupt)
            assert locust.wait(120) == 0
        finally:
            locust.kill()
    assert catalog() == before
