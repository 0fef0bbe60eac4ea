"""API keys: the file that lists them, and the caller that each one stands for."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Self

import msgspec
from msgspec import Meta

from espalier.api.origins import caller_without_keys
from espalier.api.tokens import Tokens, check_key
from espalier.engine.messages import EventType, Name, Positive, Strict
from espalier.errors import InvalidInput, Unauthenticated
from espalier.serving.calls import Caller, Scope


class KeyEntry(Strict):
    name: Name
    key: Annotated[str, Meta(pattern=r"^[!-~]+\Z")]  # Printable ASCII: what a header can carry.
    scopes: list[Scope]
    filter: Annotated[str, Meta(min_length=1)] | None = None
    attributes: list[str] | None = None
    token_secret: str | None = None
    token_events: list[EventType] | None = None
    token_events_per_minute: Positive | None = None

    def caller(self, name: str, scopes: Iterable[Scope]) -> Caller:
        attributes = None if self.attributes is None else tuple(self.attributes)
        return Caller(name, frozenset(scopes), self.filter, attributes)


class Keys:
    """With no keys at all, any program on this machine may do anything."""

    def __init__(self, keys: Sequence[KeyEntry] = (), storefront: KeyEntry | None = None) -> None:
        """Only the demo has a `storefront`. It uses that key's tokens, and the service stays open."""
        assert not (keys and storefront), "the storefront gives a token to anyone"
        self.storefront = storefront
        # Look-ups go by digest, so that the time that one takes says nothing about any key.
        self._callers = {
            _digest(key.key.encode()): key.caller(f"the key {key.name!r}", key.scopes) for key in keys
        }
        self._tokens = Tokens([storefront] if storefront else keys)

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
        for key in keys:
            try:
                check_key(key, keys)
            except InvalidInput as error:
                raise InvalidInput(f"{path}: {key.name!r} {error}") from None
        return cls(keys)

    def __bool__(self) -> bool:
        return bool(self._callers)

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        key = key.strip()
        if not self._callers:
            anyone = caller_without_keys(headers)
            return self._tokens.identify(key, _digest(key)) if self._tokens.could_be(key) else anyone
        if scheme.lower() != b"bearer":
            raise Unauthenticated("send a key, as `Authorization: Bearer KEY`")
        if (caller := self._callers.get(digest := _digest(key))) is not None:
            return caller
        if self._tokens.could_be(key):
            return self._tokens.identify(key, digest)
        raise Unauthenticated("that key is not known")


def _digest(key: bytes) -> bytes:
    return hashlib.blake2s(key).digest()
