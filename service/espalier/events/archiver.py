"""Moves the stage to the archive, and keeps the archive small, few in files, and free of erased users.

Every worker runs an archiver, and the lease lets one work at a time. The lease only saves work. Safety
comes from the order of a pass: write new files and a manifest, commit by swapping the stage's pointer, and
only then delete what the manifest does not list. A pass that dies or is overtaken leaves only files that no
manifest lists, and the next one deletes them.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

import duckdb
import structlog
from msgspec.structs import replace

from espalier.catalog.values import SECOND, now_micros
from espalier.errors import Damaged, EspalierError
from espalier.events.archive import DAY, File, Manifest, Table, generation_of, new_name
from espalier.events.log import LATE_SECONDS, Log
from espalier.events.moves import followed
from espalier.events.scratch import remove_abandoned
from espalier.events.workspace import Workspace, literal, translating_errors, workspace
from espalier.feed.lease import Busy, Fenced, leased
from espalier.versions.background import in_background

POLL_SECONDS = 2.0
PASS_SECONDS = 30.0  # Between passes, unless the stage reaches PASS_BYTES sooner.
PASS_BYTES = 16 << 20
LEASE_SECONDS = 15.0
SETTLE_SECONDS = 3600.0  # Files are rewritten for merges and erasures at most this often.
REWRITE_SECONDS = 5.0  # A pass starts no rewrite after this long, so that the stage does not fill meanwhile.
FAN_IN = 8  # So many files of a level become one of the next, so a row is rewritten only a few times.
FULL_BYTES = 32 << 20  # A file of this size is joined with no other.

Observe = Callable[[str, str, float], None]

_DAY_OF: dict[Table, str] = {"events": "received", "pages": "time"}

logger = structlog.get_logger()


class Archiver:
    def __init__(self, log: Log, days: float) -> None:
        self._store, self._stage, self._archive, self._days = log.store, log.store.stage, log.archive, days
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._db: duckdb.DuckDBPyConnection | None = None  # Of the pass that is under way.
        self.failure: str | None = None  # Of the last pass.

    def start(self, observe: Observe) -> None:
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

    def _run(self, observe: Observe) -> None:
        pointer, due, retry = None, 0.0, 0.0
        while not self._stopped.wait(POLL_SECONDS):
            if (started := time.monotonic()) < retry:
                continue
            try:
                remove_abandoned(self._archive.work)
                state = self._stage.state()
                if pointer is not None and state.pointer != pointer:  # Another worker has made a pass.
                    due, self.failure = started + PASS_SECONDS, None
                pointer = state.pointer
                if started < due and state.size < PASS_BYTES:
                    continue
                due = started if self.step() else time.monotonic() + PASS_SECONDS
                pointer = self._stage.state().pointer
            except (Busy, Fenced):
                continue
            except Exception as error:
                if self._stopped.is_set():
                    return
                if self.failure is None:
                    unexpected = not isinstance(error, EspalierError)
                    logger.error("the event log cannot be archived", cause=str(error), exc_info=unexpected)
                self.failure, due, retry = str(error), 0.0, time.monotonic() + 5 * POLL_SECONDS
                observe("archive", "failed", time.monotonic() - started)
            else:
                self.failure = None
                observe("archive", "ok", time.monotonic() - started)

    def _pass(self, work: Workspace, holder: str) -> bool:
        pointer, now = self._stage.state().pointer, now_micros()
        work.take(self._stage, pointer)
        head, found = work.head, self._archive.keys()
        if not head.name and any(generation > 1 for key, generation in found.items() if "/day=" in key):
            raise Damaged(f"{self._archive.location}/log has files but no manifest; move that folder away")
        if missing := [file.key for file in head.files if file.key not in found]:
            logger.error("files of the event log are missing, and are left out from now on", files=missing)
        self._sweep(head, found)

        first_day = int((now - self._days * DAY) // DAY)
        work.head = replace(head, files=[f for f in head.files if f.key in found and f.day >= first_day])
        draft = _Draft(work, max(generation_of(pointer), generation_of(head.name)) + 1, now)
        unfinished = in_background(lambda: draft.fill(first_day))
        manifest = draft.manifest
        # What a dead pass left can be told from a live one's work only once its generation is taken.
        abandoned = any(generation > generation_of(head.name) for generation in found.values())
        if (
            not work.size
            and not abandoned
            and head.name == pointer
            and replace(manifest, name=pointer) == head
        ):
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
            raise Fenced("another worker is archiving the event log")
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
        kept, newest = {*own, *(file.key for file in manifest.files)}, generation_of(manifest.name)
        for key in [key for key, generation in found.items() if generation <= newest and key not in kept]:
            self._archive.delete(key)
            del found[key]
        self._archive.drop_copies(manifest)

    def _discard(self, keys: list[str]) -> None:
        with suppress(EspalierError):
            for key in keys:
                self._archive.delete(key)


class _Draft:
    """The next manifest, and its new files in the workspace's folder."""

    def __init__(self, work: Workspace, generation: int, now: int) -> None:
        self._work, self._generation, self._now = work, generation, now
        head = work.head
        self.manifest = replace(
            head, name=new_name(generation), through=max(head.through, work.through), files=list(head.files)
        )
        self.written: set[str] = set()
        self.dropped_pages = False

    def fill(self, first_day: int) -> bool:
        """Return whether files are left to rewrite."""
        work, manifest = self._work, self.manifest
        behind = any(file.moves < work.move_count for file in manifest.files)
        if behind and abs(self._now - manifest.settled) >= SETTLE_SECONDS * SECOND:
            manifest.settling, manifest.settled = work.move_count, self._now
        unfinished = False
        if work.size or next(self._groups(), None):
            work.load()
            self._add_staged(first_day)
            unfinished = self._rewrite()
        self._keep_needed_moves()
        return unfinished

    def _add_staged(self, first_day: int) -> None:
        db = self._work.db
        for table, column in _DAY_OF.items():
            day_of = f"epoch_us({column}) // {DAY}"
            for (day,) in db.execute(f"SELECT DISTINCT {day_of} FROM new_{table}").fetchall():
                if day >= first_day:
                    self._write(table, day, f"FROM new_{table} WHERE {day_of} = {day}", level=0)
        if any(move.to_key is None for move in self._work.moves):
            counts = "SELECT (SELECT count(*) FROM staged_pages) > (SELECT count(*) FROM new_pages)"
            ((self.dropped_pages,),) = db.execute(counts).fetchall()

    def _rewrite(self) -> bool:
        work, files, deadline = self._work, self.manifest.files, time.monotonic() + REWRITE_SECONDS
        while group := next(self._groups(), None):
            first = group[0]
            if len(group) == 1 and not work.is_moved(first):
                files[files.index(first)] = replace(first, moves=work.move_count)
            else:
                level = max(file.level for file in group) + (len(group) > 1)
                rows = " UNION ALL BY NAME ".join(f"({select})" for select in work.selects(group))
                self._write(first.table, first.day, rows, level)
                for file in group:
                    files.remove(file)
            if time.monotonic() > deadline:
                return True
        return False

    def _groups(self) -> Iterator[list[File]]:
        """The files that should become one: small ones of a day, and then any that is due for its moves."""
        alike = defaultdict(list)
        for file in self.manifest.files:
            if file.size < FULL_BYTES:
                is_past = file.day < self._now // DAY
                alike[file.table, file.day, None if is_past else file.level].append(file)
        for (_, _, level), files in alike.items():
            if len(files) >= (2 if level is None else FAN_IN):
                yield files[:FAN_IN]
        yield from ([file] for file in self.manifest.files if file.moves < self.manifest.settling)

    def _write(self, table: Table, day: int, rows: str, level: int) -> None:
        name = new_name(self._generation)
        path = self._work.folder / f"{name}.parquet"
        options = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, WRITE_BLOOM_FILTER false"
        ((count,),) = self._work.db.execute(f"COPY ({rows}) TO {literal(path)} ({options})").fetchall()
        if count:
            self.manifest.files.append(
                File(table, day, name, path.stat().st_size, self._work.move_count, level)
            )
            self.written.add(name)

    def _keep_needed_moves(self) -> None:
        """A move is needed until every file has had it, and no page from before it can still arrive."""
        work, manifest = self._work, self.manifest
        had = min((file.moves for file in manifest.files), default=work.move_count) - manifest.first_move
        recent = self._now - 2 * LATE_SECONDS * SECOND
        done = next(
            (n for n, move in enumerate(work.moves) if n >= had or move.time > recent), len(work.moves)
        )
        manifest.first_move += done
        # Only the end of a chain is ever named, so the ID of a user who was erased since can go.
        moves = work.moves[done:]
        manifest.moves = [
            move if move.to_key == end.to_key else replace(move, to_id=None)
            for move, end in zip(moves, followed(moves), strict=True)
        ]
