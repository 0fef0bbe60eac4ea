"""The one way to Redis, for the feed and for histories."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.sentinel import SentinelConnectionPool

from espalier.errors import EspalierError, InvalidInput, StoreUnavailable
from espalier.feed.redis_url import cluster_refused, open_pool

CONFIRM_MILLIS = 1000  # How long a write waits for a replica.
PROBE_MILLIS = 100  # How long the check for replicas waits for one.
WATCH_SECONDS = 1.0

Argument = str | bytes | int

# For scripts. Asking the ACL first keeps a refusal out of its log, and a renamed INFO raises.
LUA_INFO = """
local function info(...)
    local known, allowed = pcall(redis.acl_check_cmd, 'INFO')
    return known and allowed and redis.call('INFO', ...) or ''
end
"""

# For scripts, after LUA_INFO.
LUA_HAS_REPLICA = "string.find(info('replication'), 'state=online', 1, true)"

# Returns whether this server has ever had a replica while it was the primary, which a key records.
# - A primary that loses its replicas cannot tell whether one was promoted, so the key stays when they go,
#   and survives a restart.
# - A promoted replica must be able to take writes alone, so replicas are sent only the key's deletion.
# - That deletion also gives WAIT a write to confirm after a command that changed nothing, such as the
#   retry of an unconfirmed one.
_IS_REPLICATED = f"""#!lua flags=allow-oom
{LUA_INFO}
local key, seen = KEYS[1], ARGV[1] ~= '0'
if redis.call('EXISTS', key) == 0 then
    if not seen and not {LUA_HAS_REPLICA} then return 0 end
    redis.set_repl(redis.REPL_AOF)
    redis.call('SET', key, '')
