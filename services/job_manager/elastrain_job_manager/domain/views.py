"""Records as the API shows them."""

from collections.abc import Iterable, Sequence

from elastrain.base import job_spec
from elastrain.base.units import format_size
from elastrain.v1.cluster_pb2 import Node, User
from elastrain.v1.job_pb2 import Input, Job, Worker
from elastrain.v1.job_service_pb2 import Sweep
from elastrain.v1.search_pb2 import Search
from elastrain_job_manager.domain import budgets, freezing, images, lifecycle, pace, pausing, runs
from elastrain_job_manager.domain.exits import NODE_FAILED, last_line
from elastrain_job_manager.domain.plans import Bookings
from elastrain_job_manager.domain.records import (
    JobRecord,
    NodeRecord,
    Provenance,
    SearchRecord,
    State,
    StopCause,
    UserRecord,
    WorkerRecord,
    WorkerState,
)
from elastrain_job_manager.domain.samples import Samples
from elastrain_kit.forecasts import FORETOLD_PLACES, TOO_FAR_BACK

_PRIVATE_SPEC_FIELDS = (
    "shell_command",
    "argv",
    "env",
    "workdir_digest",
    "requirements",
    "python",
    "seed",
    "secrets",
    "parameters",
    "inputs",
    "git",
    "image",
    "mounts",
)


def public_job(record: JobRecord) -> Job:
    """What every user and every service may see."""
    job = Job(
        name=f"jobs/{record.id}",
        id=str(record.id),
        user=record.user,
        spec=record.spec,
        state=Job.State.Value(f"STATE_{record.state.upper()}"),
        reason=_public_reason(record),
        exit_code=record.exit_code if record.next_state is None else None,
        step=record.step,
        last_step=record.last_step,
        etag=str(record.version),
        queue_place=record.queue_place,
        sweep_id=record.sweep_id,
        step_seconds=record.speeds[-1]["step_seconds"] if record.speeds else 0.0,
        files_expired=record.files_expired,
        files_removal=record.files_removal,
        inexact_since_step=record.inexact_since_step,
        held=record.stop_cause == StopCause.HELD and record.state == State.PAUSED,
        out_of_time=record.stop_cause == StopCause.OUT_OF_TIME and record.state == State.FAILED,
        stopped_early=record.stop_cause == StopCause.STOPPED_EARLY and record.state == State.CANCELLED,
        run=record.run,
        stop_loses_work=runs.stop_loses_work(record),
        pause_loses_work=runs.stop_loses_work(record) and bool(freezing.obstacle(record)),
        pause_requested=bool(record.pause_requested_by)
        or (freezing.is_under_way(record) and record.frozen_as == State.PAUSED),
        freeze_refusal=record.freeze_refusal,
        silent_nodes=lifecycle.silent_nodes(record),
    )
    for name in _PRIVATE_SPEC_FIELDS:
        job.spec.ClearField(name)  # type: ignore[arg-type]
    by_rank = sorted(record.workers, key=lambda each: (each.rank, each.state != WorkerState.RUNNING, each.id))
    job.workers.extend(_worker(worker, rank) for rank, worker in enumerate(by_rank))
    job.data_workers.extend(_worker(worker, rank) for rank, worker in enumerate(record.data_workers))
    job.frozen_workers.extend(_worker(worker, rank) for rank, worker in enumerate(record.frozen_workers))
    if record.input:
        job.input.CopyFrom(Input(**record.input))
        job.input.ClearField("cut")
    if record.peak_bytes or record.ran_out_at_bytes:
        job.memory_use.peak_bytes = record.peak_bytes
        job.memory_use.ran_out_at_bytes = record.ran_out_at_bytes
    for resize in record.resizes:
        shown = job.resizes.add(
            from_workers=resize["from_workers"], to_workers=resize["to_workers"], step=resize["step"]
        )
        shown.pause.FromMicroseconds(round(resize["pause"] * 1e6))
    for timestamp, seconds in [
        (job.create_time, record.created_at),
        (job.queue_time, record.waiting_since or record.created_at if record.state == State.QUEUED else None),
        (job.start_time, record.started_at),
        (job.end_time, record.ended_at),
        (job.idle_time, record.idle_since),
        (job.idle_pause_time, record.idle_pause_at),
        (job.expected_end_time, pace.expected_end(record)),
        (job.expected_start_time, record.expected_start if _is_in_line(record) else None),
    ]:
        if seconds is not None:
            timestamp.FromMilliseconds(round(seconds * 1000))
    return job


