"""The Compose file's services as local processes, for a machine with no Docker engine.

Each runs the file's own command and environment, over the image's. Only places change: a volume becomes
a folder, every host becomes loopback, and every port a free one.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import yaml

ROOT = Path(__file__).parents[1]
PATH = os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / ".tools/bin"), os.environ["PATH"]])
HTTP, GRPC, METRICS, REDIS, BUILDER, TRAINER, PROMETHEUS = 8080, 50051, 9101, 6379, 9100, 9102, 9090


def program(name: str) -> str:
    if (found := shutil.which(name, path=PATH)) is None:
        raise RuntimeError(f"{name} is not installed; scripts/test-tools obtains it")
    return found


def compose_services(*overrides: str) -> dict[str, Any]:
    files = [f"--file={ROOT / name}" for name in ("docker-compose.yml", *overrides)]
    command = [program("docker-compose"), *files, "--profile=load", "config", "--format=json"]
    return dict(json.loads(subprocess.check_output(command))["services"])


def image(target: str) -> dict[str, Any]:
    """The environment, entry point and health check of a Dockerfile target, and its user."""
    stages: dict[str, dict[str, Any]] = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        match line.split(maxsplit=1):
            case ["FROM", rest]:
                parent, name = rest.split(" AS ")
                stage = stages[name] = dict(stages.get(parent, {"ENV": {}}))
            case ["ENV", rest]:
                stage["ENV"] = stage["ENV"] | dict(pair.split("=", 1) for pair in shlex.split(rest))
            case ["ENTRYPOINT" | "HEALTHCHECK" as word, rest]:
                stage[word] = json.loads(rest[rest.index("[") :]) if "[" in rest else None
            case ["USER", user]:
                stage["USER"] = user
    return stages[target]


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def wait_until(condition: Callable[[], Any], what: str, seconds: float = 300) -> Any:
    end = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.25)
    return result


class Container:
    """One replica of a service. `ports` maps the file's ports to local ones."""

    def __init__(self, service: dict[str, Any], log: Path, ports: dict[int, int]) -> None:
        self.log, self.ports = log, ports
        self._service = service
        self._folders = {
            volume["target"]: log.parent / Path(volume["source"]).name for volume in service["volumes"]
        }
        self._image = image(service["build"]["target"]) if "build" in service else {}
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, *flags: str, **variables: str) -> Self:
        # Redis's command names its program, and Prometheus's image has it as the entry point.
        entry = self._image.get(
            "ENTRYPOINT", ["prometheus"] if "prom/" in self._service.get("image", "") else []
        )
        with self.log.open("a") as log:
            self.process = self._spawn([*entry, *(self._service.get("command") or [])], flags, variables, log)
        return self

    def is_healthy(self) -> bool:
        """By the service's own health check."""
        if self.process is None or self.process.poll() is not None:
            raise RuntimeError(f"{self.log.stem} has ended:\n{self.log.read_text()}")
        check = self._service.get("healthcheck", {}).get("test", [None])[1:] or self._image["HEALTHCHECK"]
        return self._spawn(check, (), {}, subprocess.DEVNULL).wait() == 0

    def until_healthy(self) -> Self:
        wait_until(lambda: self.is_healthy() or time.sleep(1), f"{self.log.stem} to be healthy")
        return self

    def wait(self, seconds: float = 600) -> int:
        assert self.process is not None
        return self.process.wait(seconds)

    def stop(self) -> int:
        assert self.process is not None
        self.process.terminate()
        return self.wait()

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.wait()

    def url(self, port: int = HTTP) -> str:
        return f"http://127.0.0.1:{self.ports[port]}"

    def _spawn(
        self, command: list[str], flags: tuple[str, ...], variables: dict[str, str], output: Any
    ) -> subprocess.Popen[bytes]:
        given = self._image.get("ENV", {}) | self._service.get("environment", {})
        # The rest says where the image keeps its programs and its compiled kernels.
        own = {name: self._local(given[name]) for name in given if name.startswith(("ESPALIER_", "LOCUST_"))}
        name, *arguments = map(self._local, command)
        return subprocess.Popen(
            [program(name), *arguments, *flags],
            env=os.environ | own | variables,
            cwd=ROOT,
            stdout=output,
            stderr=output,
        )

    def _local(self, text: str) -> str:
        text = text.replace("0.0.0.0", "127.0.0.1")
        text = re.sub(r"\b\d{4,5}\b", lambda port: str(self.ports.get(int(port[0]), port[0])), text)
        for target, folder in self._folders.items():
            folder.mkdir(exist_ok=True)
            if re.match(rf"([\w.-]+=|unix://)?{target}(/|$)", text):
                return text.replace(target, str(folder), 1)
        return text


class Stack(ExitStack):
    """Leaving it kills whatever still runs. Volumes and logs are in `folder`."""

    def __init__(self, folder: Path, workers: int) -> None:
        super().__init__()
        self.folder, self._services = folder, compose_services()
        ports = iter(free_ports(4 + 3 * workers))
        self._ports = {port: next(ports) for port in (REDIS, BUILDER, TRAINER, PROMETHEUS)}
        self.redis, self.demo, self.builder = map(self.container, ("redis", "demo", "builder"))
        self.trainer = self.container("trainer")  # `up` leaves it out, since a load test sends no events.
        self.workers = [
            self.container("worker", number, {port: next(ports) for port in (HTTP, GRPC, METRICS)})
            for number in range(workers)
        ]

    def container(self, service: str, number: int = 0, ports: dict[int, int] | None = None) -> Container:
        log = self.folder / f"{service}-{number}.log"
        container = Container(self._services[service], log, self._ports | (ports or {}))
        self.callback(container.kill)
        return container

    def up(self, **variables: str) -> None:
        """Start Redis, the demo job, the builder and the workers, in the order of `depends_on`."""
        self.redis.start().until_healthy()
        self.make_shop(**variables)
        for container in [each.start(**variables) for each in (self.builder, *self.workers)]:
            container.until_healthy()

    def make_shop(self, **variables: str) -> None:
        if self.demo.start(**variables).wait():
            raise RuntimeError(f"the demo job failed:\n{self.demo.log.read_text()}")

    def key(self, name: str) -> str:
        keys = json.loads((self.folder / "demo/keys.json").read_text())
        return str(next(key["key"] for key in keys if key["name"] == name))

    def start_locust(self, *flags: str) -> Container:
        """Aim it at every worker. Its outcome goes to `folder/locust.json`."""
        targets = " ".join(f"{each.url()},127.0.0.1:{each.ports[GRPC]}" for each in self.workers)
        report = f"--report={self.folder / 'locust.json'}"
        return self.container("locust").start(report, *flags, LOCUST_TARGETS=targets)

    def start_prometheus(self) -> Container:
        """The shipped configuration, with each DNS name replaced by its replicas, and quicker scrapes."""
        folder = shutil.copytree(ROOT / "deploy/monitoring/prometheus", self.folder / "prometheus")
        config = yaml.safe_load((folder / "prometheus.yml").read_text())
        config["global"] = dict.fromkeys(config["global"], "1s")
        replicas = {"worker": self.workers, "builder": [self.builder], "trainer": [self.trainer]}
        for job in config["scrape_configs"]:
            (lookup,) = job.pop("dns_sd_configs")
            found = [each.ports[lookup["port"]] for name in lookup["names"] for each in replicas[name]]
            job["static_configs"] = [{"targets": [f"127.0.0.1:{port}" for port in found]}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        return self.container("prometheus").start()
