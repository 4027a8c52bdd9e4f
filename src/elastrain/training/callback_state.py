"""What callbacks remember: their attributes that are plain values. The script rebuilds the rest."""

import contextlib
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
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
            attributes: dict[str, Any] = {}
            given_text: dict[str, Any] = {}
            for name, value in list(vars(callback).items()):
                if name in _SET_BY_KERAS or _is_csv_bookkeeping(callback, name):
                    continue
                is_as_built = value is as_built.get(name)
                try:
                    kept = given_text if is_as_built and isinstance(value, str | PurePath) else attributes
                    kept[name] = encode(value)
                except NotPlain:
                    is_scripts_own = type(value).__module__ == "__main__"
                    if not is_as_built or is_scripts_own or isinstance(value, list | dict | set):
                        self._warn(callback, name, type(value).__name__)
            states.append(
                {"type": type(callback).__name__, "attributes": attributes, "given_text": given_text}
            )
        return states

    def restore(self, states: list[dict[str, Any]], decode: Callable[[Any, Any], Any]) -> None:
        """By type and then by order, since `is_chief()` may have kept some callbacks from this worker."""
        unused = list(states)
        for callback in self._callbacks:
            state = next((each for each in unused if each["type"] == type(callback).__name__), None)
            if state is None:
                continue
            unused.remove(state)
            for name, encoded in state["given_text"].items():
                _follow_path(decode(encoded, None), vars(callback).get(name))
            for name, encoded in state["attributes"].items():
                present = vars(callback).get(name)
                try:
                    value = decode(encoded, present)
                except NotPlain:
                    self._warn(callback, name, "layer or generator that is made later")
                    continue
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

    def _warn(self, callback: Any, name: str, kind: str) -> None:
        label = f"{type(callback).__name__}.{name}"
        is_built_in = type(callback).__module__.startswith("keras.")
        if not (is_built_in or isinstance(vars(callback).get(name), io.IOBase) or label in self._warned):
            self._warned.add(label)
            print(
                f"elastrain: checkpoints cannot keep {label}, a {kind}. If the job resumes, "
                "it starts afresh. Keep such state in numbers, text, arrays, lists and dictionaries.",
                file=sys.stderr,
            )


def _follow_path(then: str | PurePath, now: object) -> None:
    """A script that names its folder by the time looks for its files under the new name."""
    if (
        isinstance(now, str | PurePath)
        and os.path.isfile(then)
        and Path(then).resolve() != Path(now).resolve()
    ):
        Path(now).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(then, now)


def _is_csv_bookkeeping(callback: Any, name: str) -> bool:
    return isinstance(callback, keras.callbacks.CSVLogger) and name in ("append_header", "writer", "csv_file")
