"""The training and validation inputs of one call to `fit`, each read in the best way that it allows."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from elastrain_runtime.core.errors import NotElastic, cause_of
from elastrain_runtime.data import opened_files
from elastrain_runtime.data.data_files import DataFiles
from elastrain_runtime.data.generators import Generators, global_generators
from elastrain_runtime.data.makers import Makers
from elastrain_runtime.data.place import Course
from elastrain_runtime.data.replay import ReplayLog
from elastrain_runtime.frameworks.keras.inputs import internals, old_checkpoints
from elastrain_runtime.frameworks.keras.inputs.ahead import Ahead, Source
from elastrain_runtime.frameworks.keras.inputs.arrays import Arrays
from elastrain_runtime.frameworks.keras.inputs.batches import Input, Place
from elastrain_runtime.frameworks.keras.inputs.effects import Uncuttable
from elastrain_runtime.frameworks.keras.inputs.indexed import Indexed
from elastrain_runtime.frameworks.keras.inputs.pipeline import Pipeline
from elastrain_runtime.frameworks.keras.inputs.reader import Reader, Setting, Snapshot
from elastrain_runtime.frameworks.keras.inputs.streamed import Streamed

__all__ = ["Input", "Inputs"]


class Inputs:
    """A resumed call asks `difference_from`, then calls `restore`, and at last `confirm`.

    Each returns None, or a clause that says why the job would not go on exactly. A finished call is passed
    over in the same way.
    """

    def __init__(
        self,
        training: Input,
        validation: Input | None,
        seed: int,
        epochs: int,
        exact: bool,
        makers: Makers,
        script_is_seeded: bool = False,
    ) -> None:
        """Raises NotElastic, and leaves each `Input.x` fit for plain Keras."""
        self._generators = Generators()
        self._log = ReplayLog(seed, self._generators, _watched_generators)
        self._setting = Setting(seed, exact, script_is_seeded, makers, self._generators, self._log)
        self.meter = self._setting.meter
        self._given = {"training": training} | ({"validation": validation} if validation else {})
        self._readers: dict[str, Reader] = {}
        self._shuffles: list[Any] = []
        _read_before_fit().add(opened_files.take(), unless_new=True)
        self._read_before = _read_before_fit().encoded()
        try:
            for name, given in self._given.items():
                self._readers[name] = self._open(given, name, epochs if name == "training" else 0)
        except BaseException:
            self.close()
            raise
        self.training, self.validation = self._readers["training"], self._readers.get("validation")
        self._runs_python = any(reader.runs_python for reader in self._readers.values())
        if any(isinstance(reader, Streamed) for reader in self._readers.values()):
            self._log.files.add(opened_files.take())  # Keras has looked at the first batches

    @property
    def sentences(self) -> list[str]:
        """How each input is read at present, unless it is arrays."""
        return [reader.sentence for reader in self._readers.values() if reader.sentence]

    @property
    def can_use_data_workers(self) -> bool:
        return any(reader.can_use_data_workers for reader in self._readers.values())

    @contextlib.contextmanager
    def holding_generators(self) -> Iterator[None]:
        """For the script's other code, which may draw from the global generators or change the input."""
        began = time.monotonic()
        with self._generators.held() if self._runs_python else contextlib.nullcontext():
            self.meter.note(time.monotonic() - began, 0.0, batches=0)
            yield

    def close(self) -> None:
        """Once it returns, none of the script's code runs for these inputs."""
        for reader in self._readers.values():
            reader.close()
        with self._generators.held():  # which puts the global generators back, if a batch has moved them
            pass

    # Resuming

    def snapshot(self) -> Snapshot:
        inputs = {
            name: {"marks": each.marks, "files": each.files.encoded(), "proof": each.proof()}
            | each.snapshot()
            for name, each in self._readers.items()
        }
        files = {"read_before": self._read_before, "opened": self._log.files.encoded()}
        return {"inputs": inputs, "log": list(self._log.entries)} | files

    def snapshot_from_old(self, entry: dict[str, Any]) -> Snapshot:
        """From an entry of a checkpoint of format 1 or 2, with that number under "format"."""
        return old_checkpoints.migrated(entry, self.snapshot(), self._readers, self._given)

    def difference_from(self, snapshot: Snapshot) -> str | None:
        if snapshot["inputs"].keys() != self._readers.keys():
            return "the call has validation data in only one of the two runs"
        earlier = _read_before_fit().difference_from(snapshot["read_before"], is_whole=False)
        for name, reader in self._readers.items():
            saved = snapshot["inputs"][name]
            if difference := reader.files.difference_from(saved["files"], is_whole=True):
                return f"the {name} input has changed: {difference}"
            for what, mark in saved["marks"].items():
                if reader.marks.get(what) != mark:
                    return f"the {name} input differs in its {what}" + (f": {earlier}" if earlier else "")
            if earlier and reader.runs_python:  # what such code holds in memory cannot all be compared
                return f"the {name} input may have changed: {earlier}"
        return snapshot.get("difference")

    def restore(self, snapshot: Snapshot) -> str | None:
        """Before the callbacks' state and the global generators are put back."""
        for name, reader in self._readers.items():
            if name in snapshot["inputs"]:
                reader.restore(snapshot["inputs"][name])

        def act(name: str, action: str, round_number: int, index: int) -> None:
            if name in self._readers:
                self._readers[name].repeat(action, Place(0, index, round_number, index))

        failure = None
        try:
            self._log.repeat(snapshot["log"], act)
        except Exception as error:
            failure = f"the input cannot be read again up to the checkpoint ({cause_of(error)})"
        changed = self._log.files.difference_from(snapshot["opened"], is_whole=False)
        return f"the input has changed: {changed}" if changed else failure

    def confirm(self, snapshot: Snapshot) -> str | None:
        """Once all of the script's state is back."""
        for name, reader in self._readers.items():
            proof = snapshot["inputs"].get(name, {}).get("proof")
            if proof and reader.proof() != proof:
                return f"the {name} input gives other batches than it gave before the checkpoint"
        return None

    # Opening

    def _open(self, given: Input, name: str, epochs: int) -> Reader:
        if internals.can_convert_arrays((given.x, given.y, given.sample_weight)):
            return Arrays(given, name, self._setting)
        try:
            source = self._source_of(given, name)
            course = Course(given.steps, source.count, 0 if source.has_epoch_hooks else epochs)
            reader = Ahead(source, course, name, self._setting)
        except Uncuttable as error:
            why = str(error)
        except (NotElastic, tf.errors.ResourceExhaustedError):
            raise
        except Exception as error:
            if isinstance(error, tf.errors.OpError) and hasattr(error, "__notes__") and source.python is None:
                raise  # the data or a map is at fault, and this error names the place
            why = f"a trial of it failed ({cause_of(error)})"
        else:
            self._shuffles = source.heads.taken if isinstance(source, Pipeline) else []
            return reader
        with self._generators.held():
            return Streamed(given, why, name, self._setting)

    def _source_of(self, given: Input, name: str) -> Source:
        is_grain = internals.is_grain(given.x)
        if given.y is not None or given.sample_weight is not None or (is_grain and given.class_weight):
            raise Uncuttable("Keras does not take these arguments with it")
        if isinstance(given.x, tf.data.Dataset):
            return Pipeline(given, name, self._setting.script_is_seeded, self._shuffles)
        if isinstance(given.x, keras.utils.PyDataset):
            if not self._setting.exact and (given.x.workers > 1 or given.x.use_multiprocessing):
                raise Uncuttable("the job is not exact, and the PyDataset has workers of its own")
        elif not is_grain:
            raise Uncuttable("it comes from a generator")
        return Indexed(given, name)


def _watched_generators() -> list[Any]:
    return [*global_generators(), *internals.eager_seed_generators()]


@functools.cache
def _read_before_fit() -> DataFiles:
    """The files that the script has opened outside its inputs. Arrays may come from them."""
    return DataFiles()
