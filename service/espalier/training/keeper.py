"""Keeping a run's best model on disk, whenever the run is stopped."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from espalier.models.builtin.model import BuiltinModel


class Keeper:
    def __init__(self, path: Path) -> None:
        self.epoch: int | None = None  # That of the model in the folder.
        self._path = path
        self._saving = self._stopping = False

    def save(self, model: BuiltinModel) -> None:
        self._saving = True
        model.save(self._path)
        self.epoch, self._saving = model.record["epoch"], False
        if self._stopping:
            raise KeyboardInterrupt

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM raise KeyboardInterrupt, but only once a save under way has ended."""
        usual = {number: signal.signal(number, self._stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)

    def _stop(self, *_: object) -> None:
        self._stopping = True
        if not self._saving:
            raise KeyboardInterrupt
