"""A folder whose disk can be filled."""

import errno
import resource
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from benchmarks.faults.node import Node


class Disk:
    """A small tmpfs, where this user may mount one. Elsewhere its writers get a file size limit of 0."""

    def __init__(self, folder: Path, cleanup: ExitStack, mount: bool) -> None:
        self.folder = folder
        folder.mkdir()
        command = ["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", folder]
        self.mounted = mount and subprocess.run(command, capture_output=True).returncode == 0
        if self.mounted:
            cleanup.callback(subprocess.run, ["umount", "--lazy", folder], check=True)

    @contextmanager
    def full(self, writers: Sequence[Node]) -> Iterator[None]:
        if self.mounted:
            self._fill(filler := self.folder / "filler")
            yield
            filler.unlink()
        else:
            _limit_files(writers, 0)
            yield
            _limit_files(writers, resource.getrlimit(resource.RLIMIT_FSIZE)[0])

    @staticmethod
    def _fill(path: Path) -> None:
        with path.open("wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise


def _limit_files(nodes: Sequence[Node], size: int) -> None:
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    for node in nodes:
        if node.process.poll() is None:
            with suppress(ProcessLookupError):  # Another fault has just killed it.
                resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (size, most))
