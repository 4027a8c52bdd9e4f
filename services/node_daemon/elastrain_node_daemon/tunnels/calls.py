"""Listens for the job manager's calls, and answers each from a thread."""

import contextlib
import logging
import queue
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

from elastrain.base.errors import ConflictError, ElastrainError, LimitError, UnavailableError
from elastrain.base.rpc import wire
from elastrain.base.rpc.connection import Connection, Replies
from elastrain.v1 import node_tunnel_service_pb2 as pb
from elastrain.v1.node_tunnel_service_pb2_grpc import NodeTunnelServiceStub
from elastrain_node_daemon.tunnels import entrances
from elastrain_node_daemon.tunnels.event_files import read_event_files
from elastrain_node_daemon.tunnels.idleness import Idleness
from elastrain_node_daemon.tunnels.stacks import stacks_of
from elastrain_node_daemon.tunnels.streams import PortStream, TerminalStream
from elastrain_node_daemon.worker import Inside
from elastrain_runtime.interactive import frames

log = logging.getLogger(__name__)

MAX_CALLS_TO_A_WORKER = 256

_SHORTEST_INTERVAL_SECONDS = 1.0
_Answers = Iterable[pb.AnswerCallRequest]


class Calls:
    def __init__(
        self, connection: Connection, workers: Callable[[], Sequence[Inside]], until: threading.Event
    ) -> None:
        self._connection, self._workers, self._until = connection, workers, until
        self._idleness = Idleness()
        self._open: Counter[int] = Counter()
        self._counting = threading.Lock()

    @property
    def _stub(self) -> NodeTunnelServiceStub:
        return NodeTunnelServiceStub(self._connection.channel)

    def listen(self) -> None:
        while not self._until.is_set():
            # gRPC raises ValueError once the channel is closed, and a thread that cannot start RuntimeError.
            with contextlib.suppress(ElastrainError, ValueError, RuntimeError):
                for call in self._stub.ListenForCalls(pb.ListenForCallsRequest()):
                    threading.Thread(target=self._answer, args=[call], name="call", daemon=True).start()
            self._until.wait(0.3)

    def report_idleness(self) -> None:
        seconds = _SHORTEST_INTERVAL_SECONDS
        while not self._until.wait(max(seconds, _SHORTEST_INTERVAL_SECONDS)):
            with contextlib.suppress(ElastrainError, ValueError, OSError):
                if idle_seconds := self._idleness.measure(self._workers()):
                    request = pb.ReportIdlenessRequest(idle_seconds=idle_seconds)
                    seconds = self._stub.ReportIdleness(request).interval_seconds

    def _answer(self, call: pb.Call) -> None:
        later: queue.SimpleQueue[_Answers] = queue.SimpleQueue()

        def answers() -> Iterator[pb.AnswerCallRequest]:
            """gRPC runs this in a thread of its own."""
            yield pb.AnswerCallRequest(call_id=call.id)
            try:
                yield from later.get()
            except ElastrainError as error:
                yield _answer_for(error)

        with contextlib.suppress(ElastrainError, ValueError), contextlib.ExitStack() as stack:
            stack.callback(later.put, [])
            requests = cast(Replies, self._stub.AnswerCall(answers()))
            stack.callback(requests.cancel)
            if next(requests, None) is None:  # only now is it sure that the caller still waits
                return
            stream = None
            try:
                stack.enter_context(self._counted(call.worker_id))
                if isinstance(opened := self._open_for(call), PortStream):
                    stream = stack.enter_context(contextlib.closing(opened))
                    later.put(pb.AnswerCallRequest(tunnel=reply) for reply in opened.replies())
                else:
                    later.put([opened])
            except ElastrainError as error:
                later.put([_answer_for(error)])
            except Exception as error:
                log.exception("A call to worker %s failed", call.worker_id)
                later.put([_answer_for(ConflictError(f"Its node failed: {type(error).__name__}."))])
            for request in requests:
                if stream:
                    stream.take(request)

    def _open_for(self, call: pb.Call) -> PortStream | pb.AnswerCallRequest:
        worker = self._find(call.worker_id)
        match call.tunnel.WhichOneof("target") or call.WhichOneof("target"):
            case "shell":
                connection = entrances.connect_to_socket(worker, frames.SHELL_SOCKET)
                return TerminalStream(connection, call.tunnel.shell)
            case "command":
                return TerminalStream(entrances.start_terminal(worker), call.tunnel.command)
            case "port":
                connection = entrances.connect_to_port(worker, call.tunnel.port)
                return PortStream(connection, lambda: self._idleness.note_use(call.worker_id))
            case "notebook":
                return PortStream(entrances.connect_to_socket(worker, frames.NOTEBOOK_SOCKET))
            case "stacks":
                return pb.AnswerCallRequest(stacks=stacks_of(worker))
            case "event_files":
                return pb.AnswerCallRequest(event_files=read_event_files(worker, call.event_files))
        raise ConflictError("Its node's daemon is too old for this.")

    def _find(self, worker_id: int) -> Inside:
        """A daemon that has just started may not have adopted it yet. If it has ended, the job manager says
        so at the caller's next try."""
        for _ in range(20):
            for worker in self._workers():
                if worker.assignment.worker_id == worker_id:
                    return worker
            self._until.wait(0.1)
        raise UnavailableError("Its node has not found the worker yet.")

    @contextlib.contextmanager
    def _counted(self, worker_id: int) -> Iterator[None]:
        with self._counting:
            if self._open[worker_id] >= MAX_CALLS_TO_A_WORKER:
                raise LimitError(f"The worker has {MAX_CALLS_TO_A_WORKER} connections, which is the limit.")
            self._open[worker_id] += 1
        try:
            yield
        finally:
            with self._counting:
                self._open -= Counter([worker_id])


def _answer_for(error: ElastrainError) -> pb.AnswerCallRequest:
    return pb.AnswerCallRequest(error=pb.CallError(code=wire.code_of(error).name, message=str(error)))
