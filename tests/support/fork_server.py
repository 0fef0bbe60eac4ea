"""Forks the processes that tests ask for, so that a run pays once for the imports and the kernels.

conftest.py starts it, and `forked.py` is its client. It loads nothing until it is first asked, and ends
when its standard input closes.
"""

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
from functools import partial

# What a command on a CPU with the built-in model never imports.
NOT_PRELOADED = "espalier.__main__", "espalier.ray_serve", "espalier.search.gpu", "espalier.models.hf"
IMPORTED_LATE = "torch._dynamo", "sklearn.cluster", "pydantic.v1"  # By a training, or by FastAPI.


def preload():
    """Returns what loads the kernels that have been compiled by then. Neither may start a thread."""
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # As the command does, before it imports torch.
    gc.disable()
    import espalier
    from tests.support import kernels

    for module in pkgutil.walk_packages(espalier.__path__, "espalier."):
        if not module.name.startswith(NOT_PRELOADED):
            importlib.import_module(module.name)
    for name in IMPORTED_LATE:
        importlib.import_module(name)
    kernels.compile_in_turns()
    load_kernels = partial(kernels.load_cached, kernels.imported())
    for finalizer in weakref.finalize._registry:  # Or each child would unregister torch's operators.
        finalizer.atexit = False
    gc.enable()
    return load_kernels


def serve(listener):
    """Returns only in a new process, with the arguments that it is to run."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the watchers.
    load_kernels = None
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        load_kernels = load_kernels or preload()
        load_kernels()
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


if __name__ == "__main__":
    sys.argv = serve(socket.socket(fileno=int(sys.argv[1])))
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
