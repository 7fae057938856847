"""A follower's process. `launch.py` starts it."""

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
from baton.engine.disagg.peer_settings import PeerSettings
from baton.engine.ranks import rendezvous
from baton.engine.ranks.launch import FollowerSpec, missed_beats_while_starting
from baton.engine.ranks.leader import Leader
from baton.engine.ranks.rank import Rank
from baton.engine.ranks.rpc import RpcConnection
from baton.errors import SetupError
from baton.runtime import machine
from baton.runtime.logs import exit_now, start_logging
from baton.runtime.parent_watch import exit_with_parent
from baton.transport.channel import Channel

logger = logging.getLogger("baton.follower")

_PR_SET_PDEATHSIG = 1


class Follower:
    """What a leader may ask of the process itself."""

    def __init__(self, channel: Channel, is_remote: bool, settings: PeerSettings) -> None:
        self._channel = channel
        self._is_remote = is_remote
        # A leader on this host cannot vanish unnoticed, and may well be suspended for a while.
        channel.missed_beats_allowed = missed_beats_while_starting(settings) if is_remote else math.inf

    def enforce_heartbeats(self, missed_beats_allowed: int) -> None:
        if self._is_remote:
            self._channel.missed_beats_allowed = missed_beats_allowed

    def dismiss(self) -> None:
        _exit("")


async def _follow(spec: FollowerSpec, number: int) -> str:
    signal.signal(signal.SIGTERM, lambda *_: _exit("" if spec.node else f"rank {number} was terminated"))
    checkpoint = open_checkpoint(spec.model_path, spec.load_format)
    channel, welcome = await rendezvous.report(spec, number, checkpoint)
    # A service manager may signal every process at once, and the leader needs its ranks while it drains.
    for ignored in (signal.SIGTERM, signal.SIGINT):
        signal.signal(ignored, signal.SIG_IGN)
    logger.log(logging.INFO if spec.node else logging.DEBUG, "joined node 0")
    assignment, role, is_remote = welcome.assignment, welcome.role, spec.node > 0
    ports = {
        name: port + number
        for name in ("disaggregation_transfer_port", "disaggregation_advertise_port")
        if (port := getattr(role, name))
    }
    settings = PeerSettings(welcome.host, msgspec.structs.replace(role, **ports), welcome.transfer, spec.cluster_key)
    if is_remote:
        role = msgspec.structs.replace(settings.role, disaggregation_advertise_host=None)
        settings = replace(settings, host=channel.own_ip, role=role)
        config = msgspec.structs.replace(assignment.config, base_gpu_id=spec.base_gpu_id)
        assignment = replace(assignment, config=config, threads=spec.threads or machine.usable_cores())
    connection = RpcConnection(channel)
    rank = Rank(assignment, checkpoint, settings, connection.proxy(Leader), channel.own_ip)
    for target in (
        rank,
        rank.kv_transfer,
        rank.rank_cache,
        rank.loras,
        rank.profiler,
        rank.rank_weights,
        rank.broadcast,
    ):
        connection.offer(target)
    connection.offer(Follower(channel, is_remote, settings))
    return f"rank {number} has lost node 0: {await connection.run()}"


def _exit(last_words: str) -> NoReturn:
    """At once: a thread may be waiting for a rank that is gone."""
    os.write(_last_words, last_words.encode())
    exit_now(bool(last_words))


async def _main(spec: FollowerSpec, number: int) -> None:
    try:
        _exit(await _follow(spec, number))
    except SetupError as error:
        _exit(str(error))


def _end_with_parent() -> None:
    exit_with_parent()
    if sys.platform == "linux":  # which reaches a frozen process too
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    _last_words = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    start_logging(int(sys.argv[2]), f"rank {sys.argv[1]}")
    given = msgspec.json.decode(sys.stdin.buffer.readline(), type=FollowerSpec)
    _end_with_parent()
    uvloop.run(_main(given, int(sys.argv[1])))
