"""A data worker runs the script only to reach the chief's `fit`, and there makes the trainers' batches."""

import contextlib
import functools
import time
from typing import Any

from elastrain.errors import NotFoundError
from elastrain.rpc.connection import patiently
from elastrain.training.fit_call import FitCall
from elastrain.training.follower import POLL_SECONDS, Follower, has_passed
from elastrain.training.inputs import Inputs
from elastrain.training.preparation import prepare
from elastrain.v1.worker_service_pb2 import OfferBatchesRequest

_SERVING_POLL_SECONDS = 1.0


class DataWorker(Follower):
    _ROLE = "a data worker"
    _MAY_DIFFER_IN = ("instruction set", "step")  # it has no GPU, and takes no step

    def _follow(self, index: int, call: FitCall) -> Any:
        """The model is traced only to pass this call, which a job's last call never needs."""
        settings, inputs = self._settings, Inputs(call, self._settings.exact)
        prepared = None
        while True:
            group = self._journal.group()
            if has_passed(group, index):
                prepared = prepared or prepare(call, settings.logical_workers, settings.exact, inputs)
                with contextlib.suppress(NotFoundError):  # newer checkpoints have replaced that one
                    return self._replay(index, prepared, group.checkpoints[0])
            elif group.fit_index == index and all(
                each.worker_id != settings.worker_id for each in group.data_servers
            ):
                server = self._server or self._serve(index, inputs)
                request = OfferBatchesRequest(address=server.address, fit_index=index)
                patiently(functools.partial(self._stub.OfferBatches, request))
            elif self._server and (name := self._server.differing_input):
                self._decline(f"{self._ROLE} differs from the chief in its {name} data")
            time.sleep(_SERVING_POLL_SECONDS if self._server else POLL_SECONDS)
