"""The private names of Keras that training relies on, and the reason to bound its version."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.tensorflow.trainer import Trainer
from keras.src.random import seed_generator
from keras.src.trainers.data_adapters import array_slicing
from keras.src.utils import is_default, tracking
from keras.src.utils.python_utils import pythonify_logs

__all__ = ["pythonify_logs"]

FIT_SIGNATURE = inspect.signature(Trainer.fit)
TRACKED = (tracking.TrackedList, tracking.TrackedDict, tracking.TrackedSet)
MOMENTS = "_moments"
TENSORBOARD_PROCESS_STATE = {"_writers", "_prev_summary_state", "_is_tracing", "_profiler_started"}
LEADS_TO_STATE = {
    "_trainable", "_layers", "_operations", "_value", "_variables", "_metrics", "_seed_generators",
    "_trainable_variables", "_non_trainable_variables", "_learning_rate", "_compile_loss", "_user_loss",
}  # fmt: skip
"""The private attributes by which a model leads to its layers, and those to their variables."""

train_validation_split = array_slicing.train_validation_split


def require_compiled(model: Any) -> None:
    model._assert_compile_called("fit")


def has_own(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(Trainer, method)


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def uses_strategy(model: Any) -> bool:
    return model._distribute_strategy is not None or tf.distribute.has_strategy()


def is_an_outputs_loss(model: Any, metric: Any) -> bool:
    return any(metric is each for each in getattr(model._compile_loss, "_metrics", []))


def should_evaluate(model: Any, epoch: int, frequency: Any) -> bool:
    return bool(model._should_eval(epoch, frequency))


def epoch_logs(model: Any, last_logs: Any) -> dict[str, Any]:
    return dict(model._get_metrics_result_or_logs(last_logs))


def first_epoch(model: Any, asked: int) -> int:
    """BackupAndRestore sets its own."""
    return int(model._initial_epoch or asked)


def forget_first_epoch(model: Any) -> None:
    model._initial_epoch = None


def make_synchronous(callbacks: Any) -> None:
    callbacks._async_train = callbacks._async_test = False


def overrides_any(callback: Any, *hooks: str) -> bool:
    return not all(is_default(getattr(callback, hook)) for hook in hooks)


def flush_summaries(tensorboard: Any) -> None:
    for writer in tensorboard._writers.values():
        writer.flush()


def global_seed_state() -> list[int] | None:
    """Of the generator behind `keras.random`, if anything has drawn from it."""
    generator = global_state.get_global_attribute("global_seed_generator")
    return generator and list(keras.ops.convert_to_numpy(generator.state).tolist())


def set_global_seed_state(state: list[int] | None) -> None:
    if state:
        seed_generator.global_seed_generator().state.assign(state)


def is_custom_gradient(function: Callable[..., Any]) -> bool:
    return getattr(function, "__name__", "") == "tape_grad_fn"
