"""Both ends of a channel over loopback, in one process."""

import socket
from contextlib import asynccontextmanager

from baton.transport.channel import Channel


@asynccontextmanager
async def channels():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = Channel(socket.create_connection(listener.getsockname())), Channel(listener.accept()[0])
    try:
        yield ends
    finally:
        for end in ends:
            end.close("done")
