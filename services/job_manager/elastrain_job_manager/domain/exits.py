"""What the end of a worker means for its job."""

import re
import signal
from dataclasses import replace

from elastrain.base import job_spec
from elastrain.base.units import format_size
from elastrain.v1.event_pb2 import Event
from elastrain.v1.node_service_pb2 import WorkerExit
from elastrain_job_manager.domain import freezing, memory, mixing, runs
from elastrain_job_manager.domain.lifecycle import stop_adding_data_workers, stop_growing
from elastrain_job_manager.domain.records import JobRecord, State, StopCause, WorkerRecord, WorkerState
from elastrain_job_manager.domain.stopping import await_worker, hold, interrupt, remove, settle, stop

MAX_KILLS = 10  # without a bound, a job that the kernel's OOM killer keeps choosing would restart for ever
NODE_FAILED = "Its node could not run it."

_WITHOUT_ITS_IMAGE = "`elastrain resume` tries again, and with --inexact takes what its tag names now."
_KILL_CODES = (128 + signal.SIGKILL, 128 + signal.SIGTERM)
_EXCEPTION = re.compile(r"(\[rank\d+\]: )?[\w.]*(Error|Exception|Exit|Interrupt)\b")
_RANK_VARIABLES = re.compile(r"\b((LOCAL_|NODE_)?RANK|WORLD_SIZE|MASTER_(ADDR|PORT)|TF_CONFIG)\b")


def has_finished(end: WorkerExit) -> bool:
    return end.code == 0 and not (
        end.stopped or end.lost or end.node_error or end.overrun_bytes or end.damage or end.over_memory
    )


def worker_ended(
    job: JobRecord,
    worker: WorkerRecord,
    end: WorkerExit,
    output: str,
    now: float,
    largest_device_bytes: int = 0,
) -> None:
    """`output` is the end of the worker's log. `largest_device_bytes` matters only if it lacked memory."""
    was_warned = worker.state == WorkerState.STOPPING
    was_member = worker.state == WorkerState.RUNNING
    code = 128 - end.code if end.code < 0 else end.code
    finished = has_finished(end) and job.stop_cause != StopCause.HELD  # a chief may leave once it is held
    live = job_spec.is_live(job.spec)
    remove(job, worker, now)
    if end.unsent:
        await_worker(job, worker, is_coming=True, unsent=end.unsent)
        job.announce(Event.TYPE_JOB_CHANGED, f"Its files wait on {worker.node}. {end.unsent}")

    if was_warned and end.node_error:
        job.error_output = end.node_error
        job.announce(
            Event.TYPE_JOB_CHANGED, f"{worker.node} failed as it stopped. Its owner's status says how."
        )

    is_done = finished and runs.keeps_files(job, worker) and count_as_finished(job, now)
    if is_done or job.next_state in (State.FAILED, State.CANCELLED):
        pass
    elif live and worker.is_chief and finished:  # even if warned: it ended before the signal came
        _succeed(job, now)
    elif was_warned and not (worker.successor and end.lost):
        if worker.successor:
            _replace(job, worker, now)
    elif end.over_memory:
        _passed_its_memory(job, worker, now)
    elif job.frozen_at is not None:
        cause = end.cause_of_loss or ("" if end.lost or end.stopped else f"It {_describe_exit(code)}.")
        interrupt(job, f"It lost its frozen worker on {worker.node}. {cause}".strip(), now)
    elif worker.is_data_worker:
        _data_worker_ended(job, end, code, was_member, output)
    elif memory.lacked_memory(end) and mixing.is_on_another_type(job, worker):
        mixing.rule_out(job, worker.device_type, memory.describe_lack(worker, end))
    elif memory.lacked_memory(end) and not finished:
        _ran_out_of_memory(job, worker, end, code, output, largest_device_bytes, now)
    elif live and not worker.is_chief:
        _newcomer_ended(job, end, code, was_member, output)
    elif finished:
        job.exit_code, job.next_state = 0, State.SUCCEEDED
        job.reason = f"It waits for worker {job.workers[0].rank} to end." if job.workers else "It finished."
    elif end.lost or end.stopped:
        _lose(job, worker, end, now)
    elif end.damage and job.has_run and runs.can_resume(job):
        hold(job, end.damage, now)
    elif end.lacks_image and job.has_run and runs.can_resume(job):
        hold(job, f"{end.node_error} {_WITHOUT_ITS_IMAGE}", now)
    elif end.node_error or end.damage:  # the cause can quote the job's files
        _fail(job, code or 1, NODE_FAILED, end.node_error or end.damage, now)
    elif code in _KILL_CODES and runs.can_resume(job) and job.kills < MAX_KILLS and not job.spec.interactive:
        _go_on_after_kill(job, worker, now)
    else:
        subject = "It" if live or job.spec.max_workers == 1 else f"Worker {worker.rank}"
        _fail(job, code, f"{subject} {_describe_exit(code)}.{_hint_about_ranks(job, output)}", output, now)
    settle(job, now)
    freezing.settle(job, now)


def count_as_finished(job: JobRecord, now: float) -> bool:
    """True if that was the last. The work is then done, even if a stop or a time limit came in between."""
    job.unfinished_workers -= 1
    if job.unfinished_workers or State.CANCELLED in (job.state, job.next_state):
        return False
    _succeed(job, now)
    return True


def fail_for_its_node(job: JobRecord, node_error: str, now: float) -> None:
    job.exit_code, job.error_output = 1, node_error
    stop(job, State.FAILED, NODE_FAILED, now)


def _succeed(job: JobRecord, now: float) -> None:
    job.exit_code = 0
    stop(job, State.SUCCEEDED, "It finished.", now)


