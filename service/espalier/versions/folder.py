"""Versions and models, in a folder or an object store.

Object stores cannot rename, so nothing here needs that: every version has a name of its own, is never
rewritten, and counts only once the feed has made it active and an empty file beside it says so.
"""

import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import msgspec

from espalier.catalog.schema import shown
from espalier.errors import Damaged, InvalidInput, NotFound
from espalier.feed.cursor import Cursor
from espalier.folders import MANIFEST, new_folder, read_manifest, write_manifest
from espalier.models import folder as models
from espalier.versions.data_folder import DataFolder
from espalier.versions.fetched import fetched
from espalier.versions.messages import Experiment

KIND = "version"
FORMAT = 3  # Of store.json, and of a version's manifest.
MODEL_NAME_LENGTH = 16  # A stored model is named by this much of its digest.

_NAME = re.compile(r"\.?([0-9]{10}-[0-9a-f]{8})")  # A local draft starts with a dot.
_MODEL_NAME = re.compile(f"[0-9a-f]{{{MODEL_NAME_LENGTH}}}")
_PUBLISHED = ".published"


@dataclass(frozen=True)
class Version:
    """A checkpoint of the feed: what a version's manifest says of it."""

    name: str  # The number, padded so that names sort by it, and a random suffix.
    models: tuple[str, ...]  # Its model, and then those that rollbacks would return to.
    sid_map: str
    cursor: Cursor
    created: datetime
    reason: str
    items: int
    indexed: int
    beside: dict[str, str] = field(default_factory=dict)  # Other models that it serves, with their SID maps.
    experiments: tuple[Experiment, ...] = ()  # All so far. It serves the models of those that are running.

    def __post_init__(self) -> None:
        """Model names become paths that retention removes, and the position is sent to the feed."""
        if not self.models or not all(map(_MODEL_NAME.fullmatch, (*self.models, *self.beside))):
            raise ValueError("it does not name its models")
        if not pinned(self.experiments) <= self.served.keys():
            raise ValueError("it does not serve its experiments' models")
        if self.created.tzinfo is None or not all(0 <= part < 2**64 for part in self.cursor.position):
            raise ValueError("it has no valid time or feed position")

    @property
    def number(self) -> int:
        return number_of(self.name)

    @property
    def model(self) -> str:
        return self.models[0]

    @property
    def served(self) -> dict[str, str]:
        """The model of each retriever, the default first, with its SID map."""
        return {self.model: self.sid_map, **self.beside}

    def index_folder(self, folder: Path, model: str) -> Path:
        return folder if model == self.model else folder / "retrievers" / model


@dataclass(frozen=True)
class Identity:
    """Ties a folder to its feed, so that neither is used with another store's."""

    id: str
    namespace: str
    format: int = FORMAT


def pinned(experiments: Iterable[Experiment]) -> set[str]:
    """The models of the experiments that are running."""
    return {arm.model or "" for each in experiments if not each.stopped for arm in each.arms}


def in_front(model: str, active: Version) -> tuple[str, ...]:
    """The models of a version that serves `model`, and rolls back to what `active` served."""
    return (model, *(other for other in active.models if other != model))


def number_of(name: str) -> int:
    return int(name.partition("-")[0] or 0)


