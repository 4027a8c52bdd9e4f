"""How long each shell and notebook has been idle. The job manager decides what follows."""

import contextlib
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import psutil

from elastrain_node_daemon.sandbox.process_tree import process_ids_of
from elastrain_node_daemon.worker import Inside
from elastrain_runtime.interactive.frames import ACTIVITY_FILE

# Work on a GPU shows here too, since a CPU launches it and waits for it. A shared card's own figure would not
# say whose work it is.
_IDLE_CORES = 0.01
_BURST_SECONDS = 0.1


@dataclass
class Use:
    used_at: float
    seen_at: float
    cpu_seconds: float
    noted_at: int
    excess_seconds: float = 0.0

    def observe(self, now: float, cpu_seconds: float, noted_at: int) -> None:
        """It is in use if it says so, or takes more than a hundredth of a core for more than a moment."""
        excess = max(cpu_seconds - self.cpu_seconds, 0) - _IDLE_CORES * (now - self.seen_at)
        self.excess_seconds = max(self.excess_seconds + excess, 0)
        if noted_at != self.noted_at or self.excess_seconds > _BURST_SECONDS:
            self.used_at, self.excess_seconds = now, 0.0
        self.seen_at, self.cpu_seconds, self.noted_at = now, cpu_seconds, noted_at


class Idleness:
    """It is not stored, so under a new daemon each gets its whole time again."""

    def __init__(self) -> None:
        self._uses: dict[int, Use] = {}

    def note_use(self, worker_id: int) -> None:
        if use := self._uses.get(worker_id):
            use.used_at = time.monotonic()

    def measure(self, workers: Sequence[Inside]) -> dict[int, float]:
        sessions = {each.assignment.worker_id: each for each in workers if each.assignment.spec.interactive}
        living = process_ids_of({worker_id: worker.tree for worker_id, worker in sessions.items()})
        now, uses = time.monotonic(), {}
        for worker_id, pids in living.items():
            worker, noted_at = sessions[worker_id], 0
            with contextlib.suppress(OSError):
                noted_at = (worker.tree.job_root / ACTIVITY_FILE).lstat().st_mtime_ns
            # Until its first note, the server is starting, and that is no idleness.
            cpu_seconds = _cpu_seconds(pids, _server_of(worker, pids) if noted_at else 0)
            uses[worker_id] = self._uses.get(worker_id) or Use(now, now, cpu_seconds, noted_at)
            uses[worker_id].observe(now, cpu_seconds, noted_at)
        self._uses = uses
        return {worker_id: max(now - use.used_at, 0) for worker_id, use in uses.items()}


def _server_of(worker: Inside, pids: Sequence[int]) -> int:
    """In a container it is the first child of the first process."""
    return next(iter(pids[1:]), 0) if worker.tree.container else worker.tree.pid


def _cpu_seconds(pids: Collection[int], server: int) -> float:
    """Less the server's own, which a tab that is merely open keeps busy."""
    total = 0.0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            times = psutil.Process(pid).cpu_times()
            total += (
                times.children_user + times.children_system + (pid != server) * (times.user + times.system)
            )
    return total
