"""The archive: the event log's Parquet files, and the manifests that say which of them count.

No file is ever changed, and each one's name starts with the generation of the manifest that first listed
it. A manifest counts once the stage points to it. An empty file beside it then says so, in case the stage
is lost.
"""

import os
import re
import secrets
import shutil
import threading
from contextlib import ExitStack, suppress
from datetime import date, timedelta
from pathlib import Path
from typing import Literal

import msgspec
import pyarrow.parquet as pq

from espalier.catalog.schema import shown
from espalier.errors import Conflict
from espalier.events.moves import Move
from espalier.events.scratch import scratch
from espalier.feed.base import START, Position
from espalier.folders import _make_folder, _sync
from espalier.versions.data_folder import DataFolder

FORMAT = 1

Table = Literal["events", "pages"]

_NAME = r"[0-9]{10}-[0-9a-f]{12}"
_MANIFEST = re.compile(rf"({_NAME})\.(json|published)")
_OURS = re.compile(rf"(?:_manifests/\.?|(?:events|pages)/day=[0-9-]+/)({_NAME})\.[a-z0-9.]+")
_KEYS = {"events": ["user_key", "time", "event_key"], "pages": ["user_key", "time"]}


class File(msgspec.Struct, frozen=True, gc=False):
    table: Table
    day: int  # Since 1970, in UTC.
    name: str
    size: int
    moves: int  # How many of the log's moves it has had.
    level: int = 0  # How often its rows have been joined with other files'.

    def __post_init__(self) -> None:
        if not re.fullmatch(_NAME, self.name):
            raise ValueError("a file has no valid name")

    @property
    def key(self) -> str:
        return f"{self.table}/day={date(1970, 1, 1) + timedelta(self.day)}/{self.name}.parquet"


class Manifest(msgspec.Struct):
    namespace: str
    name: str = ""
    through: Position = START  # The last entry of the stage that it holds.
    files: list[File] = []
    first_move: int = 0  # The number of the first of `moves`. All files have had the earlier ones.
    moves: list[Move] = []
    settling: int = 0  # Files that have had fewer moves than this are due to be rewritten.
    settled: int = 0  # When that was last raised, in microseconds since 1970.
    format: int = FORMAT

    @property
    def move_count(self) -> int:
        return self.first_move + len(self.moves)


def new_name(generation: int) -> str:
    return f"{generation:010}-{secrets.token_hex(6)}"


def generation_of(name: str) -> int:
    return int(name.partition("-")[0] or 0)


class Archive(DataFolder):
    """The folder `log` of a store. A `key` is a path within it."""

    def __init__(self, location: str, namespace: str) -> None:
        super().__init__(location)
        self._namespace = namespace
        self._log = f"{self._root}/log"
        # On the archive's own file system, where a file is pinned by a link and stored by a rename.
        self.work = Path(self._log, "_work") if self.local else None
        self._copying, self._copies_kept = threading.Lock(), ExitStack()
        self._copies: Path | None = None  # Of the key columns of an object store's files.

    def head(self, pointer: str) -> Manifest:
        """The manifest that counts. It is not the stage's if that was lost, or restored from a copy."""
        found = [
            match.groups() for file in self._list("log/_manifests") if (match := _MANIFEST.fullmatch(file))
        ]
        names = [name for name, suffix in found if suffix == "published" or name == pointer]
        if not names:
            return Manifest(self._namespace)
        key = f"log/_manifests/{max(names)}.json"
        if (manifest := self.read_json(key, Manifest, FORMAT)) is None:
            raise FileNotFoundError(f"{self.location}/{key} is missing")
        if manifest.namespace != self._namespace:
            raise Conflict(f"{self.location} belongs to the namespace {shown(manifest.namespace)}")
        return manifest

    def prepare(self) -> None:
        """Call before writing. The files name users, so only their owner may enter a local folder."""
        if self.work:
            _make_folder(Path(self._root))
            for folder in (self.work.parent, self.work):
                with suppress(FileExistsError):
                    folder.mkdir(0o700)
                    _sync(folder.parent)

    def keys(self) -> dict[str, int]:
        """Every file that an archiver has written, with its generation."""
        with self._translating_errors():
            folders = [f"{self._log}/{name}" for name in ("_manifests", "events", "pages")]
            keys = [path.removeprefix(f"{self._log}/") for each in folders for path in self._fs.find(each)]
        return {key: generation_of(match[1]) for key in keys if (match := _OURS.fullmatch(key))}

    def write_manifest(self, manifest: Manifest) -> None:
        self.write_file(f"log/_manifests/{manifest.name}.json", msgspec.json.encode(manifest))

    def publish(self, manifest: Manifest) -> None:
        self.write_file(f"log/_manifests/{manifest.name}.published", b"")

    def store(self, file: File, source: Path) -> None:
        """Add the finished `source`, which stays where it is."""
        source.chmod(0o600)
        target = f"{self._log}/{file.key}"
        if self.local:
            _make_folder(Path(target).parent)
            _link(source, Path(target))
            _sync(Path(target))
            _sync(Path(target).parent)
        else:
            with self._translating_errors():
                self._fs.put_file(str(source), target)

    def delete(self, key: str) -> None:
        with self._translating_errors(), suppress(FileNotFoundError):
            self._fs.rm_file(f"{self._log}/{key}")
        if self.local:
            with suppress(OSError):  # It is not empty.
                Path(self._log, key).parent.rmdir()

    def pin(self, file: File, folder: Path, keys_only: bool = False) -> Path:
        """The file in `folder`, where it stays even if it is deleted meanwhile. It may be gone already."""
        source, target = f"{self._log}/{file.key}", folder / f"{file.name}.parquet"
        if keys_only and not self.local:
            return self._pin_keys(file, target.with_suffix(".keys"))
        if not target.exists():
            if self.local:
                _link(Path(source), target)
            else:
                with self._translating_errors():
                    self._fs.get_file(source, str(draft := target.with_suffix(".part")))
                draft.rename(target)
        return target

    def drop_copies(self, kept: Manifest | None = None) -> None:
        """Remove the local copies of key columns, but for the files that `kept` lists."""
        with self._copying:
            if kept is None:
                self._copies_kept.close()
                self._copies = None
            elif self._copies:
                names = {"lock", *(file.name for file in kept.files)}
                for path in self._copies.glob("*"):
                    if path.name not in names:
                        path.unlink()

    def _pin_keys(self, file: File, target: Path) -> Path:
        """Every pass needs the keys of all events, so they are fetched only once. They name no user."""
        with self._copying:
            if self._copies is None or not self._copies.exists():
                self._copies = self._copies_kept.enter_context(scratch(None))
            if not (copy := self._copies / file.name).exists():
                path, columns = f"{self._log}/{file.key}", _KEYS[file.table]
                with self._translating_errors(), self._fs.open(path, cache_type="none") as remote:
                    keys = pq.ParquetFile(remote).read(columns, use_threads=False)
                pq.write_table(keys, draft := copy.with_suffix(".part"))
                draft.rename(copy)
            if not target.exists():
                _link(copy, target)
        return target


def _link(source: Path, target: Path) -> None:
    """A copy serves where a file system has no links, or `target` is on another."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
