"""The chief of a job that trains with PyTorch."""

import atexit
import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from elastrain_runtime.calls import Calls
from elastrain_runtime.core.stop_signal import StopSignal
from elastrain_runtime.frameworks.torch import replica
from elastrain_runtime.frameworks.torch.loading.loaders import Loaders
from elastrain_runtime.frameworks.torch.loops.by_hand import ByHand
from elastrain_runtime.frameworks.torch.loops.loop import AlreadyFinished, KeptLoop, Loop, peak_bytes
from elastrain_runtime.frameworks.torch.spreading.spreader import Spreader

Kept = TypeVar("Kept", bound=KeptLoop)


class Job:
    def __init__(self, root: Path, spreader: Spreader, loaders: Loaders) -> None:
        self._calls, self._spreader, self._loaders = Calls(root, replica.LOADER), spreader, loaders
        self.chief, self._pid = self._calls.chief, os.getpid()
        self.loop: Loop | None = None
        self._loop_by_hand = contextlib.ExitStack()
        loaders.makers = self.chief.makers
        atexit.register(self._end_the_loop_by_hand)

    def note_optimizer_step(self, optimizer: Any) -> None:
        if self.loop is None:
            self._loop_by_hand.enter_context(self._by_hand())
        assert self.loop
        self.loop.note_optimizer_step(optimizer)

    @contextlib.contextmanager
    def kept_call(self, kind: type[Kept]) -> Iterator[Kept]:
        self._end_the_loop_by_hand()
        with self._calls.next_call() as call, StopSignal() as stop:
            loop = kind(self._calls, self._spreader, self._loaders, call, stop)
            self._spreader.used.clear()
            with self._training(loop), contextlib.closing(loop):
                with contextlib.suppress(AlreadyFinished):
                    yield loop
                loop.finish()

    @contextlib.contextmanager
    def _by_hand(self) -> Iterator[None]:
        """Its place is in the script's variables, so it has no checkpoints and is never suspended."""
        with (
            self._calls.next_call(),
            self._training(loop := ByHand(self._calls, self._spreader, self._loaders)),
        ):
            self.chief.note(training=loop, resumable=False)
            yield
            self.chief.note(
                metrics=loop.metrics, weights_sha256=loop.weights_sha256(), peak_memory_bytes=peak_bytes()
            )

    def _end_the_loop_by_hand(self) -> None:
        if os.getpid() == self._pid:
            self._loop_by_hand.close()

    @contextlib.contextmanager
    def _training(self, loop: Loop) -> Iterator[None]:
        began_ns = time.time_ns()
        self.loop, self._spreader.coordinator = loop, self.chief.coordinator
        try:
            yield
        finally:
            self.loop = None
            self._spreader.go_on_alone()
            self.chief.node.record_span("fit", began_ns)
