"""What all kinds of loop report, and how one that knows its place takes checkpoints."""

import functools
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from elastrain_runtime.calls import Call, Calls
from elastrain_runtime.chief import FLUSH_SECONDS
from elastrain_runtime.core.checkpoints.store import Snapshot
from elastrain_runtime.core.errors import say
from elastrain_runtime.core.stop_signal import StopSignal
from elastrain_runtime.frameworks.torch.loading.loaders import Loaders
from elastrain_runtime.frameworks.torch.resuming.keeper import Keeper, Roots
from elastrain_runtime.frameworks.torch.resuming.weights import sha256_of
from elastrain_runtime.frameworks.torch.spreading.spreader import Spreader
from elastrain_runtime.frameworks.torch.spreading.verdict import plan_of
from elastrain_runtime.progress import numbers_among

_LOOK_SECONDS = 5.0


class AlreadyFinished(BaseException):
    """It unwinds a call that a resume passes over. The script's objects are as the call had left them."""


def peak_bytes() -> int:
    """0 without a cap or a card. On a CPU, PyTorch's allocator keeps no figures."""
    is_known = "ELASTRAIN_MEMORY_CAP_BYTES" in os.environ and torch.cuda.is_initialized()
    return int(torch.cuda.max_memory_reserved()) if is_known else 0


class Loop:
    def __init__(self, calls: Calls, spreader: Spreader, loaders: Loaders) -> None:
        self.calls, self.spreader, self.loaders, self.meter = calls, spreader, loaders, loaders.meter
        self.step = 0
        self.steps_left: int | None = None
        self.logs: Mapping[str, Any] = {}
        self.has_done_each_kind_of_work = False
        self._plan: tuple[int, str] | None = None

    @property
    def metrics(self) -> dict[str, float]:
        return numbers_among(self.logs)

    @property
    def input_sentences(self) -> list[str]:
        refusals = dict.fromkeys(self.loaders.refusals)
        return [
            f"A DataLoader stays with the chief, because {why}."
            if why
            else "A DataLoader's batches are made by index, in any worker."
            for why in refusals
        ]

    @property
    def can_use_data_workers(self) -> bool:
        return "" in self.loaders.refusals

    @property
    def seems_over(self) -> bool:
        return False

    @property
    def peak_memory_bytes(self) -> int:
        return peak_bytes() if self.has_done_each_kind_of_work else 0

    def note_step(self) -> None:
        chief = self.calls.chief
        self.step += 1
        chief.coordinator.step_number = chief.progress.step
        self.spreader.note_step()
        self.loaders.note_step()
        if (plan := plan_of(self.spreader.used, chief.settings.logical_workers)) != self._plan:
            self._plan = plan
            self.calls.note_plan(*plan)

    def note_optimizer_step(self, optimizer: Any) -> None:
        """A trainer counts its steps itself."""

    def note_loss(self, loss: Any) -> None:
        """A trainer has logs of its own."""


class KeptLoop(Loop):
    remakes_its_services = False
    """Whether the progress bars and files that it opens on the way are opened anew in each round."""
    can_train_on = False
    """Once it has finished. A trainer has by then taken down what its loop needs."""

    def __init__(
        self, calls: Calls, spreader: Spreader, loaders: Loaders, call: Call, stop: StopSignal
    ) -> None:
        super().__init__(calls, spreader, loaders)
        self._call, self._stop, self._chief = call, stop, calls.chief
        self._keeper: Keeper | None = None
        self._looked_at = 0.0
        self.position: dict[str, int] = dict(call.saved.position) if call.saved else {}
        """Of the next step, in the trainer's own terms."""
        self.must_restore = call.saved is not None
        self.obstacle = ""
        """To an exact resume, that the trainer knows of. A clause."""

    @property
    def is_finished(self) -> bool:
        return bool(self._call.saved and self._call.saved.outcome == "finished")

    def begin(self, roots: Roots) -> None:
        """A checkpoint holds what has changed since this moment. Raises AlreadyFinished."""
        self._keeper = Keeper(roots, self.calls, self.spreader, self.loaders)
        if self.is_finished:
            self.restore(lambda: None)
            raise AlreadyFinished
        self.step = self.position.get("step", 0)
        self._chief.note(training=self)

    def expect_services(self) -> None:
        """The open files and progress bars that there are now, a resumed script will have too."""
        assert self._keeper
        self._keeper.state.expect_services()

    def restore(self, replay: Callable[[], object]) -> None:
        saved = self._call.saved
        assert saved and self._keeper
        for why in filter(None, self._keeper.restore(saved, replay)):
            self.calls.go_on_inexactly(why, saved)
        self._chief.store.staging.fetch(saved.digests())
        self.must_restore, self.step = False, saved.position["step"]
        if not self.is_finished:
            say(f"resuming at step {self._chief.progress.step}.")

    def between_steps(self) -> None:
        assert self._keeper
        if time.monotonic() > self._looked_at + _LOOK_SECONDS:
            began = time.monotonic()
            if self.remakes_its_services:
                self.expect_services()
            self._keeper.look_for_state_that_cannot_be_kept()
            self.calls.note_what_is_not_kept(self.obstacle or self._keeper.not_kept)
            self._looked_at = time.monotonic() + 200 * (time.monotonic() - began)
        self._chief.between_steps(self._stop, self._capture if self._call.is_latest else None)

    def finish(self) -> None:
        chief, call, keeper = self._chief, self._call, self._keeper
        if keeper is None:  # the trainer found nothing to do
            return
        if call.saved and self.is_finished:
            call.ended = call.saved
            chief.note(steps_before=chief.progress.steps_before + self.step)
        elif call.is_latest:
            call.ended = (
                chief.store.save(functools.partial(self._capture, True), chief.progress.step) or call.ended
            )
        self.note_result()
        chief.store.wait(None if chief.group["pause_requested"] else FLUSH_SECONDS)
        if self._stop.received:
            chief.obey(self._stop)
        self.calls.require_the_same_end(call)

    def note_result(self) -> None:
        assert self._keeper
        self._chief.note(
            metrics=self.metrics,
            weights_sha256=sha256_of(self._keeper.weights.to_store().values()),
            peak_memory_bytes=0 if self.is_finished else peak_bytes(),
        )

    def close(self) -> None:
        if self._keeper:
            self._keeper.close()

    def _capture(self, is_finished: bool = False) -> Snapshot:
        assert self._keeper
        if self.remakes_its_services:
            self.expect_services()
        snapshot = self._keeper.capture(self.position | {"step": self.step}, is_finished)
        snapshot.entry.can_train_on = self.can_train_on or not is_finished
        if not is_finished:
            snapshot.entry.not_kept = self.obstacle or snapshot.entry.not_kept
        self.calls.note_what_is_not_kept(snapshot.entry.not_kept)
        return snapshot
