"""Keeps the processes of a run from each compiling, or each loading, the same kernels."""

import gc

from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from tests.support.shared import turn


def compile_in_turns():
    """On a fresh clone, a process then waits for a kernel that another is compiling, and loads that."""
    compile, compiling = CPUDispatcher.compile, set()

    def in_turn(kernel, signature):
        # numba's lock comes first, or two threads could each hold one. Callers come before their callees.
        with global_compiler_lock:
            if not kernel.__module__.startswith("espalier.") or kernel in compiling:
                return compile(kernel, signature)
            compiling.add(kernel)
            try:
                with turn(f"{kernel.__module__}.{kernel.__name__}"):
                    return compile(kernel, signature)
            finally:
                compiling.remove(kernel)

    CPUDispatcher.compile = in_turn


def imported():
    return [each for each in gc.get_objects() if type(each) is CPUDispatcher]


def load_cached(kernels):
    """Load each that is not loaded yet, for every signature that the cache on disk has. Compile none."""
    for kernel in kernels:
        if not kernel.overloads and (index := getattr(kernel._cache, "_cache_file", None)):
            for key in index._load_index():
                (signature, *_), _ = key
                if key == kernel._cache._index_key(signature, kernel.targetctx.codegen()):
                    kernel.compile(signature)