class VersionFolder(DataFolder):
    def __init__(self, location: str, cache: Path | None = None) -> None:
        """Processes that give one `cache` share their copies of what is in an object store."""
        super().__init__(location)
        self._cache = cache
        self._described: dict[str, Version] = {}

    def identity(self) -> Identity | None:
        return self.read_json("store.json", Identity, FORMAT)

    def claim(self, identity: Identity) -> None:
        self.write_file("store.json", msgspec.json.encode(identity))

    def names(self) -> list[str]:
        """Every version's name, oldest first, also of those that were never finished or published."""
        return sorted({match[1] for file in self._list("versions") if (match := _NAME.match(file))})

    def published(self) -> list[str]:
        """The names of the versions that have been active, oldest first."""
        marks = [file for file in self._list("versions") if _NAME.match(file) and file.endswith(_PUBLISHED)]
        return sorted(mark.removesuffix(_PUBLISHED) for mark in marks)

    def next_name(self, parent: str) -> str:
        return f"{number_of(max([parent, *self.names()])) + 1:010}-{secrets.token_hex(4)}"

    def _describe(self, name: str) -> Version:
        """A version's manifest, without the cost of fetching or verifying its files."""
        if name not in self._described:
            with self._fetched(f"versions/{name}", only=MANIFEST) as path:
                self._described[name] = _read_version(path, name, verify=False)
        return self._described[name]

    def history(self) -> list[Version]:
        """The published versions whose manifests can be read, oldest first."""
        found = {}
        for name in self.published():
            with suppress(Damaged, InvalidInput):  # The latter, if a builder has just removed it.
                found[name] = self._describe(name)
        self._described = found.copy()
        return list(found.values())

    @contextmanager
    def writing(self, version: Version) -> Iterator[Path]:
        """Yield a local folder for the files of `version`, and store it if the block succeeds."""
        with self._draft(f"versions/{version.name}", KIND) as draft:
            yield draft
            write_manifest(draft, KIND, FORMAT, msgspec.to_builtins(version))

    @contextmanager
    def reading(self, name: str) -> Iterator[tuple[Version, Path]]:
        """Yield a version, and a local folder of its files, which have passed their checksums."""
        with self._fetched(f"versions/{name}") as path:
            yield _read_version(path, name, verify=True), path

    def mark_published(self, name: str) -> None:
        self.write_file(f"versions/{name}{_PUBLISHED}", b"")

    def remove(self, name: str) -> None:
        self._remove(f"versions/{name}{_PUBLISHED}")  # First, so that half a version is never listed.
        for file in self._list("versions"):
            if name in file:
                self._remove(f"versions/{file}")

    def add_model(self, source: Path) -> str:
        """Store a copy of a model folder, unless a sound one is there already, and return its name."""
        manifest = read_manifest(source, models.KIND, models.FORMAT)
        name: str = manifest["digest"][:MODEL_NAME_LENGTH]
        with suppress(Damaged, NotFound), self.reading_model(name) as stored:
            if read_manifest(stored, models.KIND, models.FORMAT) == manifest:
                return name
        self.remove_model(name)
        with self._draft(f"models/{name}", models.KIND) as draft:
            for file in (*manifest["checksums"], MANIFEST):
                (draft / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / file, draft / file)
        return name

    def require_model(self, name: str) -> None:
        if name not in self._list("models"):  # Also keeps a caller's name from leading out of the folder.
            raise NotFound(f"the store has no model named {shown(name)}")

    @contextmanager
    def reading_model(self, name: str) -> Iterator[Path]:
        self.require_model(name)
        with self._fetched(f"models/{name}") as path:
            yield path

    def remove_model(self, name: str) -> None:
        self._remove(f"models/{name}")

    @contextmanager
    def _draft(self, key: str, kind: str) -> Iterator[Path]:
        with self._translating_errors(OSError):
            if self.local:
                with new_folder(self.local / key, kind) as draft:
                    yield draft
                return
            with tempfile.TemporaryDirectory(prefix="espalier-") as scratch:
                yield Path(scratch)
                files = [file for file in Path(scratch).rglob("*") if file.is_file()]
                for file in sorted(files, key=lambda file: file.name == MANIFEST):
                    with self._translating_errors():
                        self._fs.put_file(str(file), f"{self._root}/{key}/{file.relative_to(scratch)}")

    @contextmanager
    def _fetched(self, key: str, only: str = "") -> Iterator[Path]:
        def download(folder: Path) -> None:
            with self._translating_errors():
                self._fs.get(f"{self._root}/{key}/{only}", f"{folder}/", recursive=True)

        with self._translating_errors():
            if not self._fs.exists(f"{self._root}/{key}/{MANIFEST}"):
                raise Damaged(f"{self.location}/{key}/{MANIFEST} is missing")
        with self._translating_errors(OSError):
            if self.local:
                yield self.local / key
                return
            with fetched(None if only else self._cache, key, download) as copy:
                try:
                    yield copy
                except Damaged as error:
                    raise Damaged(str(error).replace(str(copy), f"{self.location}/{key}")) from None


def _read_version(path: Path, name: str, verify: bool) -> Version:
    try:
        version = msgspec.convert(read_manifest(path, KIND, FORMAT, verify=verify), Version)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Damaged(f"{path / MANIFEST} does not describe a version: {error}") from None
    if version.name != name:
        raise Damaged(f"{path} holds a copy of another version, {shown(version.name)}")
    return version
