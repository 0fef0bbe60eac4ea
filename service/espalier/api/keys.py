"""API keys: the file that lists them, and the caller that each one stands for."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Self

import msgspec
from msgspec import Meta

from espalier.api.origins import caller_without_keys
from espalier.engine.messages import Name, Strict
from espalier.errors import InvalidInput, Unauthenticated
from espalier.serving.calls import Caller, Scope


class KeyEntry(Strict):
    name: Name
    key: Annotated[str, Meta(pattern=r"^[!-~]+\Z")]  # Printable ASCII: what a header can carry.
    scopes: list[Scope]
    filter: Annotated[str, Meta(min_length=1)] | None = None
    attributes: list[str] | None = None


class Keys:
    """With no keys at all, any program on this machine may do anything."""

    def __init__(self, keys: Sequence[KeyEntry] = ()) -> None:
        # Look-ups go by digest, so that the time that one takes says nothing about any key.
        self._callers = {
            _digest(key.key.encode()): Caller(
                f"the key {key.name!r}",
                frozenset(key.scopes),
                key.filter,
                None if key.attributes is None else tuple(key.attributes),
            )
            for key in keys
        }

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            keys = msgspec.json.decode(path.read_text("utf-8-sig"), type=list[KeyEntry])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InvalidInput(f"{path} is not a JSON list of keys in UTF-8: {error}") from None
        if not keys:
            raise InvalidInput(f"{path} lists no keys; to serve without any, leave out --keys")
        uses = Counter(key.key for key in keys)
        if sharing := [key.name for key in keys if uses[key.key] > 1]:
            raise InvalidInput(f"{path}: {' and '.join(map(repr, sharing))} have the same key")
        return cls(keys)

    def __bool__(self) -> bool:
        return bool(self._callers)

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        if not self._callers:
            return caller_without_keys(headers)
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise Unauthenticated("send a key, as `Authorization: Bearer KEY`")
        if (caller := self._callers.get(_digest(key.strip()))) is None:
            raise Unauthenticated("that key is not known")
        return caller


def _digest(key: bytes) -> bytes:
    return hashlib.blake2s(key).digest()
