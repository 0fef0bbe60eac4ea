"""Local copies of what is in an object store, so that a host's workers all map the same files."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from espalier.errors import Damaged

KEPT = 2  # Versions, and as many models: those that were last used. A removed one stays mapped where it is.


@contextmanager
def fetched(cache: Path | None, key: str, download: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a folder that `download` has filled. With no `cache`, it is for this block alone."""
    if cache is None:
        with tempfile.TemporaryDirectory(prefix="espalier-") as scratch:
            download(Path(scratch))
            yield Path(scratch)
        return
    copy = cache / key
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _locked(cache / "using", fcntl.LOCK_SH):
            with _locked(cache / "fetching", fcntl.LOCK_EX):
                if not copy.exists():
                    shutil.rmtree(draft := cache / "draft", ignore_errors=True)  # A killed worker's.
                    draft.mkdir()
                    download(draft)
                    draft.rename(copy)
                os.utime(copy)
            yield copy
    except Damaged:
        with _locked(cache / "fetching", fcntl.LOCK_EX):  # The next try may find the store's copy mended.
            shutil.rmtree(copy, ignore_errors=True)
        raise
    finally:
        # Only the last process to leave gets this lock.
        with suppress(BlockingIOError), _locked(cache / "using", fcntl.LOCK_EX | fcntl.LOCK_NB):
            for kind in ("versions", "models"):
                for old in sorted(cache.glob(f"{kind}/*"), key=lambda path: path.stat().st_mtime_ns)[:-KEPT]:
                    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def _locked(path: Path, mode: int) -> Iterator[None]:
    """It holds among threads too, and ends with its process."""
    with path.open("a") as file:
        fcntl.flock(file, mode)
        yield
