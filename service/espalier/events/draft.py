"""What a pass of the archiver writes: the staged rows, and earlier files that are due to be rewritten."""

import time
from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from espalier.catalog.values import DAY, SECOND
from espalier.events.archive import File, Table, new_name
from espalier.events.log import LATE_SECONDS
from espalier.events.moves import followed
from espalier.events.workspace import Workspace, literal

SETTLE_SECONDS = 3600.0  # Files are rewritten for merges and erasures at most this often.
REWRITE_SECONDS = 5.0  # A pass starts no rewrite after this long, so that the stage does not fill meanwhile.
FAN_IN = 8  # So many files of a level become one of the next, so a row is rewritten only a few times.
SMALL_BYTES = 2 << 20  # Only smaller files are joined during their day, so a peak's rows are written once.
FULL_BYTES = 16 << 20  # A file of this size is joined with no other.

_DAY_OF: dict[Table, str] = {"events": "received", "pages": "time"}
_PARQUET = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, WRITE_BLOOM_FILTER false"
# Dictionaries of the items on pages cost more time than all the rest.
_OPTIONS: dict[Table, str] = {"events": _PARQUET, "pages": f"{_PARQUET}, DICTIONARY_SIZE_LIMIT 256"}


class Draft:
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
        for table, column in _DAY_OF.items():
            for day, count in self._work.days(table):
                if day >= first_day:
                    rows = f"FROM new_{table} WHERE epoch_us({column}) // {DAY} = {day}"
                    self.dropped_pages |= self._write(table, day, rows, level=0) < count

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
            is_past = file.day < self._now // DAY
            if file.size < (FULL_BYTES if is_past else SMALL_BYTES):
                alike[file.table, file.day, None if is_past else file.level].append(file)
        for (_, _, level), files in alike.items():
            if len(files) >= (2 if level is None else FAN_IN):
                yield files[:FAN_IN]
        yield from ([file] for file in self.manifest.files if file.moves < self.manifest.settling)

    def _write(self, table: Table, day: int, rows: str, level: int) -> int:
        """Add a file, unless it would be empty, and return the number of its rows."""
        name = new_name(self._generation)
        path = self._work.folder / f"{name}.parquet"
        ((count,),) = self._work.db.execute(
            f"COPY ({rows}) TO {literal(path)} ({_OPTIONS[table]})"
        ).fetchall()
        if count:
            self.manifest.files.append(
                File(table, day, name, path.stat().st_size, self._work.move_count, level)
            )
            self.written.add(name)
        return int(count)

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
