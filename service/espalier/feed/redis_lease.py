"""A lease in Redis: a key that holds its holder's token, and expires."""

from espalier.feed.redis_client import RedisClient

# Builds and archiving are what frees memory, so a lease must be had even at maxmemory.
_ACQUIRE = """#!lua flags=allow-oom
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""
_RELEASE = """#!lua flags=allow-oom
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end
"""


class RedisLease:
    def __init__(self, client: RedisClient, key: str, confirmed: bool = False) -> None:
        """If `confirmed`, taking it waits until a replica of Redis has it, and so all that came before."""
        self._client, self._key = client, key
        self._send = client.write if confirmed else client.call_unchecked

    def acquire(self, holder: str, seconds: float) -> bool:
        return bool(self._send("EVAL", _ACQUIRE, 1, self._key, holder, max(1, round(1000 * seconds))))

    def release(self, holder: str) -> None:
        self._client.call_unchecked("EVAL", _RELEASE, 1, self._key, holder)
