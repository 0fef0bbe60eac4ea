"""Histories in Redis: one string a user, which Redis itself expires."""

import math
from collections.abc import Sequence
from typing import Any

import redis

from espalier.errors import InvalidInput, StoreUnavailable
from espalier.inventory.redis_log import connect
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
    def __init__(self, url: str, namespace: str) -> None:
        try:
            self._client = connect(url)
        except InvalidInput:
            raise InvalidInput(
                "--redis and --history-redis take a URL such as redis://localhost:6379/0"
            ) from None
        self._prefix = f"{{{namespace}:feed}}:history:"

    def get(self, users: Sequence[str]) -> list[bytes | None]:
        return list(self._call("MGET", *[self._prefix + user for user in users]))

    def swap(self, swaps: Sequence[Swap], seconds: float) -> list[str]:
        keys = [self._prefix + swap.user for swap in swaps]
        records = [record for swap in swaps for record in (swap.old or b"", swap.new)]
        lost = self._call("EVAL", _SWAP, len(keys), *keys, math.ceil(1000 * seconds), *records)
        return [swaps[position].user for position in lost]

    def delete(self, user: str) -> None:
        self._call("DEL", self._prefix + user)

    def close(self) -> None:
        self._client.close()

    def _call(self, *command: str | bytes | int) -> Any:
        try:
            return self._client.execute_command(*command)
        except redis.RedisError as error:
            raise StoreUnavailable(f"the Redis that holds histories is unavailable: {error}") from None
