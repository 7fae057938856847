"""Passing a memory file to the other end of a link. That it arrives is the proof that the two can share memory.

A mailbox is an abstract Unix socket, so it leaves no file, and only this host's network namespace can reach it.
Neither side ever waits: the sender posts before it says so on the link.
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

MailboxName = Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]

_PREFIX = "\0baton/mailbox/"


class FdPassing:
    def __init__(self) -> None:
        self.name = secrets.token_hex(16)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        with suppress(OSError):  # where there are no abstract sockets, posting fails
            self._listener.bind(_PREFIX + self.name)
            self._listener.listen()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._listener.close()

    def map_posted(self) -> memoryview:
        """The posted file's bytes, for reading."""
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
            with self._listener.accept()[0] as poster:
                poster.setblocking(False)
                if net.is_same_user(poster) and (descriptors := socket.recv_fds(poster, 1, 1)[1]):
                    return descriptors[0]


def post(name: str, descriptor: int) -> bool:
    """Whether the mailbox took the file. Another user's never gets it, since it holds every cached prompt."""
    if sys.platform == "linux":
        with suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
            sock.setblocking(False)
            sock.connect(_PREFIX + name)
            return net.is_same_user(sock) and socket.send_fds(sock, [b"!"], [descriptor]) > 0
    return False
