"""Captures one training call for a checkpoint, and brings it back from one."""

import contextlib
import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from elastrain_runtime.calls import Calls
from elastrain_runtime.core import machine
from elastrain_runtime.core.checkpoints.manifest import Entry
from elastrain_runtime.core.checkpoints.python_state import PythonState
from elastrain_runtime.core.checkpoints.renames import naming_files
from elastrain_runtime.core.checkpoints.secrets import Secrets
from elastrain_runtime.core.checkpoints.store import Snapshot
from elastrain_runtime.core.errors import Inexact
from elastrain_runtime.frameworks.torch import modes, tensors
from elastrain_runtime.frameworks.torch.loading.loaders import Loaders
from elastrain_runtime.frameworks.torch.resuming import objects
from elastrain_runtime.frameworks.torch.resuming.data_marks import DataMarks
from elastrain_runtime.frameworks.torch.resuming.objects import Variables
from elastrain_runtime.frameworks.torch.resuming.read_files import ReadFiles
from elastrain_runtime.frameworks.torch.resuming.weights import Weights
from elastrain_runtime.frameworks.torch.spreading.spreader import Spreader
from elastrain_runtime.frameworks.torch.tensors import Tensor


class Roots(NamedTuple):
    models: Mapping[str, Any]
    objects: Mapping[str, Any]
    """All that they lead to is kept."""
    data: Any
    """It leads to the datasets and samplers of training."""


class Keeper:
    def __init__(self, roots: Roots, calls: Calls, spreader: Spreader, loaders: Loaders) -> None:
        self._calls, self._spreader, self._loaders = calls, spreader, loaders
        chief, secrets = calls.chief, Secrets(calls.chief.settings.secret_names)
        self._staging, self._root, self._settings = chief.store.staging, str(chief.node.root), chief.settings
        self.weights, self._variables = Weights(roots.models), Variables()
        named = self.weights.all()
        self._device = "cuda" if any(each.is_cuda for each in named.values()) else "cpu"
        rule = objects.rule_with({id(each) for each in named.values()})
        self.state = PythonState(
            [*roots.models.items(), *roots.objects.items()],
            rule,
            lambda thing: self._variables.reduced(thing),
            secrets,
        )
        self._data = PythonState(
            [("data", roots.data)], objects.rule_for_data, lambda thing: NotImplemented, secrets
        )
        self._data_marks = DataMarks(self._data.things(), self._data.texts.values())
        self._read_files = ReadFiles(loaders.files_read)
        self._data_as_the_epoch_began = b""
        self.not_kept = self.state.not_kept
        """Why a resume would not be exact, as a clause."""
        loaders.on_first_batch, loaders.rewind_the_data = self._note_the_data, self._rewind_the_data
        calls.files.begin_fit()

    def close(self) -> None:
        self._loaders.on_first_batch = self._loaders.rewind_the_data = lambda: None

    def _note_the_data(self) -> None:
        self._data_as_the_epoch_began = self._data.capture()[0]

    def _rewind_the_data(self) -> None:
        if self._data_as_the_epoch_began:
            with contextlib.suppress(Inexact):  # the batches then show whether it matters
                self._data.restore(self._data_as_the_epoch_began, self._calls.renames.of)

    def _setting(self) -> dict[str, str]:
        return modes.setting(self._device) if self._settings.exact else {}

    def look_for_state_that_cannot_be_kept(self) -> None:
        self.not_kept = self.state.capture(with_contents=False)[1]
        self._variables = Variables()

    def capture(self, position: dict[str, int], is_finished: bool) -> Snapshot:
        weights, staging = self.weights.to_store(), self._staging
        self._variables = variables = Variables(self.state.things())
        numbers = [variables.number_of(each) for each in weights.values()]
        state, self.not_kept = self.state.capture(is_final=is_finished)
        self._variables = Variables()
        self.state.flush_files(is_just_captured=True)
        files = self._calls.files.capture()
        rest = staging.add(
            [pickle.dumps((modes.generator_states(), self._loaders.records, self._data_as_the_epoch_began))]
        )
        roles = dict.fromkeys(numbers, "weight")
        entry = Entry(
            outcome="finished" if is_finished else "unfinished",
            release=self._settings.release,
            position=position,
            setting=self._setting(),
            layout=[
                [roles.get(n, "other"), tensors.name_of(each.dtype), list(each.shape)]
                for n, each in enumerate(variables.tensors)
            ],
            weights=numbers,
            weight_names=list(weights),
            python_state=staging.add([state]),
            inputs={
                "verdicts": self._spreader.saved(),
                "frozen": self.weights.frozen_digest,
                "data": self._data_marks.saved(),
                "read": self._read_files.saved(),
            },
            files=files,
            root=self._root,
            texts=naming_files(self.state.texts, self._root, (each["path"] for each in files)),
            blobs=[rest],
            not_kept=self.not_kept,
        )
        copies = [
            each.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for each in reversed(variables.tensors)
        ]
        return Snapshot(entry, (tensors.array_of(copies.pop()).data for _ in range(len(copies))))

    def restore(self, entry: Entry, replay: Callable[[], object]) -> Iterator[str]:
        """Yields a clause for each difference. `replay` fetches the epoch's batches so far."""
        renames, loaders = self._calls.renames, self._loaders
        renames.learn(entry.root, entry.texts, self.state.texts)
        yield entry.not_kept
        yield machine.difference_in(entry.setting, self._setting()) or ""
        yield "its frozen weights have changed" * (entry.inputs["frozen"] != self.weights.frozen_digest)
        yield self._data_marks.difference_from(entry.inputs["data"])
        yield self._read_files.difference_from(entry.inputs["read"], self._calls.files_in_the_checkpoint)
        self.state.flush_files()
        self._calls.files.restore(entry.files, renames.of, entry.root)
        self._spreader.restore(entry.inputs["verdicts"])
        read = _reader_of(self._staging.path_of(entry.variables), entry.layout)
        if entry.python_state:
            generators, records, self._data_as_the_epoch_began = pickle.loads(
                self._staging.read(entry.blobs[0])
            )
            if entry.outcome == "unfinished":
                self._rewind_the_data()
                with loaders.replaying(records):
                    replay()
                yield loaders.mismatch
            token = objects.reader_of_variables.set(read)
            try:
                self.state.restore(self._staging.read(entry.python_state), renames.of)
            except Inexact as why:
                yield str(why)
            objects.reader_of_variables.reset(token)
            modes.set_generator_states(generators)
        named = self.weights.all()
        for name, number in zip(entry.weight_names, entry.weights, strict=True):
            if name in named and list(named[name].shape) == entry.layout[number][2]:
                objects.assign(named[name], read(number))
            else:
                yield f"the model has no {name} of the shape in its checkpoint"


def _reader_of(path: Path, layout: list[Any]) -> Callable[[int], Tensor]:
    sizes = [getattr(torch, dtype).itemsize * math.prod(shape) for _, dtype, shape in layout]
    offsets = np.cumsum([0, *sizes])

    def read(number: int) -> Tensor:
        _, dtype, shape = layout[number]
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        tensors.array_of(tensor)[:] = np.fromfile(path, np.uint8, sizes[number], offset=offsets[number])
        return tensor

    return read
