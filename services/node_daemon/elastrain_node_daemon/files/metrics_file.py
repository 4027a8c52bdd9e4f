"""Sends the lines that a job appends to its file of metrics."""

import time
from collections.abc import Collection

from elastrain.base import metric_lines
from elastrain.base.errors import ElastrainError, InvalidInputError
from elastrain.base.rpc.connection import Connection
from elastrain.v1.node_service_pb2 import AppendMetricsRequest
from elastrain.v1.node_service_pb2_grpc import NodeServiceStub
from elastrain_node_daemon.files.copies import JobsFile
from elastrain_node_daemon.files.log_reader import forms_of, masked

_INTERVAL_SECONDS = 0.2
_CHUNK_BYTES = 2 * metric_lines.MAX_LINE_BYTES
_MAX_FILE_BYTES = 256 * 1024**2


class MetricsSender:
    """Lines are numbered, so a daemon that starts again at the top of the file adds none twice."""

    def __init__(self, worker_id: int, secrets: Collection[str], connection: Connection) -> None:
        self._worker_id, self._secrets = worker_id, forms_of(secrets)
        self._stub = NodeServiceStub(connection.channel)
        self._offset = self._lines = self._bytes_read = 0
        self._last_read = b""
        self._has_complained = False
        self._next_look = 0.0

    def send_some(self, file: JobsFile) -> None:
        """While the worker runs."""
        if time.monotonic() >= self._next_look:
            try:
                is_behind = self._send_chunk(file, is_complete=False)
            except (ElastrainError, ValueError):  # gRPC raises ValueError once the channel is closed
                is_behind = False
            self._next_look = 0.0 if is_behind else time.monotonic() + _INTERVAL_SECONDS

    def send_the_rest(self, file: JobsFile) -> None:
        while self._send_chunk(file, is_complete=True):
            pass

    def _send_chunk(self, file: JobsFile, *, is_complete: bool) -> bool:
        """True if there may be more."""
        data = self._read(file) if self._bytes_read < _MAX_FILE_BYTES else b""
        is_full = len(data) == _CHUNK_BYTES
        whole = data.rfind(b"\n") + 1
        data = data[:whole] if (whole if is_full else not is_complete) else data
        if not data:
            return False
        request = AppendMetricsRequest(worker_id=self._worker_id)
        lines = data.removesuffix(b"\n").split(b"\n")
        for number, line in enumerate(lines, self._lines + 1):
            try:
                if line.strip():
                    step, values = metric_lines.parse(line)
                    request.rows.add(step=step, values={self._masked(name): values[name] for name in values})
                    request.line_numbers.append(number)
            except InvalidInputError as error:
                if not (self._has_complained or request.problem):
                    request.problem = f"Line {number} of ${metric_lines.VARIABLE}: {error}"
        if self._bytes_read + len(data) >= _MAX_FILE_BYTES:
            request.problem = (
                f"${metric_lines.VARIABLE} has passed the limit of 256 MiB, and is read no further."
            )
        if request.rows or request.problem:
            self._stub.AppendMetrics(request)
        self._offset, self._bytes_read = self._offset + len(data), self._bytes_read + len(data)
        self._lines, self._last_read = self._lines + len(lines), data[-256:]
        self._has_complained |= bool(request.problem)
        return is_full

    def _masked(self, name: str) -> str:
        return masked(name.encode(), self._secrets).decode(errors="replace") if self._secrets else name

    def _read(self, file: JobsFile) -> bytes:
        try:
            with file.open("rb") as opened:
                opened.seek(self._offset - len(self._last_read))
                if opened.read(len(self._last_read)) != self._last_read:  # written with > and not with >>
                    self._offset, self._last_read = opened.seek(0), b""
                return opened.read(_CHUNK_BYTES)
        except OSError:  # most jobs have no such file
            return b""
