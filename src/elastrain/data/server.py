"""Makes batches for a job's trainers, as they ask for them."""

import hmac
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import grpc

from elastrain.data import wire
from elastrain.data.opening import Opened
from elastrain.rpc.wire import PING_INTERVAL_MS, join_address
from elastrain.v1.batch_service_pb2 import MakeBatchRequest, MakeBatchResponse
from elastrain.v1.batch_service_pb2_grpc import BatchServiceServicer, add_BatchServiceServicer_to_server

MAX_CALLS = 256

_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", 64 * 1024),
    ("grpc.http2.min_ping_interval_without_data_ms", PING_INTERVAL_MS // 2),
]


class BatchServer(BatchServiceServicer):
    def __init__(self, host: str, access: wire.Access, inputs: Mapping[str, Opened]) -> None:
        self._fit_index, self._authorization = access.fit_index, access.authorization.encode()
        self._inputs = inputs
        self._turns = {name: threading.Semaphore(each.source.lanes) for name, each in inputs.items()}
        self._threads = ThreadPoolExecutor(MAX_CALLS, "batch-server")
        self._server = grpc.server(self._threads, options=_OPTIONS, maximum_concurrent_rpcs=MAX_CALLS)
        add_BatchServiceServicer_to_server(self, self._server)
        self.address = join_address(host, access.listen(self._server, join_address(host, 0)))
        self.differing_input = ""
        """The name of one that a trainer has described otherwise."""
        self._server.start()

    def close(self) -> None:
        """Once it returns, none of the script's code runs for this server."""
        self._server.stop(None).wait()
        self._threads.shutdown()

    def MakeBatch(
        self, request: MakeBatchRequest, context: grpc.ServicerContext
    ) -> Iterator[MakeBatchResponse]:
        authorization = dict(context.invocation_metadata()).get("authorization", "")
        if not hmac.compare_digest(str(authorization).encode(), self._authorization):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "This call needs the job's token.")
        if request.fit_index != self._fit_index:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "This worker serves another fit call.")
        opened = self._inputs.get(request.input)
        if opened is None or opened.digest != request.digest:
            self.differing_input = request.input
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "This worker's data differs.")
        with self._turns[request.input]:
            if not context.is_active():
                return
            began = time.monotonic()
            try:
                piece = opened.source.make(wire.order_of(request))
            except (
                Exception
            ):  # the trainer now makes this batch itself, and raises the error if it is the script's
                traceback.print_exc()
                context.abort(
                    grpc.StatusCode.INTERNAL, "The batch could not be made. The worker's log says why."
                )
            seconds = time.monotonic() - began
        yield from wire.responses_for(piece, seconds)
