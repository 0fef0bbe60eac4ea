"""What keeps a service without keys private: a loopback address and name, and no writes from other sites."""

import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from espalier.errors import Forbidden
from espalier.serving.calls import ANYONE, Caller

_OTHER_SITE = Caller("a page on another origin, with no key,", frozenset({"query"}))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_host(headers: Mapping[bytes, bytes]) -> None:
    """Any site can point its own name at loopback, and its pages can then read us as their own origin.

    Only the Host header gives that away. Every browser sends one.
    """
    if not _names_loopback(headers.get(b"host", b"localhost")):
        raise Forbidden("with no keys, the Host must be localhost or a loopback address; others need --keys")


@lru_cache(maxsize=16)
def _names_loopback(host: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host.decode()}").hostname or "")
    except ValueError:
        return False


def caller_without_keys(headers: Mapping[bytes, bytes]) -> Caller:
    """A browser names the page's origin on every write. Only our own pages, on loopback, may write."""
    check_host(headers)
    if (origin := headers.get(b"origin")) is None:
        return ANYONE
    return ANYONE if origin.partition(b"://")[2] == headers.get(b"host") else _OTHER_SITE
