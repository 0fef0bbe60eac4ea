"""Moves the stage to the archive, and keeps the archive small, few in files, and free of erased users.

Every worker runs an archiver, and the lease lets one work at a time. The lease only saves work. Safety
comes from the order of a pass: write new files and a manifest, commit by swapping the stage's pointer, and
only then delete what the manifest does not list. A pass that dies or is overtaken leaves only files that no
manifest lists, and the next one deletes them.
"""

import threading
import time
from contextlib import suppress
from functools import partial

import duckdb
import structlog
from msgspec.structs import replace

from espalier.catalog.values import DAY, now_micros
from espalier.errors import Damaged, EspalierError, StoreUnavailable
from espalier.events.archive import Manifest, generation_of
from espalier.events.draft import Draft
from espalier.events.log import Log
from espalier.events.scratch import remove_abandoned
from espalier.events.workspace import Workspace, translating_errors, workspace
from espalier.feed.lease import Busy, Fenced, leased
from espalier.versions.background import in_background
from espalier.versions.settings import Observer

POLL_SECONDS = 2.0
PASS_SECONDS = 30.0  # Between passes, unless the stage reaches PASS_BYTES sooner.
PASS_BYTES = 16 << 20
URGENT_BYTES = 64 << 20  # So much has piled up that a pass no longer gives way to requests.
RETRY_SECONDS = 5.0
LEASE_SECONDS = 15.0


_OVERTAKEN = "another worker is archiving the event log"

logger = structlog.get_logger()


class Archiver:
    def __init__(self, log: Log, days: float) -> None:
        self._store, self._stage, self._archive, self._days = log.store, log.store.stage, log.archive, days
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._db: duckdb.DuckDBPyConnection | None = None  # Of the pass that is under way.
        self.failure: str | None = None  # Of the last pass.

    def start(self, observe: Observer) -> None:
        self._thread = threading.Thread(target=self._run, args=(observe,), name="archiver", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """What is still staged waits for the next archiver."""
        self._stopped.set()
        if db := self._db:
            with suppress(duckdb.Error):
                db.interrupt()
        if self._thread:
            self._thread.join(POLL_SECONDS)

    def step(self) -> bool:
        """One pass. It returns whether files are left to rewrite, and raises Busy during another's."""
        with translating_errors(), leased(self._stage, LEASE_SECONDS) as holder:
            self._archive.prepare()
            with workspace(self._archive, threads=1) as work:
                self._db = work.db
                return self._pass(work, holder)

    def _run(self, observe: Observer) -> None:
        pointer, due = None, 0.0
        while not self._stopped.wait(POLL_SECONDS):
            with suppress(EspalierError):  # Reads and writes report a store that is down.
                state, now = self._stage.state(), time.monotonic()
                if pointer not in (None, state.pointer):  # Another worker has made a pass.
                    due, self.failure = now + PASS_SECONDS, None
                    remove_abandoned(self._archive.work)
                pointer = state.pointer
                if now >= due or (state.size >= PASS_BYTES and not self.failure):
                    remove_abandoned(self._archive.work)
                    due = now + self._attempt(observe)
                    pointer = self._stage.state().pointer

    def _attempt(self, observe: Observer) -> float:
        """Make a pass, and return the seconds until the next."""
        started = time.monotonic()
        try:
            unfinished = self.step()
        except (Busy, Fenced):
            return 0.0
        except Exception as error:
            if not self._stopped.is_set():
                if self.failure is None:
                    unexpected = not isinstance(error, EspalierError)
                    logger.error("the event log cannot be archived", cause=str(error), exc_info=unexpected)
                self.failure = str(error)
                observe("archive", "failed", time.monotonic() - started)
            return RETRY_SECONDS
        self.failure = None
        observe("archive", "ok", time.monotonic() - started)
        return 0.0 if unfinished else PASS_SECONDS

    def _pass(self, work: Workspace, holder: str) -> bool:
        pointer, now = self._stage.state().pointer, now_micros()
        work.take(self._stage, pointer)
        head, found = work.head, self._archive.keys()
        generations = [generation for key, generation in found.items() if key.endswith(".parquet")]
        if generations and not head.name and (pointer or max(generations) > 1):  # Not a first pass that died.
            raise Damaged(f"{self._archive.location}/log has files but no manifest; move that folder away")
        if missing := [file.key for file in head.files if file.key not in found]:
            logger.error("files of the event log are missing, and are left out from now on", files=missing)
        with suppress(StoreUnavailable):  # A refused delete must not stop the stage from draining.
            self._sweep(head, found)

        first_day = int((now - self._days * DAY) // DAY)
        work.head = replace(head, files=[f for f in head.files if f.key in found and f.day >= first_day])
        draft = Draft(work, max(generation_of(pointer), generation_of(head.name)) + 1, now)
        fill = partial(draft.fill, first_day)
        try:
            unfinished = fill() if work.size >= URGENT_BYTES else in_background(fill)
        except (FileNotFoundError, StoreUnavailable):
            if self._stage.state().pointer != pointer:
                raise Fenced(_OVERTAKEN) from None
            raise
        manifest = draft.manifest
        # What a dead pass left can be told from a live one's work only once its generation is taken.
        abandoned = any(generation > generation_of(head.name) for generation in found.values())
        if (
            not work.size
            and not abandoned
            and head.name == pointer
            and replace(manifest, name=pointer) == head
        ):
            self._sweep(head, found)
            return False

        new = [file for file in manifest.files if file.name in draft.written]
        own = [*(file.key for file in new), f"_manifests/{manifest.name}.json"]
        try:
            for file in new:
                self._archive.store(file, work.folder / f"{file.name}.parquet")
            self._archive.write_manifest(manifest)
        except (OSError, EspalierError):
            self._discard(own)
            raise
        # If this raises, the commit may have happened, so the files must stay.
        if not self._stage.commit(holder, pointer, manifest.name, work.through, work.size):
            self._discard(own)
            raise Fenced(_OVERTAKEN)
        self._sweep(manifest, found)
        if draft.dropped_pages:  # They were staged after their user's erasure.
            self._store.purge()
        return unfinished

    def _sweep(self, manifest: Manifest, found: dict[str, int]) -> None:
        """Delete what the committed `manifest` has made useless. No later one can list any of that."""
        if not manifest.name:
            return
        own = [f"_manifests/{manifest.name}.{suffix}" for suffix in ("json", "published")]
        if own[1] not in found:
            self._archive.publish(manifest)
            found[own[1]] = generation_of(manifest.name)
        kept, newest = {*own, *(file.key for file in manifest.files)}, generation_of(manifest.name)
        for key in [key for key, generation in found.items() if generation <= newest and key not in kept]:
            self._archive.delete(key)
            del found[key]
        self._archive.drop_copies(manifest)

    def _discard(self, keys: list[str]) -> None:
        with suppress(EspalierError):
            for key in keys:
                self._archive.delete(key)
