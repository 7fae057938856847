"""Passes a shared memory file descriptor to another process. Its arrival proves that the two can share memory.

The receiver listens on an abstract Unix socket, which leaves no file and is reachable only from the same network
namespace. Neither side ever blocks, because the sender sends the descriptor before it announces it on the link.
"""

import os
import secrets
import socket
import sys
from contextlib import suppress
from typing import Annotated, Self

from msgspec import Meta

from baton.errors import SetupError
from baton.memory.allocation import map_file
from baton.runtime import net
from baton.transport.channel import ChannelError

SocketName = Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]

_PREFIX = "\0baton/fd/"


class FdReceiver:
    def __init__(self) -> None:
        self.name = secrets.token_hex(16)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        with suppress(OSError):  # without abstract sockets, the sender fails to connect
            self._listener.bind(_PREFIX + self.name)
            self._listener.listen()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._listener.close()

    def map_received(self) -> memoryview:
        """Map the file that was sent, read-only."""
        try:
            descriptor = self.collect()
            try:
                return map_file(descriptor, os.fstat(descriptor).st_size, writable=False).data.toreadonly()
            finally:
                os.close(descriptor)
        except (OSError, SetupError) as error:
            raise ChannelError(f"cannot map the sender's memory: {net.describe(error)}") from None

    def collect(self) -> int:
        while True:
            with self._listener.accept()[0] as sender:
                sender.setblocking(False)
                if net.is_same_user(sender) and (descriptors := socket.recv_fds(sender, 1, 1)[1]):
                    return descriptors[0]


def send_fd(name: str, descriptor: int) -> bool:
    """Send a descriptor to the socket `name`. Returns whether that worked.

    Another user's socket never gets it, since the file holds the KV of every cached prompt.
    """
    if sys.platform == "linux":
        with suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
            sock.setblocking(False)
            sock.connect(_PREFIX + name)
            return net.is_same_user(sock) and socket.send_fds(sock, [b"!"], [descriptor]) > 0
    return False
