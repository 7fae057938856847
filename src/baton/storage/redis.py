"""The Redis (or Valkey) backend. The server also keeps a ledger of sizes and LRU order, so hosts share one cap."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from typing import Any

from redis import ConnectionPool, RedisError
from redis.connection import parse_url

from baton.errors import SetupError
from baton.storage.buffers import size_bytes_of
from baton.storage.protocol import DEFAULT_CAP_BYTES, Buffers, Key, StoreError

logger = logging.getLogger(__name__)

_VALUE_PREFIX = b"baton:v1:kv:"
_LEDGER = (b"baton:v1:order", b"baton:v1:sizes", b"baton:v1:cap")
_TIMEOUT_S = 2.0
_SEND_BYTES = 1 << 20  # the timeout applies to each send as a whole
_LINE_BYTES = 1024
# An expiry removes what the ledger has lost, and lets a volatile-* policy evict values but not the ledger.
_TTL_S = 30 * 24 * 3600

# Arguments: a cap, its kind, then value names. Records those values' sizes and marks them as used. Then evicts to the
# cap in force, and returns it. Kinds: a "given" cap is recorded. A "fallback" yields to the recorded cap, or else grows
# to fit what is stored. A "once" cap applies to this call alone.
_UPDATE_LEDGER = f"""
local order, sizes, record, cap, kind = KEYS[1], KEYS[2], KEYS[3], tonumber(ARGV[1]), ARGV[2]
if redis.call('EXISTS', order, sizes) == 1 then redis.call('UNLINK', order, sizes) end -- the server evicted the other
local total = tonumber(redis.call('HGET', sizes, 'total') or 0)
local recorded = tonumber(redis.pcall('GET', record))
if kind == 'fallback' then cap = recorded or math.max(cap, total) end
local clock = tonumber(redis.call('ZRANGE', order, -1, -1, 'WITHSCORES')[2] or 0)
local function forget(name)
  total = total - (redis.call('HGET', sizes, name) or 0)
  redis.call('HDEL', sizes, name)
  redis.call('ZREM', order, name)
end
for i = 3, #ARGV do
  local name = ARGV[i]
  local size = tonumber(redis.pcall('STRLEN', name)) or 0
  forget(name)
  if size > 0 then
    total = total + size
    redis.call('HSET', sizes, name, size)
    redis.call('ZADD', order, clock + i, name)
    redis.call('EXPIRE', name, {_TTL_S})
  end
end
while total > cap and redis.call('EXISTS', order) == 1 do
  local name = redis.call('ZRANGE', order, 0, 0)[1]
  redis.call('UNLINK', name)
  forget(name)
