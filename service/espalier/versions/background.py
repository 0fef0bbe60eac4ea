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

# About a tenth of a busy core. Much less, and a thread that is set aside with the GIL would stall the rest.
NICENESS = 10
DROP_SECONDS = 1.0

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it, or needs it.


def give_way() -> None:
    """Let other threads go before this one, for the rest of its life."""
    if sys.platform == "linux":  # Elsewhere, it would apply to the whole process.
        os.nice(NICENESS)


def in_background(work: Callable[[], T]) -> T:
    """Wait for `work`, which runs on a thread that gives way. It should seldom hold the GIL."""
    with ThreadPoolExecutor(1, "background", give_way) as thread:
        return thread.submit(work).result()


def when_dropped(value: object) -> threading.Event:
    dropped = threading.Event()
    weakref.finalize(value, dropped.set)
    return dropped


def release_once(dropped: threading.Event) -> None:
    """Calls in progress let go of a replaced version soon. A traceback's cycle would keep it for long."""
    if not dropped.wait(DROP_SECONDS):
        gc.collect()
    in_background(release_freed)


def release_freed() -> None:
    """Allocators keep what was freed, which would make a worker look twice its size after a swap."""
    pa.default_memory_pool().release_unused()
    if _malloc_trim is not None:
        _malloc_trim(0)
