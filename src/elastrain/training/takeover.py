"""Where the hook sends each call to `keras.Model.fit`."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

import keras

from elastrain import tracing
from elastrain.training import internals
from elastrain.training.chief import Chief
from elastrain.training.data_worker import DataWorker
from elastrain.training.fit_call import FitCall
from elastrain.training.follower import Follower
from elastrain.worker_settings import WorkerSettings

_NOT_THE_USERS = tuple(
    str(Path(sys.modules[name].__file__ or "").parent) + os.sep
    for name in ("elastrain", "keras", "tensorflow")
)
_inside_fit = threading.Lock()


def fit(keras_fit: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    plain_fit = functools.partial(keras_fit, model, *args, **kwargs)
    if not _inside_fit.acquire(blocking=False):  # from a callback, or from another thread
        return plain_fit()
    try:
        if (worker := _worker(os.getpid())) is None:
            return plain_fit()
        settings, role = worker
        with (
            tracing.continued_span("worker", "fit", settings.traceparent, job=settings.job_id),
            internals.deterministic_kernels() if settings.exact else contextlib.nullcontext(),
        ):
            return role.fit(FitCall(model, args, kwargs), keras_fit)
    except Exception as error:
        if keras.config.is_traceback_filtering_enabled():
            error.__traceback__ = _users_frames(error.__traceback__)
        raise
    finally:
        _inside_fit.release()


@functools.cache
def _worker(pid: int) -> tuple[WorkerSettings, Chief | Follower] | None:
    """A worker has one journal, which belongs to the first of its processes that calls `fit`."""
    if "ELASTRAIN_WORKER_DIR" not in os.environ:
        return None
    folder = Path(os.environ["ELASTRAIN_WORKER_DIR"])
    try:
        (folder / "fit.claimed").touch(exist_ok=False)
    except FileExistsError:
        print(
            "elastrain: another process of this job called fit first, so here it is plain Keras.",
            file=sys.stderr,
        )
        return None
    settings = WorkerSettings.load(folder)
    with tracing.continued_span("worker", "start", settings.traceparent, job=settings.job_id):
        role = DataWorker if settings.is_data_worker else Chief if settings.is_chief else Follower
        return settings, role(settings, folder)


def _users_frames(frames: TracebackType | None) -> TracebackType | None:
    """As Keras does, keep the user's frames, or else the one that raised."""
    everything = list(traceback.walk_tb(frames))
    users = [each for each in everything if not each[0].f_code.co_filename.startswith(_NOT_THE_USERS)]
    kept = None
    for frame, line in reversed(users or everything[-1:]):
        kept = TracebackType(kept, frame, -1, line)
    return kept
