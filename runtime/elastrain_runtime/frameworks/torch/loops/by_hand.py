"""A loop that the script has written itself. It is seen only by the steps of its optimizers."""

import ctypes
import itertools
import operator
import sys
import time
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from elastrain_runtime.core.checkpoints.holders import Holder, Holding, Slots
from elastrain_runtime.frameworks.torch import tensors
from elastrain_runtime.frameworks.torch.loops.loop import KeptLoop, Loop
from elastrain_runtime.frameworks.torch.resuming.keeper import Roots
from elastrain_runtime.frameworks.torch.resuming.weights import sha256_of

_RECENT_STEPS = 16
_LEAST_PAUSE_SECONDS = 30.0


class ByHand(Loop):
    """Where several optimizers take turns, the steps are those of the first."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recent: deque[Any] = deque(maxlen=_RECENT_STEPS)
        self._leader: Any = None
        self._stepped_at, self._longest_step_seconds = time.monotonic(), 0.0

    def note_optimizer_step(self, optimizer: Any) -> None:
        if all(each is not self._leader for each in self._recent):
            self._leader = optimizer
        self._recent.append(optimizer)
        if optimizer is self._leader:
            self._longest_step_seconds = max(self._longest_step_seconds, time.monotonic() - self._stepped_at)
            self._stepped_at = time.monotonic()
            self.note_step()

    def note_loss(self, loss: Any) -> None:
        self.logs = {"loss": loss.detach()}

    @property
    def seems_over(self) -> bool:
        return time.monotonic() - self._stepped_at > max(_LEAST_PAUSE_SECONDS, 2 * self._longest_step_seconds)

    def weights_sha256(self) -> str:
        optimizers = dict.fromkeys([self._leader, *self._recent])
        every = (each for one in optimizers for group in one.param_groups for each in group["params"])
        return sha256_of(filter(tensors.is_plain, every))


class KeptByHand(ByHand, KeptLoop):
    """Over `elastrain.resumable`."""

    remakes_its_services = can_train_on = True


def resumable(
    call: AbstractContextManager[KeptLoop],
    items: Iterable[Any],
    others: Sequence[Any],
    frame: types.FrameType,
) -> Iterator[Any]:
    """It keeps the variables of the code that loops, and all that they lead to."""
    with call as loop:
        cells = tuple(types.CellType() for _ in frame.f_code.co_freevars)
        code = types.FunctionType(frame.f_code, frame.f_globals, closure=cells)  # it leads to the globals
        own = {} if frame.f_locals is frame.f_globals else {"locals": _Locals(frame)}
        named = {**frame.f_locals, **{f"object {number}": each for number, each in enumerate(others)}}
        models = {
            name: each
            for name, each in named.items()
            if isinstance(each, torch.nn.Module) and any(p.requires_grad for p in each.parameters())
        }
        inner = {id(each) for model in models.values() for each in model.modules() if each is not model}
        models = {name: each for name, each in models.items() if id(each) not in inner}
        is_a_loader = isinstance(items, torch.utils.data.DataLoader)
        loop.begin(Roots(models, own | {"code": code, "objects": others}, items if is_a_loader else None))
        rest: Iterator[Any] = iter(())
        done, length = loop.position.get("item", 0), operator.length_hint(items)

        def skip() -> None:
            nonlocal rest
            rest = iter(items)
            deque(itertools.islice(rest, done), 0)

        if loop.must_restore:
            loop.restore(skip)
        else:
            with loop.loaders.for_training(begins_an_epoch=True):
                skip()
        while True:
            with loop.loaders.for_training():
                item = list(itertools.islice(rest, 1))
            if not item:
                return
            try:
                yield item.pop()
            except (
                GeneratorExit
            ):  # a break. A resume could not take the same way out, so it repeats the loop.
                loop.note_result()
                raise
            done += 1
            loop.position["item"] = done
            if length:
                loop.steps_left = max(length - done, 0) * loop.step // done
            loop.between_steps()


def _write_locals(held: "_Locals", slots: Slots) -> None:
    held.frame.f_locals.update(slots)
    if sys.version_info < (3, 13):  # until then, f_locals is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(held.frame), 0)


class _Locals(Holding):
    holder = Holder(lambda held: dict(held.frame.f_locals), _write_locals)

    def __init__(self, frame: types.FrameType) -> None:
        self.frame = frame
