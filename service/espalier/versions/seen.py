"""The model and the item file that `serve` last started with, by which a restart tells what was edited."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from espalier.catalog.values import now_micros
from espalier.errors import Damaged
from espalier.files import FileOptions
from espalier.folders import read_manifest
from espalier.models import folder as models
from espalier.versions.folder import MODEL_NAME_LENGTH, VersionFolder

FORMAT = 1
KEPT_DIGESTS = 20  # During a rollout, workers of one store start with older files too.
KEPT_EDIT_TIMES = 1000

_FILE, _ITEMS_FILE = "seen.json", "seen-items.parquet"


@dataclass
class SeenFile:
    path: str = ""
    digests: list[str] = field(default_factory=list)  # Of its content, newest first.
    time: int = 0  # When the newest was first seen, in microseconds since 1970.

    def note(self, path: Path, digest: str) -> None:
        self.path, self.time = str(path.absolute()), now_micros()
        self.digests = [digest, *(other for other in self.digests if other != digest)][:KEPT_DIGESTS]


@dataclass
class Seen:
    model: SeenFile = field(default_factory=SeenFile)
    items: SeenFile = field(default_factory=SeenFile)
    # The times that edits to the item file were given, by which their clocks are told from a live change's.
    edit_times: list[int] = field(default_factory=list)
    format: int = FORMAT

    def note_edit_times(self, *times: int) -> None:
        self.edit_times = [*self.edit_times, *times][-KEPT_EDIT_TIMES:]

    @classmethod
    def read(cls, folder: VersionFolder) -> Self:
        return folder.read_json(_FILE, cls, FORMAT, "can be removed") or cls()

    def write(self, folder: VersionFolder, items: pa.Table | None = None) -> None:
        """`items` is the item file as it was read, which the next edit is compared with."""
        if items is not None:
            sink = pa.BufferOutputStream()
            pq.write_table(items, sink, compression="zstd", use_compliant_nested_type=False)
            folder.write_file(_ITEMS_FILE, sink.getvalue().to_pybytes())
        folder.write_file(_FILE, msgspec.json.encode(self))


def seen_items(folder: VersionFolder) -> pa.Table | None:
    content = folder.read_file(_ITEMS_FILE)
    try:
        return None if content is None else pq.read_table(pa.BufferReader(content))
    except (pa.ArrowException, OSError) as error:
        raise Damaged(f"{folder.location}/{_ITEMS_FILE} is damaged, and can be removed: {error}") from None


def model_digest(path: Path) -> str:
    """The name that the model has, or would have, in a store."""
    return str(read_manifest(path, models.KIND, models.FORMAT, verify=False)["digest"][:MODEL_NAME_LENGTH])


def items_digest(path: Path, options: FileOptions) -> str:
    """Covers the flags that the file is read by. A pipe can be read only once, so it has no digest."""
    if not path.is_file():
        return ""
    flags = repr(
        {name: value for name, value in vars(options).items() if value != getattr(FileOptions(), name)}
    )
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(flags.encode())).hexdigest()
