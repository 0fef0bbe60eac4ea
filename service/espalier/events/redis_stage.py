"""The stage in Redis: a stream of entries, and a hash with the pointer, the size and recent batches' IDs."""

from espalier.events import stage
from espalier.events.stage import PAGES, Entry, StageFull, StageState
from espalier.feed.base import Position
from espalier.feed.redis_client import Argument, RedisClient
from espalier.feed.redis_lease import RedisLease

# For scripts, whose first keys are `RedisStage.keys`.
LUA_STAGE = """
local stream, state, lease = KEYS[1], KEYS[2], KEYS[3]
local function size() return tonumber(redis.call('HGET', state, 'size') or 0) end
local function stage(kind, body)
    redis.call('XADD', stream, '*', kind, body)
    redis.call('HSET', state, 'size', size() + #body)
end
"""

# Archiving is what frees memory.
_EVEN_IF_FULL = f"#!lua flags=allow-oom\n{LUA_STAGE}"

# The IDs of batches lie in a ring, in which each new one takes the place of the oldest.
_APPEND_PAGES = f"""{LUA_STAGE}
local kind, body, batch, most, places = ARGV[1], ARGV[2], 'batch:' .. ARGV[3], ARGV[4], ARGV[5]
if redis.call('HEXISTS', state, batch) == 1 then return 1 end
if size() >= tonumber(most) then return 0 end
stage(kind, body)
local place = ((redis.call('HGET', state, 'place') or 0) + 1) % places
local oldest = redis.call('HGET', state, 'ring:' .. place)
if oldest then redis.call('HDEL', state, oldest) end
redis.call('HSET', state, 'place', place, 'ring:' .. place, batch, batch, '')
return 1
"""

_COMMIT = f"""{_EVEN_IF_FULL}
local holder, parent, pointer, first_kept, dropped = unpack(ARGV)
if redis.call('GET', lease) ~= holder or (redis.call('HGET', state, 'pointer') or '') ~= parent then
    return 0
end
redis.call('XTRIM', stream, 'MINID', first_kept)
local left = redis.call('XLEN', stream) == 0 and 0 or math.max(0, size() - dropped)
redis.call('HSET', state, 'pointer', pointer, 'size', left)
return 1
"""


class RedisStage(RedisLease):
    def __init__(self, client: RedisClient, prefix: str) -> None:
        self._stream, self._state = f"{prefix}:log", f"{prefix}:log:state"
        self.keys = self._stream, self._state, f"{prefix}:log:lease"
        # The holder builds on the last commit, so a failover must not lose that.
        super().__init__(client, self.keys[2], confirmed=True)

    def append_pages(self, batch_id: str, body: bytes) -> None:
        limits = stage.MOST_BYTES[PAGES], stage.REMEMBERED_BATCHES
        if not self._write(_APPEND_PAGES, PAGES, body, batch_id, *limits):
            raise StageFull(PAGES)

    def state(self) -> StageState:
        pointer, size = self._client.call("HMGET", self._state, "pointer", "size")
        return StageState((pointer or b"").decode(), int(size or 0))

    def read(self, after: Position, most: int) -> list[Entry]:
        return [
            Entry(Position.parse(id.decode()), kind.decode(), body)
            for id, fields in self._client.call("XRANGE", self._stream, f"({after}", "+", "COUNT", most)
            for kind, body in fields.items()
        ]

    def commit(self, holder: str, parent: str, pointer: str, through: Position, size: int) -> bool:
        first_kept = Position(through.millis, through.sequence + 1)
        return self._write(_COMMIT, holder, parent, pointer, str(first_kept), size)

    def _write(self, script: str, *arguments: Argument) -> bool:
        return bool(self._client.write("EVAL", script, len(self.keys), *self.keys, *arguments))
