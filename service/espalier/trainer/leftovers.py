"""Removing what a training leaves behind, also one that was killed. The caller holds the trainer's lease."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from espalier.trainer.records import FILE, Outcome, Training
from espalier.versions.store import Store


@contextmanager
def scratch_folder(store: Store) -> Iterator[Path]:
    """A folder that takes all of this process's temporary files, such as fetched versions and DuckDB's.

    It is named for the store, so the next training on this host finds it if this one is killed.
    So a trainer needs a process of its own: other threads would lose their temporary files as it ends.
    """
    prefix = f"espalier-trainer-{hashlib.sha256(store.folder.location.encode()).hexdigest()[:16]}-"
    usual = tempfile.gettempdir()
    for old in Path(usual).glob(f"{prefix}*"):
        shutil.rmtree(old, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as scratch:
        tempfile.tempdir = scratch
        try:
            yield Path(scratch)
        finally:
            tempfile.tempdir = usual


def settle(store: Store, training: Training) -> None:
    """Find out whether a training that broke off had published its model, and remove the model if not.

    Retention would never remove it, since it knows only the models that versions name.
    """
    if store.folder.local:
        for draft in store.folder.local.glob(f".{FILE}.*"):
            draft.unlink(missing_ok=True)
    if training.model is None or training.outcome is Outcome.PUBLISHED:
        return
    store.reconcile()  # Marks a version whose publisher died.
    for version in store.folder.history():
        if training.model in (*version.models, *version.beside):
            training.outcome, training.version, training.cause = Outcome.PUBLISHED, version.number, ""
            return
    store.folder.remove_model(training.model)
    if store.folder.local:
        for draft in store.folder.local.glob(f"models/.{training.model}.*"):
            shutil.rmtree(draft, ignore_errors=True)
    training.model = None
