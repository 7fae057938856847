"""The child process that joins a trainer's group for a rank. `broadcast.py` sends it one JSON command a line."""

import os
import socket
import sys
import threading
from contextlib import nullcontext
from queue import SimpleQueue

import msgspec

from baton.checkpoint.pushed import bytes_of
from baton.engine.ranks.broadcast import BroadcastSpec, GroupSpec

_MAX_REASON_CHARS = 500


def _read_commands(commands: SimpleQueue[bytes]) -> None:
    for line in sys.stdin.buffer:
        commands.put(line)
    os._exit(0)  # the rank is gone


def _serve(device: str, descriptors: socket.socket, commands: SimpleQueue[bytes], answers: int) -> None:
    from baton.backends.trainer_group import TrainerGroup

    name, host, port, rank, size, _, timeout_s = msgspec.json.decode(commands.get(), type=GroupSpec)
    group = TrainerGroup(host, port, name, rank, size, device, timeout_s)
    os.write(answers, b"\n")
    while True:
        specs, descriptor = msgspec.json.decode(commands.get(), type=BroadcastSpec)
        with nullcontext() if descriptor is None else os.fdopen(socket.recv_fds(descriptors, 1, 1)[1][0], "ab") as file:
            for spec in specs:
                tensor = group.receive(*spec)
                if file:
                    file.write(bytes_of(tensor))
                    file.flush()
                del tensor
                os.write(answers, b"\n")
        group.free_memory()


def _main() -> None:
    answers, commands = os.dup(sys.stdout.fileno()), SimpleQueue[bytes]()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    threading.Thread(target=_read_commands, args=[commands], daemon=True).start()
    try:
        _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])), commands, answers)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:_MAX_REASON_CHARS] or type(error).__name__
        os.write(answers, f"{reason}\n".encode(errors="replace"))
        os._exit(1)  # the rest of the group notices the exit at once


if __name__ == "__main__":
    _main()
