"""The feed on a Redis Stream, which any client can add to and many workers can follow."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from espalier.errors import StoreUnavailable
from espalier.feed.base import CHUNK_BYTES, CHUNK_ENTRIES, Chunk, Entry, Feed, FeedState, Position
from espalier.feed.redis_client import LUA_HAS_REPLICA, LUA_INFO, Argument, RedisClient, RedisFull
from espalier.feed.redis_lease import RedisLease
from espalier.feed.redis_url import TIMEOUT_SECONDS

# Every script gets the same keys. Redis does not undo a failed script, so each one
# does first the write that can be refused.
_KEYS = "local feed, state, lease, replicated = unpack(KEYS)\n"

# Only a build and its trim free memory, so their few bytes must be written even at maxmemory.
_EVEN_IF_FULL = "#!lua flags=allow-oom\n" + _KEYS

# `run` is the server's run ID, which a restart changes, then 1 if it has an append-only file or else 0.
# It is empty where INFO is forbidden.
_RUN = f"""{LUA_INFO}
local about = info('server', 'persistence')
local run = (string.match(about, 'run_id:(%x+)') or '') .. (string.match(about, 'aof_enabled:(%d)') or '')
"""

# XINFO and XRANGE copy whole entries, however large. So a poll returns early if there is no new entry and
# the feed's `summary` is as the caller last saw it, and entries are read one by one until the chunk is full.
_READ = f"""{_KEYS}{_RUN}
local after, most_entries, most_bytes, known = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4]
local store, active, epoch, last_run = unpack(redis.call('HMGET', state, 'store', 'active', 'epoch', 'run'))
store, active, epoch = store or '', active or '', epoch or '0-0'
local length = redis.call('XLEN', feed)
local summary = table.concat({{store, active, epoch, run, length}}, ' ')
local function following(id) return redis.call('XRANGE', feed, '(' .. id, '+', 'COUNT', 1)[1] end
local entry = following(after)
if not entry and length > 0 and summary == known then return false end

local restarted = false
if run ~= '' and run ~= last_run then
    restarted = last_run and last_run:sub(1, -2) ~= run:sub(1, -2) and last_run:sub(-1) .. run:sub(-1) ~= '11'
    if not restarted then redis.pcall('HSET', state, 'run', run) end
end
local stream = {{}}
if redis.call('EXISTS', feed) == 1 then
    local flat = redis.call('XINFO', 'STREAM', feed, 'FULL', 'COUNT', 1)
    for i = 1, #flat, 2 do stream[flat[i]] = flat[i + 1] end
