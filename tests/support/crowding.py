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
    compile, in_a_turn = CPUDispatcher.compile, False

    def in_turn(kernel, signature):
        nonlocal in_a_turn
        # A process has one turn at most, which also covers the kernel's callees, so none can deadlock.
        with global_compiler_lock:
            if in_a_turn:
                return compile(kernel, signature)
            in_a_turn = True
            try:
                with turn(f"{kernel.py_func.__module__}.{kernel.py_func.__name__}"):
                    return compile(kernel, signature)
            finally:
                in_a_turn = False

    CPUDispatcher.compile = in_turn
