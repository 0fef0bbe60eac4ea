"""Private folders for work on the event log. They hold users' IDs, so none may outlive its process."""

import fcntl
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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


def remove_abandoned(parent: Path | None) -> None:
    """Remove the folders that killed processes left."""
    for folder in filter(None, (parent, Path(tempfile.gettempdir()))):
        for path in folder.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if not path.is_symlink() and path.stat().st_mtime < time.time() - _NEW_SECONDS:
                    with (path / "lock").open("rb") as lock:
                        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        shutil.rmtree(path)
