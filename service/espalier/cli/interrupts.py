"""Ctrl-C and SIGTERM for commands that run kernels on the main thread.

A KeyboardInterrupt that is raised while numba hands back a named tuple crashes the process, so this exits
without raising one.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from espalier.serving.signals import STOP_SIGNALS

_SHOW_CURSOR = "\x1b[?25h\n"  # A progress bar hides it.


class Interrupts:
    """While this is entered, either signal prints `farewell` and exits with status 130."""

    def __init__(self, farewell: str = "Interrupted.") -> None:
        self.farewell = farewell
        self._held = self._pending = False

    def __enter__(self) -> Self:
        self._usual = {each: signal.signal(each, self._stop) for each in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for each, handler in self._usual.items():
            signal.signal(each, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """A signal waits for the end of this block."""
        self._held = True
        try:
            yield
        finally:
            self._held = False
        if self._pending:
            self._stop()

    def _stop(self, *_: object) -> None:
        self._pending = True
        if not self._held:
            try:
                os.write(2, os.fsencode(f"{_SHOW_CURSOR if os.isatty(2) else ''}{self.farewell}\n"))
            finally:
                os._exit(130)
