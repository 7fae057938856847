"""One end of a link in a process of its own, so that a test can kill or freeze it. The test sees its memory."""

import asyncio
import json
import mmap
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from baton.backends.pool import sealed_file
from baton.core.handoff.protocol import Ready
from baton.engine.disagg.handshake import Handshaker
from baton.engine.disagg.link import Hello, LinkPurpose
from baton.layout.parallel import Shard
from baton.runtime import net
from baton.transport.channel import ChannelError
from baton.transport.receive_regions import Extent, Piece, RegionSlice
from baton.transport.selection import Transports

MEMORY_BYTES = 48 * 2**20


class End:
    """The test's handle. `start` sends a command to `_Commands`, and `result` waits for its reply."""

    def __init__(self, backend, is_on_device=False):
        descriptor = sealed_file(MEMORY_BYTES)
        self.memory = mmap.mmap(descriptor, MEMORY_BYTES)
        self._socket, far = socket.socketpair()
        passed = [descriptor, far.detach()]
        if is_on_device:
            self.memory = _Mirror(self.memory)
            passed.append(self.memory.far.detach())
        command = [sys.executable, "-m", __name__, backend, *map(str, passed)]
        self.process = subprocess.Popen(command, pass_fds=passed, cwd=Path(__file__).parents[2])
        for each in passed:
            os.close(each)

    def start(self, command, *arguments):
        self._socket.sendall(json.dumps([command, *arguments]).encode() + b"\n")

    def result(self, timeout_s=60):
        self._socket.settimeout(timeout_s)
        line = self._socket.recv(4096)
        assert line.endswith(b"\n"), "the process has ended"
        return json.loads(line)

    def do(self, command, *arguments):
        self.start(command, *arguments)
        return self.result()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._socket.close()
        self.memory.close()


class _Mirror:
    """The test cannot map a device's memory, so a thread of the process copies it to and from the file on request."""

    def __init__(self, file):
        self._file = file
        self._socket, self.far = socket.socketpair()
        self._socket.settimeout(60)

    def __getitem__(self, part):
        self._ask("read", part)
        return self._file[part]

    def __setitem__(self, part, content):
        self._file[part] = content
        self._ask("write", part)

    def close(self):
        self._socket.close()

    def _ask(self, action, part):
        self._socket.sendall(json.dumps([action, part.start, part.stop]).encode() + b"\n")
        assert self._socket.recv(1), "the process has ended"


def _serve_mirror(pool, file, descriptor):
    sock = socket.socket(fileno=descriptor)
    for line in sock.makefile():
        action, start, stop = json.loads(line)
        source, target = (pool, file) if action == "read" else (file, pool)
        target[start:stop] = source[start:stop]
        sock.sendall(b"!")


class _Commands:
    def __init__(self, transports):
        self._handshaker = Handshaker(Hello({}, "test"), "key", transports)
        self._tasks = []
        self._answered = asyncio.Queue()

    async def listen(self):
        listener = net.bind("127.0.0.1", 0)
        net.listen(listener)
        self._tasks.append(asyncio.create_task(self._accept(listener)))
        return listener.getsockname()[1]

    async def call(self, port):
        self._adopt(await self._handshaker.call("127.0.0.1", port, LinkPurpose(shard=Shard())))
        return self._link.transport.name

    async def answer(self):
        self._adopt(await self._answered.get())

    async def open(self, region, extents):
        self._link.transport.open_region(region, [Extent(*extent) for extent in extents])
        await self.tell()

    async def close(self, region):
        await self._link.transport.close_region(region)

    async def write(self, region, pieces):
        await self._link.transport.write(region, [Piece(source, RegionSlice(*place)) for source, place in pieces])
        await self.tell()

    async def tell(self):
        self._link.channel.send(Ready(0))

    async def hear(self):
        await self._messages.get()

    async def why_lost(self):
        return await self._running

    async def hang_up(self):
        self._link.channel.close()

    async def _accept(self, listener):
        while True:
            sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            with suppress(ChannelError):
                if link := await self._handshaker.answer(sock):
                    self._answered.put_nowait(link)

    def _adopt(self, link):
        async def run():
            reason = await link.run(self._messages.put_nowait)
            self._tasks.append(asyncio.create_task(link.transport.close()))
            return reason

        self._link, self._messages = link, asyncio.Queue()
        self._running = asyncio.create_task(run())
        self._tasks.append(self._running)


async def _obey(backend, descriptor, control, mirror=None):
    file = mmap.mmap(descriptor, MEMORY_BYTES)
    if mirror is None:
        transports = Transports(backend, memoryview(file), descriptor)
    else:
        from tests.transport.device import DevicePool  # PyTorch is slow to import

        pool = DevicePool(MEMORY_BYTES)
        threading.Thread(target=_serve_mirror, args=(pool, file, mirror), daemon=True).start()
        transports = Transports(backend, pool.memory, pool.descriptor)
    await transports.start("127.0.0.1", None)
    commands = _Commands(transports)
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=control), limit=2**24)
    async for line in reader:
        command, *arguments = json.loads(line)
        try:
            result = await getattr(commands, command)(*arguments)
        except ChannelError as error:
            result = f"failed: {error}"
        writer.write(json.dumps(result).encode() + b"\n")


if __name__ == "__main__":
    asyncio.run(_obey(sys.argv[1], *map(int, sys.argv[2:])))
