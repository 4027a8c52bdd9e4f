"""Device time by period, and by user, job, tag, node or type of GPU."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from elastrain.base.errors import InvalidInputError
from elastrain.v1.history_service_pb2 import GetUsageRequest, Usage, UsageRow
from elastrain_job_manager.domain.records import DATA_RANK
from elastrain_job_manager.store import history, idle_spans
from elastrain_job_manager.store.history import Stay
from elastrain_job_manager.store.transaction import Transaction

Groups = Callable[[Stay], Iterable[tuple[str, str]]]
"""The user and the group of each row that a stay counts in."""


def read_usage(tx: Transaction, request: GetUsageRequest, boundaries: Sequence[float]) -> Usage:
    groups, start, end = _groups(tx, request.split), boundaries[0], min(boundaries[-1], tx.now)
    if start >= end:
        return Usage()
    idle = idle_spans.between(tx, start, end)
    rows = add_up(history.stays(tx, start, end, user=request.user), idle, boundaries, groups)
    if request.split == GetUsageRequest.SPLIT_JOB:
        names = history.display_names(tx, {int(row.group) for row in rows})
        for row in rows:
            row.display_name = names[int(row.group)]
        rows.sort(key=lambda row: (row.period, int(row.group)))
    return Usage(rows=rows)


def add_up(
    stays: Iterable[Stay],
    idle: Mapping[int, Sequence[tuple[float, float]]],
    boundaries: Sequence[float],
    groups: Groups,
) -> list[UsageRow]:
    """The stays must lie within the boundaries. `idle` has spans by worker."""
    rows: dict[tuple[int, str, str], UsageRow] = defaultdict(UsageRow)
    job_ids = defaultdict(set)
    for stay in stays:
        first, devices = bisect.bisect_right(boundaries, stay.start) - 1, len(stay.device_ids) * stay.share
        for period in range(first, bisect.bisect_left(boundaries, stay.end)):
            start, end = max(stay.start, boundaries[period]), min(stay.end, boundaries[period + 1])
            seconds = max(end - start, 0)
            unused = sum(
                max(min(to, end) - max(since, start), 0) for since, to in idle.get(stay.worker_id, ())
            )
            for user, group in groups(stay):
                row = rows[period, user, group]
                row.device_seconds += seconds * devices
                row.idle_device_seconds += unused * devices
                row.data_worker_seconds += seconds if stay.rank == DATA_RANK else 0
                job_ids[period, user, group].add(stay.job_id)
    for key, row in rows.items():
        row.period, row.user, row.group, row.job_count = *key, len(job_ids[key])
    return [rows[key] for key in sorted(rows)]


def _groups(tx: Transaction, split: int) -> Groups:
    match split:
        case GetUsageRequest.SPLIT_UNSPECIFIED:
            return lambda stay: [(stay.user, "")]
        case GetUsageRequest.SPLIT_JOB:
            return lambda stay: [(stay.user, str(stay.job_id))]
        case GetUsageRequest.SPLIT_NODE:
            return lambda stay: [("", stay.node)]
        case GetUsageRequest.SPLIT_TAG:
            tags = history.tags_of_jobs(tx)
            return lambda stay: [("", tag) for tag in tags.get(stay.job_id, [""])]
        case GetUsageRequest.SPLIT_GPU_TYPE:
            # The workers of earlier releases have no type of their own.
            types = {device.id: device.type for node in tx.nodes_ever() for device in node.devices}
            return lambda stay: [("", stay.device_type or types.get("".join(stay.device_ids[:1]), ""))]
    raise InvalidInputError("split: this version of Elastrain does not know the value.")
