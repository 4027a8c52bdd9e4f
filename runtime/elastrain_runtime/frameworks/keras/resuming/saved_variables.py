"""The variables in a checkpoint, written and read as a stream."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain_runtime.frameworks.keras import tf_internals
from elastrain_runtime.frameworks.keras.variables import bytes_of_tensor, distinct, optimizer_variables


class SavedVariables:
    def __init__(self, model: Any, functions: Sequence[Any]) -> None:
        """With those that only a step knows of, such as a loss's weight that a callback anneals."""
        captured = [each for function in functions for each in tf_internals.captured_variables(function)]
        metrics, optimizer = distinct(model.metrics_variables), optimizer_variables(model)
        self.variables = distinct([*model.variables, *optimizer, *captured], without=metrics) + metrics
        groups = {"other": captured, "optimizer": optimizer, "seed": model.variables, "weight": model.weights}
        roles = {
            id(each): role for role, some in (groups | {"metric": metrics}).items() for each in distinct(some)
        }
        self.layout = [[roles[id(each)], each.dtype.name, each.shape.as_list()] for each in self.variables]
        places = {id(variable): number for number, variable in enumerate(self.variables)}
        self.weights = [places[id(each)] for each in distinct(model.weights)]
        """Where each of `model.weights` is."""

    def snapshot(self) -> Iterator[memoryview]:
        """It copies nothing until a variable is next written, and lets go of each value once it is taken."""
        values = [each.read_value() for each in reversed(self.variables)]
        return (bytes_of_tensor(values.pop()).data for _ in range(len(values)))

    def restore(self, path: Path, layout: list[Any]) -> str:
        """Each role whose variables are as they were. Returns a clause if any is not."""
        sizes = [tf.as_dtype(dtype).size * math.prod(shape) for _, dtype, shape in layout]
        offsets, differing = np.cumsum([0, *sizes]), []
        for role in dict.fromkeys(each[0] for each in [*self.layout, *layout]):
            own = [number for number, each in enumerate(self.layout) if each[0] == role]
            saved = [number for number, each in enumerate(layout) if each[0] == role]
            if [self.layout[each] for each in own] != [layout[each] for each in saved]:
                differing.append(role)
                continue
            for number, place in zip(own, saved, strict=True):
                variable = self.variables[number]
                content = np.fromfile(path, np.uint8, sizes[place], offset=offsets[place])
                variable.assign(
                    content.view(variable.dtype.as_numpy_dtype).reshape(variable.shape), read_value=False
                )
        return f"the model has other {differing[0]} variables than its checkpoint" if differing else ""
