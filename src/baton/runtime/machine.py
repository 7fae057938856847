"""The cores and memory that this process may really use, container limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    cores = _physical_cores(root)
    for folder in _cgroup_folders(root, "cpu"):
        quota_and_period = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(quota_and_period) == 2 and quota_and_period[0].isdigit():
            cores = min(cores, math.ceil(int(quota_and_period[0]) / int(quota_and_period[1])))
    return max(cores, 1)


def available_memory_bytes(root: Path = Path("/")) -> int:
    available_kib = _value_after(root / "proc/meminfo", "MemAvailable:")
    available = 1024 * available_kib or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroup_folders(root, "memory"):
        for limit_file, use_file, used_key in (
            ("memory.max", "memory.stat", "anon"),
            ("memory.limit_in_bytes", "memory.stat", "total_rss"),
        ):
            limit = _words(folder / limit_file)
            if limit and limit[0].isdigit():  # the page cache is reclaimable, so it does not count
                available = min(available, int(limit[0]) - _value_after(folder / use_file, used_key))
    return max(available, 0)


def _physical_cores(root: Path) -> int:
    """Hyperthreads share a core's arithmetic units, so they count once."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({tuple(_words(root / topology.format(cpu))) or cpu for cpu in cpus})


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, in either version of cgroups: any of them may set a limit."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            path = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (path, *path.parents))


def _value_after(path: Path, key: str) -> int:
    words = _words(path)
    return int(words[words.index(key) + 1]) if key in words else 0


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
