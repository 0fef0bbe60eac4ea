"""What lets more processes than cores run tests side by side."""

from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from espalier.versions import background
from tests.support.shared import turn


def share_the_cores():
    # Other tests keep every core busy, so work at the usual low priority would take ten times as long.
    background.NICENESS = 1
    _compile_in_turns()


def _compile_in_turns():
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
