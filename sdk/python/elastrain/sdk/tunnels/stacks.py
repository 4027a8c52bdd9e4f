"""What a job's Python processes are doing."""

from dataclasses import dataclass

from elastrain.sdk.session import Session
from elastrain.v1 import tunnel_service_pb2 as pb
from elastrain.v1.tunnel_service_pb2_grpc import TunnelServiceStub


@dataclass(frozen=True)
class Frame:
    function: str
    file: str
    line: int


@dataclass(frozen=True)
class ThreadStack:
    name: str
    active: bool
    frames: list[Frame]
    """The innermost first."""


@dataclass(frozen=True)
class ProcessStacks:
    pid: int
    """As the job sees it."""
    command: str
    threads: list[ThreadStack]
    error: str | None


@dataclass(frozen=True)
class WorkerStacks:
    rank: int
    data_worker: bool
    node: str
    processes: list[ProcessStacks]
    error: str | None


def fetch(session: Session, job_name: str) -> list[WorkerStacks]:
    read = TunnelServiceStub(session.connection.channel).GetStacks
    return list(map(_worker, session.call(read, pb.GetStacksRequest(name=job_name)).workers))


def _worker(worker: pb.WorkerStacks) -> WorkerStacks:
    processes = [
        ProcessStacks(each.pid, each.command, list(map(_thread, each.threads)), each.error or None)
        for each in worker.processes
    ]
    return WorkerStacks(worker.rank, worker.data_worker, worker.node, processes, worker.error or None)


def _thread(thread: pb.ThreadStack) -> ThreadStack:
    frames = [Frame(each.function, each.file, each.line) for each in thread.frames]
    return ThreadStack(thread.name, thread.active, frames)
