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
    """Keeps its data in `folder`, in an append-only file. If `durable`, that is synced before each reply.

    `settings` are those of redis.conf, with _ for -.
    """

    def __init__(self, folder, durable=True, **settings):
        self.folder = Path(folder)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.settings = {
            "appendonly": "yes",
            "appendfsync": "always" if durable else "no",
            "repl_diskless_sync_delay": 0,
            "save": "",
            **settings,
        }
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
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", self.folder, "--logfile", log]
        self._process = subprocess.Popen([find_server(), *self._arguments(), *place])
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

    def follow(self, primary):
        """Become a replica, and return once `primary` can count on this one."""
        with self.client() as own, primary.client() as other:
            own.replicaof("127.0.0.1", primary.port)
            other.set("followed-by", self.port)
            _wait_for(lambda: own.get("followed-by") == str(self.port), "the replica")
            _wait_for(lambda: other.publish("sync", "") + other.wait(1, 100), "its acknowledgement")

    def promote(self):
        with self.client() as client:
            client.replicaof("NO", "ONE")

    def _arguments(self):
        settings = self.settings.items()
        return [part for name, value in settings for part in (f"--{name.replace('_', '-')}", str(value))]

    def _answers(self):
        try:
            with self.client() as client:
                return client.ping()
        except redis.ConnectionError:
            return False


class SentinelServer(RedisServer):
    """Watches `primary` as the service `shop`, and is a quorum by itself."""

    def __init__(self, folder, primary, replicas=1):
        super().__init__(folder)
        self._replicas = replicas
        self.folder.mkdir(parents=True)
        (self.folder / "sentinel.conf").write_text(
            f"sentinel monitor shop 127.0.0.1 {primary.port} 1\n"
            "sentinel down-after-milliseconds shop 1500\n"
            "sentinel failover-timeout shop 5000\n"
        )

    def start(self):
        super().start()
        with self.client() as client:

            def knows_the_replicas():
                states = client.sentinel_slaves("shop")
                return sum(state["master-link-status"] == "ok" for state in states) >= self._replicas

            _wait_for(knows_the_replicas, "the Sentinel")

    def primary_port(self):
        with self.client() as client:
            return int(client.sentinel_master("shop")["port"])

    def _arguments(self):
        return [self.folder / "sentinel.conf", "--sentinel"]


def _wait_for(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"{what} never became ready")
        time.sleep(0.02)
