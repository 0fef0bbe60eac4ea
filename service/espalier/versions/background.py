"""Loading and freeing versions in a process that is serving, at the least cost to its requests."""

import ctypes
import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")

# About a tenth of a busy core. With much less, a thread descheduled while it holds the GIL stalls the rest.
NICENESS = 10
DROP_SECONDS = 1.0

_callers = threading.local()
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it, or needs it.


def lower_priority() -> None:
    """Let other threads go before this one, for the rest of its life."""
    if sys.platform == "linux":  # Elsewhere, it would apply to the whole process.
        os.nice(NICENESS)


def in_background(work: Callable[[], T]) -> T:
    """Wait for `work`, which runs on a thread of low priority. It should seldom hold the GIL.

    Each caller keeps its thread until it ends. glibc gives new threads its arenas in turn, and each arena
    holds on to some of what a version's load has freed, out of a trim's reach.
    """
    if not hasattr(_callers, "background"):
        _callers.background = ThreadPoolExecutor(1, "background", lower_priority)
    thread: ThreadPoolExecutor = _callers.background
    return thread.submit(work).result()


def when_dropped(value: object) -> threading.Event:
    dropped = threading.Event()
    weakref.finalize(value, dropped.set)
    return dropped


def release_when(dropped: threading.Event) -> None:
    """Free a replaced version once calls let go of it. If that is slow, a traceback's cycle holds it."""
    if not dropped.wait(DROP_SECONDS):
        gc.collect()
    in_background(trim_allocators)


def trim_allocators() -> None:
    """Allocators keep what was freed, which would make a worker look twice its size after a swap."""
    pa.default_memory_pool().release_unused()
    if _malloc_trim is not None:
        _malloc_trim(0)
