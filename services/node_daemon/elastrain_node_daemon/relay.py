"""What the daemon does for the training runtime inside a worker."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from elastrain.rpc.connection import Connection
from elastrain.v1.node_service_pb2 import Assignment
from elastrain.worker_settings import WorkerSettings


def command_of(assignment: Assignment) -> list[str]:
    return list(assignment.spec.argv) or ["/bin/sh", "-c", assignment.spec.shell_command]


@contextlib.contextmanager
def serving(
    job_root: Path, assignment: Assignment, connection: Connection, host: str, account: int | None
) -> Iterator[None]:
    """For as long as the worker's processes live, also under a daemon that has adopted them."""
    with contextlib.suppress(OSError):
        WorkerSettings(
            job_manager=connection.address,
            token=assignment.token,
            group_secret=assignment.group_secret,
            job_id=assignment.job_id,
            worker_id=assignment.worker_id,
            is_chief=assignment.rank == 0,
            host=host,
            logical_workers=assignment.spec.logical_workers,
            exact=assignment.spec.exact,
            checkpoint_seconds=assignment.spec.checkpoint_interval.ToMilliseconds() / 1000,
            traceparent=assignment.traceparent,
            is_data_worker=assignment.data_worker,
            max_data_workers=assignment.spec.max_data_workers,
            tls=connection.authority is not None,
        ).save(job_root)
        if account is not None:
            os.chown(job_root / "settings.json", account, account, follow_symlinks=False)
    yield
