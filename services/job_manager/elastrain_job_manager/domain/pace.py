"""A job's speed in each shape, from the steps between its chief's reports."""

from collections.abc import Mapping
from typing import Any

from elastrain.base.units import count_of, format_duration
from elastrain.v1.event_pb2 import Event
from elastrain.v1.worker_service_pb2 import ReportProgressRequest
from elastrain_job_manager.domain.records import JobRecord, State

WINDOW_SECONDS = 10.0
WINDOW_STEPS = 5
_WEIGHT_OF_A_WINDOW = 0.25  # so that one slow stretch, such as a validation, does not resize the job


def measure(job: JobRecord, report: ReportProgressRequest, type_of: Mapping[str, str], now: float) -> None:
    """Call it before the report is applied. `type_of` has the types of the job's devices."""
    members = [worker for worker in job.workers if worker.is_chief or worker.id in report.member_ids]
    ids, window = sorted(worker.id for worker in members), job.pace_window
    if report.fit_index != job.fit_index:  # another fit call can train another model
        job.speeds, window = [], None
    if window is None or window["members"] != ids or report.step < window["step"]:
        job.pace_window = {"members": ids, "step": report.step, "since": None}
        return
    if report.step == job.step:
        return  # a window opens and closes on a fresh step, which leaves out tracing and a resize's pause
    if window["since"] is not None:
        seconds, steps = now - window["since"], report.step - window["step"]
        if seconds < WINDOW_SECONDS or steps < WINDOW_STEPS:
            return
        types = {type_of.get(device, "") for worker in members for device in worker.device_ids}
        shape = {"types": sorted(types), "workers": len(ids), "nodes": len({w.node for w in members})}
        _record(job, shape, seconds / steps)
    job.pace_window = {"members": ids, "step": report.step, "since": now}


def expected_end(job: JobRecord) -> float | None:
    """Of the present fit call, at the present speed."""
    window = job.pace_window
    if job.state != State.RUNNING or job.next_state or job.step >= job.last_step or not job.speeds:
        return None
    latest = job.speeds[-1]
    if not window or window["since"] is None or latest["workers"] != len(window["members"]):
        return None
    return float(window["since"] + (job.last_step - window["step"]) * latest["step_seconds"])


def _record(job: JobRecord, shape: dict[str, Any], step_seconds: float) -> None:
    earlier = next((speed for speed in job.speeds if shape.items() <= speed.items()), None)
    if earlier:
        step_seconds += (1 - _WEIGHT_OF_A_WINDOW) * (earlier["step_seconds"] - step_seconds)
    else:
        workers = count_of(shape["workers"], "worker")
        job.announce(Event.TYPE_JOB_CHANGED, f"A step takes {format_duration(step_seconds)} on {workers}.")
    job.speeds = [
        *(speed for speed in job.speeds if speed is not earlier),
        shape | {"step_seconds": step_seconds},
    ]
