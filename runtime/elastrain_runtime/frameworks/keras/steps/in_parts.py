"""A training step whose batch is cut into parts, which any worker can compute."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain_runtime.core.link import Array
from elastrain_runtime.core.replica import Recipe, Work
from elastrain_runtime.core.seeds import derive
from elastrain_runtime.core.tree_sum import Tree, share_of
from elastrain_runtime.frameworks.keras import program, tf_internals
from elastrain_runtime.frameworks.keras.cutting.cut import Cut
from elastrain_runtime.frameworks.keras.inputs.batches import Batch
from elastrain_runtime.frameworks.keras.tensors import array_of, tensors_of
from elastrain_runtime.frameworks.keras.variables import Variables, distinct


class StepInParts:
    def __init__(self, model: Any, cut: Cut, jit_compile: bool) -> None:
        self.cut = cut
        self._functions = {
            "part": (part := self._traced_part(jit_compile)),
            "commit": self._traced_commit(part),
        }
        captured = tf_internals.captured_variables(cut.traced.function)
        self.variables = Variables(distinct([*model.variables, *captured]))
        callers = {name: tf_internals.caller_of(function) for name, function in self._functions.items()}
        self.program = program.Program(self.variables.variables, callers, len(cut.sums))

        self._wanted = [*cut.part_inputs, *cut.commit_inputs]
        self._is_cut = [cut.is_cut_into_rows(each) for each in cut.part_inputs]
        places = {argument.name: number for number, argument in enumerate(cut.traced.arguments)}
        self._places = [places.get(each.name) for each in self._wanted]
        self._find = None
        if derived := [each for each in self._wanted if each.name not in places]:
            find = tf.function(lambda *batch: cut.found_by_the_chief(batch, derived), autograph=False)
            self._find = tf_internals.caller_of(
                find.get_concrete_function(*map(_spec_of, cut.traced.arguments))
            )

    def recipe(self, five_rows: list[Array], part_rows: int, exact: bool) -> Recipe:
        """Raises Unsendable.

        A newcomer warms up on a part of that size, since kernels are made for a shape.
        """
        part = Batch([each[np.arange(part_rows) % len(each)] for each in five_rows])
        work, variables = self.work(part, 1, 0, 0), self.variables.variables
        sample = work.part_inputs[0], work.commit_inputs
        return program.with_all_that_loading_needs(self._graphs, variables, len(self.cut.sums), exact, sample)

    def work(self, batch: Batch, parts: int, seed: int, step: int) -> Work:
        derived = map(array_of, self._find(tensors_of(batch.arrays)) if self._find else [])
        given = [next(derived) if place is None else batch.arrays[place] for place in self._places]
        rows, step_key, part_inputs = len(batch), _halves(derive(seed, "step", step)), []
        excess = 2 ** int(math.log2(parts))
        for part in range(min(parts, rows)):
            start, stop = share_of(rows, parts, part)
            knobs = np.array(
                [*_halves(derive(seed, "part", step, part)), *step_key, stop - start, rows, excess], np.int64
            )
            inputs = (
                each[start:stop] if is_cut else each
                for each, is_cut in zip(given, self._is_cut, strict=False)
            )
            part_inputs.append([knobs, *inputs])
        commit_inputs = [np.array([*step_key, excess], np.int64), *given[len(self._is_cut) :]]
        return Work(Tree(parts, len(part_inputs)), self.cut.sums, part_inputs, commit_inputs)

    def logs_of(self, outputs: Sequence[Any]) -> Any:
        return tf_internals.packed_outputs(self.cut.traced.function, outputs)

    @functools.cached_property
    def _graphs(self) -> Recipe:
        return program.recipe_of(self._functions, self.variables.variables)

    def _traced_part(self, jit_compile: bool) -> Any:
        part = tf.function(
            lambda knobs, *inputs: self.cut.part(knobs, inputs), autograph=False, jit_compile=jit_compile
        )
        return part.get_concrete_function(tf.TensorSpec([7], tf.int64), *map(_spec_of, self.cut.part_inputs))

    def _traced_commit(self, part: Any) -> Any:
        sums, count = len(self.cut.sums), len(part.outputs)
        joined = [
            tf.TensorSpec(None if each.shape.rank is None else [None, *each.shape[1:]], each.dtype)
            for each in part.outputs[sums:]
        ]
        specs = [*map(_spec_of, part.outputs[:sums]), *joined, tf.TensorSpec([3], tf.int64)]
        commit = tf.function(
            lambda *given: self.cut.commit(given[:count], given[count], given[count + 1 :]), autograph=False
        )
        return commit.get_concrete_function(*specs, *map(_spec_of, self.cut.commit_inputs))


def _spec_of(tensor: Any) -> Any:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _halves(key: int) -> tuple[int, int]:
    return key >> 31, key % 2**31
