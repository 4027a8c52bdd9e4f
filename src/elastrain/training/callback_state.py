"""What callbacks remember: their attributes that are plain values. The script rebuilds the rest."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from elastrain.training.plain_values import NotPlain

_SET_BY_KERAS = {"params", "_model"}


class CallbackState:
    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = [each for each in callbacks if not isinstance(each, keras.callbacks.ProgbarLogger)]
        self._as_built = [dict(vars(callback)) for callback in self._callbacks]
        self._warned: set[str] = set()

    def capture(self, encode: Callable[[Any], Any]) -> list[dict[str, Any]]:
        states = []
        for callback, as_built in zip(self._callbacks, self._as_built, strict=True):
            attributes = {}
            for name, value in list(vars(callback).items()):
                if name in _SET_BY_KERAS or _is_csv_bookkeeping(callback, name):
                    continue
                try:
                    attributes[name] = encode(value)
                except NotPlain:
                    if value is not as_built.get(name) or isinstance(value, list | dict | set):
                        self._warn(callback, name, value)
            states.append({"type": type(callback).__name__, "attributes": attributes})
        return states

    def restore(self, states: list[dict[str, Any]], decode: Callable[[Any], Any]) -> None:
        """By type and then by order, since `is_chief()` may have kept some callbacks from this worker."""
        unused = list(states)
        for callback in self._callbacks:
            state = next((each for each in unused if each["type"] == type(callback).__name__), None)
            if state is None:
                continue
            unused.remove(state)
            for name, encoded in state["attributes"].items():
                value, present = decode(encoded), vars(callback).get(name)
                # In place where possible, since the script may hold the same list or dictionary.
                if isinstance(present, list) and isinstance(value, list):
                    present[:] = value
                elif isinstance(present, dict) and isinstance(value, dict):
                    present.clear()
                    present.update(value)
                else:
                    vars(callback)[name] = value

    @contextlib.contextmanager
    def continuing_files(self) -> Iterator[None]:
        """Inside, a CSVLogger goes on with its restored file where it would start a new one."""
        loggers = [each for each in self._callbacks if isinstance(each, keras.callbacks.CSVLogger)]
        before = [logger.append for logger in loggers]
        for logger in loggers:
            logger.append = True
        yield
        for logger, append in zip(loggers, before, strict=True):
            logger.append = append

    def _warn(self, callback: Any, name: str, value: Any) -> None:
        label = f"{type(callback).__name__}.{name}"
        is_built_in = type(callback).__module__.startswith("keras.")
        if not (is_built_in or isinstance(value, io.IOBase) or label in self._warned):
            self._warned.add(label)
            print(
                f"elastrain: checkpoints cannot keep {label}, a {type(value).__name__}. If the job resumes, "
                "it starts afresh. Keep such state in numbers, text, arrays, lists and dictionaries.",
                file=sys.stderr,
            )


def _is_csv_bookkeeping(callback: Any, name: str) -> bool:
    return isinstance(callback, keras.callbacks.CSVLogger) and name in ("append_header", "writer", "csv_file")
