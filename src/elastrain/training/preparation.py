"""From a call to `fit` to a traced step. The chief, newcomers and resumed jobs all prepare alike."""

import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from elastrain.training import graphs, internals
from elastrain.training.batches import Batch, Batches, Layout
from elastrain.training.fit_call import FitCall, NotElastic, first_line
from elastrain.training.inputs import Inputs
from elastrain.training.interception import Unsplittable
from elastrain.training.probe import probe
from elastrain.training.split_step import SplitStep
from elastrain.training.validation_step import ValidationStep
from elastrain.training.variables import Variables, distinct, optimizer_variables
from elastrain.training.whole_step import WholeStep

_KERNEL_CHOOSING_FLAGS = ("avx", "amx", "fma", "f16c", "sse4", "sve", "asimd", "bf16", "i8mm")


@dataclass(frozen=True)
class Validation:
    batches: Batches
    step: ValidationStep


@dataclass(frozen=True)
class Prepared:
    call: FitCall
    batches: Batches
    step: SplitStep | WholeStep
    validation: Validation | None
    inputs: Inputs
    exact: bool
    shared: Variables
    """What all workers must agree on."""
    saved: Variables
    """That, and the metrics."""
    single_worker_reason: str
    fingerprint: dict[str, str]


def prepare(call: FitCall, parts: int, exact: bool, inputs: Inputs | None = None) -> Prepared:
    """Raises NotElastic."""
    model, inputs = call.model, inputs or Inputs(call, exact)
    batches, held_out = inputs.training, inputs.validation
    sample = batches.sample()
    # XLA has no deterministic gradient for max pooling, and Keras turns it on wherever there is a GPU.
    jit_compile = bool(model.jit_compile) and not exact
    if not internals.has_own_step(model, "train_step"):
        try:
            internals.build_symbolically(model, batches.layout.pack(sample.tensors()))
        except Exception as error:  # it only spares a second trace, which reports any other real error
            if isinstance(error, tf.errors.ResourceExhaustedError):
                raise

    split, why = _try_to_split(model, batches.layout, sample, parts, jit_compile) if parts > 1 else (None, "")
    try:
        step = split or WholeStep(model, batches.layout, jit_compile)
        validation = None
        if held_out:
            validation = Validation(
                held_out, ValidationStep(model, held_out.layout, jit_compile, bool(split))
            )
    except (NotElastic, tf.errors.ResourceExhaustedError):
        raise
    except Exception as error:  # if it is the script's own mistake, plain Keras will now report it
        raise NotElastic(f"its step cannot be traced for any batch size ({first_line(error)})") from None

    functions = step.functions + (validation.step.functions if validation else [])
    shared, saved = _variables_of(model, functions)
    fingerprint = {
        "library versions": f"{tf.__version__} {keras.__version__} {np.__version__}" if exact else "",
        "instruction set": _instruction_set() if exact else "",
        "data": " ".join(each.fingerprint() for each in (batches, held_out) if each),
        "model": f"{step.parts} parts, {len(saved.layout)} variables",
        "step": graphs.fingerprint_of(functions) if exact else "",
    }
    reason = f"This fit call has one logical worker, because {why}." if why else ""
    return Prepared(call, batches, step, validation, inputs, exact, shared, saved, reason, fingerprint)


def _try_to_split(
    model: Any, layout: Layout, sample: Batch, parts: int, jit_compile: bool
) -> tuple[SplitStep | None, str]:
    """The step, or why there is none."""
    if not sample.has_rows:
        return None, "the arrays of a batch differ in their first dimension"
    normalizes = any(
        isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        for layer in internals.all_layers(model)
    )
    if normalizes and len(sample) < 2 * parts:
        return None, f"BatchNorm needs two rows in each of {parts} parts, and a batch has {len(sample)}"
    try:
        step = SplitStep(model, layout, parts, jit_compile)
        probe(model, step, layout, sample, _variables_of(model, step.functions)[1])
    except Unsplittable as error:
        return None, str(error)
    except tf.errors.ResourceExhaustedError:  # the job may be started again with more memory
        raise
    except Exception as error:
        return None, f"its step fails on a part of a batch ({first_line(error)})"
    return step, ""


def mismatch(one: dict[str, str], other: dict[str, str]) -> str:
    """The names of what differs."""
    return " and ".join(name for name in one if one[name] != other.get(name))


def _variables_of(model: Any, functions: list[Any]) -> tuple[Variables, Variables]:
    """With those that only the step knows of, such as a loss's weight that a callback anneals."""
    captured = [variable for function in functions for variable in internals.captured_variables(function)[0]]
    shared = distinct(
        [*model.variables, *optimizer_variables(model), *captured], without=model.metrics_variables
    )
    return Variables(shared), Variables(shared + distinct(model.metrics_variables))


def _instruction_set() -> str:
    if tf.config.list_physical_devices("GPU"):
        return "GPU"  # the job manager keeps an exact job on one type of card
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next((line.split()[2:] for line in lines if line.startswith(("flags", "Features"))), [])
    return " ".join(
        [platform.machine(), *sorted(flag for flag in flags if flag.startswith(_KERNEL_CHOOSING_FLAGS))]
    )
