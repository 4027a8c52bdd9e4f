"""The process that runs the script, as the cluster and the added workers see it. It knows no framework."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from elastrain_runtime.core.checkpoints.store import CheckpointStore, Snapshot
from elastrain_runtime.core.collectives.choice import Collectives, NcclOffer
from elastrain_runtime.core.coordinator import Coordinator, Resize
from elastrain_runtime.core.errors import LinkLost, say
from elastrain_runtime.core.link import Header, Link
from elastrain_runtime.core.node import Node, Refused, patiently
from elastrain_runtime.core.rendezvous import network_of, silence_seconds
from elastrain_runtime.core.reporter import Group, Report, Reporter
from elastrain_runtime.core.stop_signal import StopSignal, exit_as_stopped
from elastrain_runtime.data.makers import Makers
from elastrain_runtime.data.scaling import Scaler
from elastrain_runtime.progress import Progress

FLUSH_SECONDS = 2.0


class Chief:
    def __init__(self, root: Path, loader: str) -> None:
        """`loader` names the function with which an added worker makes a replica from a recipe."""
        began_ns = time.time_ns()
        self.node = Node(root)
        self.settings = self.node.settings()
        self.group: Group = patiently(lambda: self.node.call("GetGroup"))
        self.progress = Progress()
        self.makers = Makers()
        self.coordinator = Coordinator(
            silence_seconds(), self.settings.exact, self._nudge, Collectives(NcclOffer(**self.settings.nccl))
        )
        self.store = CheckpointStore(self.node, self._nudge)
        self._loader = loader
        self._scaler = Scaler(self.settings.max_data_workers, self.group["data_workers"])
        self._data_workers: dict[int, Link] = {}
        self._acknowledged_resizes = 0
        self._changing = threading.Lock()
        self._address = ""
        if self.settings.logical_workers > 1 or self.settings.max_data_workers:
            self._address = network_of(self.settings).listen(self._greet)
        self.reporter = Reporter(self.node, self._describe, self._take_in)
        self.node.record_span("start", began_ns)

    def note(self, **changes: Any) -> None:
        with self._changing:
            self.progress = replace(self.progress, **changes)
            self.reporter.is_training = self.progress.training is not None
        self._nudge()

    def mark_inexact(self, why: str) -> None:
        if self.progress.inexact_since_step is None:
            say(f"this job's bits will not repeat, because {why}.")
            self.note(inexact_since_step=self.progress.step)

    # Resuming

    def go_on_inexactly(self, why: str, step: int, before_holding: Callable[[], None]) -> None:
        """Returns only if the job's owner has allowed it. Otherwise the job stays paused."""
        if self.group["may_resume_inexact"]:
            say(f"this resume is not exact, because {why}.")
            if self.progress.inexact_since_step is None:
                self.note(inexact_since_step=step)
            return
        reason = f"It cannot resume exactly, because {why}."
        say(reason)
        with contextlib.suppress(OSError, Refused):
            before_holding()
        patiently(lambda: self.node.call("HoldJob", reason=reason))
        exit_as_stopped(1)

    # Checkpoints

    def between_steps(self, stop: StopSignal, capture: Callable[[], Snapshot] | None) -> None:
        """Without `capture`, the call has no checkpoints."""
        stop.stay_in_charge()
        if stop.received:
            if capture:
                self.store.save(capture, self.progress.step, verify=True)
            self.obey(stop)
        elif capture is None:
            return
        elif self.group["pause_requested"]:
            failures = self.store.failures
            self.store.save(capture, self.progress.step, verify=True)
            self.store.wait()
            self.reporter.flush(FLUSH_SECONDS)
            if self.store.failures == failures:
                patiently(lambda: self.node.call("HoldJob"))
            self.reporter.flush(FLUSH_SECONDS)
        elif self._is_time_to_save:
            self.store.save(capture, self.progress.step)

    @property
    def _is_time_to_save(self) -> bool:
        is_due = time.monotonic() - self.store.last_saved > self.settings.checkpoint_seconds
        return is_due and not self.store.is_writing

    def obey(self, stop: StopSignal) -> None:
        """A job that will go on exits at once. One that is ending is the script's to end, if it cares to."""
        self.store.wait()
        self.reporter.flush(FLUSH_SECONDS)
        if not (stop.script_has_a_handler and self.group["is_ending"]):
            exit_as_stopped()
        stop.hand_to_the_script()

    # Added workers

    def _greet(self, hello: Header, link: Link) -> None:
        if hello["for"] == "training":
            is_of_another_type = hello["device_type"] != self.settings.device_type
            self.coordinator.admit(hello["worker_id"], hello["address"], link, is_of_another_type)
        elif hello["for"] == "batches":
            self.makers.add(link, hello["is_data_worker"])
            if hello["is_data_worker"]:
                self._data_workers = self._data_workers | {hello["worker_id"]: link}
            self._nudge()
        else:
            with contextlib.suppress(LinkLost):
                link.send(_this_process() | {"root": str(self.node.root), "loader": self._loader})

    # Reports

    def _nudge(self) -> None:
        self.reporter.nudge()

    def _describe(self) -> Report | None:
        with self._changing:
            progress, coordinator = self.progress, self.coordinator
            if not (progress.training and progress.can_grow) and progress.can_grow is not None:
                coordinator.release()
        if progress.fit_index < 0:
            return None
        present = [each.link for each in self.makers.present]
        silent = self.makers.silent_links(silence_seconds())
        report: Report = progress.report() | {
            "chief_address": self._address,
            "member_ids": list(coordinator.members),
            "ready_ids": coordinator.ready_ids,
            "silent_ids": coordinator.silent_ids
            + [i for i, link in self._data_workers.items() if link in silent],
            "data_worker_ids": [i for i, link in self._data_workers.items() if link in present],
            "resizes": list(map(_reported, coordinator.resizes[self._acknowledged_resizes :])),
            "first_resize": self._acknowledged_resizes,
            "checkpoint_error": self.store.error,
            "failed_checkpoints": self.store.failures,
            "input": {"wait_fraction": self._scaler.wait_fraction},
        }
        if training := progress.training:
            report["input"]["cut"] = " ".join(training.input_sentences).encode(errors="replace").decode()
        # Between two calls, the data workers that there are may stay for the next.
        is_between = not training and progress.resumable and not report["is_outside_fit"]
        if (training and training.can_use_data_workers) or (is_between and self._scaler.wish.data_workers):
            report["input"] |= {
                "can_use_data_workers": True,
                "wanted_data_workers": self._scaler.wish.data_workers,
            }
        return report

    def _take_in(self, report: Report, group: Group) -> None:
        self.group, self.coordinator.wanted_workers = group, group["wanted_workers"]
        self._acknowledged_resizes = report["first_resize"] + len(report["resizes"])
        if training := self.progress.training:
            serving = len(report["data_worker_ids"])
            counts = len(self.coordinator.members) + 1, serving, max(group["data_workers"] - serving, 0)
            self._scaler.observe(training.meter, *counts, may_change=training.can_use_data_workers)


def _this_process() -> Header:
    """What an added worker needs in order to load the same libraries, with the same settings."""
    prefixes = (
        "TF_",
        "XLA_",
        "ONEDNN_",
        "DNNL_",
        "OMP_",
        "MKL_",
        "OPENBLAS_",
        "KMP_",
        "KERAS_",
        "CUBLAS_",
        "NVIDIA_TF32",
        "TORCH_",
        "PYTORCH_",
        "ATEN_",
    )
    return {
        "python": sys.executable,
        "path": [os.path.abspath(each) for each in sys.path],
        "environment": {
            name: value for name, value in os.environ.copy().items() if name.startswith(prefixes)
        },
    }


def _reported(resize: Resize) -> dict[str, Any]:
    fields = resize._asdict()
    seconds = fields.pop("pause_seconds")
    return fields | {"pause": {"seconds": int(seconds), "nanos": int(seconds % 1 * 1e9)}}
