import json

import pytest

from baton.checkpoint.checkpoint import open_checkpoint
from baton.config import EngineConfig
from baton.errors import SetupError
from baton.runtime import machine
from baton.sizing.sizes import compute_sizes

GB = 10**9
MEMINFO = {"proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 8000000 kB\n"}


def fake_root(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("files", "cores", "memory_bytes"),
    [
        ({}, 8, 8000000 * 1024),
        (
            {
                "proc/self/cgroup": "0::/pod/box\n",
                "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
                "sys/fs/cgroup/pod/box/memory.max": "max",
                "sys/fs/cgroup/pod/cpu.max": "250000 100000",
                "sys/fs/cgroup/pod/memory.max": str(2 * GB),
                "sys/fs/cgroup/pod/memory.stat": f"anon {GB // 2}\nfile {GB}",
            },
            3,
            3 * GB // 2,
        ),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": str(GB),
            },
            1,
            GB,
        ),
        (
            {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)},
            4,
            8000000 * 1024,
        ),
    ],
)
def test_container_limits_and_shared_cores(tmp_path, monkeypatch, files, cores, memory_bytes):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)), raising=False)
    root = fake_root(tmp_path, MEMINFO | files)
    assert (machine.usable_cores(root), machine.available_memory_bytes(root)) == (cores, memory_bytes)


def sizes_with(monkeypatch, folder, memory_bytes):
    """For a model of 16 GB."""
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: memory_bytes)
    sizes = {"vocab_size": 124_500, "intermediate_size": 14_336, "num_key_value_heads": 8}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": 131_072} | sizes))
    return compute_sizes(EngineConfig(model_path=str(folder)), open_checkpoint(str(folder), "dummy"))


def test_a_model_too_large_for_memory(monkeypatch, tmp_path):
    with pytest.raises(SetupError, match=r"needs 16.2 GB of memory and 8.0 GB is available; choose a smaller"):
        sizes_with(monkeypatch, tmp_path, 8 * GB)


def test_a_tight_machine_gets_a_pool_shorter_than_the_context(monkeypatch, tmp_path):
    sizes = sizes_with(monkeypatch, tmp_path, 17 * GB)
    assert 0 < sizes.pool_tokens < sizes.context_length
    assert sizes.pool.size_bytes < 0.8 * GB
