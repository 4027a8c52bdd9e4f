"""Keeps a job from running twice: a worker whose node is out of touch stops before another can start.

The worker's keeper outlives the daemon, so it is the keeper that acts, when the worker's lease runs out.
The lease is a file, whose content says what to do and whose time says when, on the steady clock.
"""

import contextlib
import os
import socket
import time
from pathlib import Path

from grpc_health.v1 import health_pb2, health_pb2_grpc

from elastrain.base.errors import ElastrainError
from elastrain.base.rpc.connection import Connection
from elastrain.base.rpc.wire import split_address
from elastrain.v1.node_service_pb2 import Assignment

_ACTIONS = {Assignment.FENCE_FREEZE: "freeze", Assignment.FENCE_KILL: "kill"}
_PROBE_SECONDS = 2.0


class Contact:
    """Until when the job manager will not have given up on this node."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.timeout_seconds = 30.0
        self.until = 0.0

    def heard(self, asked_at: float, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds or self.timeout_seconds
        self.until = max(self.until, asked_at + self.timeout_seconds)

    def probe(self) -> bool:
        """True if that has won time.

        A job manager that is down, or lacks its database, gives up on nobody. One that cannot be reached
        may be doing so.
        """
        now = time.monotonic()
        # Once the time is up, only its own word helps: the job may have been started elsewhere.
        if now < self.until < now + 0.6 * self.timeout_seconds and self._is_down_or_in_touch():
            self.until = max(self.until, now + self.timeout_seconds)
            return True
        return False

    def _is_down_or_in_touch(self) -> bool:
        """That a connection opens proves nothing: a proxy accepts one for a job manager that it cannot
        reach."""
        try:
            socket.create_connection(split_address(self._connection.address), _PROBE_SECONDS).close()
            check = health_pb2_grpc.HealthStub(self._connection.channel).Check
            check(health_pb2.HealthCheckRequest(), timeout=_PROBE_SECONDS)
        except (OSError, ValueError, ElastrainError) as error:  # gRPC raises ValueError once it is closed
            return isinstance(error, ConnectionRefusedError)
        return True


def renew_lease(folder: Path, fence: "Assignment.Fence.ValueType", until: float) -> None:
    lease, action = folder / "lease", _ACTIONS.get(fence, "")
    with contextlib.suppress(OSError):  # a full disk must not end the job
        if (lease.read_text() if lease.exists() else "") != action:
            lease.write_text(action)
        os.utime(lease, (until, until))
