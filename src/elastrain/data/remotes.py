"""The other processes that make batches for a trainer, and how each has been doing."""

import threading
import time
from collections.abc import Iterable

import grpc

from elastrain.data import wire
from elastrain.data.opening import Opened
from elastrain.data.source import Order, Piece
from elastrain.rpc.wire import PING_INTERVAL_MS
from elastrain.v1.batch_service_pb2_grpc import BatchServiceStub

Address = tuple[int, str]
"""A worker's id, and its "host:port"."""

_FIRST_REST_SECONDS = 0.5
_LONGEST_REST_SECONDS = 16.0
# Reaching a late step can take a new worker minutes. A frozen one fails its pings long before this.
_CALL_SECONDS = 600.0
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.keepalive_time_ms", PING_INTERVAL_MS),
    ("grpc.http2.ping_timeout_ms", PING_INTERVAL_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("SingleThreadedUnaryStream", 1),  # else gRPC starts a thread for each call
]


class NotMade(Exception):
    """The other process is gone, or failed."""


class Remote:
    def __init__(self, address: Address, access: wire.Access, is_trainer: bool) -> None:
        self.is_trainer = is_trainer
        self._fit_index, self._metadata = access.fit_index, (("authorization", access.authorization),)
        self._channel = access.connect(address[1], _OPTIONS)
        self._stub = BatchServiceStub(self._channel)
        self._rest_seconds = _FIRST_REST_SECONDS
        self.rests_until = 0.0
        self.failing_since: float | None = None

    def make(self, opened: Opened, order: Order) -> tuple[Piece, float]:
        """With the seconds that it took there."""
        began = time.monotonic()
        request = wire.request_for(order, self._fit_index, opened.name, opened.digest)
        try:
            responses = self._stub.MakeBatch(request, timeout=_CALL_SECONDS, metadata=self._metadata)
            made = wire.piece_of(responses, opened.source.layout)
        except (grpc.RpcError, StopIteration, ValueError):  # a closed channel raises ValueError
            self.failing_since = self.failing_since or began
            self.rest()
            raise NotMade from None
        self.failing_since = None
        return made

    def rest(self) -> None:
        """Longer each time in a row, so that one that is always slow or failing holds up few steps."""
        now = time.monotonic()
        if now > self.rests_until:
            is_relapse = now - self.rests_until < 2 * _LONGEST_REST_SECONDS
            longer = min(2 * self._rest_seconds, _LONGEST_REST_SECONDS)
            self._rest_seconds = longer if is_relapse else _FIRST_REST_SECONDS
            self.rests_until = now + self._rest_seconds

    def close(self) -> None:
        self._channel.close()


class Remotes:
    """Any thread may change them. There are none until `access` is set."""

    def __init__(self) -> None:
        self.access: wire.Access | None = None
        self._lock = threading.Lock()
        self._by_address: dict[Address, Remote] = {}

    @property
    def all(self) -> list[Remote]:
        return list(self._by_address.values())

    @property
    def data_workers(self) -> list[Address]:
        return [address for address, remote in self._by_address.items() if not remote.is_trainer]

    def use(self, addresses: Iterable[Address], *, are_trainers: bool) -> None:
        """In place of the others of their kind."""
        with self._lock:
            before = self._by_address
            after = {
                address: remote for address, remote in before.items() if remote.is_trainer != are_trainers
            }
            for address in addresses:
                if self.access:
                    after[address] = before.get(address) or Remote(address, self.access, are_trainers)
            self._by_address = after
        for address in before.keys() - after.keys():
            before[address].close()

    def silent_ids(self, seconds: float) -> list[int]:
        """The data workers that have done nothing but fail for that long."""
        now = time.monotonic()
        return [
            worker_id
            for (worker_id, _), remote in self._by_address.items()
            if not remote.is_trainer and now - (remote.failing_since or now) > seconds
        ]

    def close(self) -> None:
        self.access = None
        for are_trainers in (False, True):
            self.use([], are_trainers=are_trainers)
