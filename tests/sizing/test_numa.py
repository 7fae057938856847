"""Made-up NUMA topologies. tests/system/test_numa.py starts real processes on one."""

import os

import pytest

from baton.config import EngineConfig
from baton.errors import SetupError
from baton.runtime import numa
from baton.sizing.numa_plan import bindings_of, with_numa_nodes

pytestmark = pytest.mark.fast


@pytest.fixture(autouse=True)
def topology(tmp_path, monkeypatch):
    """Node 2 has only memory, and the process may not run on node 10."""
    for node, cpus in {0: "0-1,8-9", 1: "2-3", 2: "", 3: "4", 4: "5", 10: "6-7"}.items():
        (folder := tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(cpus + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 4, 5, 8})
    monkeypatch.setattr(numa.cpus_by_node, "__defaults__", (tmp_path,))


def plan(*tp_sizes, **flags):
    return with_numa_nodes(
        [EngineConfig(model_path="m", tp_size=size, **{"backend": "cpu"} | flags) for size in tp_sizes]
    )


@pytest.mark.parametrize(
    ("tp_sizes", "flags", "expected"),
    [
        ([1], {}, [""]),
        ([1, 1], {}, ["0,1", "3,4"]),
        ([2, 2], {}, ["0 1", "3 4"]),
        ([1, 2], {}, ["0", "1 3,4"]),
        ([8], {}, ["0 0 1 1 3 3 4 4"]),
        ([4], {"nnodes": 2}, ["0,1 3,4"]),
        ([1, 1], {"backend": "torch"}, ["", ""]),
        ([1, 1], {"numa_node": ("none",)}, ["none", "none"]),
        ([1, 2], {"numa_node": ("4", "0", "0")}, ["4", "0 0"]),
    ],
)
def test_the_ranks_share_the_nodes_out(tp_sizes, flags, expected):
    assert [" ".join(each.numa_node) for each in plan(*tp_sizes, **flags)] == expected


def test_a_rank_gets_the_allowed_cpus_of_its_nodes():
    assert bindings_of(*plan(2)) == [([0, 1], [0, 1, 8, 2, 3]), ([3, 4], [4, 5])]


@pytest.mark.parametrize(("given", "message"), [(("0",), "does not fit the 2 ranks"), (("0", "2"), "from 0, 1, 3, 4")])
def test_nodes_that_do_not_fit_are_refused(given, message):
    with pytest.raises(SetupError, match=message):
        bindings_of(*plan(2, numa_node=given))
