"""The training and validation inputs of one call to `fit`, each read in the best way that it allows."""

import contextlib
import time
from collections.abc import Iterator

import tensorflow as tf

from elastrain.data.course import Course
from elastrain.data.generators import Generators
from elastrain.data.opening import Opened, open_input
from elastrain.data.remotes import Remotes
from elastrain.data.scaling import Meter
from elastrain.data.source import Uncuttable
from elastrain.training import internals
from elastrain.training.array_batches import ArrayBatches
from elastrain.training.batches import Batches
from elastrain.training.cut_batches import CutBatches
from elastrain.training.fit_call import FitCall, Input, first_line
from elastrain.training.streamed_batches import ReadLog, StreamedBatches


class Inputs:
    def __init__(self, call: FitCall, exact: bool, may_cut: bool = True) -> None:
        """Raises NotElastic. Without `may_cut` they are read as for a checkpoint of format 1."""
        call.require_elastic()
        self._call, self._exact, self._may_cut = call, exact, may_cut
        self.reads, self.generators = ReadLog(), Generators()
        self.remotes, self.meter = Remotes(), Meter()
        self.opened: dict[str, Opened] = {}
        """Those that are cut."""
        self.sentences: list[str] = []
        """How each is read, unless it is arrays."""
        self.training = self._open(call.training, "training")
        self.validation = self._open(call.validation, "validation") if call.validation else None

    @property
    def digests(self) -> dict[str, str] | None:
        return {name: each.digest for name, each in self.opened.items()} if self._may_cut else None

    @property
    def can_use_data_workers(self) -> bool:
        return any(each.source.has_tail for each in self.opened.values())

    @contextlib.contextmanager
    def holding_generators(self) -> Iterator[None]:
        """For the script's other code, which may draw from the global generators as well."""
        began = time.monotonic()
        with self.generators.reserved():
            self.meter.note(time.monotonic() - began, 0.0, batches=0)
            yield

    def close(self) -> None:
        """Stops making batches ahead."""
        self.remotes.close()
        for batches in (self.training, self.validation):
            if isinstance(batches, CutBatches):
                batches.close()

    def _open(self, given: Input, name: str) -> Batches:
        if internals.can_convert_arrays((given.x, given.y, given.sample_weight)):
            return ArrayBatches(given)
        try:
            if not self._may_cut:
                raise Uncuttable("this fit call began under a release that read it so")
            opened = self.opened[name] = open_input(self._call, given, name, self.generators, self._exact)
        except Uncuttable as why:
            return self._streamed(given, name, str(why))
        except tf.errors.ResourceExhaustedError:
            raise
        except Exception as error:
            try:
                streamed = self._streamed(given, name, f"cutting it failed ({first_line(error)})")
                streamed.sample()
            except Exception:
                raise error from error.__cause__  # so it is the script's own, and this one has the position
            return streamed
        self.sentences.append(f"The {name} input {opened.source.cut}.")
        looks_past_an_epoch = name == "training" and not opened.source.has_epoch_hooks
        epochs = self._call.epochs - self._call.initial_epoch if looks_past_an_epoch else 0
        return CutBatches(opened, Course(given.steps, opened.source.count, epochs), self.remotes, self.meter)

    def _streamed(self, given: Input, name: str, why: str) -> StreamedBatches:
        self.sentences.append(f"The {name} input is not cut, so the chief alone reads it, because {why}.")
        return StreamedBatches(given, name, self.reads, self._exact, self.generators, self.meter)
