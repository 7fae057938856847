"""The main module of a follower process, which serves one rank over RPC. `launch.py` starts it."""

import ctypes
import logging
import math
import os
import signal
import sys
from dataclasses import replace
from typing import NoReturn

import msgspec
import uvloop

from baton.checkpoint.checkpoint import open_checkpoint
from baton.engine.disagg.link import Link
from baton.engine.disagg.peer_settings import PeerSettings
from baton.engine.ranks import rendezvous
from baton.engine.ranks.launch import FollowerSpec, missed_beats_while_starting
from baton.engine.ranks.leader import Leader
from baton.engine.ranks.rank import Rank
from baton.engine.ranks.rpc import RpcConnection
from baton.errors import SetupError
from baton.runtime import machine, numa
from baton.runtime.logs import exit_now, start_logging
from baton.runtime.parent_watch import exit_with_parent
from baton.sizing.draft import as_served
from baton.transport.channel import Channel

logger = logging.getLogger("baton.follower")

_PR_SET_PDEATHSIG = 1


class Follower:
    """The RPC target for calls that concern the process itself."""

    def __init__(self, channel: Channel, is_remote: bool, settings: PeerSettings) -> None:
        self._channel = channel
        self._is_remote = is_remote
        # A local follower exits with its parent anyway, so it tolerates a leader that is suspended.
        channel.missed_beats_allowed = missed_beats_while_starting(settings) if is_remote else math.inf

    def enforce_heartbeats(self, missed_beats_allowed: int) -> None:
        if self._is_remote:
            self._channel.missed_beats_allowed = missed_beats_allowed

    def shut_down(self) -> None:
        _exit("")


def _refuse_control_link(link: Link) -> None:
    link.channel.close("only rank 0 accepts control links")


async def _follow(spec: FollowerSpec, number: int) -> str:
    signal.signal(signal.SIGTERM, lambda *_: _exit("" if spec.node else f"rank {number} was terminated"))
    if spec.numa_bindings:
        numa.bind(spec.numa_bindings[number % len(spec.numa_bindings)])
    checkpoint = open_checkpoint(spec.model_path, spec.load_format, context_tokens=spec.context_tokens)
    channel, reply = await rendezvous.join(spec, number, checkpoint)
    # A service manager may signal every process at once, and the leader needs its ranks while it drains.
    for ignored in (signal.SIGTERM, signal.SIGINT):
        signal.signal(ignored, signal.SIG_IGN)
    logger.log(logging.INFO if spec.node else logging.DEBUG, "joined node 0")
    assignment, role, is_remote = reply.assignment, reply.role, spec.node > 0
    ports = {
        name: port + number
        for name in ("disaggregation_transfer_port", "disaggregation_advertise_port")
        if (port := getattr(role, name))
    }
    settings = PeerSettings(reply.host, msgspec.structs.replace(role, **ports), reply.transfer, spec.cluster_key)
    if is_remote:
        role = msgspec.structs.replace(settings.role, disaggregation_advertise_host=None)
        settings = replace(settings, host=channel.own_ip, role=role)
        config = msgspec.structs.replace(assignment.config, base_gpu_id=spec.base_gpu_id)
        assignment = replace(assignment, config=config, threads=spec.threads or machine.usable_cores())
    connection = RpcConnection(channel)
    checkpoint = as_served(assignment.config, checkpoint)
    rank = Rank(assignment, checkpoint, settings, connection.proxy(Leader), channel.own_ip, _refuse_control_link)
    for target in (rank, *rank.parts, Follower(channel, is_remote, settings)):
        connection.offer(target)
    return f"rank {number} has lost node 0: {await connection.run()}"


def _exit(reason: str) -> NoReturn:
    """Exit without cleanup, since a thread may be blocked on a rank that is gone."""
    os.write(_reason_descriptor, reason.encode())
    exit_now(bool(reason))


async def _main(spec: FollowerSpec, number: int) -> None:
    try:
        _exit(await _follow(spec, number))
    except SetupError as error:
        _exit(str(error))


def _end_with_parent() -> None:
    exit_with_parent()
    if sys.platform == "linux":  # this signal also kills a suspended process
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    _reason_descriptor = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    start_logging(int(sys.argv[2]), f"rank {sys.argv[1]}", sys.argv[3])
    given = msgspec.json.decode(sys.stdin.buffer.readline(), type=FollowerSpec)
    _end_with_parent()
    uvloop.run(_main(given, int(sys.argv[1])))
