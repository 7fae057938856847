"""One ordered connection that carries typed messages, each of which may be followed by raw bytes."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NoReturn, TypeVar

import msgspec

from baton.runtime.net import describe

_LENGTH_BYTES = 4
_MAX_UNAUTHENTICATED_MESSAGE_BYTES = 512
_MAX_MESSAGE_BYTES = 256 * 2**20
_MAX_BUFFERS_PER_SEND = 1024  # the system's limit for one call
_ENOUGH_BYTES_PER_SEND = 256 * 2**10  # calls of megabytes measured a quarter slower
_HEARTBEAT_S = 1.0
MISSED_HEARTBEATS = 3

Reply = TypeVar("Reply", bound=msgspec.Struct)


class ChannelError(Exception):
    """The connection is lost, or the peer does not speak the protocol."""


class _Refusal(msgspec.Struct, frozen=True, tag="Refusal"):
    reason: str


class Channel:
    """Raw bytes go from the sender's memory to the receiver's with no copy in Python."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[memoryview] = deque()
        self._flushed = asyncio.Event()
        self._flushed.set()
        self._readable = asyncio.Event()
        self._is_watched = False
        self._closed: asyncio.Future[str] = self._loop.create_future()  # resolves to the reason
        self._max_message_bytes = _MAX_UNAUTHENTICATED_MESSAGE_BYTES
        self._received_bytes = 0
        self.missed_beats_allowed: float = MISSED_HEARTBEATS

    @property
    def is_closed(self) -> bool:
        return self._closed.done()

    @property
    def own_ip(self) -> str:
        return str(self._socket.getsockname()[0])

    async def keep_alive(self, beat: msgspec.Struct) -> None:
        """Send `beat` as a heartbeat while the channel is open, and close the channel when the peer falls silent."""
        # Count heartbeats, not seconds, so that a pause of this process is not blamed on the peer.
        missed, received_bytes = 0, self._received_bytes
        while missed < self.missed_beats_allowed and not self.is_closed:
            self.send(beat)
            await asyncio.sleep(_HEARTBEAT_S)
            missed = 0 if self._received_bytes != received_bytes or self._has_unread_bytes() else missed + 1
            received_bytes = self._received_bytes
        self.close(f"it has been silent for {missed * _HEARTBEAT_S:.0f} s")

    def trust(self) -> None:
        """Allow large messages. Call this once the peer is authenticated, since each message's size is allocated."""
        self._max_message_bytes = _MAX_MESSAGE_BYTES

    def send(self, message: msgspec.Struct, payload: Sequence[memoryview] = ()) -> None:
        """Never waits and never raises: a failure shows in `receive` and `flush`."""
        if not self.is_closed:
            encoded = msgspec.msgpack.encode(message)
            self._unsent += [memoryview(len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded), *payload]
            if self._flushed.is_set():
                self._write()

    async def flush(self) -> None:
        """Wait until the payloads given so far are no longer read."""
        await self._flushed.wait()
        self._raise_if_failed()

    async def receive(self, decoder: "msgspec.msgpack.Decoder[Any]") -> Any:
        size_bytes = int.from_bytes(await self._receive_bytes(_LENGTH_BYTES), "little")
        if size_bytes > self._max_message_bytes:
            raise ChannelError("the peer sent a message that is too large")
        try:
            return decoder.decode(await self._receive_bytes(size_bytes))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ChannelError(f"the peer sent a malformed message: {error}") from None

    async def expect(self, kind: type[Reply]) -> Reply:
        """Receive the next message of a handshake. Raises `ChannelError` if the peer refuses."""
        reply: Reply | _Refusal = await self.receive(msgspec.msgpack.Decoder(kind | _Refusal))
        if isinstance(reply, _Refusal):
            raise ChannelError(reply.reason)
        return reply

    def refuse(self, reason: str) -> NoReturn:
        """End a handshake with the same error at both ends."""
        self.send(_Refusal(reason))
        raise ChannelError(reason)

    async def wait_for(self, work: asyncio.Future[Any]) -> None:
        """Wait for `work`, or raise if the channel closes first. `work` is never cancelled."""
        await asyncio.wait([work, self._closed], return_when=asyncio.FIRST_COMPLETED)
        self._raise_if_failed()

    async def receive_into(self, target: memoryview, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """Fill `target` with the next raw bytes. Once `is_wanted` returns False, discard the rest instead."""
        while target:
            self._raise_if_failed()
            try:
                count = self._socket.recv_into(target if is_wanted() else bytearray(len(target)))
            except BlockingIOError:
                await self._until_readable()
                continue
            except OSError as error:
                raise ChannelError(describe(error)) from None
            if count == 0:
                raise ChannelError("the connection was closed")
            self._received_bytes += count
            target = target[count:]

    def close(self, reason: str = "the connection was closed") -> None:
        if not self.is_closed:
            self._closed.set_result(reason)
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            self._unsent.clear()
            self._flushed.set()
            self._readable.set()

    async def _receive_bytes(self, count: int) -> bytearray:
        data = bytearray(count)
        await self.receive_into(memoryview(data))
        return data

    async def _until_readable(self) -> None:
        self._readable.clear()
        if not self._is_watched:
            self._is_watched = True
            self._loop.add_reader(self._socket.fileno(), self._on_readable)
        await self._readable.wait()

    def _on_readable(self) -> None:
        if self._readable.is_set():  # the reader is busy elsewhere, and the loop would spin until it is back
            self._is_watched = False
            self._loop.remove_reader(self._socket.fileno())
        self._readable.set()

    def _has_unread_bytes(self) -> bool:
        """Unread bytes show that the peer is alive while the reader is busy with a slow copy."""
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    def _write(self) -> None:
        while self._unsent:
            try:
                count = self._socket.sendmsg(self._next_buffers())
            except BlockingIOError:
                if self._flushed.is_set():
                    self._flushed.clear()
                    self._loop.add_writer(self._socket.fileno(), self._write)
                return
            except OSError as error:
                self.close(describe(error))
                return
            while self._unsent and count >= len(self._unsent[0]):
                count -= len(self._unsent.popleft())
            if count:
                self._unsent[0] = self._unsent[0][count:]
        if not self._flushed.is_set():
            self._loop.remove_writer(self._socket.fileno())
            self._flushed.set()

    def _next_buffers(self) -> Iterator[memoryview]:
        size_bytes = 0
        for buffer in islice(self._unsent, _MAX_BUFFERS_PER_SEND):
            yield buffer
            if (size_bytes := size_bytes + len(buffer)) >= _ENOUGH_BYTES_PER_SEND:
                return

    def _raise_if_failed(self) -> None:
        if self.is_closed:
            raise ChannelError(self._closed.result())
