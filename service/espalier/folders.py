"""Folders that we store: written whole or not at all, with a format version and a checksum per file."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from espalier.errors import Damaged, InvalidInput

MANIFEST = "manifest.json"


@contextmanager
def new_folder(path: Path, kind: str) -> Iterator[Path]:
    """Yield a draft folder that becomes `path` if the block succeeds, and vanishes if not."""
    check_replaceable(path, kind)
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    replaced = draft.with_name(f"{draft.name}.old")
    _make_folder(path.parent)
    draft.mkdir()
    try:
        yield draft
        for written in [*draft.rglob("*"), draft]:
            _sync(written)
        if path.exists():
            path.rename(replaced)
        draft.rename(path)
        _sync(path.parent)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def replace_file(path: Path, content: bytes) -> None:
    """A crash leaves the old content or the new, and after a return the new."""
    _make_folder(path.parent)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        draft.write_bytes(content)
        _sync(draft)
        draft.replace(path)
        _sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def check_replaceable(path: Path, kind: str) -> None:
    """Refuse a `path` that holds anything but an earlier folder of this kind, so that nothing is lost."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    try:
        listed = {MANIFEST, *_parse_manifest(path, kind)["checksums"]}
    except (Damaged, InvalidInput):
        listed = set()
    if not listed or not set(_files(path)) <= listed:
        raise InvalidInput(
            f"{path} exists and holds files that are not part of a {kind}; choose another path"
        )


def write_manifest(folder: Path, kind: str, version: int, fields: Mapping[str, Any]) -> None:
    """Describe `folder`. Call this last: it records a checksum of every file that is there."""
    checksums = {name: _checksum(folder / name) for name in _files(folder) if name != MANIFEST}
    manifest = {"kind": kind, "format": version, **fields, "checksums": checksums}
    (folder / MANIFEST).write_text(json.dumps(manifest | {"digest": _digest(manifest)}, indent=1) + "\n")


def read_manifest(folder: Path, kind: str, version: int, *, verify: bool = True) -> dict[str, Any]:
    """The fields of a folder in format `version` or older. Its `digest` identifies the whole content."""
    manifest = _parse_manifest(folder, kind)
    if manifest["format"] > version:
        raise Damaged(f"{folder} has {kind} format {manifest['format']}; this release reads up to {version}")
    if manifest.get("digest") != _digest({key: manifest[key] for key in manifest if key != "digest"}):
        raise Damaged(f"{folder / MANIFEST} does not match its checksum")
    if verify:
        present = set(_files(folder))
        for name, expected in manifest["checksums"].items():
            if name not in present:
                raise Damaged(f"{folder / name} is missing")
            if _checksum(folder / name) != expected:
                raise Damaged(f"{folder / name} does not match its checksum")
    return manifest


def _parse_manifest(folder: Path, kind: str) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise InvalidInput(f"{folder} is not a {kind} folder: it has no {MANIFEST}") from None
    except (ValueError, RecursionError):
        raise Damaged(f"{folder / MANIFEST} is not JSON") from None
    match manifest:
        case {"kind": found, "format": int(), "checksums": dict()} if found == kind:
            return dict(manifest)
    raise Damaged(f"{folder / MANIFEST} does not describe a {kind}")


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _make_folder(path: Path) -> None:
    """A new folder outlives a crash only once the folder that lists it is synced."""
    for folder in reversed([folder for folder in (path, *path.parents) if not folder.exists()]):
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
