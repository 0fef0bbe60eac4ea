"""A folder that all the processes of one run of the tests share."""

import fcntl
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
VARIABLE = "TESTS_SHARED_FOLDER"


@contextmanager
def new_shared_folder():
    """pytest's own folders are too long for a socket's name."""
    with tempfile.TemporaryDirectory(prefix="espalier-tests-") as folder:
        os.environ[VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[VARIABLE]


def shared_folder():
    """None outside a run, as when a benchmark or a fuzzer is run by hand."""
    return Path(os.environ[VARIABLE]) if VARIABLE in os.environ else None


@contextmanager
def turn(name):
    """One process at a time has the turn of each name."""
    with (shared_folder() / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
