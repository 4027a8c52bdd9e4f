"""The training runtime's way to the cluster: a Unix socket in the worker's folder.

So the runtime needs neither gRPC nor a token. A call is one line of JSON, and so is its answer. Blobs follow
those lines as plain bytes, which spares the daemon from opening any file that a job has named.
"""

import contextlib
import dataclasses
import hmac
import io
import json
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict

from elastrain.base import job_spec, tracing
from elastrain.base.blobs.transfer import CHUNK_BYTES
from elastrain.base.errors import ElastrainError
from elastrain.base.rpc.connection import Connection
from elastrain.base.version import __version__
from elastrain.v1 import blob_service_pb2 as blob_pb
from elastrain.v1 import worker_service_pb2 as pb
from elastrain.v1.blob_service_pb2_grpc import BlobServiceStub
from elastrain.v1.node_service_pb2 import Assignment
from elastrain.v1.worker_service_pb2_grpc import WorkerServiceStub
from elastrain_kit import certificates
from elastrain_runtime.core.collectives.choice import NcclOffer
from elastrain_runtime.core.node import KEY_FILE, SOCKET

_MAX_LINE_BYTES = 32 * 1024**2
_MAX_CALLS_AT_ONCE = 4
_PATIENCE_SECONDS = 60.0
# As the job, inside its walls. Otherwise a shell line would quietly find the node's own Python.
_IF_ITS_PYTHON_IS_THERE = """test -x "$0" && exec "$@"
echo "elastrain: python: $0 is not on this node, or is in a folder that the node hides. See --share." >&2
exit 127"""
_BY_EITHER_NAME = 'exec "$(command -v python || echo python3)" "$@"'
_WORKER_CALLS = {
    "GetGroup": pb.GetGroupRequest,
    "ReportProgress": pb.ReportProgressRequest,
    "CreateCheckpoint": pb.CreateCheckpointRequest,
    "HoldJob": pb.HoldJobRequest,
    "DeclineToJoin": pb.DeclineToJoinRequest,
}


def command_of(assignment: Assignment) -> list[str]:
    spec, command = assignment.spec, job_spec.command_line(assignment.spec)
    if assignment.data_worker or (assignment.rank and job_spec.is_live(spec)):
        command = [spec.python or "python", "-P", "-m", "elastrain_runtime.worker"]
        if spec.image and not spec.python:
            command = ["/bin/sh", "-c", _BY_EITHER_NAME, *command]
    return ["sh", "-c", _IF_ITS_PYTHON_IS_THERE, spec.python, *command] if spec.python else command


@contextlib.contextmanager
def serving(
    job_root: Path, assignment: Assignment, connection: Connection, nccl: NcclOffer, account: int | None
) -> Iterator[None]:
    """For as long as the worker's processes live, also under a daemon that has adopted them."""
    with contextlib.ExitStack() as stack:
        if job_spec.is_live(assignment.spec):
            relay = _Relay(assignment, connection.address, nccl)
            stack.callback(relay.close)
            with contextlib.suppress(OSError):  # the job has deleted its own folder, or the disk is full
                relay.listen(job_root, account)
        yield


