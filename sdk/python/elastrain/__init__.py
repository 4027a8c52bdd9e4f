"""Elastrain's public names. Everything else in this package can change without notice."""

import importlib
import os
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from elastrain.base import full_install
from elastrain.base.errors import (
    AuthenticationError,
    ConflictError,
    ElastrainError,
    InvalidInputError,
    LimitError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
)
from elastrain.base.version import __version__

if TYPE_CHECKING:
    from elastrain.base.job_status import DeviceStatus, JobStatus, NodeStatus
    from elastrain.sdk.client import Client, ClusterStatus, JobEvent
    from elastrain.sdk.comparison import Comparison
    from elastrain.sdk.job import Job
    from elastrain.sdk.job_file import Submission
    from elastrain.sdk.leases import AppliedPlan, Leases
    from elastrain.sdk.sweep import SearchStatus, Sweep
    from elastrain.sdk.tensorboard.board import TensorBoard
    from elastrain.sdk.tunnels.forward import Forward
    from elastrain.sdk.tunnels.stacks import WorkerStacks
    from elastrain.sdk.usage import UsageRow
    from elastrain.sdk.users import User

__all__ = [
    "AppliedPlan", "AuthenticationError", "Client", "ClusterStatus", "Comparison", "ConflictError",
    "DeviceStatus", "ElastrainError", "Forward", "InvalidInputError", "Job", "JobEvent", "JobStatus",
    "Leases", "LimitError", "NodeStatus", "NotFoundError", "PermissionDeniedError", "SearchStatus",
    "Submission", "Sweep", "TensorBoard", "UnavailableError", "UsageRow", "User", "WorkerStacks",
    "__version__", "fit", "is_chief", "report", "resumable",
]  # fmt: skip

# These are loaded on first use, so that neither a training script nor `--help` waits for gRPC.
_MODULE_OF = {
    **dict.fromkeys(["DeviceStatus", "JobStatus", "NodeStatus"], "base.job_status"),
    **dict.fromkeys(["Client", "ClusterStatus", "JobEvent"], "sdk.client"),
    "User": "sdk.users",
    **dict.fromkeys(["AppliedPlan", "Leases"], "sdk.leases"),
    "Job": "sdk.job",
    "Submission": "sdk.job_file",
    **dict.fromkeys(["SearchStatus", "Sweep"], "sdk.sweep"),
    "Comparison": "sdk.comparison",
    "UsageRow": "sdk.usage",
    "Forward": "sdk.tunnels.forward",
    "WorkerStacks": "sdk.tunnels.stacks",
    "TensorBoard": "sdk.tensorboard.board",
}


T = TypeVar("T")


def is_chief() -> bool:
    """False in all but rank 0 of a `resize: restart` job. Any other job runs its script only once."""
    return os.getenv("ELASTRAIN_CHIEF", "1") == "1"


def report(metrics: Mapping[str, Any] | None = None, /, *, step: int | None = None, **more: Any) -> None:
    """Record a row of metrics, as in `report(step=10, val_loss=0.3)`. Outside a job it does nothing."""
    from elastrain.base import metric_lines

    given = {**(metrics or {}), **more}
    metric_lines.append(given.pop("step", step), given)


def fit(model: Any, *args: Any, logical_workers: int = 1, exact: bool = True, **kwargs: Any) -> Any:
    """`model.fit(*args, **kwargs)`, trained as a job with this many logical workers is, but with no cluster.

    Inside a live job it is `model.fit`, and the job's own settings hold.
    """
    if hasattr(model.fit, "elastrain_hook"):
        return model.fit(*args, **kwargs)
    if not isinstance(logical_workers, int) or logical_workers < 1:
        raise InvalidInputError(f"logical_workers: {logical_workers!r} is not a whole number of 1 or more.")
    return full_install.require("fit", "Outside a job, `elastrain.fit`")(
        model, args, kwargs, logical_workers, exact
    )


def resumable(items: Iterable[T], *objects: object) -> Iterable[T]:
    """Lets a PyTorch loop be paused and moved between two of `items`: `for epoch in resumable(range(9))`.

    A checkpoint keeps the variables of the code that loops, and whatever they and `objects` lead to.
    Outside a job it returns `items`.
    """
    takeover = getattr(sys.modules.get("torch"), "_elastrain", None)
    return takeover.resumable(items, objects, sys._getframe(1)) if takeover else items


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'elastrain' has no attribute '{name}'")
        return getattr(importlib.import_module(f"elastrain.{_MODULE_OF[name]}"), name)
