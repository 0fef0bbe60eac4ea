"""The one way to Redis, for the feed and for histories."""

from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from espalier.errors import InvalidInput, StoreUnavailable

TIMEOUT_SECONDS = 3.0

Argument = str | bytes | int


class RedisClient:
    """Gives up on a stalled link, and never repeats a command whose reply was lost.

    `flag` is the option that gave the URL, for messages.
    """

    def __init__(self, url: str, flag: str, allow_volatile: bool) -> None:
        self._flag, self._allow_volatile = flag, allow_volatile
        try:
            self._client = redis.Redis.from_url(
                url,
                protocol=2,
                retry=Retry(NoBackoff(), 0),
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=TIMEOUT_SECONDS,
            )
        except ValueError:  # Its text may quote the URL, and so a password.
            raise InvalidInput(f"{flag} takes a URL such as redis://localhost:6379/0") from None

    def call(self, *command: Argument) -> Any:
        try:
            return self._client.execute_command(*command)
        except redis.RedisError as error:
            raise StoreUnavailable(f"Redis is unavailable: {error}") from None

    def write(self, *command: Argument) -> Any:
        """A command whose effect is acknowledged to a user."""
        return self.call(*command)

    def check(self) -> list[str]:
        """The ways in which this server, as it is set up, can lose an acknowledged write."""
        info = self.call("INFO")
        found = []
        if not info.get("aof_enabled"):
            found.append("Redis has appendonly off, so its restart loses the changes since the last version")
        elif (fsync := self._fsync_policy()) != "always":
            found.append(f"Redis has appendfsync {fsync}, so a crash of its host can lose the latest changes")
        if str(info.get("maxmemory_policy")).startswith("allkeys"):
            found.append(f"Redis has maxmemory-policy {info['maxmemory_policy']}, which can evict the feed")
        return found

    def close(self) -> None:
        self._client.close()

    def _fsync_policy(self) -> str:
        try:
            return str(self.call("CONFIG GET", "appendfsync").get("appendfsync", "unknown"))
        except StoreUnavailable:  # Hosted services forbid CONFIG.
            return "unknown"
