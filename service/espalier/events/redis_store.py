"""Histories in Redis: one string a user, which Redis itself expires, and one for each erased user."""

import math
from collections.abc import Sequence

from espalier.events.store import Stored, Write, hash_of
from espalier.feed.redis_client import RedisClient

# KEYS are each user's history and erasure. ARGV is the lifetime, then each user's old two records and new
# two. It returns the indexes of the users whose records had changed, which it leaves alone. At maxmemory,
# Redis lets a script go on writing once it has deleted a key, so an erasure still goes through.
_COMPARE_AND_SET = """
local conflicts = {}
for i = 0, #KEYS / 2 - 1 do
    local history, erasure = KEYS[2 * i + 1], KEYS[2 * i + 2]
    local old_history, old_erasure, new_history, new_erasure = unpack(ARGV, 4 * i + 2, 4 * i + 5)
    local found = redis.call('MGET', history, erasure)
    if (found[1] or '') ~= old_history or (found[2] or '') ~= old_erasure then
        conflicts[#conflicts + 1] = i
    else
        if new_history == '' then
            redis.call('DEL', history)
        else
            redis.call('SET', history, new_history, 'PX', ARGV[1])
        end
        if new_erasure ~= old_erasure then
            redis.call('SET', erasure, new_erasure)
        end
    end
end
return conflicts
"""


class RedisHistories:
    def __init__(self, client: RedisClient, namespace: str) -> None:
        self._client = client
        self._prefix = f"{{{namespace}:feed}}"

    def histories(self, users: Sequence[str]) -> list[bytes | None]:
        return list(self._client.call("MGET", *map(self._history_key, users)))

    def get(self, users: Sequence[str]) -> list[Stored]:
        records = self._client.call("MGET", *self._keys(users))
        return list(map(Stored, records[::2], records[1::2]))

    def compare_and_set(self, writes: Sequence[Write], seconds: float) -> list[str]:
        keys = self._keys([write.user for write in writes])
        records = [record or b"" for write in writes for record in (*write.old, *write.new)]
        conflicts = self._client.write(
            "EVAL", _COMPARE_AND_SET, len(keys), *keys, math.ceil(1000 * seconds), *records
        )
        return [writes[position].user for position in conflicts]

    def purge(self) -> None:
        """Redis rewrites its files on a schedule of its own."""

    def check(self) -> list[str]:
        return self._client.check()

    def warnings(self) -> list[str]:
        return []

    def close(self) -> None:
        self._client.close()

    def _history_key(self, user: str) -> str:
        return f"{self._prefix}:history:{user}"

    def _keys(self, users: Sequence[str]) -> list[str]:
        return [
            key
            for user in users
            for key in (self._history_key(user), f"{self._prefix}:erasure:{hash_of(user).hex()}")
        ]
