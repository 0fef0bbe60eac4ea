"""A real redis-server of a test's own, on a loopback port that the OS picks."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import redis

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def find_server():
    found = shutil.which("redis-server", path=os.pathsep.join([os.environ.get("PATH", ""), str(TOOLS)]))
    if found is None:
        raise RuntimeError(
            "These tests need redis-server 7.0 or later, on PATH or in .tools/bin. Install it with "
            "`apt-get install redis-server`, `brew install redis` or "
            "`conda install -c conda-forge redis-server`."
        )
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    """Keeps its data in `folder`. If `durable`, every write is in the append-only file before its reply."""

    def __init__(self, folder, durable=True):
        self.folder = Path(folder)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._durable = durable
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def client(self):
        return redis.Redis.from_url(self.url, decode_responses=True)

    def start(self):
        """Start the server, or start it again on the same port and data."""
        self.folder.mkdir(parents=True, exist_ok=True)
        log = self.folder / "redis.log"
        settings = {"bind": "127.0.0.1", "port": self.port, "dir": self.folder, "logfile": log, "save": ""}
        if self._durable:
            settings |= {"appendonly": "yes", "appendfsync": "always"}
        flags = [part for name, value in settings.items() for part in (f"--{name}", str(value))]
        self._process = subprocess.Popen([find_server(), *flags])
        deadline = time.monotonic() + 30
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"redis-server did not start:\n{log.read_text()}")
            time.sleep(0.01)

    def kill(self):
        """kill -9."""
        self._process.kill()
        self._process.wait()

    @contextmanager
    def stalled(self):
        """Connections stay open and get no answer."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _answers(self):
        try:
            with self.client() as client:
                return client.ping()
        except redis.ConnectionError:
            return False
