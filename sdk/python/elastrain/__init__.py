"""Elastrain's public names. Everything else in this package can change without notice."""

import os
from typing import TYPE_CHECKING, Any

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
    from elastrain.base.job_status import JobStatus
    from elastrain.sdk.client import Client
    from elastrain.sdk.handles import Job, Sweep

__all__ = [
    "AuthenticationError",
    "Client",
    "ConflictError",
    "ElastrainError",
    "InvalidInputError",
    "Job",
    "JobStatus",
    "LimitError",
    "NotFoundError",
    "PermissionDeniedError",
    "Sweep",
    "UnavailableError",
    "__version__",
    "fit",
    "is_chief",
]


def is_chief() -> bool:
    """False in all but rank 0 of a `resize: restart` job. Any other job runs its script only once."""
    return os.getenv("ELASTRAIN_CHIEF", "1") == "1"


def fit(model: Any, *args: Any, logical_workers: int = 1, exact: bool = True, **kwargs: Any) -> Any:
    """`model.fit(*args, **kwargs)`, trained as a job with this many logical workers is, but with no cluster.

    Inside a live job it is `model.fit`, and the job's own settings hold.
    """
    if hasattr(model.fit, "elastrain_hook"):
        return model.fit(*args, **kwargs)
    from elastrain_runtime.frameworks.keras import standalone

    return standalone.fit(model, args, kwargs, logical_workers, exact)


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that a script that only asks `is_chief` does not import gRPC.
    if name in ("Client", "Job", "JobStatus", "Sweep"):
        from elastrain.sdk import client

        return getattr(client, name)
    raise AttributeError(f"module 'elastrain' has no attribute '{name}'")
