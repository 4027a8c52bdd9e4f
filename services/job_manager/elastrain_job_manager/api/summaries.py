"""Curves, the timeline and shares, as pure functions of what is stored."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from elastrain.v1.history_service_pb2 import Curve, Curves
from elastrain_job_manager.domain.records import UserRecord
from elastrain_job_manager.store.history import MAX_CURVES, Point, Stay
from elastrain_job_manager.store.metric_rows import StoredRow
from elastrain_kit.weighted_shares import weighted_shares

_COLUMNS = 240
"""The timeline tells this many short holds apart on one device,"""
_CELLS = 1200
"""and this many on all of them."""
_STEPS_OF_A_SPEED = 10
"""Reports fall anywhere within a step, so a mean over fewer would jump up and down."""


def curves(
    points: Sequence[Point],
    step: int,
    metrics: Mapping[str, str],
    rows: Sequence[StoredRow] = (),
    only: str = "",
) -> Curves:
    """`step` and `metrics` are the job's latest, which thinning may have passed over."""
    result = Curves()
    reports = {point.step: point.metrics for point in points}
    if step >= max(reports, default=1):
        reports[step] = dict(metrics)
    for row in rows:
        reports[row.step] = row.metrics | reports.get(row.step, {})
    for at_step, values in sorted(reports.items()):
        for name, value in values.items():
            if name == only if only else name in result.metrics or len(result.metrics) < 2 * MAX_CURVES:
                _extend(result.metrics[name], at_step, float(value))
    for point in points:
        if point.input_wait is not None:
            _extend(result.input_wait, point.step, point.input_wait)
    for _, run in itertools.groupby(points, lambda point: point.chief_id):  # between chiefs it stood still
        earlier, *rest = run
        for later in rest:
            if (steps := later.step - earlier.step) >= _STEPS_OF_A_SPEED:
                _extend(result.step_seconds, later.step, (later.created_at - earlier.created_at) / steps)
                earlier = later
    return result


def _extend(curve: Curve, step: int, value: float) -> None:
    curve.steps.append(step)
    curve.values.append(value)


@dataclass
class Bar:
    device_id: str
    longest: Stay
    start: float
    end: float
    job_ids: set[int] = field(default_factory=set)

    def absorb(self, stay: Stay) -> None:
        self.end = max(self.end, stay.end)
        self.job_ids.add(stay.job_id)
        if stay.end - stay.start > self.longest.end - self.longest.start:
            self.longest = stay


def bars(stays: Iterable[Stay], start: float, end: float) -> list[Bar]:
    """One for each stay on each device, except that short ones that begin in the same column share a bar."""
    on_device = defaultdict(list)
    for stay in sorted(stays, key=lambda stay: stay.start):
        for device_id in stay.device_ids:
            on_device[device_id].append(stay)
    column_seconds = max(end - start, 1e-3) / min(_COLUMNS, _CELLS / max(len(on_device), 1))
    result = []
    for device_id in sorted(on_device):
        of_column: dict[int, Bar] = {}
        for stay in on_device[device_id]:
            is_short = stay.end - stay.start < column_seconds
            column = int((stay.start - start) / column_seconds)
            if is_short and column in of_column:
                of_column[column].absorb(stay)
                continue
            result.append(Bar(device_id, stay, stay.start, stay.end, {stay.job_id}))
            if is_short:
                of_column[column] = result[-1]
    return result


def shares(users: Sequence[UserRecord], devices: float) -> dict[str, float]:
    """In proportion to weight, with what a quota cuts off going to the others."""
    quotas = {user.name: float("inf") if user.quota is None else user.quota for user in users}
    return weighted_shares(quotas, {user.name: user.weight for user in users}, devices)
