"""User tokens: JWTs that a shop signs with a key's `token_secret`, so that a browser can act for one user."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jwt
import msgspec
from cachetools import LRUCache

from espalier.catalog.event_types import CART, DISLIKE, VIEW, usual_name
from espalier.engine.messages import Name
from espalier.errors import InvalidInput, Unauthenticated
from espalier.serving.allowance import Allowances
from espalier.serving.calls import Caller, Scope, Token

if TYPE_CHECKING:
    from espalier.api.keys import KeyEntry

ALGORITHM = "HS256"
SCOPES = frozenset[Scope]({"query", "users"})  # What a key needs, to stand behind tokens.
EVENT_TYPES, EVENTS_PER_MINUTE = (VIEW, CART, DISLIKE), 120
SHORTEST_SECRET = 32  # Bytes: the size of the hash, as RFC 7518 demands.

_LONGEST = 8192  # Bytes of a token.
_MOST_REMEMBERED = 20_000
_CLOCK_ERROR = 60  # Seconds by which the signer's clock may be ahead, in `iat` and `nbf`.
_LATEST_EXPIRY = 10**11  # In seconds this is the year 5138, so a later one is in milliseconds.

# One text for both, so that nobody can try out names of keys.
_NOT_SIGNED = f"that user token is not signed {ALGORITHM} with the token_secret of a key that its `kid` names"
_EXPIRED = "that user token has expired"


class Tokens:
    """It belongs to the event loop, where both transports share it."""

    def __init__(self, keys: Sequence["KeyEntry"]) -> None:
        self._keys = {
            key.name: (key, key.token_secret, key.caller(f"a user token of the key {key.name!r}", SCOPES))
            for key in keys
            if key.token_secret is not None
        }
        self._allowances = Allowances()
        # By a sound token's digest: its caller and its expiry.
        self._checked: LRUCache[bytes, tuple[Caller, int]] = LRUCache(_MOST_REMEMBERED)

    def could_be(self, text: bytes) -> bool:
        return bool(self._keys) and text.count(b".") == 2

    def identify(self, token: bytes, digest: bytes) -> Caller:
        """A browser sends one token many times, so only its expiry is checked each time."""
        if (checked := self._checked.get(digest)) is None:
            checked = self._checked[digest] = self._check(token)
        if checked[1] <= time.time():
            raise Unauthenticated(_EXPIRED)
        return checked[0]

    def _check(self, token: bytes) -> tuple[Caller, int]:
        if len(token) > _LONGEST:
            raise Unauthenticated(f"a user token has at most {_LONGEST:,} bytes")
        try:
            entry, secret, key = self._keys[jwt.get_unverified_header(token)["kid"]]
        except (jwt.InvalidTokenError, KeyError):
            raise Unauthenticated(_NOT_SIGNED) from None
        claims = _claims(token, secret)
        try:
            (user := msgspec.convert(claims["sub"], Name)).encode()  # JSON can spell half of a character.
        except ValueError:
            raise Unauthenticated("a user token's `sub` is a user's ID, of 1 to 1,024 characters") from None
        if (expiry := int(claims["exp"])) > _LATEST_EXPIRY:
            raise Unauthenticated("a user token's `exp` is in seconds since 1970, not milliseconds")
        types = EVENT_TYPES if entry.token_events is None else tuple(map(usual_name, entry.token_events))
        own = Token(user, key, types, entry.token_events_per_minute or EVENTS_PER_MINUTE, self._allowances)
        return Caller(key.name, frozenset(), key.filter, key.attributes, own), expiry


def _claims(token: bytes, secret: str) -> dict[str, Any]:
    try:
        return jwt.decode(token, secret, [ALGORITHM], {"require": ["exp", "sub"]}, leeway=_CLOCK_ERROR)
    except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
        raise Unauthenticated(_NOT_SIGNED) from None
    except jwt.ExpiredSignatureError:
        raise Unauthenticated(_EXPIRED) from None
    except jwt.InvalidTokenError as error:
        raise Unauthenticated(f"that user token is not valid: {error}") from None


def check_key(key: "KeyEntry", keys: Sequence["KeyEntry"]) -> None:
    """Refuse settings for tokens that are unsafe, or that would do nothing. `keys` are all of the file's."""
    if key.token_secret is None:
        if key.token_events is not None or key.token_events_per_minute is not None:
            raise InvalidInput("has settings for user tokens, and no token_secret")
        return
    if not SCOPES.issubset(key.scopes):
        raise InvalidInput("has a token_secret, so it needs the scopes 'query' and 'users'")
    if len(key.token_secret.encode()) < SHORTEST_SECRET:
        raise InvalidInput(f"has a token_secret of fewer than {SHORTEST_SECRET} bytes")
    if any(other.key == key.token_secret.strip() for other in keys):
        raise InvalidInput("has a token_secret that is also a key")
    if sum(other.name == key.name for other in keys) > 1:
        raise InvalidInput("has a token_secret, so no other key may have its name")
    try:
        jwt.get_algorithm_by_name(ALGORITHM).prepare_key(key.token_secret)
    except jwt.InvalidKeyError:
        raise InvalidInput(
            "has a PEM, SSH or JSON key as its token_secret, which takes random text"
        ) from None
