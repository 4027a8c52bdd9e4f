"""A worker other than the chief. It runs the script only to reach the chief's `fit`, and lends its device."""

import contextlib
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from elastrain.data.server import BatchServer
from elastrain.data.wire import Access
from elastrain.errors import AuthenticationError, NotFoundError
from elastrain.rpc.connection import Connection, patiently
from elastrain.rpc.wire import split_address
from elastrain.training import fit_seeds
from elastrain.training.channel import Channel, proof
from elastrain.training.checkpoint import what_differs
from elastrain.training.engine import LinkError
from elastrain.training.fit_call import FitCall, NotElastic
from elastrain.training.fit_loop import FitLoop
from elastrain.training.inputs import Inputs
from elastrain.training.journal import Journal
from elastrain.training.lobby import silence_seconds
from elastrain.training.member import Membership, warm_up
from elastrain.training.preparation import Prepared, prepare
from elastrain.training.split_step import SplitStep
from elastrain.training.stop_signal import StopSignal, exit_as_stopped
from elastrain.v1.worker_service_pb2 import Checkpoint, DeclineToJoinRequest, Group
from elastrain.v1.worker_service_pb2_grpc import WorkerServiceStub
from elastrain.worker_settings import WorkerSettings

POLL_SECONDS = 0.2


def has_passed(group: Group, index: int) -> bool:
    """Whether the chief is beyond this call, and has journalled it."""
    return group.fit_index > index and bool(group.checkpoints) and group.checkpoints[0].finished_fits > index


class Follower:
    _ROLE = "an added worker"
    _MAY_DIFFER_IN: tuple[str, ...] = ()

    def __init__(self, settings: WorkerSettings, folder: Path) -> None:
        connection = Connection(settings.job_manager, settings.token)
        self._settings = settings
        self._stub = WorkerServiceStub(connection.channel)
        self._journal = Journal(connection, settings.job_id, folder)
        self._calls = 0
        self._server: BatchServer | None = None

    def fit(self, call: FitCall, keras_fit: Callable[..., Any]) -> Any:
        """Returns only once the chief is in a later call, so the code after the last one never runs here."""
        index, self._calls = self._calls, self._calls + 1
        try:
            return self._follow(index, call)
        except NotElastic as why:
            self._decline(f"{self._ROLE} cannot take part in fit call {index + 1}: {why}")
        except AuthenticationError:  # this worker has been given up for lost
            exit_as_stopped()

    def _follow(self, index: int, call: FitCall) -> Any:
        settings = self._settings
        prepared = prepare(call, settings.logical_workers, settings.exact)
        prepared.inputs.remotes.access = self._access(index)
        is_warm, reached_at = False, time.monotonic()
        while True:
            group = self._journal.group()
            if has_passed(group, index):
                with contextlib.suppress(NotFoundError):  # newer checkpoints have replaced that one
                    return self._replay(index, prepared, group.checkpoints[0])
            elif group.fit_index == index and group.chief_address:
                if not isinstance(prepared.step, SplitStep):
                    self._decline("an added worker cannot split the batch as the chief does")
                if not is_warm:
                    warm_up(prepared, prepared.step)
                    if prepared.inputs.can_use_data_workers:
                        self._serve(index, prepared.inputs)
                    is_warm, reached_at = True, time.monotonic()
                if self._lend(index, prepared, prepared.step, group.chief_address):
                    reached_at = time.monotonic()
                elif time.monotonic() - reached_at > 2 * silence_seconds():
                    self._decline(f"an added worker cannot reach the chief at {group.chief_address}")
            else:
                reached_at = time.monotonic()
            time.sleep(POLL_SECONDS)

    def _access(self, index: int) -> Access:
        return Access(self._settings.group_secret, index, self._settings.tls)

    def _serve(self, index: int, inputs: Inputs) -> BatchServer:
        self._server = BatchServer(self._settings.host, self._access(index), inputs.opened)
        return self._server

    def _lend(self, index: int, prepared: Prepared, step: SplitStep, address: str) -> bool:
        """False if the chief could not be reached."""
        settings = self._settings
        try:
            channel = Channel(socket.create_connection(split_address(address), 5), silence_seconds())
            channel.send(
                "hello",
                worker_id=settings.worker_id,
                proof=proof(settings.group_secret, settings.worker_id),
                fit_index=index,
                fingerprint=prepared.fingerprint,
                cut_inputs=prepared.inputs.digests,
                batch_address=self._server.address if self._server else "",
            )
        except (OSError, LinkError):
            return False
        with StopSignal() as stop:
            farewell = Membership(prepared, step, channel, settings.host, lambda: stop.received).serve()
        channel.close()
        if farewell.kind == "decline":
            self._decline(farewell.fields["reason"])
        if stop.received:
            exit_as_stopped()
        return True

    def _replay(self, index: int, prepared: Prepared, saved: Checkpoint) -> Any:
        if self._server:
            self._server.close()
            self._server = None
        prepared.inputs.close()
        entry = self._journal.entries_of(saved)[index]
        if differing := what_differs(entry, prepared, self._MAY_DIFFER_IN):
            self._decline(f"{self._ROLE} differs from the chief in the {differing} of fit call {index + 1}")
        self._journal.restore(entry, prepared, FitLoop(prepared))
        fit_seeds.reseed_after_fit(entry.seed)
        return prepared.call.model.history

    def _decline(self, why: str) -> NoReturn:
        request = DeclineToJoinRequest(reason=f"It stopped growing because {why}.")
        print(f"elastrain: {request.reason}", file=sys.stderr)
        patiently(lambda: self._stub.DeclineToJoin(request))
        exit_as_stopped()
