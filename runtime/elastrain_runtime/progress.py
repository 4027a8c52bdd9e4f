"""What the chief has to report. The training thread writes it, and the reporter's thread reads it."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from elastrain_runtime.core.reporter import Report
from elastrain_runtime.data.scaling import Meter

_OUTSIDE_AFTER_SECONDS = 8.0
"""A script that goes from one call to `fit` to the next within this time keeps its workers."""


class Training(Protocol):
    """A framework's loop, as another thread may look at it."""

    meter: Meter

    @property
    def step(self) -> int: ...

    @property
    def steps_left(self) -> int | None:
        """At most: a callback can stop early. None while the length of an epoch is unknown."""

    @property
    def metrics(self) -> dict[str, float]: ...

    @property
    def input_sentences(self) -> list[str]: ...

    @property
    def can_use_data_workers(self) -> bool: ...

    @property
    def seems_over(self) -> bool:
        """Of a loop whose end cannot be seen."""

    @property
    def peak_memory_bytes(self) -> int:
        """0 until the call has done each kind of work that it will do."""


@dataclass(frozen=True)
class Progress:
    """Replaced whole at each change, so that a report never mixes two calls to `fit`."""

    fit_index: int = -1
    resumable: bool = False
    training: Training | None = None
    can_grow: bool | None = None
    """None until the call's first step has been traced."""
    single_worker_reason: str = ""
    worker_limit: int = 1
    returned_at: float | None = None
    steps_before: int = 0
    metrics: Mapping[str, float] | None = None
    peak_memory_bytes: int = 0
    weights_sha256: str = ""
    inexact_since_step: int | None = None
    inexact_resume_reason: str = ""

    @property
    def step(self) -> int:
        return self.steps_before + (self.training.step if self.training else 0)

    def report(self) -> Report:
        training, returned_at = self.training, self.returned_at
        step, steps_left = self.step, training.steps_left if training else 0
        is_outside = returned_at is not None and time.monotonic() - returned_at > _OUTSIDE_AFTER_SECONDS
        is_outside |= bool(training and training.seems_over)
        return {
            "fit_index": self.fit_index,
            "resumable": self.resumable,
            "single_worker_reason": self.single_worker_reason,
            "worker_limit": self.worker_limit,
            "fit_returned": returned_at is not None,
            "is_outside_fit": is_outside,
            "step": step,
            "last_step": 0 if steps_left is None else step + steps_left,
            "metrics": (training and training.metrics) or dict(self.metrics or {}),
            "peak_memory_bytes": training.peak_memory_bytes if training else self.peak_memory_bytes,
            "weights_sha256": self.weights_sha256,
            "inexact_since_step": self.inexact_since_step,
            "inexact_resume_reason": self.inexact_resume_reason,
        }


def numbers_among(logs: Mapping[Any, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in list(logs.items()):
        with contextlib.suppress(TypeError, ValueError):  # a metric with a value for each class, say
            if not isinstance(value, str | bytes):
                numbers[str(name).encode(errors="replace").decode()] = float(value)
    return numbers
