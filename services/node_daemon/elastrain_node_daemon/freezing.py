"""Makes one worker frozen or not, as its assignment says, and tells what to report."""

import logging
from collections.abc import Collection
from pathlib import Path

from elastrain.v1.node_service_pb2 import Assignment, FreezeResult
from elastrain_node_daemon.devices.freezer import Freezer, Harmed, Refused
from elastrain_node_daemon.devices.meters import nvml_for
from elastrain_node_daemon.sandbox.process_tree import ProcessTree

log = logging.getLogger(__name__)


class Freezing:
    def __init__(self, folder: Path, tree: ProcessTree) -> None:
        self._folder, self._tree = folder, tree
        self._answered = 0
        self._has_told_of_waiting = False
        self.cause_of_loss = ""
        """Why the worker had to be killed, if it had."""

    def follow(self, assignment: Assignment) -> FreezeResult | None:
        freezer = Freezer(self._folder, self._pids, assignment.devices, assignment.spec.memory_bytes)
        request = assignment.freeze_request
        if self.cause_of_loss or (request == self._answered if request else not freezer.has_begun):
            return None
        try:
            with nvml_for(assignment.devices):
                if request:
                    return self._freeze(freezer, request)
                self._thaw(freezer, assignment.worker_id)
        except Harmed as why:
            self.cause_of_loss = f"Its GPU memory could not be brought back, because {why}."
            self._tree.kill()
        return None

    def _freeze(self, freezer: Freezer, request: int) -> FreezeResult | None:
        self._answered = request
        try:
            held = freezer.freeze()
        except Refused as why:
            return FreezeResult(request=request, refusal=str(why))
        if self._tree.pid not in self._pids():  # it has just ended, and its exit is the news
            return None
        return FreezeResult(request=request, host_bytes=held.host_bytes, device_bytes=held.device_bytes)

    def _thaw(self, freezer: Freezer, worker_id: int) -> None:
        waits = not freezer.thaw()
        if waits and not self._has_told_of_waiting:
            log.warning("Worker %s stays frozen until other processes leave it room on its GPU.", worker_id)
        self._has_told_of_waiting = waits

    def _pids(self) -> Collection[int]:
        return self._tree.process_ids()
