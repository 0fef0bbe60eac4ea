"""The log on a Redis Stream, which any client can add to and many workers can follow."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from espalier.inventory.log import PAGE_BYTES, PAGE_ENTRIES, Entry, Head, Log, Page, Position
from espalier.inventory.redis_client import RedisClient
from espalier.inventory.redis_url import TIMEOUT_SECONDS

# Every script gets the same keys. Redis does not undo a failed script, so each one
# does first the write that can be refused.
_KEYS = "local feed, state, lease = unpack(KEYS)\n"

_READ = """
local after, most_entries, most_bytes = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local info = {['entries-added'] = 0, length = 0}
if redis.call('EXISTS', feed) == 1 then
    local flat = redis.call('XINFO', 'STREAM', feed)
    info = {}
    for i = 1, #flat, 2 do info[flat[i]] = flat[i + 1] end
    if not info['entries-added'] then return redis.error_reply('ERR the feed needs Redis 7.0 or later') end
end
local entries, bytes, from, chunk = {}, 0, after, 16
local more = after ~= info['last-generated-id']
while more and #entries < most_entries and bytes < most_bytes do
    local found = redis.call('XRANGE', feed, '(' .. from, '+', 'COUNT', chunk)
    more = #found == chunk
    for _, entry in ipairs(found) do
        if bytes >= most_bytes then more = true break end
        for _, text in ipairs(entry[2]) do bytes = bytes + #text end
        entries[#entries + 1], from = entry, entry[1]
    end
end
local store, active, epoch = unpack(redis.call('HMGET', state, 'store', 'active', 'epoch'))
return {
    store or '', active or '', info['entries-added'], info.length,
    {epoch or '0-0', info['recorded-first-entry-id'] or '0-0', info['last-generated-id'] or '0-0',
     info['max-deleted-entry-id'] or '0-0'},
    #redis.call('XRANGE', feed, after, after), entries, more and 1 or 0}
"""

_ACQUIRE = """
if (redis.call('GET', lease) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', lease, ARGV[1], 'PX', ARGV[2])
return 1
"""

_RELEASE = "if redis.call('GET', lease) == ARGV[1] then redis.call('DEL', lease) end"

_PUBLISH = """
local holder, parent, store, name = unpack(ARGV, 1, 4)
if redis.call('GET', lease) ~= holder or (redis.call('HGET', state, 'active') or '') ~= parent then
    return 0
end
redis.call('XADD', feed, '*', unpack(ARGV, 5))
redis.call('HSET', state, 'store', store, 'active', name)
return 1
"""

_RESTORE = """
local store, active = unpack(redis.call('HMGET', state, 'store', 'active'))
if (store or ARGV[1]) == ARGV[1] and (active or '') < ARGV[2] then
    redis.call('HSET', state, 'store', ARGV[1], 'active', ARGV[2])
end
"""

_BEGIN_EPOCH = """
if (redis.call('HGET', state, 'epoch') or '0-0') ~= ARGV[1] then return end
local epoch = redis.call('XADD', feed, '*', unpack(ARGV, 3))
if tonumber(string.match(epoch, '%d+')) < tonumber(ARGV[2]) then  -- This server's clock is behind.
    epoch = redis.call('XADD', feed, ARGV[2] .. '-0', unpack(ARGV, 3))
end
redis.call('HSET', state, 'epoch', epoch)
"""


class RedisLog(Log):
    def __init__(self, client: RedisClient, namespace: str) -> None:
        self._client = client
        self._feed = f"{namespace}:feed"
        self._keys = (self._feed, f"{{{self._feed}}}:state", f"{{{self._feed}}}:lease")

    def append(self, fields: Mapping[str, str]) -> Position:
        return _position(self._client.write("XADD", self._feed, "*", *chain(*fields.items())))

    def read(self, after: Position, most: int = PAGE_ENTRIES) -> Page:
        reply = self._run(_READ, str(after), most, PAGE_BYTES)
        store_id, active, added, length, positions, anchored, found, more = reply
        epoch, first, last, deleted = map(_position, positions)
        head = Head(store_id.decode(), active.decode(), epoch, added, added - length, first, last, deleted)
        entries = [Entry(_position(id), dict(zip(flat[::2], flat[1::2], strict=True))) for id, flat in found]
        return Page(head, bool(anchored), entries, bool(more))

    def wait(self, after: Position, seconds: float) -> None:
        millis = max(1, round(1000 * min(seconds, TIMEOUT_SECONDS / 2)))
        self._client.call("XREAD", "COUNT", 1, "BLOCK", millis, "STREAMS", self._feed, str(after))

    def trim(self, before: Position) -> None:
        self._client.call("XTRIM", self._feed, "MINID", str(before))

    def acquire(self, holder: str, seconds: float) -> bool:
        return bool(self._run(_ACQUIRE, holder, max(1, round(1000 * seconds))))

    def release(self, holder: str) -> None:
        self._run(_RELEASE, holder)

    def publish(self, holder: str, parent: str, store_id: str, name: str, fields: Mapping[str, str]) -> bool:
        command = self._script(_PUBLISH, holder, parent, store_id, name, *chain(*fields.items()))
        return bool(self._client.write(*command))

    def restore(self, store_id: str, name: str) -> None:
        self._run(_RESTORE, store_id, name)

    def begin_epoch(self, seen: Position, after: Position, fields: Mapping[str, str]) -> None:
        self._run(_BEGIN_EPOCH, str(seen), after.millis + 1, *chain(*fields.items()))

    def confirm(self) -> None:
        self._client.write("XLEN", self._feed)

    def warnings(self) -> list[str]:
        return self._client.check()

    def close(self) -> None:
        self._client.close()

    def _run(self, script: str, *arguments: str | int) -> Any:
        return self._client.call(*self._script(script, *arguments))

    def _script(self, script: str, *arguments: str | int) -> tuple[str | int, ...]:
        # EVAL, not EVALSHA: Redis caches the script all the same, and a restart needs no special case.
        return ("EVAL", _KEYS + script, len(self._keys), *self._keys, *arguments)


def _position(id: bytes) -> Position:
    millis, sequence = id.split(b"-")
    return Position(int(millis), int(sequence))