class _Relay:
    def __init__(self, assignment: Assignment, job_manager: str, nccl: NcclOffer) -> None:
        self._assignment, self._job_manager, self._nccl = assignment, job_manager, nccl
        # Without root, other users' jobs may reach the socket, though not a file beside it.
        self._key = hmac.digest(assignment.token.encode(), b"relay", "sha256").hex()
        self._server = socket.socket(socket.AF_UNIX)
        self._calls = threading.BoundedSemaphore(_MAX_CALLS_AT_ONCE)
        self._closed, self._connecting = threading.Event(), threading.Lock()
        self._connection: Connection | None = None

    def listen(self, job_root: Path, account: int | None) -> None:
        """The folder is the job's, so no link in it is followed."""
        folder = os.open(job_root, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            for name in (SOCKET, KEY_FILE):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=folder)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(KEY_FILE, flags, 0o600, dir_fd=folder), "w") as file:
                file.write(self._key)
                if account is not None:
                    os.fchown(file.fileno(), account, account)
            self._server.bind(f"/proc/self/fd/{folder}/{SOCKET}")  # the real path may be too long for one
            if account is not None:
                self._give_socket_to(account, folder)
        finally:
            os.close(folder)
        self._server.listen()
        threading.Thread(target=self._accept, name="relay", daemon=True).start()

    @staticmethod
    def _give_socket_to(account: int, folder: int) -> None:
        pinned = os.open(SOCKET, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        try:
            if Path(f"/proc/self/fd/{pinned}").is_socket() and os.fstat(pinned).st_nlink == 1:
                os.chown(f"/proc/self/fd/{pinned}", account, account)
        finally:
            os.close(pinned)

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        with self._connecting:
            if self._connection:
                self._connection.close()

    def _accept(self) -> None:
        while self._calls.acquire() and not self._closed.is_set():
            try:
                threading.Thread(target=self._serve, args=[self._server.accept()[0]], daemon=True).start()
            except (OSError, RuntimeError):  # it has been closed, or is out of descriptors or threads for now
                self._calls.release()
                self._closed.wait(0.1)

    def _serve(self, caller: socket.socket) -> None:
        caller.settimeout(_PATIENCE_SECONDS)
        try:
            with contextlib.suppress(OSError), caller, caller.makefile("rwb") as stream:
                if hmac.compare_digest(stream.readline(len(self._key) + 1).strip(), self._key.encode()):
                    self._answer(stream)
        finally:
            self._calls.release()

    def _answer(self, stream: io.BufferedRWPair) -> None:
        try:
            request = json.loads(stream.readline(_MAX_LINE_BYTES))
            _write_line(stream, {"result": self._result_of(request["call"], request["fields"], stream)})
        except (ElastrainError, KeyError, TypeError, ValueError, RecursionError) as error:
            if self._closed.is_set():  # the caller finds its answer cut short, and asks the next daemon
                return
            _write_line(stream, {"error": type(error).__name__, "message": str(error)})

    def _result_of(self, call: str, fields: Any, stream: io.BufferedRWPair) -> Any:
        parent = f"jobs/{self._assignment.job_id}"
        match call:
            case "GetSettings":
                return self._settings()
            case "RecordSpan":
                return self._record_span(fields["name"], fields["began_ns"])
            case "FindMissingBlobs":
                request = blob_pb.FindMissingBlobsRequest(parent=parent, **fields)
                return list(BlobServiceStub(self._channel).FindMissingBlobs(request).digests)
            case "WriteBlobs":
                chunks = (chunk for blob in fields["blobs"] for chunk in _chunks_from(stream, *blob))
                requests = (blob_pb.WriteBlobsRequest(parent=parent, chunk=chunk) for chunk in chunks)
                BlobServiceStub(self._channel).WriteBlobs(requests)
                return None
            case "ReadBlobs":
                wanted = blob_pb.ReadBlobsRequest(parent=parent, **fields)
                for reply in BlobServiceStub(self._channel).ReadBlobs(wanted):
                    _write_line(stream, {"bytes": len(reply.chunk.data), "last": reply.chunk.last})
                    stream.write(reply.chunk.data)
                return None
        message = _WORKER_CALLS[call](**fields)
        reply = getattr(WorkerServiceStub(self._channel), call)(message)
        return MessageToDict(
            reply, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )

    @property
    def _channel(self) -> Any:
        """Opened at the first call, which most jobs never make."""
        with self._connecting:
            self._connection = self._connection or Connection(self._job_manager, self._assignment.token)
            return self._connection.channel

    def _settings(self) -> dict[str, Any]:
        assignment, spec = self._assignment, self._assignment.spec
        credentials = certificates.group_credentials(assignment.group_secret)
        return {
            "release": __version__,
            "worker_id": assignment.worker_id,
            "is_data_worker": assignment.data_worker,
            "device_type": assignment.devices[0].type if assignment.devices else "",
            "host": self._nccl.host,
            "secret": assignment.group_secret,
            "authority": credentials.authority.decode(),
            "certificate_and_key": (credentials.certificate + credentials.key).decode(),
            "logical_workers": spec.logical_workers,
            "logical_workers_defaulted": spec.logical_workers_defaulted,
            "exact": spec.exact,
            "checkpoint_seconds": spec.checkpoint_interval.ToMilliseconds() / 1000,
            "max_data_workers": spec.max_data_workers,
            "secret_names": list(spec.secrets),
            "nccl": dataclasses.asdict(self._nccl),
        }

    def _record_span(self, name: str, began_ns: int) -> None:
        assignment = self._assignment
        if assignment.traceparent and name in ("start", "fit"):
            with tracing.span("worker", name, assignment.traceparent, began_ns, job=assignment.job_id):
                pass


def _chunks_from(stream: io.BufferedRWPair, digest: str, size: int) -> Iterator[blob_pb.BlobChunk]:
    """A blob that is cut short does not match its digest, and the job manager refuses it."""
    while True:
        try:
            data = stream.read(max(min(size, CHUNK_BYTES), 0))
        except (OSError, ValueError):
            data = b""
        size -= len(data)
        yield blob_pb.BlobChunk(digest=digest, data=data, last=not (size and data))
        if not (size and data):
            return


def _write_line(stream: io.BufferedRWPair, content: Any) -> None:
    stream.write(json.dumps(content).encode() + b"\n")
