"""`python -m MODULE` in a fraction of a second, as a fork of a process that has imported the package.

It is a real process, with its own environment, signals and exit. It cannot have what Python, the loader or
a library reads as it starts, such as PYTHONPATH or NUMBA_*, and all forks share one hash seed.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.shared import ROOT, shared_folder


@contextmanager
def fork_server():
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_address())
        listener.listen()
        command = [sys.executable, "-m", "tests.support.fork_server", str(listener.fileno())]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "pass_fds": [listener.fileno()]}
        server = subprocess.Popen(command, cwd=ROOT, **pipes)
    with server:
        yield


def _address():
    return str(shared_folder() / "forks")


class Forked:
    """As much of `subprocess.Popen` as tests use, in text mode. Leaving it kills a process that runs on."""

    def __init__(self, arguments, stdout=None, stderr=None, env=None, cwd=None):
        self.args = list(map(str, arguments))
        self.returncode = self.stdout = self.stderr = None
        self._connection, self._waiting = socket.socket(socket.AF_UNIX), threading.Lock()
        self._connection.connect(_address())
        with ExitStack() as opened:
            outputs = [self._output("stdout", 1, stdout, opened)]
            merged = stderr == subprocess.STDOUT
            outputs.append(outputs[0] if merged else self._output("stderr", 2, stderr, opened))
            socket.send_fds(self._connection, [b"\0"], outputs)
        variables = dict(os.environ if env is None else env)
        request = {"arguments": self.args, "env": variables, "cwd": str(Path(cwd or ".").resolve())}
        self._connection.sendall(json.dumps(request).encode() + b"\n")
        self.pid = self._receive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()
        for pipe in filter(None, (self.stdout, self.stderr)):
            pipe.close()

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._connection], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._waiting:
                if self.returncode is None:
                    self.returncode = self._receive()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._connection.close()

    def _output(self, name, inherited, target, opened):
        if target == subprocess.PIPE:
            ours, theirs = os.pipe()
            setattr(self, name, os.fdopen(ours))
        elif target == subprocess.DEVNULL:
            theirs = os.open(os.devnull, os.O_WRONLY)
        else:
            return inherited if target is None else target.fileno()
        opened.callback(os.close, theirs)
        return theirs

    def _receive(self):
        number = self._connection.recv(4, socket.MSG_WAITALL)
        assert number, "the fork server has ended"
        return int.from_bytes(number, signed=True)


def run(*arguments, check=False, timeout=400, **place):
    """As `subprocess.run`, with both outputs captured."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with Forked(arguments, stdout, stderr, **place) as process:
            process.wait(timeout)
        stdout.seek(0)
        stderr.seek(0)
        done = subprocess.CompletedProcess(process.args, process.returncode, stdout.read(), stderr.read())
    assert not (check and done.returncode), done.stderr
    return done


def espalier(*arguments, **options):
    return run("espalier", *arguments, **options)
