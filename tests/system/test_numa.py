"""Real processes on a made-up topology of two nodes, which a mount namespace lays over the host's own."""

import os
from pathlib import Path

import psutil
import pytest

from tests.servers import BATON, PLAIN_FLAGS, serve, up

pytestmark = pytest.mark.system

CPUS = sorted(os.sched_getaffinity(0))[:2]


@pytest.fixture
def command(tmp_path):
    for node, cpu in enumerate(CPUS):
        (tmp_path / f"node/node{node}").mkdir(parents=True)
        (tmp_path / f"node/node{node}/cpulist").write_text(f"{cpu}\n")
    script = 'mount --bind "$0" /sys/devices/system/node && exec "$@"'
    return ("unshare", "-m" if os.geteuid() == 0 else "-rm", "sh", "-c", script, tmp_path / "node", *BATON)


def cpus_of(pid):
    return sorted({cpu for thread in psutil.Process(pid).threads() for cpu in os.sched_getaffinity(thread.id)})


def answer(server):
    return server.generate("Once", temperature=0, max_new_tokens=8)["meta_info"]["output_token_logprobs"]


def test_workers_and_ranks_are_bound_to_a_node_each_and_answer_alike(tiny_model, command):
    with serve(tiny_model, *PLAIN_FLAGS) as plain:
        expected = answer(plain)
    with up(tiny_model, command=command) as server:
        pids = [server.workers(role)[0]["pid"] for role in ("prefill", "decode")]
        assert answer(server) == expected and list(map(cpus_of, pids)) == [CPUS[:1], CPUS[1:]]
        assert server.worker("decode").ok("/server_info")["threads"] == 1
        assert "prefer:0" in Path(f"/proc/{pids[0]}/numa_maps").read_text()
    with serve(tiny_model, "--tp-size=2", command=command) as server:
        [follower] = psutil.Process(server.process.pid).children()
        assert answer(server) == expected and [cpus_of(server.process.pid), cpus_of(follower.pid)] == [
            CPUS[:1],
            CPUS[1:],
        ]
