"""Transformers' Trainer. Its loop stays its own, and sees a world of one process.

The point between two steps is where it fetches the next update's micro-batches.
"""

import contextlib
import functools
import itertools
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from elastrain_runtime.frameworks.torch.loops.job import Job
from elastrain_runtime.frameworks.torch.loops.loop import KeptLoop
from elastrain_runtime.frameworks.torch.loops.micro_batches import DryRun, losses_of
from elastrain_runtime.frameworks.torch.resuming.keeper import Roots

_LOADERS_OF_ITS_CHECKPOINT = ("_load_optimizer_and_scheduler", "_load_scaler")


def take_over(module: Any, job_for_training: Callable[[], Job | None]) -> None:
    stock = module.Trainer._inner_training_loop

    @functools.wraps(stock)
    def train(trainer: Any, batch_size: Any = None, *args: Any, **kwargs: Any) -> Any:
        if args or (job := job_for_training()) is None:
            return stock(trainer, batch_size, *args, **kwargs)
        result: dict[str, Any] = {}
        with job.kept_call(KeptLoop) as loop:
            training = _Training(module, trainer, loop, result)
            with training.in_place(kwargs.get("resume_from_checkpoint")) as checkpoint:
                result["output"] = stock(
                    trainer, batch_size, **kwargs | {"resume_from_checkpoint": checkpoint}
                )
            training.note_end()
        return result.get("output")

    module.Trainer._inner_training_loop = train


