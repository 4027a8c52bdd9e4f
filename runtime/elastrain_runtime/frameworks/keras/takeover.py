"""Where the hook sends each call to `keras.Model.fit`."""

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

import keras

from elastrain_runtime.calls import claim_the_job
from elastrain_runtime.frameworks.keras import tf_internals
from elastrain_runtime.frameworks.keras.fit_call import FitCall
from elastrain_runtime.frameworks.keras.job import Job

_NOT_THE_USERS = tuple(
    str(Path(sys.modules[name].__file__ or "").parent) + os.sep
    for name in ("elastrain_runtime", "keras", "tensorflow")
)
_inside_fit = threading.Lock()


def fit(keras_fit: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    plain_fit = functools.partial(keras_fit, model, *args, **kwargs)
    if not _inside_fit.acquire(blocking=False):  # from a callback, or from another thread
        return plain_fit()
    try:
        if (job := _job(os.getpid())) is None:
            return plain_fit()
        with contextlib.ExitStack() as stack:
            stack.callback(job.chief.node.record_span, "fit", time.time_ns())
            if job.chief.settings.exact:
                stack.enter_context(tf_internals.deterministic_kernels())
            return job.fit(FitCall(model, args, kwargs), keras_fit)
    except Exception as error:
        if keras.config.is_traceback_filtering_enabled():
            error.__traceback__ = _users_frames(error.__traceback__)
        raise
    finally:
        _inside_fit.release()


@functools.cache
def _job(pid: int) -> Job | None:
    return Job(folder) if (folder := claim_the_job()) else None


def _users_frames(frames: TracebackType | None) -> TracebackType | None:
    """As Keras does, keep the user's frames, or else the one that raised."""
    everything = list(traceback.walk_tb(frames))
    users = [each for each in everything if not each[0].f_code.co_filename.startswith(_NOT_THE_USERS)]
    kept = None
    for frame, line in reversed(users or everything[-1:]):
        kept = TracebackType(kept, frame, -1, line)
    return kept
