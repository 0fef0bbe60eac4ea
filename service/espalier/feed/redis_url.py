"""A Redis URL, turned into a pool of connections. No message quotes the URL, which may hold a password."""

import inspect
import re
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import SentinelConnectionPool

from espalier.errors import InvalidInput
from espalier.feed.redis_sentinel import Sentinels

TIMEOUT_SECONDS = 3.0
SENTINEL_TIMEOUT_SECONDS = 0.5  # Each is asked in turn, so one that is silent delays every new connection.

_ADDRESS = {"host", "port", "path", "connection_class"}  # What `parse_url` takes from the URL's other parts.
_OPTIONS = {
    *("db", "username", "password", "client_name", "max_connections", "health_check_interval"),
    *("socket_timeout", "socket_connect_timeout", "socket_keepalive"),
}
_TLS_OPTIONS = {name for name in inspect.signature(redis.SSLConnection).parameters if name.startswith("ssl_")}
_SENTINEL_OPTIONS = {"sentinel_username", "sentinel_password"}


def open_pool(url: str, flag: str, **settings: Any) -> redis.ConnectionPool:
    """Nothing is connected yet. `settings` go to each connection to the primary."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if "cluster" in scheme:
        raise cluster_refused(flag)
    settings |= _connection_options(TIMEOUT_SECONDS)
    try:
        if scheme in ("redis+sentinel", "rediss+sentinel"):
            pool = _sentinel_pool(scheme.removesuffix("+sentinel"), rest, flag, settings)
        else:
            pool = redis.ConnectionPool(**settings | _options(url, flag, set()))
        pool.connection_class(**pool.connection_kwargs)  # Making one checks the options' values.
    except InvalidInput:
        raise
    except (ValueError, TypeError, redis.RedisError):
        raise InvalidInput(
            f"{flag} takes a URL such as redis://localhost:6379/0 or "
            "redis+sentinel://host:26379,host:26379/SERVICE/0, with valid options"
        ) from None
    return pool


def cluster_refused(flag: str) -> InvalidInput:
    return InvalidInput(
        f"{flag} names a Redis Cluster, which is not supported: the feed is one stream, so it would gain "
        "nothing. Use one primary, with replicas and Sentinel for failover"
    )


def _connection_options(timeout: float) -> dict[str, Any]:
    retry = Retry(NoBackoff(), 0)
    return {"protocol": 2, "retry": retry, "socket_timeout": timeout, "socket_connect_timeout": timeout}


def _options(url: str, flag: str, also: set[str]) -> dict[str, Any]:
    options: dict[str, Any] = parse_url(url)
    parts = urlsplit(url)
    if parts.scheme != "unix" and not re.fullmatch(r"/?[0-9]*/?", parts.path):
        raise ValueError("redis-py would take database 0")
    known = _OPTIONS | also | (_TLS_OPTIONS if parts.scheme == "rediss" else set())
    for name in sorted(options.keys() - known - _ADDRESS):
        if name == "ssl" or name in _TLS_OPTIONS:
            raise InvalidInput(f"{flag} cannot take the option {name}: TLS is chosen by the scheme rediss")
        raise InvalidInput(f"{flag} has an option that is not one of {', '.join(sorted(known))}")
    return options


def _sentinel_pool(scheme: str, rest: str, flag: str, settings: dict[str, Any]) -> redis.ConnectionPool:
    match = re.fullmatch(r"([^/?]*@)?([^/?]+)/([^/?]+)(.*)", rest)
    if match is None:
        raise ValueError("it names no service")
    login, hosts, service, tail = match.groups("")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not all(address.hostname for address in addresses):
        raise ValueError("it lacks a host")
    options = _options(f"{scheme}://{login}{tail}", flag, _SENTINEL_OPTIONS)
    options["ssl"] = options.pop("connection_class", None) is not None
    own = {name.removeprefix("sentinel_"): options.pop(name) for name in _SENTINEL_OPTIONS & options.keys()}
    tls = {name: value for name, value in options.items() if name.startswith("ssl")}
    sentinels = Sentinels(
        [(str(address.hostname), address.port or 26379) for address in addresses],
        unquote(service),
        _connection_options(SENTINEL_TIMEOUT_SECONDS) | own | tls,
    )
    return SentinelConnectionPool(sentinels.service, sentinels, **settings | options)
