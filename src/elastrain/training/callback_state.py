"""What callbacks remember: plain values in their attributes and closures. The script rebuilds the rest."""

import contextlib
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

import keras

from elastrain.training import internals
from elastrain.training.outer_state import OuterState
from elastrain.training.plain_values import NotPlain, in_place_of

_SET_BY_KERAS = {"params", "_model"}
# They describe what is open in this process, and `on_train_begin` has set them up again.
_OF_THIS_PROCESS = {
    keras.callbacks.CSVLogger: {"append_header", "writer", "csv_file"},
    keras.callbacks.TensorBoard: internals.TENSORBOARD_PROCESS_STATE,
}


class CallbackState:
    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = [each for each in callbacks if not isinstance(each, keras.callbacks.ProgbarLogger)]
        self._as_built = [dict(vars(callback)) for callback in self._callbacks]
        self._outer = [OuterState(callback) for callback in self._callbacks]
        self._warned: set[str] = set()

    def capture(self, encode: Callable[[Any], Any]) -> list[dict[str, Any]]:
        states = []
        for callback, as_built, outer in zip(self._callbacks, self._as_built, self._outer, strict=True):
            if isinstance(callback, keras.callbacks.TensorBoard):
                internals.flush_summaries(callback)  # its files are captured next
            attributes: dict[str, Any] = {}
            given_text: dict[str, Any] = {}
            for name, value in list(vars(callback).items()):
                if name in _SET_BY_KERAS or _is_of_this_process(callback, name):
                    continue
                is_as_built = value is as_built.get(name)
                try:
                    kept = given_text if is_as_built and isinstance(value, str | PurePath) else attributes
                    kept[name] = encode(value)
                except NotPlain:
                    is_scripts_own = type(value).__module__ == "__main__"
                    may_change = is_scripts_own or isinstance(value, list | dict | set | Iterator)
                    if (may_change or not is_as_built) and not type(callback).__module__.startswith("keras."):
                        self._warn(callback, name, value)
            states.append(
                {
                    "type": type(callback).__name__,
                    "attributes": attributes,
                    "given_text": given_text,
                    "outer": outer.capture(encode, functools.partial(self._warn, callback)),
                }
            )
        return states

    def restore(self, states: list[dict[str, Any]], decode: Callable[[Any, Any], Any]) -> None:
        """By type and then by order, since `is_chief()` may have kept some callbacks from this worker."""
        unused = list(states)
        for callback, outer in zip(self._callbacks, self._outer, strict=True):
            state = next((each for each in unused if each["type"] == type(callback).__name__), None)
            if state is None:
                continue
            unused.remove(state)
            for name, encoded in state["given_text"].items():
                _follow_path(decode(encoded, None), vars(callback).get(name))
            for name, encoded in state["attributes"].items():
                if _is_of_this_process(callback, name):  # an older checkpoint may have it
                    continue
                present = vars(callback).get(name)
                try:
                    vars(callback)[name] = in_place_of(present, decode(encoded, present))
                except NotPlain:
                    self._warn(callback, name, present, "layer or generator that is made later")
            outer.restore(state.get("outer", {}), decode, functools.partial(self._warn, callback))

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

    def _warn(self, callback: Any, name: str, value: Any, kind: str = "") -> None:
        label, kind = f"{type(callback).__name__}.{name}", kind or type(value).__name__
        if not isinstance(value, io.IOBase) and label not in self._warned:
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


def _is_of_this_process(callback: Any, name: str) -> bool:
    return any(isinstance(callback, kind) and name in names for kind, names in _OF_THIS_PROCESS.items())