def _is_in_line(record: JobRecord) -> bool:
    return (
        record.state == State.QUEUED and record.queue_place > 0 and not (record.workers or record.next_state)
    )


def unknown_start(record: JobRecord) -> str:
    """A job that is not in line has its cause in its own reason."""
    if not _is_in_line(record):
        return ""
    is_far_back = record.queue_place > FORETOLD_PLACES and record.expected_start is None
    return record.unknown_start or (TOO_FAR_BACK if is_far_back else "")


def _public_reason(record: JobRecord) -> str:
    if freezing.is_under_way(record):
        return "Its processes are being frozen." if record.frozen_as == State.PAUSED else record.reason
    if record.pause_requested_by:
        return f"{record.pause_requested_by} asked for a pause, so it saves a checkpoint."
    for each in record.awaited:
        if each["unsent"]:
            return f"{record.reason} Its files wait on {each['node']}. {each['unsent']}"
        if record.worker(each["worker"]) and record.frozen_workers:
            return f"It is frozen on {each['node']}, which does not answer."
        if record.worker(each["worker"]):
            return (
                f"Its node, {each['node']}, does not answer. It cannot resume, so it waits for that a while."
            )
        if each["is_coming"] and record.state == State.QUEUED:
            return f"Waits for its files from {each['node']}."
    sentences = (
        record.reason,
        lifecycle.surviving_copies(record),
        _where_frozen(record),
        unknown_start(record),
    )
    return " ".join(filter(None, sentences))


def _where_frozen(record: JobRecord) -> str:
    if record.state != State.PAUSED or record.next_state or not record.frozen_workers:
        return ""
    nodes = ", ".join(sorted({worker.node for worker in record.frozen_workers}))
    held = format_size(sum(worker.frozen_bytes for worker in record.frozen_workers))
    return f"It is frozen on {nodes}, where it holds {held} of host memory, and goes on where it was."


def _worker(record: WorkerRecord, rank: int) -> Worker:
    return Worker(
        id=record.id,
        rank=rank,
        state=Worker.State.Value(f"STATE_{record.state.upper()}"),
        node=record.node,
        device_ids=record.device_ids,
        pid=record.pid,
        grant_bytes=record.grant_bytes,
        cap_bytes=record.cap_bytes,
        shared=record.shared,
        frozen_bytes=record.frozen_bytes,
    )


def owners_job(record: JobRecord) -> Job:
    """With the parts that tell of the job's code, environment or results."""
    job = public_job(record)
    job.spec.CopyFrom(record.spec)
    job.spec.secrets.update(dict.fromkeys(record.spec.secrets, ""))
    if record.input:
        job.input.cut = f"{record.input['cut']} {record.no_data_workers_reason}".strip()
    job.metrics.update(record.latest_metrics)
    job.step = record.step or record.reported_step
    _add_provenance(job, record.provenance)
    if image := images.image_of(record):
        job.provenance.image.CopyFrom(image)
    job.weights_sha256 = record.weights_sha256
    job.error_output = record.error_output
    job.checkpoint_error = record.checkpoint_error
    job.inexact_resume_reason = record.inexact_resume_reason
    job.reason = _owners_reason(record, job.reason)
    return job


def _add_provenance(job: Job, known: Provenance) -> None:
    job.provenance.device_types.extend(known.get("device_types", []))
    job.provenance.rerun_of = known.get("rerun_of", "")
    job.provenance.from_checkpoint = known.get("from_checkpoint", False)
    for name, origin in known.get("inputs", {}).items():
        job.provenance.inputs[name].job_ids.extend(origin["job_ids"])
        job.provenance.inputs[name].digest = origin["digest"]


def _owners_reason(record: JobRecord, public: str) -> str:
    is_at_work = record.next_state is None and not (
        record.pause_requested_by or record.awaited or record.frozen_as
    )
    if record.stop_cause == StopCause.HELD:
        way_out = f"`elastrain resume {record.id} --inexact` goes on anyway."
        return f"{public} {record.hold_reason} {'' if '--inexact' in record.hold_reason else way_out}".strip()
    if record.state == State.PAUSED:
        return f"{public} {pausing.what_a_resume_costs(record)}".strip()
    if record.state == State.QUEUED and record.workers and is_at_work:
        return images.describe_pull(record) or f"Starting on {record.workers[0].node}."
    if record.state == State.RUNNING and is_at_work:
        return images.describe_pull(record) or _limit_on_size(record) or public
    if record.state == State.SUCCEEDED:
        return f"{public} {record.worker_limit_reason or _why_one_process(record)}".strip()
    if record.state != State.FAILED:
        return public
    if record.stop_cause == StopCause.OUT_OF_TIME and not (
        runs.must_start_over(record) or record.files_expired
    ):
        return f"{public} `elastrain resume {record.id} --time-limit TIME` goes on with it."
    if record.reason == NODE_FAILED:
        return " ".join(record.error_output.split())[:500]
    if record.error_output.strip() and record.stop_cause == StopCause.OTHER:
        return f"{public} Its last line: {last_line(record.error_output)[:200]}"
    return public


