"""Runs a script as a job's chief within this process, and replaces that chief at chosen steps.

All of the runtime is real. The node is a stand-in, and a chief that stops raises where it would exit.
"""

import contextlib
import hashlib
import runpy
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import keras

from elastrain_runtime import chief as chief_module
from elastrain_runtime.core.checkpoints import written_files
from elastrain_runtime.core.node import Settings
from elastrain_runtime.frameworks.keras import randomness, tf_internals
from elastrain_runtime.frameworks.keras.fit_call import FitCall
from elastrain_runtime.frameworks.keras.job import Job

PRELUDE = """
import collections, functools, itertools, os, time
import keras, numpy as np, tensorflow as tf
from keras import callbacks, layers

x, y = np.random.normal(size=(12, 2)), np.random.normal(size=(12, 1))
model = keras.Sequential([keras.Input((2,)), layers.Dense(3, name="a"), layers.Dropout(0.2), layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
result = {}

def fit(*own, **more):
    usual = {"x": x, "y": y, "batch_size": 4} if "x" not in more else {}
    return model.fit(**usual | {"epochs": 3, "verbose": 0} | more, callbacks=list(own))

def each_epoch(function):
    return callbacks.LambdaCallback(on_epoch_end=function)
"""


class Stopped(BaseException):
    pass


class Rehearsal:
    """It is also each chief's node."""

    def __init__(self, folder, source, logical_workers=2):
        self._folder, self._source, self._logical_workers = folder, textwrap.dedent(source), logical_workers
        self.blobs, self.checkpoints, self.report = {}, [], {}
        self.held, self.may_resume_inexact, self.is_asked_to_pause, self._starts = None, False, False, 0
        self._stopped = []  # they are kept, as a process that has ended cleans nothing up

    def run(self, stop_at=(), **given):
        """The script's `result`, with the model's state. None if the job was held."""
        for step in stop_at:
            assert self.start(step, **given) is None
            assert self.checkpoints[0]["step"] == step, self.held
        return self.start(None, **given)

    def start(self, stop_at=None, **given):
        self._starts += 1
        self.root, self.held = self._folder / str(self._starts), None
        for name in ("work", "output", "checkpoint"):
            (self.root / name).mkdir(parents=True)
        (self.root / "uploaded.json").write_text("{}")
        (script := self.root / "train.py").write_text(PRELUDE + self._source)
        with contextlib.chdir(self.root / "work"), ThreadPoolExecutor(1) as thread:  # summaries go by thread
            return thread.submit(self._run_script, script, stop_at, given).result()

    def _run_script(self, script, stop_at, given):
        written_files.files.clear(), written_files.folders.clear()
        keras.backend.clear_session(free_memory=False)
        randomness.reseed_after_fit(1, is_scripts_own=False)
        between_steps, keras_fit, jobs = chief_module.Chief.between_steps, keras.Model.fit, []

        def stop_on_time(chief, stop, capture):
            stop.received = chief.progress.step == stop_at
            with mock.patch.multiple(sys, stdout=sys.stdout, stderr=sys.stderr):
                between_steps(chief, stop, capture)

        def fit(model, *args, **kwargs):
            jobs[:] = jobs or [Job(self.root)]
            with tf_internals.deterministic_kernels():
                return jobs[0].fit(FitCall(model, args, kwargs), keras_fit)

        with (
            mock.patch.object(chief_module, "Node", lambda root: self),
            mock.patch.object(chief_module, "exit_as_stopped", side_effect=Stopped),
            mock.patch.object(chief_module.Chief, "between_steps", stop_on_time),
            mock.patch.object(keras.Model, "fit", fit),
        ):
            try:
                names = runpy.run_path(str(script), {"start": self._starts, **given}, "__main__")
            except Stopped as stopped:
                self._stopped.append(stopped)
                return None
            finally:
                for job in jobs:
                    job.chief.store.wait()
                    job.chief.reporter.close()
        variables = names["model"].weights + names["model"].optimizer.variables
        return names["result"] | {
            "state": hashlib.sha256(b"".join(v.numpy().tobytes() for v in variables)).hexdigest()
        }

    def damage(self, content):
        del self.blobs[hashlib.sha256(content).hexdigest()]

    # The node

    def settings(self):
        return Settings(
            "test",
            1,
            False,
            "127.0.0.1",
            "secret",
            "",
            "",
            self._logical_workers,
            False,
            True,
            3600.0,
            0,
            ["KEY"],
            {},
        )

    def call(self, name, /, **fields):
        match name:
            case "FindMissingBlobs":
                return [each for each in fields["digests"] if each not in self.blobs]
            case "CreateCheckpoint":
                self.checkpoints = [fields["checkpoint"], *self.checkpoints[:1]]
            case "HoldJob":
                self.held = fields.get("reason", "")
            case "ReportProgress":
                self.report = fields
        idle = {
            "pause_requested": self.is_asked_to_pause,
            "is_ending": False,
            "data_workers": 0,
            "wanted_workers": 1,
        }
        return idle | {"checkpoints": self.checkpoints, "may_resume_inexact": self.may_resume_inexact}

    def record_span(self, name, began_ns):
        pass

    def write_blobs(self, folder, digests):
        self.blobs |= {each: Path(folder, each).read_bytes() for each in digests}

    def read_blobs(self, folder, digests):
        for each in digests:
            Path(folder, each).write_bytes(self.blobs[each])
