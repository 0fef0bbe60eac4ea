"""Giving a replaced version's memory back to the system."""

import ctypes

import pyarrow as pa

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it, or needs it.


def release_freed() -> None:
    """Allocators keep what was freed, which would make a worker look twice its size after a swap."""
    pa.default_memory_pool().release_unused()
    if _malloc_trim is not None:
        _malloc_trim(0)
