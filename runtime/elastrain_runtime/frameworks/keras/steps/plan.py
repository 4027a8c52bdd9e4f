"""Which graphs a compiled model's steps run as. Like Keras's own, they last until it is compiled again."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import tensorflow as tf

from elastrain_runtime.core.errors import cause_of
from elastrain_runtime.frameworks.keras import tf_internals
from elastrain_runtime.frameworks.keras.cutting.cut import Cut
from elastrain_runtime.frameworks.keras.cutting.rows import find_roles
from elastrain_runtime.frameworks.keras.cutting.tracing import Traced, Uncuttable, trace
from elastrain_runtime.frameworks.keras.cutting.trial import try_out
from elastrain_runtime.frameworks.keras.inputs.batches import Layout, leaves_of
from elastrain_runtime.frameworks.keras.steps.any_rows import for_any_rows, leaving_no_mark
from elastrain_runtime.frameworks.keras.steps.in_parts import StepInParts
from elastrain_runtime.frameworks.keras.steps.measuring import Measuring
from elastrain_runtime.frameworks.keras.steps.sample import Sample
from elastrain_runtime.frameworks.keras.steps.whole import WholeStep, step_of
from elastrain_runtime.frameworks.keras.tensors import device_of, tensors_of
from elastrain_runtime.frameworks.keras.variables import distinct


class Graphs:
    """Of `train_step` or `test_step`, for one layout of batches."""

    def __init__(self, model: Any, method: str, layout: Layout, jit_compile: bool) -> None:
        self._model, self._layout, self._jit_compile = model, layout, jit_compile
        self._step = step_of(model, method, layout)
        self.whole = WholeStep(self._step, layout, jit_compile)
        self.in_parts: StepInParts | None = None
        self.measuring: Measuring | None = None
        self.why_whole = ""

    @classmethod
    def of(cls, model: Any, method: str, layout: Layout, exact: bool) -> Self:
        if method == "train_step":
            model.make_train_function()
        else:
            model.make_test_function()
        owner = model.train_function if method == "train_step" else model.test_function
        known = vars(owner).setdefault("elastrain_graphs", {})
        key = repr((layout.pack(range(len(leaves_of(layout.structure)))), layout.specs, exact))
        if key not in known:
            # XLA has no deterministic gradient for max pooling, and Keras turns it on wherever there is a
            # GPU.
            known[key] = cls(model, method, layout, bool(model.jit_compile) and not exact)
        graphs: Self = known[key]
        return graphs

    @property
    def functions(self) -> list[Any]:
        """The model's own, as traced."""
        shared = (
            [self.in_parts.cut.traced] if self.in_parts else [self.measuring.traced] if self.measuring else []
        )
        return [each.function for each in shared] + self.whole.functions

    def try_to_cut(self, sample: Sample, with_trial: bool) -> None:
        if self.in_parts or self.why_whole:
            return
        with self._noting_why_not(), tf_internals.without_tensor_float_32():
            traced = self._traced_for_any_rows(sample)
            five_rows = tensors_of(sample.five_rows)
            cut = Cut(traced, find_roles(traced, five_rows), not device_of(distinct(self._model.weights)))
            if with_trial:
                with leaving_no_mark(self._model):
                    try_out(cut, self._step, five_rows)
            self.in_parts = StepInParts(self._model, cut, self._jit_compile)

    def try_to_share_validation(self, sample: Sample) -> None:
        if not (self.measuring or self.why_whole or self._jit_compile):
            with self._noting_why_not():
                self.measuring = Measuring(self._traced_for_any_rows(sample))

    def _traced_for_any_rows(self, sample: Sample) -> Traced:
        if not sample.five_rows:
            raise Uncuttable("the arrays of a batch differ in their first dimension")
        with leaving_no_mark(self._model):
            try:
                return trace(for_any_rows(self._model, self._step, sample.rows), self._layout.specs)
            except Exception as error:
                raise Uncuttable(
                    f"its step fails for a batch of another size ({cause_of(error)}). Take sizes from "
                    "keras.ops.shape(x), and not from x.shape or a constant"
                ) from None

    @contextlib.contextmanager
    def _noting_why_not(self) -> Iterator[None]:
        try:
            yield
        except Uncuttable as why:
            self.why_whole = str(why)
        except tf.errors.ResourceExhaustedError:  # the job may be started again with more memory
            raise
        except Exception as error:
            self.why_whole = f"the rows cannot be followed through its graph ({cause_of(error)})"
