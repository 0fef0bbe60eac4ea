"""What keeps a service without keys private: a loopback address, and no writes from other sites' pages."""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from espalier.serving.calls import ANYONE, Caller

_OTHER_SITE = Caller("a page on another origin, with no key,", frozenset({"query"}))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def caller_without_keys(headers: Mapping[bytes, bytes]) -> Caller:
    """A browser names the page's origin on every write. Only our own pages, on loopback, may write.

    A name that merely resolves to loopback does not count, since any site can point its own name there.
    """
    if (origin := headers.get(b"origin")) is None:
        return ANYONE
    try:
        page = urlsplit(origin.decode())
    except ValueError:
        return _OTHER_SITE
    ours = page.netloc.encode() == headers.get(b"host") and is_loopback(page.hostname or "")
    return ANYONE if ours else _OTHER_SITE
