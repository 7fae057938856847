"""The Mooncake Store backend. A master keeps the keys and evicts, and values lie in memory that clients contribute."""

import logging
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from baton.errors import SetupError
from baton.runtime import net
from baton.storage.buffers import gather, scatter, size_bytes_of
from baton.storage.mooncake_client import STAGING_BYTES, MooncakeClient
from baton.storage.protocol import Buffers, Key, StoreError

logger = logging.getLogger(__name__)

_PREFIX = "baton:v1:kv:"
_TIMEOUT_S = 3.0
_CONNECT_TIMEOUT_S = 10.0
_SLOWEST_BYTES_PER_S = 20e6
_BATCH_BYTES = 16 << 20
_BATCH_VALUES = 256  # Mooncake's queue for a peer overflows at a thousand or two
_NO_SPACE, _TOO_LONG, _BEING_WRITTEN = -200, -600, -705
_MASTER_FAILURES = range(-999, -899)


@dataclass
class _KeyBatch:
    """Values that lie end to end in the staging memory."""

    names: list[str] = field(default_factory=list)
    values: list[Buffers] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    sizes_bytes: list[int] = field(default_factory=list)
    total_bytes: int = 0

    def add(self, name: str, value: Buffers) -> None:
        self.names.append(name)
        self.values.append(value)
        self.offsets.append(self.total_bytes)
        self.sizes_bytes.append(size_bytes_of(value))
        self.total_bytes += self.sizes_bytes[-1]

    def move(self, client: MooncakeClient, method: str) -> list[int]:
        timeout_s = _TIMEOUT_S + self.total_bytes / _SLOWEST_BYTES_PER_S
        return list(client.call(method, self.names, self.offsets, self.sizes_bytes, timeout_s=timeout_s))


class MooncakeStore:
    def __init__(self, master: tuple[str, int], segment_bytes: int, own_host: str) -> None:
        self._master = master
        self._segment_bytes = segment_bytes
        self._own_host = own_host
        self._lock = threading.Lock()
        self._client: MooncakeClient | None = None
        # holds the contributed memory, so that killing a stuck client loses no values
        self._segment_client: MooncakeClient | None = None
        logger.warning(
            "Mooncake listens on all interfaces and asks for no key: whoever reaches its ports can read and write the "
            "stored pages, so keep this worker behind a firewall"
        )
        try:
            self._connect()
        except ImportError as error:
            raise SetupError(f"Mooncake does not load ({error}); it needs libibverbs1, libnuma1 and libcurl4") from None
        except OSError as error:
            logger.warning("%s", self._failure(net.describe(error)))

    def has(self, keys: Sequence[Key]) -> list[bool]:
        if not keys:
            return []
        with self._locked_client() as client:
            codes = client.call("exist", [_name(key) for key in keys], timeout_s=_TIMEOUT_S)
        self._check([code for code in codes if code < 0])
        return [code == 1 for code in codes]

    def read(self, keys: Sequence[Key], targets: Sequence[Buffers]) -> list[bool]:
        return [hit for batch in _batches(keys, targets) for hit in self._read_batch(batch)]

    def write(self, keys: Sequence[Key], values: Sequence[Buffers]) -> None:
        latest = dict(zip(keys, values, strict=True))
        for batch in _batches(list(latest), list(latest.values())):
            with self._locked_client() as client:
                for value, offset in zip(batch.values, batch.offsets, strict=True):
                    gather(value, client.staging[offset:])
                codes = batch.move(client, "put")
            self._check([code for code in codes if code not in (0, _BEING_WRITTEN)])

    def touch(self, keys: Sequence[Key]) -> None:
        self.has(keys)  # renews their leases, and the master evicts the oldest lease first

    def clear(self) -> None:
        with self._locked_client() as client:
            code = client.call("remove_matching", f"^{_PREFIX}", timeout_s=_CONNECT_TIMEOUT_S)
        self._check([code] if code < 0 else [])

    def used_bytes(self) -> None:
        return None

    def close(self) -> None:
        with self._lock:
            for client in (self._client, self._segment_client):
                if client:
                    client.close()

    def _read_batch(self, batch: _KeyBatch) -> list[bool]:
        hits, damaged = [], []
        with self._locked_client() as client:
            codes = batch.move(client, "get")
            self._check([code for code in codes if code in _MASTER_FAILURES])
            for number, code in enumerate(codes):
                hits.append(code == batch.sizes_bytes[number])
                if hits[-1]:
                    scatter(client.staging[batch.offsets[number] :], batch.values[number])
                elif code >= 0 or code == _TOO_LONG:
                    damaged.append(batch.names[number])
            if damaged:
                client.call("remove", damaged, timeout_s=_TIMEOUT_S)  # so that they are written again
        return hits

    @contextmanager
    def _locked_client(self) -> Iterator[MooncakeClient]:
        if not self._lock.acquire(timeout=_CONNECT_TIMEOUT_S):
            raise self._failure("it stays busy")
        try:
            yield self._connect()
        except (OSError, ImportError) as error:
            raise self._failure(net.describe(error)) from None
        finally:
            self._lock.release()

    def _connect(self) -> MooncakeClient:
        if self._segment_bytes and not (self._segment_client and self._segment_client.is_running):
            self._segment_client = self._start(self._segment_bytes)
        if not (self._client and self._client.is_running):
            self._client = self._start(0)
        return self._client

    def _start(self, segment_bytes: int) -> MooncakeClient:
        socket.create_connection(self._master, _TIMEOUT_S).close()  # far cheaper than a process that finds no master
        client = MooncakeClient(self._own_host)
        master = net.host_and_port(*self._master)
        if code := client.call("connect", master, self._own_host, segment_bytes, timeout_s=_CONNECT_TIMEOUT_S):
            client.close()
            raise OSError(f"its client does not start (code {code})")
        return client

    def _check(self, failures: list[int]) -> None:
        if not failures:
            return
        if failures[0] == _NO_SPACE:
            raise self._failure("it has no room; lend it more memory with --hicache-storage-size")
        raise self._failure("its master does not answer" if failures[0] in _MASTER_FAILURES else f"code {failures[0]}")

    def _failure(self, reason: str) -> StoreError:
        return StoreError(f"cannot use the store at mooncake://{net.host_and_port(*self._master)}: {reason}")


def _name(key: Key) -> str:
    return _PREFIX + key.hex()


def _batches(keys: Sequence[Key], values: Sequence[Buffers]) -> Iterator[_KeyBatch]:
    batch = _KeyBatch()
    for key, value in zip(keys, values, strict=True):
        batch.add(_name(key), value)
        if batch.total_bytes > STAGING_BYTES:
            raise StoreError("one page is too large for Mooncake; pass another --hicache-storage-backend")
        if batch.total_bytes >= _BATCH_BYTES or len(batch.names) == _BATCH_VALUES:
            yield batch
            batch = _KeyBatch()
    if batch.names:
        yield batch
