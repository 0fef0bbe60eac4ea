"""One process of the service, and what can be done to it from outside."""

import signal
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loadtest.stack import Container, program


class Node:
    """It has a wall clock of its own, and starts with the same flags and variables each time."""

    def __init__(self, container: Container, *flags: str, **variables: str) -> None:
        self.container, self.name = container, container.log.stem
        self._clock = container.log.with_suffix(".clock")
        self._clock.write_bytes(bytes(8))
        self._flags = flags
        library = _skew_library(container.log.parent)
        self._variables = variables | {"LD_PRELOAD": str(library), "SKEW_FILE": str(self._clock)}

    @property
    def process(self) -> subprocess.Popen[bytes]:
        assert self.container.process is not None
        return self.container.process

    def start(self) -> None:
        self.container.start(*self._flags, **self._variables)

    @contextmanager
    def killed(self) -> Iterator[None]:
        self.container.kill()
        yield
        self.start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def skewed(self, seconds: float) -> Iterator[None]:
        self._set_skew(seconds)
        yield
        self._set_skew(0)

    def _set_skew(self, seconds: float) -> None:
        with self._clock.open("r+b") as file:  # The process has it mapped, so it must never be truncated.
            file.write(struct.pack("q", round(seconds * 1e9)))


def _skew_library(folder: Path) -> Path:
    if not (library := folder / "skew.so").exists():
        source = Path(__file__).with_name("skew.c")
        subprocess.run([program("cc"), "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library
