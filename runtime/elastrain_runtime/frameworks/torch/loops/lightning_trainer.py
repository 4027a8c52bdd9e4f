"""Lightning's Trainer. Its loop stays its own, and the modules that a step calls are spread.

The point between two steps is just before it fetches a batch.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from elastrain_runtime.frameworks.torch.loops.job import Job
from elastrain_runtime.frameworks.torch.loops.loop import KeptLoop
from elastrain_runtime.frameworks.torch.resuming.keeper import Roots


def take_over(module: Any, job_for_training: Callable[[], Job | None]) -> None:
    stock = module._FitLoop.run

    @functools.wraps(stock)
    def run(fit_loop: Any) -> None:
        if fit_loop.trainer.world_size > 1 or (job := job_for_training()) is None:
            stock(fit_loop)
            return
        with job.kept_call(KeptLoop) as loop, contextlib.ExitStack() as stack:
            training = _Training(fit_loop, loop)
            for owner, name, own in (
                (type(fit_loop), "on_run_start", training.begin),
                (type(fit_loop.epoch_loop), "advance", training.advance),
                (module._DataFetcher, "__iter__", training.begin_epoch),
                (module._DataFetcher, "__next__", training.fetch),
            ):
                method = functools.partialmethod(_calling, own, getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, method))
            stock(fit_loop)
            training.read_the_logs()

    module._FitLoop.run = run


def _calling(thing: Any, own: Any, stock: Any, *args: Any) -> Any:
    return own(functools.partial(stock, thing, *args), thing)


class _Training:
    def __init__(self, fit_loop: Any, loop: KeptLoop) -> None:
        self._fit_loop, self._trainer, self._loop = fit_loop, fit_loop.trainer, loop
        self._fetched = 0
        """From the loaders, in this epoch."""
        self._has_stepped = False
        self._loss: Any = None
        loop.note_loss = self._note_loss  # type: ignore[method-assign]

    def begin(self, stock: Callable[[], None], fit_loop: Any) -> None:
        if fit_loop is not self._fit_loop:
            return stock()
        trainer, loaders = self._trainer, fit_loop._combined_loader.flattened
        if trainer.reload_dataloaders_every_n_epochs:
            self._loop.obstacle = "it makes its DataLoaders anew, by reload_dataloaders_every_n_epochs"
        elif not all(isinstance(each, torch.utils.data.DataLoader | list | tuple) for each in loaders):
            self._loop.obstacle = "its batches do not come from a DataLoader"
        try:
            self._loop.begin(
                Roots({"model": trainer.lightning_module}, {"trainer": trainer, "loaders": loaders}, loaders)
            )
        finally:
            self.read_the_logs()
        return stock()

    def begin_epoch(self, stock: Callable[[], Any], fetcher: Any) -> Any:
        if fetcher is not self._fit_loop._data_fetcher:
            return stock()
        self._fetched = 0
        with self._loop.loaders.for_training(begins_an_epoch=True):
            return stock()

    def fetch(self, stock: Callable[[], Any], fetcher: Any) -> Any:
        if fetcher is not self._fit_loop._data_fetcher:
            return stock()
        with self._loop.loaders.for_training():
            batch = stock()
        self._fetched += 1
        return batch

    def advance(self, stock: Callable[[], None], epoch_loop: Any) -> None:
        if epoch_loop is not self._fit_loop.epoch_loop:
            return stock()
        loop, fetcher = self._loop, self._fit_loop._data_fetcher
        if not self._has_stepped:
            loop.expect_services()
        if loop.must_restore:
            loop.restore(functools.partial(self._replay, fetcher))
            fetcher.fetched = loop.position["counted"]
        elif self._has_stepped:
            loop.position |= {"fetched": self._fetched, "counted": fetcher.fetched}
            self.read_the_logs()
            loop.between_steps()
        stock()
        self._has_stepped = True
        loop.steps_left = self._steps_left()
        loop.note_step()
        return None

    def _replay(self, fetcher: Any) -> None:
        iter(fetcher)
        with contextlib.suppress(StopIteration):
            while self._fetched < self._loop.position["fetched"]:
                next(fetcher)

    def _steps_left(self) -> int | None:
        """A step here is a batch."""
        trainer, limits = self._trainer, []
        if trainer.max_epochs not in (None, -1) and math.isfinite(trainer.num_training_batches):
            done = self._fit_loop.epoch_loop.batch_progress.current.ready
            limits.append((trainer.max_epochs - trainer.current_epoch) * trainer.num_training_batches - done)
        if trainer.max_steps != -1:
            limits.append((trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
        return max(int(min(limits)), 0) if limits else None

    def _note_loss(self, loss: Any) -> None:
        self._loss = loss.detach() * self._trainer.accumulate_grad_batches

    def read_the_logs(self) -> None:
        """Not by `callback_metrics`, which would compute them."""
        trainer, loop = self._trainer, self._loop
        loss = {} if self._loss is None else {"loss": self._loss}
        loop.logs = loss | trainer._logger_connector._callback_metrics
        has_validated = (
            self._fit_loop.epoch_loop.val_loop.batch_progress.total.completed or trainer.current_epoch
        )
        loop.has_done_each_kind_of_work = bool(
            self._has_stepped and (has_validated or not trainer.enable_validation)
        )
