"""What jobs can resume from: the runtime's checkpoints, and the files that nodes store of running workers."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from elastrain.v1.worker_service_pb2 import Checkpoint
from elastrain_job_manager.domain.records import JobRecord
from elastrain_job_manager.store.schema import checkpoints
from elastrain_job_manager.store.transaction import Transaction

KEPT_CHECKPOINTS = 2

# Built once, since it runs for every report.
_OF_RUN = (
    sa.select(
        checkpoints.c.id, checkpoints.c.step, checkpoints.c.finished_fits, checkpoints.c.manifest_digest
    )
    .filter_by(job_id=sa.bindparam("job"), run=sa.bindparam("number"), worker_id=None)
    .order_by(checkpoints.c.id.desc())
)


def of_run(tx: Transaction, job_id: int, run: int) -> list[Checkpoint]:
    """The runtime's, newest first."""
    return [
        Checkpoint(step=row.step, finished_fits=row.finished_fits, manifest_digest=row.manifest_digest)
        for row in tx.run(_OF_RUN, {"job": job_id, "number": run})
    ]


def add(tx: Transaction, job: JobRecord, checkpoint: Checkpoint, digests: Collection[str]) -> set[str]:
    """Returns the blobs of those that it replaces."""
    earlier = tx.run(_OF_RUN, {"job": job.id, "number": job.run}).all()
    if earlier and earlier[0].manifest_digest == checkpoint.manifest_digest:
        return set()
    _insert(tx, job, checkpoint, digests, None)
    return _drop(tx, checkpoints.c.id.in_([row.id for row in earlier[KEPT_CHECKPOINTS - 1 :]]))


def add_files(tx: Transaction, job: JobRecord, worker_id: int, digest: str, digests: Collection[str]) -> None:
    _insert(tx, job, Checkpoint(manifest_digest=digest), digests, worker_id)


def drop_files(tx: Transaction, job_id: int, worker_id: int) -> set[str]:
    """Returns their blobs."""
    return _drop(tx, (checkpoints.c.job_id == job_id) & (checkpoints.c.worker_id == worker_id))


def digests_of_job(tx: Transaction, job_id: int) -> set[str]:
    return _digests(tx, checkpoints.c.job_id == job_id)


def digests_of_manifest(tx: Transaction, job_id: int, digest: str) -> set[str]:
    return _digests(tx, (checkpoints.c.job_id == job_id) & (checkpoints.c.manifest_digest == digest))


def _insert(
    tx: Transaction, job: JobRecord, checkpoint: Checkpoint, digests: Collection[str], worker_id: int | None
) -> None:
    values = {name: getattr(checkpoint, name) for name in ("step", "finished_fits", "manifest_digest")}
    owner = {"job_id": job.id, "run": job.run, "worker_id": worker_id}
    tx.run(checkpoints.insert(), values | owner | {"digests": sorted(digests)})


def _drop(tx: Transaction, condition: sa.ColumnElement[bool]) -> set[str]:
    if digests := _digests(tx, condition):
        tx.run(checkpoints.delete().where(condition))
    return digests


def _digests(tx: Transaction, condition: sa.ColumnElement[bool]) -> set[str]:
    lists: Sequence[Any] = tx.run(sa.select(checkpoints.c.digests).where(condition)).scalars().all()
    return {digest for each in lists for digest in each}
