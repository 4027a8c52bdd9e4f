"""What `Job` does to get into a job, and how it explains a way in that has closed."""

import contextlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from elastrain.base.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
)
from elastrain.base.job_status import JobStatus
from elastrain.base.rpc.wire import join_address, split_address
from elastrain.sdk.session import Session
from elastrain.sdk.tunnels.conversation import Conversation
from elastrain.sdk.tunnels.streams import Streams
from elastrain.v1.tunnel_service_pb2 import CreateNotebookLinkRequest, TunnelStart
from elastrain.v1.tunnel_service_pb2_grpc import TunnelServiceStub

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from elastrain.sdk.tunnels.forward import Forward

_SECONDS_BEFORE_A_REMARK = 1.0
_SECONDS_TO_LEARN_WHY = 5.0


class _Job(Protocol):
    id: str

    def status(self) -> JobStatus: ...
    def resume(self) -> JobStatus: ...
    def logs(self) -> "Iterator[bytes]": ...
    def wait_until(self, done: "Callable[[JobStatus], bool]", timeout: float | None = None) -> JobStatus: ...


def attach(session: Session, job: _Job, streams: Streams) -> int | None:
    _await_start(session, job, "shell")
    conversation = Conversation(session, f"jobs/{job.id}", streams)
    try:
        return conversation.join_shell(session.retry_seconds)
    except UnavailableError as error:
        raise UnavailableError(f"{error} `elastrain attach {job.id}` joins the shell again.") from None
    except (NotFoundError, ConflictError) as error:
        status = _once_stopped(job) if isinstance(error, NotFoundError) else job.status()
        if status.state == "running" and isinstance(error, ConflictError):
            raise
        rest = " `elastrain logs` has the rest of its output." if status.ended and any(job.logs()) else ""
        if status.state == "succeeded" and conversation.received_bytes is not None and not rest:
            return 0  # only the news of its end was lost
        raise ConflictError(_what_became_of(status) + rest) from None


def execute(
    session: Session, job: _Job, command: str | Sequence[str] | None, rank: int, streams: Streams
) -> int:
    from elastrain.base import shell_line

    if command is not None and not command:
        raise InvalidInputError("command: it is empty.")
    argv = shell_line.strict_argv(command) if isinstance(command, str) else list(command or ["bash"])
    try:
        return Conversation(session, f"jobs/{job.id}", streams).run_command(argv, rank)
    except UnavailableError as error:
        raise UnavailableError(f"{error} A command ends with its connection.") from None
    except NotFoundError as error:
        if "has ended" not in str(error):
            raise
        raise ConflictError(f"The command was cut short. {_what_became_of(_once_stopped(job))}") from None


def forward(session: Session, job: _Job, port: int, local_port: int | None, rank: int) -> "Forward":
    """Nothing need listen yet, since each connection looks anew."""
    from elastrain.sdk.tunnels.forward import Forward

    for number in (each for each in (port, local_port or 1) if not 0 < each < 65536):
        raise InvalidInputError(f"{number} is no port. Give one from 1 to 65535.")
    if (status := _own_status(job)).ended:
        raise ConflictError(_what_became_of(status))
    return Forward(session, TunnelStart(name=f"jobs/{job.id}", rank=rank, port=port), local_port)


def notebook_url(session: Session, job: _Job) -> str:
    _await_start(session, job, "notebook")
    create = TunnelServiceStub(session.connection.channel).CreateNotebookLink
    deadline = time.monotonic() + session.retry_seconds
    while True:
        try:
            link = create(CreateNotebookLinkRequest(name=f"jobs/{job.id}", wait=True))
            break
        except UnavailableError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.3)
        except (NotFoundError, ConflictError):
            raise ConflictError(_what_became_of(_once_stopped(job))) from None
    scheme, host = (
        "https" if session.connection.authority else "http",
        split_address(session.connection.address)[0],
    )
    return str(link.origin or f"{scheme}://{join_address(host, link.port)}") + link.path


def _own_status(job: _Job) -> JobStatus:
    if (status := job.status()).seed is None:  # which only its owner and admins are shown
        raise PermissionDeniedError(f"Job {job.id} belongs to {status.user}.")
    return status


def _await_start(session: Session, job: _Job, kind: str) -> None:
    status, told = _own_status(job), ""
    if status.interactive != kind:
        raise ConflictError(f"Job {job.id} is no {kind}. `elastrain exec {job.id}` gives a shell beside it.")
    if status.state == "running" and not status.workers:  # it is stopping
        status = job.wait_until(lambda now: now.state != "running" or bool(now.workers))
    if status.state == "paused":
        session.remark(f"Job {job.id} was paused. It starts again, with its files.")
        status = job.resume()
    while status.state == "queued":
        try:
            status = job.wait_until(lambda now: now.state != "queued", _SECONDS_BEFORE_A_REMARK)
        except TimeoutError:
            status = job.status()
            if status.state == "queued" and status.reason != told:
                session.remark(f"Job {job.id} is queued. {(told := status.reason)}")
    if status.state != "running":
        raise ConflictError(_what_became_of(status))


def _once_stopped(job: _Job) -> JobStatus:
    with contextlib.suppress(TimeoutError):
        return job.wait_until(lambda status: status.state != "running", _SECONDS_TO_LEARN_WHY)
    return job.status()


def _what_became_of(job: JobStatus) -> str:
    if job.state == "running":
        return f"Job {job.id} is stopping. {job.reason}" if not job.workers else "Its process has ended."
    return f"Job {job.id} {'has ended, as' if job.ended else 'is'} {job.state}. {job.reason}"