def _limit_on_size(record: JobRecord) -> str:
    if record.is_outside_fit and record.reached_fit and record.spec.max_workers > 1:
        return "It is not training, and so is one process. It holds one worker until it trains again."
    return record.worker_limit_reason or ("" if record.reached_fit else _why_one_process(record))


def _why_one_process(record: JobRecord) -> str:
    has_trained = record.resumable or record.step
    if not job_spec.is_live(record.spec) or record.spec.max_workers == 1 or has_trained:
        return ""
    if record.state == State.SUCCEEDED:
        return "It ran as one process, since it never trained elastically. See `--resize restart`."
    return (
        "It is one process, which others join only while it trains, and it has not begun to. "
        "For a process on each worker, use `--resize restart`."
    )


def search(record: SearchRecord | None, *, is_for_owner: bool) -> Search | None:
    if record is None or is_for_owner:
        return record.search if record else None
    whole = record.search
    return Search(
        trials=whole.trials,
        at_once=whole.at_once,
        made_trials=whole.made_trials,
        closed=whole.closed,
        reason=whole.reason,
    )


def sweep(jobs: Sequence[JobRecord], its_search: Search | None = None) -> Sweep:
    sweep_id = jobs[0].sweep_id
    return Sweep(
        name=f"sweeps/{sweep_id}", id=sweep_id, job_ids=[str(job.id) for job in jobs], search=its_search
    )


def nodes_with_grants(
    records: Iterable[NodeRecord], jobs: Sequence[JobRecord], samples: Samples
) -> list[Node]:
    bookings, frozen = Bookings(jobs), [job for job in jobs if job.frozen_workers]
    nodes = [
        Node(
            name=f"nodes/{record.name}",
            id=record.name,
            host=record.host,
            cpus=record.cpus,
            devices=record.devices,
            online=record.online,
            booked_cpus=bookings.cpus[record.name],
            memory_bytes=record.memory_bytes,
            booked_memory_bytes=bookings.memory_bytes[record.name],
            frozen_memory_bytes=bookings.frozen_bytes[record.name],
            frozen_job_ids=[
                str(job.id) for job in frozen if any(w.node == record.name for w in job.everyone)
            ],
            leased=record.leased,
            admins_only=record.admins_only,
            cores=record.cores,
            draining=record.draining,
            drain_reason=record.drain_reason,
            container_engine=record.container_engine,
            mounts=record.mounts,
            has_cgroups=record.has_cgroups,
        )
        for record in records
        if record.online or not (record.leased and record.draining)  # or else it has been released
    ]
    devices = {device.id: device for node in nodes for device in node.devices}
    for device in (device for node in nodes if node.online for device in node.devices):
        if sample := samples.of_device(device.id):
            device.sample.CopyFrom(sample)
    for job in jobs:
        for worker in job.workers:
            for device_id in devices.keys() & worker.device_ids:
                use = samples.of_worker(worker.id, device_id)
                devices[device_id].grants.add(
                    job_id=str(job.id),
                    user=job.user,
                    memory_bytes=worker.grant_bytes,
                    worker_id=worker.id,
                    shared=worker.shared,
                    used_bytes=use.used_bytes if use and use.HasField("used_bytes") else None,
                    idle=job.idle_since is not None,
                )
    return nodes


def user(record: UserRecord) -> User:
    shown = User(
        name=f"users/{record.name}",
        id=record.name,
        admin=record.admin,
        quota=record.quota,
        weight=record.weight,
        revoked=record.token_hash is None,
        recent_devices=record.recent_devices,
    )
    if record.expires_at is not None:
        shown.expire_time.FromMilliseconds(round(record.expires_at * 1000))
    if record.budget_hours is not None:
        budget = shown.budget
        budget.gpu_hours, budget.period = record.budget_hours, record.budget_period
        budget.used_gpu_hours, budget.warning = record.used_hours, budgets.warning(record)
        budget.renew_time.FromSeconds(round(record.budget_renews_at))
    return shown