end
if redis.call('EXISTS', order) == 1 then redis.call('HSET', sizes, 'total', total) else redis.call('UNLINK', sizes) end
if kind == 'given' and recorded ~= cap then redis.pcall('SET', record, ARGV[1]) end -- a full server may refuse
return cap
"""
_EXIST = "local found = {} for i, name in ipairs(KEYS) do found[i] = redis.call('EXISTS', name) end return found"


class RedisStore:
    def __init__(self, url: str, shown_url: str, cap_bytes: int | None) -> None:
        """If `cap_bytes` is None, the cap last recorded on the server applies."""
        self._shown_url = shown_url
        self._cap_bytes = DEFAULT_CAP_BYTES if cap_bytes is None else cap_bytes  # as of the latest `touch`
        self._cap_kind = "fallback" if cap_bytes is None else "given"
        try:
            options: dict[str, Any] = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S}
            options |= parse_url(url)  # type: ignore[no-untyped-call]
            options |= {"protocol": 2, "decode_responses": False}  # so that nothing arrives but plain replies
            self._pool = ConnectionPool(**options)
            self._pool.connection_class(**self._pool.connection_kwargs)  # checks the options, and does not connect
        except (TypeError, ValueError, RedisError):
            raise SetupError("redis-py refuses an option in --hicache-storage-path; check what follows the ?") from None
        try:
            self.touch([])  # the cap may be smaller than it was
        except StoreError as error:
            logger.warning("%s", error)

    def has(self, keys: Sequence[Key]) -> list[bool]:
        return [bool(found) for found in self._call("EVAL", _EXIST, len(keys), *_names(keys))]

    def read(self, keys: Sequence[Key], targets: Sequence[Buffers]) -> list[bool]:
        if not keys:
            return []
        names, sizes_bytes = _names(keys), [size_bytes_of(target) for target in targets]
        with self._connection() as connection:
            # The range ends one byte past the target: enough to tell an over-long value, however long it is.
            commands = [("GETRANGE", name, 0, size) for name, size in zip(names, sizes_bytes, strict=True)]
            connection.send_packed_command(connection.pack_commands(commands))
            # redis-py's parser would copy each value four times, all with the GIL held.
            with connection._sock.makefile("rb") as replies:
                found_bytes = [_receive(replies, target) for target in targets]
        hits = [found == size for found, size in zip(found_bytes, sizes_bytes, strict=True)]
        damaged = [name for name, hit, found in zip(names, hits, found_bytes, strict=True) if found and not hit]
        with suppress(StoreError):
            self._remove(damaged)  # so that they are written again
        return hits

    def write(self, keys: Sequence[Key], values: Sequence[Buffers]) -> None:
        if self._cap_kind == "fallback":
            self.touch([])  # which finds out the cap in force
        if any(size_bytes_of(value) > self._cap_bytes for value in values):
            raise StoreError("one page is larger than the store; raise --hicache-storage-size")
        names = _names(keys)
        self._change(names, [_packed_set(name, value) for name, value in zip(names, values, strict=True)])

    def touch(self, keys: Sequence[Key]) -> None:
        self._cap_bytes = self._call(*_update_ledger(self._cap_bytes, self._cap_kind, _names(keys)))

    def clear(self) -> None:
        self._call(*_update_ledger(0, "once", []))
        cursor = None
        while cursor != b"0":  # for values that the ledger has lost
            cursor, names = self._call("SCAN", cursor or 0, "MATCH", _VALUE_PREFIX + b"*", "COUNT", 1000)
            self._remove(names)

    def used_bytes(self) -> int:
        return int(self._call("HGET", _LEDGER[1], "total") or 0)

    def close(self) -> None:
        self._pool.disconnect()

    def _remove(self, names: list[bytes]) -> None:
        if names:
            self._change(names, [[b"*2\r\n$6\r\nUNLINK\r\n$%d\r\n%b\r\n" % (len(name), name)] for name in names])

    def _change(self, names: list[bytes], packed_commands: Sequence[Sequence[bytes | memoryview]]) -> None:
        """Run the commands and the ledger's update in one transaction, so a client that dies midway changes nothing."""
        with self._connection() as connection:
            connection.send_command("MULTI")
            for command in packed_commands:
                connection.send_packed_command(command, check_health=False)
            ending = connection.pack_commands([_update_ledger(self._cap_bytes, self._cap_kind, names), ("EXEC",)])
            connection.send_packed_command(ending, check_health=False)
            for _ in range(len(packed_commands) + 2):
                connection.read_response()  # each only says that its command is queued
            for result in connection.read_response():
                if isinstance(result, RedisError):
                    raise result

    def _call(self, *command: object) -> Any:
        with self._connection() as connection:
            connection.send_command(*command)
            return connection.read_response()

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        try:
            connection: Any = self._pool.get_connection()
            try:
                yield connection
            except BaseException:
                connection.disconnect()  # replies may still be on their way
                raise
            finally:
                self._pool.release(connection)
        except (RedisError, OSError, ValueError) as error:
            reason = str(error)
            if password := self._pool.connection_kwargs.get("password"):
                reason = reason.replace(password, "...")  # a server repeats a command that it does not know
            raise StoreError(f"cannot use the store at {self._shown_url}: {reason}") from None


def _names(keys: Sequence[Key]) -> list[bytes]:
    return [_VALUE_PREFIX + key.hex().encode() for key in keys]


def _update_ledger(cap_bytes: int, cap_kind: str, names: list[bytes]) -> tuple[object, ...]:
    return ("EVAL", _UPDATE_LEDGER, len(_LEDGER), *_LEDGER, cap_bytes, cap_kind, *names)


def _packed_set(name: bytes, value: Buffers) -> list[bytes | memoryview]:
    """Encode SET by hand, because redis-py would need the buffers joined, which is a copy."""
    head = b"*3\r\n$3\r\nSET\r\n$%d\r\n%b\r\n$%d\r\n" % (len(name), name, size_bytes_of(value))
    views = [buffer.cast("B") for buffer in value]
    pieces = [view[start : start + _SEND_BYTES] for view in views for start in range(0, len(view), _SEND_BYTES)]
    return [head, *pieces, b"\r\n"]


def _receive(replies: BufferedReader, target: Buffers) -> int:
    """Read a string reply, into `target` if the sizes match. Returns its size, or -1 for a key of another type."""
    line = replies.readline(_LINE_BYTES)
    if line.startswith(b"-WRONGTYPE"):
        return -1
    if not line.startswith(b"$") or not 0 <= (size_bytes := int(line[1:])) <= size_bytes_of(target) + 1:
        raise RedisError(line.decode(errors="replace").strip("-\r\n") or "the server hung up")
    if size_bytes == size_bytes_of(target):
        for buffer in target:
            replies.readinto(buffer)
    else:
        replies.read(size_bytes)
    if replies.read(2) != b"\r\n":
        raise RedisError("the server hung up")
    return size_bytes