end
redis.set_repl(redis.REPL_REPLICA)
redis.call('DEL', key)
redis.set_repl(redis.REPL_NONE)
redis.call('SET', key, '')
return 1
"""


class RedisFull(StoreUnavailable):
    """Redis is at its maxmemory."""


class RedisClient:
    """Talks only to a primary, gives up on a stalled link, and never repeats a command whose reply was lost.

    `flag` is the option that gave the URL, for messages.
    """

    def __init__(self, url: str, flag: str, allow_volatile: bool, namespace: str) -> None:
        self.connects = 0  # Connections made. The server cannot have changed while this has not.
        self.replicated_key = f"{{{namespace}:feed}}:replicated"
        self._flag, self._allow_volatile = flag, allow_volatile
        self._pool = open_pool(url, flag, redis_connect_func=self._on_connect)
        self._replies = redis.Redis(connection_pool=self._pool)  # Only its parsers are used.
        self._sentinels = (
            self._pool.sentinel_manager if isinstance(self._pool, SentinelConnectionPool) else None
        )
        self._trusted: weakref.WeakSet[redis.Connection] = weakref.WeakSet()  # Made since the last failover.
        self._checked = -1  # `connects` when `check` last passed.
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="redis", daemon=True).start()

    def call(self, *command: Argument) -> Any:
        """A read that must see every acknowledged write. Only Sentinels can tell that it may not have."""
        with self._connection() as connection:
            reply = self._ask(connection, *command)
            if self._sentinels and self._sentinels.has_replaced((connection.host, connection.port)):
                self._trusted.clear()
                raise StoreUnavailable("Redis has failed over, and the old primary answered")
            return reply

    def call_unchecked(self, *command: Argument) -> Any:
        """A command that a primary may answer after it was replaced, for a caller that allows for that."""
        with self._connection() as connection:
            return self._ask(connection, *command)

    def write(self, *command: Argument) -> Any:
        """A command whose effect is acknowledged to a user. Where Redis has replicas, one must have it."""
        with self._connection() as connection:
            if self._checked != self.connects:  # The server or its settings may have changed.
                try:
                    self._check(connection)
                except InvalidInput as error:
                    raise StoreUnavailable(str(error)) from None
            reply = self._ask(connection, *command)
            try:
                self._confirm(connection)
            except StoreUnavailable:
                self._trusted.clear()  # The URL may lead to another server by now.
                raise
            return reply

    def call_confirmed(self, *command: Argument) -> Any:
        """A read of what a failover would keep. A refusal drops no connection, so it is cheap to repeat."""
        with self._connection() as connection:
            reply = self._ask(connection, *command)
            self._confirm(connection)
            return reply

    def check(self) -> list[str]:
        """Refuse a server that is known to lose acknowledged writes, and list the ways that remain."""
        with self._connection() as connection:
            return self._check(connection)

    def close(self) -> None:
        self._closed.set()
        self._pool.disconnect(inuse_connections=False)  # The others close when their calls end.
        if self._sentinels:
            self._sentinels.close()

    def _check(self, connection: redis.Connection) -> list[str]:
        connects = self.connects
        if info := self._ask_if_allowed(connection, "INFO", "persistence", "memory"):
            found = _volatile_settings(info)
            if found and not self._allow_volatile:
                raise InvalidInput(
                    f"{'; '.join(found)}. Give the server of {self._flag} `appendonly yes` and "
                    "`maxmemory-policy noeviction`, or accept the loss with --allow-volatile-redis"
                )
        else:
            found = ["Redis forbids INFO, so nothing shows whether a restart keeps its data; allow +info"]
            self._look_for_replicas(connection)
        fsync = self._ask_if_allowed(connection, "CONFIG GET", "appendfsync") or {}
        if info and info.get("aof_enabled") and (policy := fsync.get("appendfsync", "unknown")) != "always":
            found.append(
                f"Redis has appendfsync {policy}, so a crash of its host can lose the latest changes"
            )
        self._checked = connects
        return found

    def _confirm(self, connection: redis.Connection) -> None:
        """Wait for a replica. WAIT covers only the writes that were sent on the same connection."""
        if not self._is_replicated(connection):
            return
        if not self._ask(connection, "WAIT", 1, CONFIRM_MILLIS):
            raise StoreUnavailable(
                "no replica of Redis confirmed the write, so a failover could lose it. If the replicas "
                f"are gone for good, delete the key {self.replicated_key}"
            )
        if self._sentinels and self._sentinels.is_replacing((connection.host, connection.port)):
            raise StoreUnavailable("Redis is failing over, which could lose the write")

    def _is_replicated(self, connection: redis.Connection, replicas_seen: int = 0) -> bool:
        return bool(self._ask(connection, "EVAL", _IS_REPLICATED, 1, self.replicated_key, replicas_seen))

    def _look_for_replicas(self, connection: redis.Connection) -> None:
        """WAIT finds replicas where INFO is forbidden. With none it blocks, so writes cannot ask it."""
        with suppress(redis.ResponseError):
            self._is_replicated(connection, self._ask_if_allowed(connection, "WAIT", 1, PROBE_MILLIS) or 0)

    def _watch(self) -> None:
        """Poll for a failover. Reads alone would miss one, since they still succeed on the old primary."""
        while not self._closed.wait(WATCH_SECONDS):
            if isinstance(self._pool, SentinelConnectionPool):
                with suppress(redis.RedisError, OSError, ValueError):  # The last two follow `close`.
                    self._pool.get_master_address()  # The pool drops its connections to any other.
            with suppress(EspalierError), self._connection() as connection:
                self._require_primary(connection)
                self._look_for_replicas(connection)
        self.close()

    def _on_connect(self, connection: redis.Connection) -> None:
        connection.on_connect()
        self._require_primary(connection)
        self._trusted.add(connection)
        self.connects += 1

    def _require_primary(self, connection: redis.Connection) -> None:
        """Asks with HELLO, which unlike INFO and ROLE no ACL can forbid. Only a proxy may lack it."""
        connection.send_command("HELLO", 2, check_health=False)
        try:
            flat = connection.read_response()
        except redis.ResponseError:
            return
        hello = dict(zip(flat[::2], flat[1::2], strict=True))
        refusal: Exception
        if hello[b"mode"] == b"cluster":
            refusal = cluster_refused(self._flag)
        elif hello[b"mode"] == b"sentinel":
            refusal = InvalidInput(f"{self._flag} names a Sentinel: write redis+sentinel://HOST:PORT/SERVICE")
        elif int(hello[b"version"].split(b".")[0]) < 7:
            refusal = InvalidInput(f"{self._flag} needs Redis 7.0 or later")
        elif hello[b"role"] != b"master":
            refusal = redis.ReadOnlyError("the server is a replica, not the primary")
        else:
            return
        connection.disconnect()
        raise refusal

    def _ask(self, connection: redis.Connection, *command: Argument) -> Any:
        connection.send_command(*command)
        return self._replies.parse_response(connection, command[0])

    def _ask_if_allowed(self, connection: redis.Connection, *command: Argument) -> Any:
        """None if an ACL or a hosted service forbids the command."""
        try:
            return self._ask(connection, *command)
        except redis.ResponseError as error:
            if error.status_code in ("BUSY", "UNBLOCKED"):  # These are temporary, not a refusal.
                raise
            return None

    @contextmanager
    def _connection(self) -> Iterator[redis.Connection]:
        try:
            connection = self._pool.get_connection()
            try:
                if connection not in self._trusted:
                    connection.disconnect()
                    connection.connect()
                yield connection
            finally:
                if self._closed.is_set():
                    connection.disconnect()
                self._pool.release(connection)
        except redis.OutOfMemoryError as error:
            raise RedisFull(f"Redis is unavailable: {error}") from None
        except redis.RedisError as error:
            self._trusted.clear()  # The URL may lead to another server by now.
            raise StoreUnavailable(f"Redis is unavailable: {error}") from None


def _volatile_settings(info: dict[str, Any]) -> list[str]:
    found = []
    if info.get("aof_enabled") == 0:
        found.append("Redis has appendonly off, so its restart loses acknowledged changes and erasures")
    if str(policy := info.get("maxmemory_policy")).startswith("allkeys"):
        found.append(f"Redis has maxmemory-policy {policy}, which can evict the feed and erasures")
    return found
