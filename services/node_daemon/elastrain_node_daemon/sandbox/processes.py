"""Reads the process table. Like the keeper, this imports next to nothing."""

import os


def birth_of(pid: int) -> int:
    """With the pid, it names a process for good. 0: it has ended."""
    fields = _status_of(pid)
    return int(fields[19]) if fields and fields[0] != b"Z" else 0


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid in all_pids():
        if fields := _status_of(pid):
            children.setdefault(int(fields[1]), []).append(pid)
    return children


def descendants_of(*roots: int) -> list[int]:
    return take_descendants(children_by_parent(), *roots)


def take_descendants(children: dict[int, list[int]], *roots: int) -> list[int]:
    """Out of `children`. A parent comes before its children."""
    found, pending = [], [pid for root in roots for pid in children.pop(root, [])]
    while pending:
        found.append(pending.pop())
        pending += children.pop(found[-1], [])
    return found


def namespace_of(pid: int | str, kind: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/ns/{kind}")
    except OSError:
        return ""


def _status_of(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []
