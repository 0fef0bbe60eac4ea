"""The right to build a version, to archive the event log or to train, which one process has at a time.

The lease only saves work. Safety comes from the publish step, which the feed refuses unless the
builder still holds the lease and its parent version is still the active one. The log's commit is alike.
"""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from espalier.errors import Conflict, StoreUnavailable


class Leasable(Protocol):
    def acquire(self, holder: str, seconds: float) -> bool:
        """Take the lease, or renew it, unless another holder has it."""

    def release(self, holder: str) -> None: ...


class Busy(Conflict):
    """Another process holds the lease."""


class Fenced(Conflict):
    """Another process took the lease, or published, while this one was at work."""


@contextmanager
def leased(store: Leasable, seconds: float) -> Iterator[str]:
    """Take the lease, renew it while the block runs, and yield the holder's token."""
    holder = secrets.token_hex(8)
    if not store.acquire(holder, seconds):
        raise Busy("another version is being built")
    done = threading.Event()

    def renew() -> None:
        while not done.wait(seconds / 3):
            with suppress(StoreUnavailable):
                store.acquire(holder, seconds)

    renewer = threading.Thread(target=renew, name="lease", daemon=True)
    renewer.start()
    try:
        yield holder
    finally:
        done.set()
        renewer.join()
        with suppress(StoreUnavailable):  # It expires by itself.
            store.release(holder)
