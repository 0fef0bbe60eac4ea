"""A real `espalier serve` process, on ports that the system picks."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

from espalier.api.client import Client
from espalier.engine.recommend import RERUN
from tests.support.forked import Forked
from tests.support.shared import shared_folder


class Server:
    """`with Server(folder, "--model", model, "--items", items) as server:` waits until it is ready.

    The store is `folder/data` unless a flag names another, and the log is `folder/server.log`. After
    `stop` or `kill`, `start` runs it again on the same store, and on new ports.

    Under pytest it is forked. It is a new interpreter if `fresh` is set, as it is by any option for `Popen`.
    """

    def __init__(self, folder, *flags, **popen):
        self.folder = Path(folder)
        self.flags = ["--data-dir", self.folder / "data", "--http-port", 0, "--grpc-port", 0, *flags]
        self.log_path = self.folder / "server.log"
        self.fresh, self._popen = bool(popen) or shared_folder() is None, popen

    @classmethod
    def of(cls, shop, folder, *flags, **popen):
        return cls(folder, "--model", shop.model_path, "--items", shop.items_path, *flags, **popen)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self, until="ready"):
        """`until` is "ready", or "listening" to return while the service is still unready."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("w") as log:
            command, options = ["espalier", "serve", *map(str, self.flags)], {"stdout": log, "stderr": log}
            if self.fresh:
                self.process = subprocess.Popen([sys.executable, "-m", *command], **options, **self._popen)
            else:
                self.process = Forked(command, **options)
        try:
            line = self.wait_for(until)
        except BaseException:
            self.kill()
            raise
        self.url, self.grpc, self.metrics_port = line["http"], line["grpc"], line.get("metrics_port")
        return self

    def log(self):
        """The JSON lines so far."""
        lines = self.log_path.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def wait_for(self, event, timeout=300):
        """The first line of the log that has this event. A first start compiles, so it may be slow."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            ended = self.process.poll() is not None
            if found := [line for line in self.log() if line["event"] == event]:
                return found[0]
            if ended:
                break
            time.sleep(0.02)
        raise AssertionError(f"the server never logged {event!r}:\n{self.log_path.read_text()}")

    def pids(self, role="worker"):
        """Under --workers, the processes that have turned ready, also those that have since ended."""
        return [line["pid"] for line in self.log() if line["event"] == f"{role} ready"]

    def client(self, key=None):
        return Client(self.url, key)

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()
        assert RERUN not in self.log_path.read_text(), self.log_path.read_text()