def _lose(job: JobRecord, worker: WorkerRecord, end: WorkerExit, now: float) -> None:
    cause = f"It lost its worker on {worker.node}." if end.lost else f"Its node, {worker.node}, stopped it."
    cause = f"{cause} {end.cause_of_loss}".strip()
    job.announce(Event.TYPE_JOB_CHANGED, cause)
    interrupt(job, cause, now)


def _go_on_after_kill(job: JobRecord, worker: WorkerRecord, now: float) -> None:
    job.kills += 1
    if not job_spec.is_live(job.spec):
        interrupt(job, f"Worker {worker.rank} was killed, so all start again.", now)
    elif job.pause_requested_by or job.inexact_resume_reason or worker.is_awaited:
        interrupt(job, "Its chief was killed.", now)
    else:
        _replace(job, worker, now)
        job.announce(
            Event.TYPE_JOB_CHANGED, "Its chief was killed. A new one starts from the last checkpoint."
        )


def _hint_about_ranks(job: JobRecord, output: str) -> str:
    if job_spec.is_live(job.spec) and not job.reached_fit and _RANK_VARIABLES.search(output):
        return " RANK, WORLD_SIZE, MASTER_ADDR and TF_CONFIG are set only with `--resize restart`."
    return ""


def _newcomer_ended(job: JobRecord, end: WorkerExit, code: int, was_member: bool, output: str) -> None:
    """The chief trains on. Another newcomer is tried unless it would only fail the same way."""
    if end.lost or end.stopped or (has_finished(end) and was_member):  # behind a pipe, a kill ends in 0
        return
    if code in _KILL_CODES and not end.node_error:
        job.kills += not was_member
        if job.kills <= MAX_KILLS:
            return
    job.error_output = output
    cause = end.node_error or end.damage or f"It {_describe_exit(code)}."
    stop_growing(job, len(job.workers), f"It stopped growing because an added worker failed. {cause}")


def _data_worker_ended(job: JobRecord, end: WorkerExit, code: int, was_member: bool, output: str) -> None:
    """Trainers make its batches meanwhile, so an error in the user's code reaches them by itself."""
    if end.lost or end.stopped:
        return
    if code in (0, *_KILL_CODES) and not end.node_error:
        job.kills += not was_member
        if job.kills <= MAX_KILLS:
            return
    cause = end.node_error or f"It {_describe_exit(code)}. {last_line(output)[:200]}".strip()
    stop_adding_data_workers(job, f"It gets no more data workers because one failed. {cause}")


def _passed_its_memory(job: JobRecord, worker: WorkerRecord, now: float) -> None:
    """Unlike another kill, this one would only come again."""
    what = f"was killed for using more than its memory of {format_size(job.spec.memory_bytes)}"
    what += ". Give it more with --memory."
    if worker.is_data_worker:
        stop_adding_data_workers(job, f"It gets no more data workers because one {what}")
    elif job_spec.is_live(job.spec) and not worker.is_chief:
        stop_growing(job, len(job.workers), f"It stopped growing because an added worker {what}")
    else:
        _fail(job, 128 + signal.SIGKILL, f"It {what}", "", now)


def _ran_out_of_memory(
    job: JobRecord,
    worker: WorkerRecord,
    end: WorkerExit,
    code: int,
    output: str,
    largest_bytes: int,
    now: float,
) -> None:
    what = memory.describe_lack(worker, end)
    job.announce(Event.TYPE_GRANT_CHANGED, what)
    if job.spec.auto_gpu_memory and memory.could_get_more(worker, largest_bytes):
        job.ran_out_at_bytes = max(job.ran_out_at_bytes, memory.too_little(worker))
        stop(job, State.QUEUED, f"{what} It will go on with more.", now)
    elif job_spec.is_live(job.spec) and not worker.is_chief:
        stop_growing(job, len(job.workers), f"It stopped growing because an added worker failed. {what}")
    else:
        reason = f"{what} {memory.way_out(job.spec, worker, end)}"
        _fail(job, code or 1, reason, "" if end.overrun_bytes else output, now)


def _replace(job: JobRecord, gone: WorkerRecord, now: float) -> None:
    """On the same devices, so that the other workers can stay and rejoin."""
    new = replace(gone, id=0, pid=0, state=WorkerState.STARTING, created_at=now, **gone.successor or {})
    new.ended_at, new.files_digest, new.successor = None, "", None
    new.outputs_asked, new.outputs_stored, new.is_awaited = 0, 0, False
    new.frozen_spans = []
    if new.is_chief:
        runs.begin_generation(job, 1)
        new.run, new.generation = job.run, job.generation
    job.workers.insert(0 if new.is_chief else len(job.workers), new)
    for worker in job.workers if new.is_chief else []:
        if worker.state == WorkerState.RUNNING:
            worker.state = WorkerState.WARMING_UP


def _fail(job: JobRecord, code: int, reason: str, output: str, now: float) -> None:
    job.failures += 1
    if job.failures <= job.spec.retries:
        job.announce(Event.TYPE_JOB_CHANGED, reason)
        stop(job, State.QUEUED, f"{reason} Retry {job.failures} of {job.spec.retries} follows.", now)
    else:
        job.exit_code, job.error_output = code, output
        stop(job, State.FAILED, reason, now)


def _describe_exit(code: int) -> str:
    if code - 128 not in range(1, 32):
        return f"exited with code {code}"
    hint = ", as when a machine runs out of memory" if code - 128 == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(code - 128).name}{hint}"


def last_line(output: str) -> str:
    """Of an exception whose message has several lines, the one that names it."""
    lines = output.strip().splitlines() or [""]
    is_traceback = lines[0].startswith("Traceback")
    return next(
        (line for line in reversed(lines) if is_traceback and _EXCEPTION.match(line)), lines[-1]
    ).strip()