end
local entries, bytes, more = {{}}, 0, false
while entry do
    for _, text in ipairs(entry[2]) do bytes = bytes + #text end
    entries[#entries + 1] = entry
    if #entries >= most_entries or bytes >= most_bytes then
        more = entry[1] ~= stream['last-generated-id']
        break
    end
    entry = following(entry[1])
end
return {{
    summary, store, active, stream['entries-added'] or 0, length, restarted and 1 or 0,
    {{epoch, stream['recorded-first-entry-id'] or '0-0', stream['last-generated-id'] or '0-0',
     stream['max-deleted-entry-id'] or '0-0'}},
    #redis.call('XRANGE', feed, after, after), entries, more and 1 or 0,
    (redis.call('EXISTS', replicated) == 1 or {LUA_HAS_REPLICA}) and 1 or 0}}
"""

# The server's `run`, if it has an entry at that position.
_RUN_IF_HELD = _KEYS + _RUN + "return #redis.call('XRANGE', feed, ARGV[1], ARGV[1]) == 1 and run"

# At maxmemory Redis refuses a script that starts with `#!lua`, which is how this one detects it. A large
# entry can be refused well below maxmemory, since its own bytes count, so its sender then sets `full`.
_IS_FULL = f"#!lua\n{_KEYS}return redis.call('HEXISTS', state, 'full')"
_NOTE_FULL = _EVEN_IF_FULL + "redis.call('HSET', state, 'full', '')"
_TRIM = _EVEN_IF_FULL + "redis.call('XTRIM', feed, 'MINID', ARGV[1]) redis.call('HDEL', state, 'full')"

_PUBLISH = f"""{_EVEN_IF_FULL}
local holder, parent, store, name = unpack(ARGV, 1, 4)
if redis.call('GET', lease) ~= holder or (redis.call('HGET', state, 'active') or '') ~= parent then
    return 0
end
redis.call('XADD', feed, '*', unpack(ARGV, 5))
redis.call('HSET', state, 'store', store, 'active', name)
return 1
"""

_RESTORE = f"""{_EVEN_IF_FULL}
local store, active = unpack(redis.call('HMGET', state, 'store', 'active'))
if (store or ARGV[1]) == ARGV[1] and (active or '') <= ARGV[2] then
    redis.call('HSET', state, 'store', ARGV[1], 'active', ARGV[2])
end
"""

_BEGIN_EPOCH = f"""{_EVEN_IF_FULL}{_RUN}
if (redis.call('HGET', state, 'epoch') or '0-0') ~= ARGV[1] then return end
local epoch = redis.call('XADD', feed, '*', unpack(ARGV, 3))
if tonumber(string.match(epoch, '%d+')) < tonumber(ARGV[2]) then  -- This server's clock is behind.
    epoch = redis.call('XADD', feed, ARGV[2] .. '-0', unpack(ARGV, 3))
end
redis.call('HSET', state, 'epoch', epoch)
if run ~= '' then redis.call('HSET', state, 'run', run) end
"""


class _End(NamedTuple):
    """The cached result of a read at the feed's end. It holds while `connects` and `summary` do."""

    connects: int
    summary: bytes
    chunk: Chunk


class RedisFeed(RedisLease, Feed):
    def __init__(self, client: RedisClient, namespace: str) -> None:
        self._feed = f"{namespace}:feed"
        self._keys = (self._feed, f"{{{self._feed}}}:state", f"{{{self._feed}}}:lease", client.replicated_key)
        self._end: _End | None = None
        super().__init__(client, self._keys[2])

    def append(self, fields: Mapping[str, str]) -> Position:
        try:
            return _position(self._client.write("XADD", self._feed, "*", *chain(*fields.items())))
        except RedisFull:
            with suppress(StoreUnavailable):
                self._run(_NOTE_FULL)
            raise

    def read(self, after: Position, most: int = CHUNK_ENTRIES) -> Chunk:
        if (end := self._end) and end.chunk.state.last == after:
            connects = self._client.connects
            if reply := self._run(_READ, str(after), most, CHUNK_BYTES, end.summary):
                return self._chunk(after, connects, reply)
            if end.connects == self._client.connects:
                return end.chunk
        return self._chunk(after, self._client.connects, self._run(_READ, str(after), most, CHUNK_BYTES, ""))

    def wait(self, after: Position, seconds: float) -> None:
        millis = max(1, round(1000 * min(seconds, TIMEOUT_SECONDS / 2)))
        self._client.call_unchecked("XREAD", "COUNT", 1, "BLOCK", millis, "STREAMS", self._feed, str(after))

    def trim(self, before: Position) -> None:
        self._run(_TRIM, str(before))

    def is_full(self) -> bool:
        try:
            return bool(self._run(_IS_FULL))
        except RedisFull:
            return True

    def publish(self, holder: str, parent: str, store_id: str, name: str, fields: Mapping[str, str]) -> bool:
        command = self._script(_PUBLISH, holder, parent, store_id, name, *chain(*fields.items()))
        return bool(self._client.write(*command))

    def restore(self, store_id: str, name: str) -> None:
        self._run(_RESTORE, store_id, name)

    def begin_epoch(self, seen: Position, after: Position, fields: Mapping[str, str]) -> None:
        self._run(_BEGIN_EPOCH, str(seen), after.millis + 1, *chain(*fields.items()))

    def confirm(self) -> None:
        self._client.write("XLEN", self._feed)

    def confirm_read(self, source: str, position: Position) -> bool:
        run = self._client.call_confirmed(*self._script(_RUN_IF_HELD, str(position)))
        return run is not None and self._source(run) == source

    def warnings(self) -> list[str]:
        return self._client.check()

    def close(self) -> None:
        self._client.close()

    def _chunk(self, after: Position, connects: int, reply: list[Any]) -> Chunk:
        summary, store_id, pointer, added, length, restarted, positions, anchored, found, more, replicated = (
            reply
        )
        epoch, first, last, deleted = map(_position, positions)
        counts = added, added - length
        state = FeedState(
            store_id.decode(), pointer.decode(), epoch, *counts, first, last, deleted, bool(restarted)
        )
        entries = [Entry(_position(id), dict(zip(flat[::2], flat[1::2], strict=True))) for id, flat in found]
        source = self._source(summary.split(b" ")[3])
        chunk = Chunk(state, bool(anchored), entries, bool(more), source, confirmed=not replicated)
        if last == (entries[-1].position if entries else after):
            at_end = replace(chunk, anchored=bool(entries or anchored), entries=[], more=False)
            self._end = _End(connects, summary, at_end)
        return chunk

    def _source(self, run: bytes) -> str:
        return f"{self._client.connects} {run.decode()}"

    def _run(self, script: str, *arguments: Argument) -> Any:
        return self._client.call_unchecked(*self._script(script, *arguments))

    def _script(self, script: str, *arguments: Argument) -> tuple[Argument, ...]:
        # EVAL, not EVALSHA: Redis caches the script all the same, and a restart needs no special case.
        return ("EVAL", script, len(self._keys), *self._keys, *arguments)


def _position(id: bytes) -> Position:
    millis, sequence = id.split(b"-")
    return Position(int(millis), int(sequence))
