"""The files of a store, in a local folder or an object store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import msgspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import get_protocol

from espalier.errors import Damaged, EspalierError, InvalidInput, StoreUnavailable
from espalier.folders import replace_file

T = TypeVar("T")

_S3 = ("s3", "s3a")
_BUCKETS = (*_S3, "gs", "gcs", "abfs", "az")


class _Formatted(msgspec.Struct):
    format: int


class DataFolder:
    """A `key` is a path within it. Calls block, and raise StoreUnavailable."""

    def __init__(self, location: str) -> None:
        try:
            self._fs, self._root = fsspec.url_to_fs(location, use_listings_cache=False, **_options(location))
        except (ImportError, ValueError) as error:
            raise InvalidInput(f"the data folder cannot be opened: {error}") from None
        self.local = Path(self._root) if isinstance(self._fs, LocalFileSystem) else None
        self.location: str = self._root if self.local else self._fs.unstrip_protocol(self._root)
        self._unchecked_bucket = self._root.partition("/")[0] if get_protocol(location) in _BUCKETS else None

    def read_file(self, key: str) -> bytes | None:
        with self._translating_errors(), suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(f"{self._root}/{key}"))
        self._require_bucket()
        return None

    def read_json(self, key: str, kind: type[T], format: int, remedy: str = "") -> T | None:
        """A file with a field `format`, which may be `format` or older. `remedy` is for a damaged one."""
        if (content := self.read_file(key)) is None:
            return None
        where = f"{self.location}/{key}"
        try:
            if (found := msgspec.json.decode(content, type=_Formatted).format) > format:
                raise Damaged(f"{where} has format {found}; this release reads up to {format}")
            return msgspec.json.decode(content, type=kind)
        except (ValueError, RecursionError) as error:
            raise Damaged(f"{where} is damaged{remedy and f', and {remedy}'}: {error}") from None

    def write_file(self, key: str, content: bytes) -> None:
        with self._translating_errors():
            if self.local:
                replace_file(self.local / key, content)
            else:
                self._fs.pipe_file(f"{self._root}/{key}", content)

    def _list(self, key: str) -> list[str]:
        with self._translating_errors(), suppress(FileNotFoundError):
            return [Path(path).name for path in self._fs.ls(f"{self._root}/{key}", detail=False)]
        self._require_bucket()
        return []

    def _require_bucket(self) -> None:
        """A key in a missing bucket is merely not found, which would pass for an empty store."""
        if self._unchecked_bucket:
            # A policy may allow only the store's prefix.
            with self._translating_errors(), suppress(PermissionError):
                try:
                    self._fs.ls(self._unchecked_bucket, detail=False)
                except FileNotFoundError:
                    raise StoreUnavailable(f"{self.location} is in a bucket that does not exist") from None
            self._unchecked_bucket = None

    def _remove(self, key: str) -> None:
        path = f"{self._root}/{key}"
        with self._translating_errors(), suppress(FileNotFoundError):
            # s3fs ignores the refusals in a bulk delete, and some stores refuse the checksum that one needs.
            for file in () if self.local else self._fs.find(path):
                with suppress(FileNotFoundError):
                    self._fs.rm_file(file)
            if self._fs.exists(path):  # Only a file system has folders to remove.
                self._fs.rm(path, recursive=True)

    @contextmanager
    def _translating_errors(self, failures: type[Exception] = Exception) -> Iterator[None]:
        """Each object store's library has errors of its own, so any error of a call to one is an outage."""
        try:
            yield
        except EspalierError:
            raise
        except failures as error:
            raise StoreUnavailable(f"{self.location} cannot be used: {error}") from None


def _options(location: str) -> dict[str, Any]:
    """botocore adds checksums that only some S3 servers take. Our manifests hold checksums of their own."""
    if (protocol := get_protocol(location)) not in _S3:
        return {}
    names = ("request_checksum_calculation", "response_checksum_validation")
    checksums = {name: os.environ.get(f"AWS_{name.upper()}", "when_required") for name in names}
    return {"config_kwargs": checksums | fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})}
