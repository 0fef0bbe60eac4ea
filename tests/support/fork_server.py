"""Forks the processes that tests ask for, so that a run pays once for the imports and the kernels.

conftest.py starts it, and `forked.py` is its client. It loads nothing until it is first asked, and ends
when its standard input closes.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import weakref
from contextlib import suppress

# What a command on a CPU with the built-in model never imports.
NOT_PRELOADED = "espalier.__main__", "espalier.ray_serve", "espalier.search.gpu", "espalier.models.hf"
IMPORTED_LATE = "torch._dynamo", "sklearn.cluster", "pydantic.v1"  # By a training, or by FastAPI.


def preload():
    """Returns the package's kernels. It must start no thread, since a fork takes none along."""
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # As the command does, before it imports torch.
    gc.disable()
    from numba.core.registry import CPUDispatcher

    import espalier
    from tests.support.crowding import share_the_cores

    for module in pkgutil.walk_packages(espalier.__path__, "espalier."):
        if not module.name.startswith(NOT_PRELOADED):
            importlib.import_module(module.name)
    for name in IMPORTED_LATE:
        importlib.import_module(name)
    share_the_cores()
    kernels = [each for each in gc.get_objects() if type(each) is CPUDispatcher]
    for finalizer in weakref.finalize._registry:  # Or each child would unregister torch's operators.
        finalizer.atexit = False
    gc.enable()
    return kernels


def load_cached(kernels):
    """Load each that is not loaded yet, for every signature that the cache on disk has. Compile none."""
    for kernel in kernels:
        if not kernel.overloads and (index := getattr(kernel._cache, "_cache_file", None)):
            for key in index._load_index():
                (signature, *_), _ = key
                if key == kernel._cache._index_key(signature, kernel.targetctx.codegen()):
                    kernel.compile(signature)


def serve(listener):
    """Returns only in a new process, with the arguments that it is to run."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the watchers.
    kernels = None
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        kernels = kernels or preload()
        load_cached(kernels)  # On a fresh clone, more are there each time.
        assert threading.active_count() == 1
        gc.freeze()  # Or each child's collector would walk it all, and so copy it.
        connection, _ = listener.accept()
        with connection:
            if os.fork() == 0:
                listener.close()
                return start(connection)
    os._exit(0)


def start(connection):
    """Fork the process that is asked for, and stay behind to watch it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    outputs = socket.recv_fds(connection, 1, 2)[1]
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    pid = os.fork()
    for number, output in enumerate(outputs, 1):
        if pid == 0:
            os.dup2(output, number)
        os.close(output)
    if pid:
        watch(pid, connection)
    os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(nothing)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    tempfile.tempdir = None
    return request["arguments"]


def watch(pid, connection):
    """Send the process's ID and then its exit status. If the test is gone first, kill the process."""

    def kill_when_left():
        with suppress(OSError):
            connection.recv(1)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    try:
        connection.sendall(pid.to_bytes(4))
        threading.Thread(target=kill_when_left).start()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        connection.sendall(status.to_bytes(4, signed=True))
    finally:
        os._exit(0)


def run(module):
    """Taking the interpreter apart takes most of a second, so only a service is tested to its very end."""
    whole = sys.argv[1:2] == ["serve"]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as ending:
        status = ending.code or 0
    if whole:
        sys.exit(status)
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    sys.argv = serve(socket.socket(fileno=int(sys.argv[1])))
    run(sys.argv[0])
