"""Runs the steps of one call to `fit`: traces each when its first batch comes, and shares out what it can."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import tensorflow as tf

from elastrain_runtime.core import machine
from elastrain_runtime.core.coordinator import Coordinator
from elastrain_runtime.core.parts import BatchSize, Parts, parts_for
from elastrain_runtime.frameworks.keras import determinism, graphs, program, randomness, tf_internals
from elastrain_runtime.frameworks.keras.inputs.batches import Batch
from elastrain_runtime.frameworks.keras.inputs.opening import Inputs
from elastrain_runtime.frameworks.keras.steps.in_parts import StepInParts
from elastrain_runtime.frameworks.keras.steps.plan import Graphs
from elastrain_runtime.frameworks.keras.steps.sample import Sample, shapes_of
from elastrain_runtime.frameworks.keras.tensors import has_a_gpu

Kind = Literal["training", "whole training", "validation", "whole validation"]

_UNSAVED_OPS = randomness.STATEFUL_RANDOM_OPS | {
    "IteratorGetNext", "IteratorGetNextSync", "IteratorGetNextAsOptional", "LookupTableInsertV2",
    "LookupTableImportV2", "LookupTableRemoveV2",
}  # fmt: skip


@dataclass(frozen=True)
class Sharing:
    """How a job wants its steps shared out."""

    coordinator: Coordinator
    logical_workers: int
    is_defaulted: bool
    exact: bool
    has_other_workers: bool = True


class Steps:
    def __init__(self, model: Any, inputs: Inputs, sharing: Sharing, seed: int) -> None:
        self._model, self._inputs, self._sharing, self._seed = model, inputs, sharing, seed
        self._coordinator = sharing.coordinator
        self._training: Graphs | None = None
        self._validation: Graphs | None = None
        self._compiled: tuple[Any, Any] = (None, None)
        self._in_parts: StepInParts | None = None
        self._sample = Sample((), [])
        self._has_begun = self._can_grow = False
        self._shares_validation: bool | None = None
        self._before_edits: list[Any] | None = None
        self.parts = Parts(1)
        self.was_compiled_again = self.calls_python = False
        self.unsaved_op = ""
        self.around_trace: Callable[[Kind, Sample], contextlib.AbstractContextManager[Any]]
        self.around_trace = lambda kind, sample: contextlib.nullcontext()
        self.on_inexact: Callable[[str], None] = lambda why: None
        self.on_plan: Callable[[int, str], None] = lambda workers, sentence: None
        """It is told how many workers the call can use, and why if that is fewer than its logical ones."""

    @property
    def functions(self) -> list[Any]:
        return [
            function for each in (self._training, self._validation) if each for function in each.functions
        ]

    @property
    def in_parts(self) -> StepInParts | None:
        return self._in_parts

    @property
    def why_whole(self) -> str:
        return self._training.why_whole if self._training else ""

    # Tracing

    def trace(self, kind: Kind, sample: Sample, earlier_verdict: str | None = None) -> None:
        """A resume gives `why_whole` as it was, and so needs no trial."""
        with self._inputs.holding_generators(), self.around_trace(kind, sample):
            if kind == "training":
                self._plan_training(sample, earlier_verdict)
            elif kind == "validation":
                self._plan_validation(sample)
            else:
                traced = self._training if kind == "whole training" else self._validation
                assert traced
                traced.whole.trace(sample.shapes)
        op_types = {op for function in self.functions for op in graphs.op_types_of(function)}
        self.calls_python = any("PyFunc" in op for op in op_types)
        self.unsaved_op = min(op_types & _UNSAVED_OPS, default="")
        if why := self._obstacle(self._training) or self._obstacle(self._validation):
            tf_internals.allow_any_kernel()
            self.on_inexact(why)

    def _obstacle(self, traced: Graphs | None) -> str:
        """To exact results, as a clause."""
        functions = traced.whole.functions if traced and self._sharing.exact and has_a_gpu() else []
        return determinism.obstacle_among(op for each in functions for op in graphs.op_types_of(each))

    def _plan_training(self, sample: Sample, earlier_verdict: str | None) -> None:
        sharing, asked = self._sharing, self._sharing.logical_workers
        self.was_compiled_again |= self._training is not None
        self._training = training = Graphs.of(
            self._model, "train_step", self._inputs.training.layout, sharing.exact
        )
        self._compiled = self._model.train_function, self._compiled[1]
        self._in_parts = self._validation = self._before_edits = None
        self._has_begun, self._sample = False, sample
        # The one trace that Keras would make. It builds whatever is missing.
        training.whole.trace(sample.shapes)
        if (
            obstacle := earlier_verdict
            or self._obstacle(training)
            or machine.unusable_card("TensorFlow", has_a_gpu())
        ):
            training.why_whole = obstacle
        elif asked > 1:
            training.try_to_cut(sample, with_trial=earlier_verdict is None)
        if asked == 1 or training.in_parts is None:
            is_news = asked > 1 or training.why_whole == obstacle
            self.parts = Parts(1, training.why_whole if is_news else "")
        else:
            size, has_statistics = _size_of(sample), training.in_parts.cut.has_statistics
            self.parts = parts_for(size, asked, sharing.is_defaulted, has_statistics, has_a_gpu())
        if self.parts.number > 1:
            self._in_parts = training.in_parts

    def _plan_validation(self, sample: Sample) -> None:
        assert self._inputs.validation
        validation = Graphs.of(self._model, "test_step", self._inputs.validation.layout, self._sharing.exact)
        self._validation, self._shares_validation = validation, None
        self._compiled = self._compiled[0], self._model.test_function
        validation.whole.trace(sample.shapes)
        if self._in_parts:
            validation.try_to_share_validation(sample)

    def _begin(self) -> None:
        """The other workers load the step while the chief takes the first ones."""
        self._has_begun, self._can_grow = True, False
        count, why, remark = self.parts
        plural = "one logical worker" if count == 1 else f"{count} logical workers"
        sentence, recipe = f"This fit call has {plural}, because {why}." if why else "", None
        if remark:
            sentence = f"Its {plural} waste time: {remark}."
        if (step := self._in_parts) is None:
            self._coordinator.end()
        else:
            if self._sharing.has_other_workers:
                try:
                    part_rows = math.ceil(self._sample.rows / count)
                    recipe = step.recipe(self._sample.five_rows, part_rows, self._sharing.exact)
                except program.Unsendable as unsendable:
                    count, sentence = 1, f"This fit call stays on one worker, because {unsendable}."
                else:
                    self._can_grow = True
                    step.variables.warm_up()  # or the first resize would pause for it
            self._coordinator.begin(step.program, recipe, count)
        self.on_plan(count, sentence)

    # Running

    def train(self, batch: Batch, step: int) -> Any:
        """Returns the logs."""
        if self._training is None or self._model.train_function is not self._compiled[0]:
            self.trace("training", Sample.of(batch))
        if not self._has_begun:
            self._begin()
        if self._in_parts and batch.has_rows and len(batch):
            try:
                work = self._in_parts.work(batch, self.parts.number, self._seed, step)
                return self._in_parts.logs_of(self._coordinator.step(work, self._edited()))
            except tf.errors.InvalidArgumentError:
                if self._coordinator.is_committing:
                    raise
        # If the batch is at fault, the script's own graph has the error that names its line.
        return self._run_whole("whole training", batch)

    def validate(self, batches: Iterator[Batch], may_read_ahead: bool) -> Iterator[Callable[[], Any]]:
        """For each batch, a function that adds it to the metrics and returns the logs."""
        if (first := next(batches, None)) is None:
            return
        batches = itertools.chain([first], batches)
        if self._validation is None or self._model.test_function is not self._compiled[1]:
            self.trace("validation", Sample.of(first))
        assert self._validation
        if not (self._in_parts and (measuring := self._validation.measuring)):
            yield from (functools.partial(self._run_whole, "whole validation", each) for each in batches)
            return
        replica = self._in_parts.program

        def measure_and_add(batch: Batch) -> Any:
            return measuring.add(replica.measure(batch.arrays))

        if self._shares_validation is None:
            self._teach_validation(self._in_parts, measuring.measure)
        if self._shares_validation and may_read_ahead:
            edited = self._edited()
            self.watch_for_edits()
            measured = self._coordinator.measure((each.arrays for each in batches), edited)
            yield from (functools.partial(measuring.add, each) for each in measured)
        else:
            yield from (functools.partial(measure_and_add, each) for each in batches)

    def watch_for_edits(self, only_with_members: bool = False) -> None:
        """Before anything but a step may write a variable. The others are sent what has changed."""
        is_needed = self._can_grow and (self._coordinator.members or not only_with_members)
        if is_needed and self._in_parts and self._before_edits is None:
            self._before_edits = self._in_parts.variables.snapshot()

    def compare_replicas(self) -> None:
        """Raises Drift."""
        if self._can_grow and self._coordinator.members:
            self._coordinator.compare_replicas(self._edited())
            self.watch_for_edits()

    def end(self) -> None:
        self._coordinator.end()
        self._before_edits = None

    def _edited(self) -> list[int]:
        before, self._before_edits = self._before_edits, None
        if before is None or not (self._in_parts and self._coordinator.members):
            return []
        return self._in_parts.variables.changed_since(before)

    def _run_whole(self, kind: Kind, batch: Batch) -> Any:
        traced = self._training if kind == "whole training" else self._validation
        assert traced
        if not traced.whole.has_a_trace_for(shapes_of(batch)):
            self.trace(kind, Sample(shapes_of(batch), []))
        self.watch_for_edits()
        return traced.whole.run(batch)

    def _teach_validation(self, step: StepInParts, measure: Any) -> None:
        step.program.learn({"measure": tf_internals.caller_of(measure)})
        self._shares_validation = False
        if self._can_grow and self._has_begun:
            with contextlib.suppress(program.Unsendable):
                self._coordinator.teach_measuring(
                    program.recipe_of({"measure": measure}, step.variables.variables)
                )
                self._shares_validation = True


def _size_of(sample: Sample) -> BatchSize:
    first = sample.five_rows[0]
    return BatchSize(sample.rows, first.shape[1] if first.ndim == 2 and first.dtype.kind in "iu" else 0)
