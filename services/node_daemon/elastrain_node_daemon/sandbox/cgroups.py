"""A cgroup for each plain worker whose job sets `cpus` or `memory`. Versions 1 and 2 both work."""

import contextlib
import errno
import os
import signal
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_ROOT = Path("/")
_PERIOD_MICROSECONDS = 100_000
_OF_SWAP = ("memory.swap.max", "memory.memsw.limit_in_bytes")  # a kernel that counts no swap lacks them
_REMOVAL_SECONDS = 5.0


class Limits(NamedTuple):
    """0 is no limit."""

    cpus: int = 0
    memory_bytes: int = 0


@dataclass(frozen=True)
class Cgroups:
    """The folders in which the daemon may make cgroups. In version 2 they are one."""

    cpu: Path
    memory: Path

    def plan(self, name: str, limits: Limits) -> dict[Path, dict[str, str]]:
        """The cgroups that a worker needs, each with its files in the order of their writing."""
        planned: dict[Path, dict[str, str]] = {}
        quota, size = limits.cpus * _PERIOD_MICROSECONDS, str(limits.memory_bytes)
        if _is_unified(self.memory):
            of_cpu = {"cpu.max": f"{quota} {_PERIOD_MICROSECONDS}"}
            of_memory = {"memory.max": size, "memory.swap.max": "0"}
        else:
            of_cpu = {"cpu.cfs_period_us": str(_PERIOD_MICROSECONDS), "cpu.cfs_quota_us": str(quota)}
            of_memory = {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
        for parent, limit, files in [
            (self.cpu, quota, of_cpu),
            (self.memory, limits.memory_bytes, of_memory),
        ]:
            if limit:
                planned.setdefault(parent / name, {}).update(files)
        return planned


def find_cgroups(root: Path = _ROOT) -> Cgroups | None:
    """None if the daemon may make none, or only some that would escape its own limits."""
    cpu, memory = (_cgroup_of("self", controller, root) for controller in ("cpu", "memory"))
    if not (cpu and memory):
        return None
    if _is_unified(memory) and not _delegates(memory):
        # In version 2, a cgroup with processes has no children with limits. So workers lie beside the daemon.
        if not _delegates(memory.parent) or _has_limits(memory):
            return None
        cpu = memory = memory.parent
    return Cgroups(cpu, memory) if all(os.access(each, os.W_OK) for each in (cpu, memory)) else None


def make(planned: dict[Path, dict[str, str]]) -> None:
    for cgroup, files in planned.items():
        cgroup.mkdir(exist_ok=True)
        for name, value in files.items():
            if name not in _OF_SWAP or (cgroup / name).exists():
                (cgroup / name).write_text(value)


def remove(cgroups: Iterable[Path]) -> None:
    """What still runs in them was started beside the worker, and ends with it."""
    deadline = time.monotonic() + _REMOVAL_SECONDS
    for cgroup in cgroups:
        while cgroup.exists() and time.monotonic() < deadline:
            try:
                cgroup.rmdir()
            except OSError as error:
                if error.errno != errno.EBUSY:
                    break
                for pid in filter(None, map(int, _words(cgroup / "cgroup.procs"))):
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.01)


def kill_counter(cgroup: Path) -> Path:
    """The file whose `oom_kill` counts the processes that were killed for memory."""
    return cgroup / ("memory.events" if _is_unified(cgroup) else "memory.oom_control")


def kill_counter_of(pid: int) -> Path | None:
    cgroup = _cgroup_of(str(pid), "memory", _ROOT)
    is_its_own = cgroup and cgroup != _cgroup_of("self", "memory", _ROOT)
    return kill_counter(cgroup) if cgroup and is_its_own else None


def _cgroup_of(process: str, controller: str, root: Path) -> Path | None:
    """A machine with both versions lists those of version 1 first."""
    for line in _text(root / "proc" / process / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / controllers
            # A container sees its own as the top.
            places = (each for each in (top / name.lstrip("/"), top) if (each / "cgroup.procs").exists())
            return next(places, None)
    return None


def _is_unified(cgroup: Path) -> bool:
    return (cgroup / "cgroup.controllers").exists()


def _delegates(cgroup: Path) -> bool:
    return {"cpu", "memory"} <= set(_words(cgroup / "cgroup.subtree_control"))


def _has_limits(cgroup: Path) -> bool:
    return any(_words(cgroup / name)[:1] not in ([], ["max"]) for name in ("cpu.max", "memory.max"))


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
