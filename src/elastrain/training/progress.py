"""What the chief has to report. The training thread writes it, and the reporter's thread reads it."""

import contextlib
import threading
from typing import Any

from elastrain.data.scaling import Scaler
from elastrain.training import memory_use
from elastrain.training.fit_loop import FitLoop
from elastrain.training.inputs import Inputs
from elastrain.training.lobby import Lobby, silence_seconds
from elastrain.training.team import Resized, Team
from elastrain.v1.worker_service_pb2 import Group, ReportProgressRequest


class Progress:
    def __init__(self, max_data_workers: int = 0, data_workers: int = 0) -> None:
        """`data_workers` are those that an earlier chief has left."""
        self._scaler = Scaler(max_data_workers, data_workers)
        self._inputs: Inputs | None = None
        self._lock = threading.Lock()
        self._fit: ReportProgressRequest = ReportProgressRequest()
        self._loop: FitLoop | None = None
        self._team: Team | None = None
        self._lobby: Lobby | None = None
        self._logs: dict[str, Any] = {}
        self._resizes: list[Resized] = []
        self._acknowledged = 0
        self._member_ids: list[int] = []
        self.steps_before = 0
        """In the calls to `fit` that have finished."""
        self.weights_sha256 = ""

    def begin_fit(
        self,
        index: int,
        *,
        resumable: bool,
        reason: str = "",
        loop: FitLoop | None = None,
        team: Team | None = None,
        lobby: Lobby | None = None,
        inputs: Inputs | None = None,
    ) -> None:
        with self._lock:
            self._fit = ReportProgressRequest(
                fit_index=index, resumable=resumable, single_worker_reason=reason
            )
            self._loop, self._team, self._lobby, self._inputs = loop, team, lobby, inputs
            if inputs:
                self._fit.input.cut = " ".join(inputs.sentences)
                self._fit.input.can_use_data_workers = resumable and inputs.can_use_data_workers
            elif not reason:  # it is replayed, so the data workers that there are may stay for the next call
                self._fit.input.can_use_data_workers = self._scaler.wish.data_workers > 0
            if self._resizes and self._resizes[-1].to_workers > 1:
                # The others have to run the script up to this call, and the chief does not wait for them.
                self._resizes.append(Resized(self._resizes[-1].to_workers, 1, self.steps_before, 0.0))

    def note_members(self, member_ids: list[int], resized: Resized) -> None:
        with self._lock:
            self._member_ids = member_ids
            if resized.from_workers != resized.to_workers:
                self._resizes.append(resized._replace(step=self.steps_before + resized.step))

    def fall_back(self, reason: str) -> None:
        with self._lock:
            self._fit.resumable, self._fit.single_worker_reason = False, reason
            self._member_ids, self._lobby = [], None

    def end_fit(self, loop: FitLoop, weights_sha256: str) -> None:
        with self._lock:
            self._member_ids, self._fit.fit_returned = [], True
            self.steps_before += loop.position.step
            self._logs, self.weights_sha256 = loop.latest_logs, weights_sha256
            self._loop = self._team = self._lobby = self._inputs = None

    def describe(self) -> ReportProgressRequest:
        with self._lock:
            report = ReportProgressRequest(
                step=self.steps_before + (self._loop.position.step if self._loop else 0),
                member_ids=self._member_ids,
                first_resize=self._acknowledged,
                weights_sha256=self.weights_sha256,
            )
            report.MergeFrom(self._fit)
            steps_left = self._loop.steps_left if self._loop else 0
            report.last_step = 0 if steps_left is None else report.step + steps_left
            for each in self._resizes[self._acknowledged :]:
                resize = report.resizes.add(
                    from_workers=each.from_workers, to_workers=each.to_workers, step=each.step
                )
                resize.pause.FromMicroseconds(round(each.pause_seconds * 1e6))
            if self._lobby and self._team:
                report.chief_address = self._lobby.address
                report.ready_ids.extend(
                    member.worker_id for member in [*self._lobby.waiting, *self._team.members]
                )
                report.silent_ids.extend(self._team.silent_ids)
            if self._inputs:
                report.silent_ids.extend(self._inputs.remotes.silent_ids(silence_seconds()))
            report.input.wait_fraction = self._scaler.wait_fraction
            if report.input.can_use_data_workers:
                report.input.wanted_data_workers = self._scaler.wish.data_workers
            logs = self._loop.latest_logs if self._loop else self._logs
            knows_peak = self._loop.has_shown_its_peak if self._loop else bool(self.weights_sha256)
        if knows_peak:
            report.peak_memory_bytes = memory_use.peak_bytes()
        for name, value in logs.items():
            with contextlib.suppress(TypeError, ValueError):  # a metric with a value for each class, say
                report.metrics[str(name)] = float(value)
        return report

    def acknowledge(self, report: ReportProgressRequest, group: Group) -> None:
        self._acknowledged = report.first_resize + len(report.resizes)
        with self._lock:
            team, inputs = self._team, self._inputs
            is_current = report.fit_index == self._fit.fit_index
        if team and inputs and is_current:
            team.wanted_size = group.wanted_workers
            inputs.remotes.use(
                [(each.worker_id, each.address) for each in group.data_servers], are_trainers=False
            )
            counts = len(team.members) + 1, len(group.data_servers), group.starting_data_workers
            self._scaler.observe(inputs.meter, *counts, may_change=report.input.can_use_data_workers)
