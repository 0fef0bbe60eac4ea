"""Folders and files for work that holds users' IDs. Only their owner can read them."""

import fcntl
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from espalier.errors import InvalidInput

_PREFIX = "espalier-log-"
_NEW_SECONDS = 10.0  # A folder so new may not have been locked yet.


@contextmanager
def scratch(parent: Path | None) -> Iterator[Path]:
    """A folder in `parent`, or among the system's temporary files if there is none that can be written."""
    try:
        path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    except OSError:
        path = Path(tempfile.mkdtemp(prefix=_PREFIX))
    try:
        with (path / "lock").open("wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def private_file(path: Path) -> Iterator[Path]:
    """A draft that only its owner can read. It takes the place of `path` if the block succeeds."""
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{path} is not a file")
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        draft.touch(0o600, exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_abandoned(parent: Path | None) -> None:
    """Remove the folders that killed processes left, which no erasure would reach."""
    for folder in filter(None, (parent, Path(tempfile.gettempdir()))):
        for path in folder.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if path.stat().st_mtime < time.time() - _NEW_SECONDS:
                    with suppress(FileNotFoundError), (path / "lock").open("rb") as lock:
                        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)  # It raises while the owner lives.
                    shutil.rmtree(path)
