"""The data folder of a `serve` that names none. It depends on the working directory."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from espalier.errors import Conflict

DEFAULT_DATA_DIR = "espalier-data"


def default_store(model: Path | None, items: Path | None) -> str:
    """Refuse to seed a second store from files that have one elsewhere, since it would lack every change."""
    here = Path(DEFAULT_DATA_DIR).absolute()
    if not _is_store(here):
        others = [file.absolute().parent / DEFAULT_DATA_DIR for file in (items, model) if file]
        others += _noted(items) if items else []
        if other := next(filter(_is_store, others), None):
            raise Conflict(
                f"these files have a store in {other}, and there is none in {here.parent}: "
                f"give --data-dir {other}, or --data-dir {DEFAULT_DATA_DIR} for a new store"
            )
    return DEFAULT_DATA_DIR


def note_store(items: Path | None, data_dir: str) -> None:
    """Remember where an item file is served from. A URL is left out, since it may hold a secret."""
    if items is None or "://" in data_dir:
        return
    here = Path(os.path.expanduser(data_dir)).absolute()  # noqa: PTH111 (Path.expanduser raises with no home.)
    # The earlier stores stay in the note, since this start may fail before it has made one.
    folders = dict.fromkeys([here, *filter(_is_store, _noted(items))])
    with suppress(OSError):  # A service's account may have no home.
        (note := _note_on(items)).parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(b"\0".join(map(os.fsencode, folders)))


def _noted(items: Path) -> list[Path]:
    try:
        return [Path(os.fsdecode(name)) for name in _note_on(items).read_bytes().split(b"\0") if name]
    except OSError:
        return []


def _note_on(items: Path) -> Path:
    """The file that names the stores which this item file was served from, the latest first."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(state, "espalier", "stores", hashlib.sha256(os.fsencode(items.resolve())).hexdigest()[:32])


def _is_store(folder: Path) -> bool:
    return os.path.exists(folder / "store.json")  # noqa: PTH110 (Path.exists raises where it may not look.)