class _Training:
    def __init__(self, module: Any, trainer: Any, loop: KeptLoop, result: dict[str, Any]) -> None:
        self._module, self._trainer, self._loop, self._result = module, trainer, loop, result
        self._loader: Any = None
        self._updates_in_an_epoch = 1
        self._batches: Iterator[Any] | None = None
        self._micro_batches: list[Any] = []
        self._losses: deque[Any] = deque()
        self._logged = 0
        self._first_step: int | None = None
        self._loss: Any = None
        """Of the update in hand."""
        self._ignored_data_skip = trainer.args.ignore_data_skip
        self._is_stock = all(
            getattr(getattr(trainer, name), "__func__", None) is getattr(module.Trainer, name)
            for name in ("training_step", "compute_loss")
        )

    @contextlib.contextmanager
    def in_place(self, own_checkpoint: str | None) -> Iterator[str | None]:
        """Classes are patched and not the trainer, whose attributes a checkpoint keeps."""
        kind, handler = type(self._trainer), type(self._trainer.callback_handler)
        with contextlib.ExitStack() as stack:

            def patch(owner: Any, name: str, own: Callable[..., Any], whose: Any = self._trainer) -> None:
                stock = getattr(owner, name)

                def method(thing: Any, *args: Any, **kwargs: Any) -> Any:
                    bound = functools.partial(stock, thing)
                    return own(bound, *args, **kwargs) if thing is whose else bound(*args, **kwargs)

                stack.enter_context(mock.patch.object(owner, name, functools.wraps(stock)(method)))

            patch(kind, "set_initial_training_values", self._note_the_course)
            patch(handler, "on_train_begin", self._begin, self._trainer.callback_handler)
            patch(kind, "get_batch_samples", self._fetch)
            patch(kind, "training_step", self._step)
            stack.enter_context(
                mock.patch.object(
                    self._module,
                    "skip_first_batches",
                    functools.partial(self._skipping, self._module.skip_first_batches),
                )
            )
            if not self._loop.must_restore or self._loop.is_finished:
                yield own_checkpoint
                return
            # The loop can begin at a later update only by way of its own resuming, so it is given a folder.
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            Path(folder, self._module.TRAINER_STATE_NAME).touch()
            for name in _LOADERS_OF_ITS_CHECKPOINT:
                patch(kind, name, lambda load, folder: load(own_checkpoint))
            for name in ("_load_rng_state", "_load_callback_state"):
                patch(kind, name, lambda load, *folder: None)
            load = self._module.TrainerState.load_from_json
            stack.enter_context(
                mock.patch.object(
                    self._module.TrainerState,
                    "load_from_json",
                    lambda path: self._later_state(load, own_checkpoint),
                )
            )
            self._trainer.args.ignore_data_skip = False
            yield folder

    def _note_the_course(self, stock: Any, args: Any, loader: Any, *more: Any) -> Any:
        values = stock(args, loader, *more)
        self._loader, self._updates_in_an_epoch = loader, values[1]
        return values

    def _later_state(self, load: Any, own_checkpoint: str | None) -> Any:
        path, position = Path(own_checkpoint or "", self._module.TRAINER_STATE_NAME), self._loop.position
        state = load(path) if own_checkpoint and path.is_file() else self._trainer.state
        self._first_step = state.global_step
        state.global_step = position["epoch"] * self._updates_in_an_epoch + position["update"]
        return state

    def _skipping(self, stock: Any, loader: Any, count: int = 0) -> Any:
        """Only the batches that the script's own checkpoint had it skip. Ours are replayed."""
        count = self._loop.position["skipped"] if self._loop.must_restore else count
        self._loop.position["skipped"] = count
        return stock(loader, count) if count else loader

    def _begin(self, stock: Any, args: Any, state: Any, control: Any) -> Any:
        trainer, loop = self._trainer, self._loop
        if self._first_step is not None:
            state.global_step = trainer._globalstep_last_logged = self._first_step
        elif not loop.must_restore:
            epoch, update = divmod(state.global_step, self._updates_in_an_epoch)
            loop.position |= {
                "epoch": epoch,
                "update": 0 if args.ignore_data_skip else update,
                "fetched": 0,
                "skipped": 0,
            }
        self._result["loss"] = None
        try:
            loop.begin(
                Roots({"model": trainer.model}, {"trainer": trainer, "result": self._result}, self._loader)
            )
        finally:
            self._read_the_logs()
        control = stock(args, state, control)
        loop.expect_services()
        return control

    def _fetch(self, stock: Any, batches: Iterator[Any], *args: Any) -> Any:
        loop, position = self._loop, self._loop.position
        # In older Transformers, the loss since the last log is a local variable of the loop.
        loss = sys._getframe(2).f_locals.get("tr_loss")
        if loop.must_restore:
            loop.restore(lambda: deque(itertools.islice(batches, position["fetched"]), 0))
            self._trainer.args.ignore_data_skip = self._ignored_data_skip
            if loss is not None and self._result["loss"] is not None:
                loss.copy_(self._result["loss"])
        elif self._batches is not None:
            position["update"] += 1
            if batches is not self._batches:
                position |= {"epoch": position["epoch"] + 1, "update": 0, "fetched": 0, "skipped": 0}
                loop.loaders.records = []
            self._result["loss"] = loss if loss is None else loss.clone()
            self._note_step()
            loop.between_steps()
        with loop.loaders.for_training(begins_an_epoch=position["fetched"] == 0):
            self._batches, fetched = batches, stock(batches, *args)
        self._micro_batches = list(fetched[0])
        self._losses.clear()
        position["fetched"] += len(self._micro_batches)
        return fetched

    def _step(self, stock: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        micro_batches, self._micro_batches = self._micro_batches, []
        if micro_batches and micro_batches[0] is inputs and self._can_take_micro_batches(model):
            runs = [
                DryRun(model, functools.partial(_with_model, stock, each, args, kwargs))
                for each in micro_batches
            ]
            accumulation, loop = self._trainer.args.gradient_accumulation_steps, self._loop
            self._losses = deque(
                losses_of(model, runs, accumulation, loop.spreader, loop.calls.chief.settings) or ()
            )
        loss = self._losses.popleft() if self._losses else stock(model, inputs, *args, **kwargs)
        self._loss = loss if self._loss is None else self._loss + loss
        return loss

    def _can_take_micro_batches(self, model: Any) -> bool:
        """Whether nothing but the model's call lies between two of them."""
        trainer, unchanged = self._trainer, self._module.TrainerCallback.on_substep_end
        is_watched = any(
            type(each).on_substep_end is not unchanged for each in trainer.callback_handler.callbacks
        )
        has_its_own_loss = trainer.label_smoother is not None or trainer.compute_loss_func is not None
        is_plain = self._is_stock and not (is_watched or has_its_own_loss or "lomo" in trainer.args.optim)
        return bool(is_plain and self._loop.calls.chief.settings.logical_workers > 1)

    def _note_step(self) -> None:
        state, loop = self._trainer.state, self._loop
        loop.steps_left = max(state.max_steps - state.global_step, 0)
        self._read_the_logs()
        if self._loss is not None:
            loop.logs, self._loss = {**loop.logs, "loss": self._loss}, None
            loop.note_step()
        is_evaluated = any(name.startswith("eval_") for name in loop.logs)
        loop.has_done_each_kind_of_work = is_evaluated or self._trainer.args.eval_strategy == "no"

    def _read_the_logs(self) -> None:
        history = self._trainer.state.log_history
        for logs in history[self._logged :]:
            self._loop.logs = {**self._loop.logs, **{k: v for k, v in logs.items() if _is_a_result(k)}}
        self._logged = len(history)

    def note_end(self) -> None:
        self._note_step()
        state = self._trainer.state
        if self._trainer.args.load_best_model_at_end:  # the metrics of the weights that it has kept
            best = [each for each in state.log_history if each.get("step") == state.best_global_step]
            self._loop.logs = {
                **self._loop.logs,
                **{
                    k: v
                    for each in best
                    for k, v in each.items()
                    if k.startswith("eval_") and _is_a_result(k)
                },
            }


def _with_model(step: Any, inputs: Any, args: Any, kwargs: Any, model: Any) -> Any:
    return step(model, inputs, *args, **kwargs)


def _is_a_result(name: str) -> bool:
    return name not in ("step", "epoch", "total_flos") and not name.endswith(("_runtime", "_per_second"))
