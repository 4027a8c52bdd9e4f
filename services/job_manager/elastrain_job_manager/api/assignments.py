"""What a node is told to run."""

import hashlib

from elastrain.v1 import node_service_pb2 as pb
from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.auth.access import Access
from elastrain_job_manager.domain import freezing, images, runs
from elastrain_job_manager.domain.records import JobRecord, WorkerRecord, WorkerState
from elastrain_job_manager.settings import Settings
from elastrain_job_manager.store.transaction import Transaction


def assignments_of(
    tx: Transaction, name: str, access: Access, settings: Settings
) -> pb.WaitAssignmentsResponse:
    reply = pb.WaitAssignmentsResponse()
    reply.node_timeout.FromMilliseconds(round(settings.node_timeout_seconds * 1000))
    node = tx.node(name)
    devices = {device.id: device for device in node.devices} if node else {}
    jobs = tx.jobs_on(name)
    admins = {user for user in {job.user for job in jobs} if (known := tx.user(user)) and known.admin}
    for job in jobs:
        peers = [pb.Peer(**worker.peer) for worker in job.workers if worker.peer]
        for worker in job.everyone:
            if worker.node == name and worker.state != WorkerState.RESERVED:
                assignment = reply.assignments.add(
                    worker_id=worker.id,
                    job_id=str(job.id),
                    user=job.user,
                    user_is_admin=job.user in admins,
                    spec=tx.keyring.opened(job.spec),
                    rank=worker.rank,
                    devices=[devices[device_id] for device_id in worker.device_ids],
                    stop=worker.state == WorkerState.STOPPING,
                    token=access.worker_token(worker.id),
                    group_secret=access.group_secret(job.id),
                    peers=peers if len(peers) == len(job.workers) else [],
                    traceparent=worker.traceparent,
                    grant_bytes=worker.grant_bytes if worker.cap_bytes else 0,
                    cap_bytes=worker.cap_bytes,
                    data_worker=worker.is_data_worker,
                    outputs_request=worker.outputs_asked,
                    fence=_fence(job),
                    freeze_request=freezing.request_for(job, worker),
                    has_started=bool(worker.pid),
                    image=images.image_of(job),
                    stores_progress=runs.keeps_files(job, worker) and not job.resumable,
                    may_resume_inexact=job.inexact_generation == job.generation,
                    log_backlog_bytes=settings.log_limit_bytes or settings.storage_per_user_bytes,
                )
                if assignment.stores_progress and job.has_run and runs.can_resume(job) and not worker.pid:
                    _add_carried_files(tx, job, worker, assignment)
    for job_id, awaited in tx.awaited_on(name).items():
        job = tx.job(job_id)
        reply.assignments.extend(_abandoned(tx, job, worker) for worker in awaited if worker.ended_at)
    reply.etag = hashlib.sha256(reply.SerializeToString(deterministic=True)).hexdigest()
    return reply


def _fence(job: JobRecord) -> "pb.Assignment.Fence.ValueType":
    """A job that may be started elsewhere must not go on where nobody can stop it."""
    if job.resumable and not (job.fit_returned or job.inexact_resume_reason or job.frozen_as):
        return pb.Assignment.FENCE_KILL
    if runs.can_resume(job) or runs.has_retry(job):
        return pb.Assignment.FENCE_FREEZE
    return pb.Assignment.FENCE_UNSPECIFIED


def _add_carried_files(tx: Transaction, job: JobRecord, worker: WorkerRecord, to: pb.Assignment) -> None:
    """A job in an elastic fit gets none: its checkpoint brings them back where they belong in the script."""
    left = [each for each in tx.workers_with_files(job.id) if each.run == job.run and each.ended_at]
    left = [each for each in left if each.files_digest]
    to.carried_digest = next((each.files_digest for each in reversed(left) if each.rank == worker.rank), "")
    to.checkpoint_digests.extend(each.files_digest for each in runs.last_generation(left))
    if not left and job.carried_digest and job.provenance.get("from_checkpoint"):  # another job's, at first
        to.carried_digest = job.carried_digest if worker.is_chief else ""
        to.checkpoint_digests.append(job.carried_digest)


def _abandoned(tx: Transaction, job: JobRecord, worker: WorkerRecord) -> pb.Assignment:
    """Its secrets are for masking the rest of its log."""
    spec = JobSpec(
        resize_mode=job.spec.resize_mode,
        resumable=job.spec.resumable,
        secrets=tx.keyring.opened(job.spec).secrets
        if tx.keyring.opens(job.spec)
        else dict.fromkeys(job.spec.secrets, ""),
    )
    return pb.Assignment(
        worker_id=worker.id,
        job_id=str(job.id),
        user=job.user,
        spec=spec,
        rank=worker.rank,
        data_worker=worker.is_data_worker,
        abandoned=True,
    )
