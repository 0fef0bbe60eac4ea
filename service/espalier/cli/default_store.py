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
    note = _note_on(items) if items else None
    if not _is_store(here):
        others = [file.absolute().parent / DEFAULT_DATA_DIR for file in (items, model) if file]
        with suppress(OSError):
            others += [Path(os.fsdecode(note.read_bytes()))] if note else []
        if other := next(filter(_is_store, others), None):
            raise Conflict(
                f"these files have a store in {other}, and there is none in {here.parent}: "
                f"give --data-dir {other}, or --data-dir {DEFAULT_DATA_DIR} for a new store"
            )
    if note:
        with suppress(OSError):  # A service's account may have no home.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(os.fsencode(here))
    return DEFAULT_DATA_DIR


def _note_on(items: Path) -> Path:
    """The file that names the default store which this item file was last served from."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(state, "espalier", "stores", hashlib.sha256(os.fsencode(items.resolve())).hexdigest()[:32])


def _is_store(folder: Path) -> bool:
    return os.path.exists(folder / "store.json")  # noqa: PTH110 (Path.exists raises where it may not look.)
