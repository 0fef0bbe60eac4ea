"""Histories in Redis: one string a user, which Redis itself expires."""

import math
from collections.abc import Sequence

from espalier.inventory.redis_client import RedisClient
from espalier.serving.histories.store import Swap

# ARGV is the lifetime, then each key's old and new record. It returns the positions that it left alone.
_SWAP = """
local lost = {}
for i, key in ipairs(KEYS) do
    if (redis.call('GET', key) or '') == ARGV[2 * i] then
        redis.call('SET', key, ARGV[2 * i + 1], 'PX', ARGV[1])
    else
        lost[#lost + 1] = i - 1
    end
end
return lost
"""


class RedisStore:
    def __init__(self, client: RedisClient, namespace: str) -> None:
        self._client = client
        self._prefix = f"{{{namespace}:feed}}:history:"

    def get(self, users: Sequence[str]) -> list[bytes | None]:
        return list(self._client.call("MGET", *[self._prefix + user for user in users]))

    def swap(self, swaps: Sequence[Swap], seconds: float) -> list[str]:
        keys = [self._prefix + swap.user for swap in swaps]
        records = [record for swap in swaps for record in (swap.old or b"", swap.new)]
        lost = self._client.write("EVAL", _SWAP, len(keys), *keys, math.ceil(1000 * seconds), *records)
        return [swaps[position].user for position in lost]

    def delete(self, user: str) -> None:
        self._client.write("DEL", self._prefix + user)

    def close(self) -> None:
        self._client.close()
