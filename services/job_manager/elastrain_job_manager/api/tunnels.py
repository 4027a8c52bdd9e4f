"""TunnelService. It decides who may reach which worker, and passes on what the two ends say."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Iterator
from urllib.parse import quote

from elastrain.base.errors import (
    ConflictError,
    ElastrainError,
    InvalidInputError,
    LimitError,
    PermissionDeniedError,
    UnavailableError,
)
from elastrain.base.job_spec import MAX_SPEC_BYTES
from elastrain.v1 import tunnel_service_pb2 as pb
from elastrain.v1.node_tunnel_service_pb2 import AnswerCallRequest, Call
from elastrain_job_manager.api import names
from elastrain_job_manager.auth.access import Access, Caller, Kind
from elastrain_job_manager.domain import idle_pause, reachable
from elastrain_job_manager.domain.records import JobRecord, WorkerRecord
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.topics import IDENTITIES_TOPIC, job_topic
from elastrain_job_manager.switchboard import Line, Switchboard

MAX_TUNNELS_OF_A_USER = 256
MAX_DATA_BYTES = 1024**2
LINK_SECONDS = 600

_START_SECONDS = 10.0
_ANSWER_SECONDS = 15.0
_LOOK_SECONDS = 0.5  # each line of a job's log wakes those who watch the job

_Replies = asyncio.Queue[pb.OpenTunnelResponse | Exception | None]


class TunnelApi:
    def __init__(self, database: Database, access: Access, switchboard: Switchboard, origin: str) -> None:
        self._database, self._access, self._switchboard = database, access, switchboard
        self._origin = origin
        self._tunnels: Counter[str] = Counter()
        self.notebook_port = 0

    async def OpenTunnel(
        self, requests: AsyncIterator[pb.OpenTunnelRequest], caller: Caller
    ) -> AsyncIterator[pb.OpenTunnelResponse]:
        start = await _start_of(requests)
        job = await self._own_job(start.name, caller)
        if start.HasField("shell"):
            reachable.require_kind(job, "shell")
        worker = reachable.worker_at(job, start.rank)
        replies: _Replies = asyncio.Queue(1)
        with self._counted(caller):
            async with self._switchboard.calling(worker.node, worker.id, Call(tunnel=start)) as line:
                yield (await line.receive()).tunnel
                loops = [
                    _pass_on_input(requests, line, replies),
                    _pass_on_output(line, replies),
                    self._watch_worker(job.id, worker, replies, with_notices=start.HasField("shell")),
                    self._require_lasting_right(job, caller),
                ]
                # In no task group, since a generator must not yield inside one.
                tasks = [asyncio.create_task(_queueing_its_error(loop, replies)) for loop in loops]
                try:
                    while isinstance(reply := await replies.get(), pb.OpenTunnelResponse):
                        yield reply
                finally:
                    for task in tasks:
                        task.cancel()
        if reply:
            raise reply

    async def GetStacks(self, request: pb.GetStacksRequest, caller: Caller) -> pb.Stacks:
        job = await self._own_job(request.name, caller)

        async def stacks_of(rank: int, worker: WorkerRecord) -> pb.WorkerStacks:
            stacks = pb.WorkerStacks(error="It has no process yet.")
            try:
                if worker.pid:
                    stacks = (await self._ask(worker, Call(stacks=True))).stacks
            except ElastrainError as error:  # the others' stacks may show why this one does not answer
                stacks.error = str(error)
            stacks.rank, stacks.data_worker, stacks.node = rank, worker.is_data_worker, worker.node
            return stacks

        everyone = [*enumerate(reachable.ranked_workers(job)), *enumerate(job.data_workers)]
        with self._counted(caller):
            return pb.Stacks(workers=await asyncio.gather(*(stacks_of(*each) for each in everyone)))

    async def ReadEventFiles(
        self, request: pb.ReadEventFilesRequest, caller: Caller
    ) -> pb.ReadEventFilesResponse:
        chief = reachable.worker_at(await self._own_job(request.name, caller), 0)
        if min(request.offsets_bytes.values(), default=0) < 0:
            raise InvalidInputError("offsets_bytes: none can be negative.")
        with self._counted(caller):
            return (await self._ask(chief, Call(event_files=request))).event_files

    async def CreateNotebookLink(
        self, request: pb.CreateNotebookLinkRequest, caller: Caller
    ) -> pb.NotebookLink:
        job = await self._own_job(request.name, caller)
        reachable.require_kind(job, "notebook")
        chief = reachable.worker_at(job, 0)
        if request.wait:
            with self._counted(caller):
                await self._ask(chief, Call(notebook=True))
        user = await self._database.read(lambda tx: tx.user(caller.name))
        assert user is not None
        until = int(time.time()) + LINK_SECONDS
        path = f"/enter/{quote(self._access.notebook_ticket(user, job.id, until), ':')}"
        link = pb.NotebookLink(origin=self._origin, port=self.notebook_port, path=path)
        link.expire_time.FromSeconds(until)
        return link

    async def _own_job(self, name: str, caller: Caller) -> JobRecord:
        job = await self._database.read(lambda tx: tx.job(names.job_id(name)))
        caller.require_owner(job)
        return job

    async def _ask(self, worker: WorkerRecord, call: Call) -> AnswerCallRequest:
        try:
            async with (
                asyncio.timeout(_ANSWER_SECONDS),
                self._switchboard.calling(worker.node, worker.id, call) as line,
            ):
                return await line.receive()
        except TimeoutError:
            raise UnavailableError(f"Its node, {worker.node}, took too long to answer.") from None

    @contextlib.contextmanager
    def _counted(self, caller: Caller) -> Iterator[None]:
        if caller.kind is Kind.USER and self._tunnels[caller.name] >= MAX_TUNNELS_OF_A_USER:
            raise LimitError(
                f"{caller.name} has {MAX_TUNNELS_OF_A_USER} connections into jobs, which is the limit."
            )
        self._tunnels[caller.name] += 1
        try:
            yield
        finally:
            self._tunnels[caller.name] -= 1

    async def _watch_worker(
        self, job_id: int, worker: WorkerRecord, replies: _Replies, *, with_notices: bool
    ) -> None:
        """A node that has fallen silent closes nothing."""
        warned_of = None
        while True:
            with self._database.watching(job_topic(job_id)) as changed:
                with contextlib.suppress(UnavailableError):
                    job = await self._database.read(lambda tx: tx.job(job_id))
                    if not job.worker(worker.id) and any(each["worker"] == worker.id for each in job.awaited):
                        return await replies.put(ConflictError(f"Job {job_id} has lost its worker."))
                    if job.frozen_at is not None:  # or its caller would hang, with no key to leave by
                        return await replies.put(ConflictError(f"Job {job_id} has been frozen."))
                    if with_notices and job.idle_pause_at not in (None, warned_of):
                        warned_of = job.idle_pause_at
                        await replies.put(pb.OpenTunnelResponse(notice=idle_pause.warning(job, time.time())))
                await asyncio.sleep(_LOOK_SECONDS)
                await changed.wait()

    async def _require_lasting_right(self, job: JobRecord, caller: Caller) -> None:
        """The token of an admin stays valid when they are an admin no longer."""
        while caller.name != job.user:
            with self._database.watching(IDENTITIES_TOPIC) as changed:
                user = await self._database.read(lambda tx: tx.user(caller.name))
                if not (user and user.admin):
                    raise PermissionDeniedError(f"Job {job.id} belongs to {job.user}.")
                await changed.wait()


async def _start_of(requests: AsyncIterator[pb.OpenTunnelRequest]) -> pb.TunnelStart:
    start = pb.TunnelStart()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_START_SECONDS):
            start = (await anext(requests, pb.OpenTunnelRequest())).start
    match start.WhichOneof("target"):
        case None:
            raise InvalidInputError("The first request needs `start`, with a shell, a command or a port.")
        case "port" if not 0 < start.port < 65536:
            raise InvalidInputError(f"port: {start.port} is out of range. It must be from 1 to 65535.")
        case "command" if not "".join(start.command.argv[:1]) or "\0" in "".join(start.command.argv):
            raise InvalidInputError("command: give a program, and no NUL character.")
    if start.ByteSize() > MAX_SPEC_BYTES:
        raise InvalidInputError(f"command: it is longer than the limit of {MAX_SPEC_BYTES // 1024} KiB.")
    return start


async def _pass_on_input(
    requests: AsyncIterator[pb.OpenTunnelRequest], line: Line, replies: _Replies
) -> None:
    async for request in requests:
        if request.ByteSize() > MAX_DATA_BYTES + 16:
            raise InvalidInputError("data: a request holds up to 1 MiB.")
        await line.send(request)
    await line.finish()
    await replies.put(None)


async def _pass_on_output(line: Line, replies: _Replies) -> None:
    while True:
        reply = (await line.receive()).tunnel
        await replies.put(reply)
        if reply.HasField("exit_code") or reply.end_of_output:  # the caller ends the tunnel
            return


async def _queueing_its_error(loop: Awaitable[None], replies: _Replies) -> None:
    """So that the error does not overtake the last output."""
    try:
        await loop
    except Exception as error:
        await replies.put(error)
