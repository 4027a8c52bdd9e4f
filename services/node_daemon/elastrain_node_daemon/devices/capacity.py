"""What this process may use of its machine. In a container or a Slurm job, that is less than there is."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")


def core_count(root: Path = _ROOT) -> int:
    counts = [len(os.sched_getaffinity(0))]
    for folder in _cgroups("cpu", root):
        quota = _numbers(folder / "cpu.max") or _numbers(
            folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
        )
        if quota and quota[0] > 0:
            counts.append(math.ceil(quota[0] / quota[1]))
    return min(counts)


def memory_bytes(root: Path = _ROOT) -> int:
    sizes = [psutil.virtual_memory().total]
    for folder in _cgroups("memory", root):
        sizes += _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
    return min(sizes)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and those above it, of version 1 or 2. A container sees its own as the top."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """None if a file is missing, or says "max"."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
