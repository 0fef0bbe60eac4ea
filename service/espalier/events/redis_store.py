"""Histories in Redis: one string a user, which Redis itself expires, and one for each erasure record."""

import math
import re
from collections.abc import Sequence

from espalier.errors import InvalidInput
from espalier.events import stage
from espalier.events.redis_stage import LUA_STAGE, RedisStage
from espalier.events.store import Stored, Write, hash_of
from espalier.feed.redis_client import RedisClient

# After the stage's, KEYS are each user's history and erasure. After four settings, ARGV is each user's old
# two records, new two, and part of the entry. It returns the indexes of the users whose records had changed,
# which it leaves alone, or nil if the stage is full. At maxmemory, Redis lets a script go on writing once it
# has deleted a key, so an erasure still goes through. Any other call is refused at its first write.
_COMPARE_AND_SET = f"""{LUA_STAGE}
local lifetime, kind, together, most = ARGV[1], ARGV[2], ARGV[3] == '1', tonumber(ARGV[4])
if most and size() >= most then return nil end
local sound, conflicts, logged = {{}}, {{}}, {{}}
for i = 0, (#KEYS - 3) / 2 - 1 do
    local found = redis.call('MGET', KEYS[2 * i + 4], KEYS[2 * i + 5])
    local same = (found[1] or '') == ARGV[5 * i + 5] and (found[2] or '') == ARGV[5 * i + 6]
    table.insert(same and sound or conflicts, i)
end
if together and #conflicts > 0 then return conflicts end
for _, i in ipairs(sound) do
    local history, erasure = KEYS[2 * i + 4], KEYS[2 * i + 5]
    local old_history, old_erasure, new_history, new_erasure, part = unpack(ARGV, 5 * i + 5, 5 * i + 9)
    if new_history == '' then
        redis.call('DEL', history)
    elseif new_history ~= old_history then
        redis.call('SET', history, new_history, 'PX', lifetime)
    end
    if new_erasure ~= old_erasure then
        redis.call('SET', erasure, new_erasure)
    end
    table.insert(logged, part)
end
if #sound > 0 then stage(kind, table.concat(logged)) end
return conflicts
"""

_SCANS = 64  # For one page of users, which may then be short: other keys can be most of the server's.


class RedisHistories:
    def __init__(self, client: RedisClient, namespace: str) -> None:
        self._client = client
        self._prefix = f"{{{namespace}:feed}}"
        self.stage = RedisStage(client, self._prefix)

    def histories(self, users: Sequence[str]) -> list[bytes | None]:
        return list(self._client.call("MGET", *map(self._history_key, users)))

    def get(self, users: Sequence[str]) -> list[Stored]:
        records = self._client.call("MGET", *self._keys(users))
        return list(map(Stored, records[::2], records[1::2]))

    def compare_and_set(self, writes: Sequence[Write], seconds: float, kind: str) -> list[str]:
        keys = [*self.stage.keys, *self._keys([write.user for write in writes])]
        most = stage.MOST_BYTES.get(kind, "") if writes else ""
        settings = math.ceil(1000 * seconds), kind, int(kind == stage.MOVE), most
        records = [record or b"" for write in writes for record in (*write.old, *write.new, write.logged)]
        conflicts = self._client.write("EVAL", _COMPARE_AND_SET, len(keys), *keys, *settings, *records)
        if conflicts is None:
            raise stage.StageFull(kind)
        return [writes[position].user for position in conflicts]

    def users(self, cursor: str | None, most: int) -> tuple[list[str], str | None]:
        """Redis takes a count only as a hint, so a very small `most` may be passed by a few."""
        if cursor and not (re.fullmatch("[0-9]{1,20}", cursor) and int(cursor) < 2**64):
            raise InvalidInput("it is not one that this call gave").at("cursor")
        users: list[str] = []
        prefix, position = self._history_key("").encode(), int(cursor or 0)
        for _ in range(_SCANS):
            count = min(1000, max(1, (most - len(users)) // 2))
            following, keys = self._client.call("SCAN", position, "MATCH", prefix + b"*", "COUNT", count)
            if users and len(users) + len(keys) > most:
                break
            users += [key.removeprefix(prefix).decode() for key in keys]
            if not (position := following) or len(users) >= most:
                break
        return users, str(position) if position else None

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
