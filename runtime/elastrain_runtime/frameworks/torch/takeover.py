"""Where the hook enters PyTorch, in the process that runs the script."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from elastrain_runtime.calls import claim_the_job
from elastrain_runtime.core.errors import say
from elastrain_runtime.core.node import Node
from elastrain_runtime.frameworks.torch import internals, modes
from elastrain_runtime.frameworks.torch.loading.loaders import Loaders
from elastrain_runtime.frameworks.torch.loops import by_hand, lightning_trainer, transformers_trainer
from elastrain_runtime.frameworks.torch.loops.job import Job
from elastrain_runtime.frameworks.torch.loops.loop import KeptLoop
from elastrain_runtime.frameworks.torch.spreading.spreader import Spreader

_NOT_DETERMINISTIC = "does not have a deterministic implementation"


class Takeover:
    """It leaves other threads and forked children alone."""

    def __init__(self) -> None:
        self._pid, self._thread = os.getpid(), threading.main_thread().ident
        self._is_off = False
        self._loaders = Loaders(torch.utils.data.DataLoader.__iter__)
        self._job: Job | None = None
        self._why_inexact = ""
        self._unscaled_loss: Any = None
        self._watching: tuple[object, object] | None = None
        internals.wrap_calls_of_modules(self._calling)
        torch.utils.data.DataLoader.__iter__ = self._iterating(torch.utils.data.DataLoader.__iter__)
        torch.Tensor.backward = self._noting_the_loss(torch.Tensor.backward)
        torch.amp.GradScaler.scale = self._noting_the_unscaled_loss(torch.amp.GradScaler.scale)
        register_optimizer_step_post_hook(self._after_a_step)

    def enter_transformers(self, module: Any) -> None:
        transformers_trainer.take_over(module, self._job_for_a_trainer)

    def enter_lightning(self, module: Any) -> None:
        lightning_trainer.take_over(module, self._job_for_a_trainer)

    def resumable(self, items: Iterable[Any], others: tuple[Any, ...], frame: Any) -> Iterable[Any]:
        job = self._job_for_a_trainer()
        return by_hand.resumable(job.kept_call(by_hand.KeptByHand), items, others, frame) if job else items

    @property
    def _is_in_charge(self) -> bool:
        if self._is_off or threading.get_ident() != self._thread or os.getpid() != self._pid:
            return False
        if torch.distributed.is_available() and torch.distributed.is_initialized() and not self._job:
            say("the script starts torch.distributed itself. For more workers, set `resize: restart`.")
            self._is_off = True
        return not self._is_off

    @functools.cached_property
    def _spreader(self) -> Spreader:
        settings = Node(Path(os.environ["ELASTRAIN_WORKER_DIR"])).settings()
        if settings.exact and not torch.are_deterministic_algorithms_enabled():
            modes.use_deterministic_kernels(True)
            self._watch_the_warnings()
        return Spreader(settings)

    def _claimed_job(self) -> Job | None:
        if self._job is None and self._is_in_charge:
            folder = claim_the_job()
            self._job, self._is_off = (
                Job(folder, self._spreader, self._loaders) if folder else None,
                not folder,
            )
        return self._job if self._is_in_charge else None

    def _job_for_a_trainer(self) -> Job | None:
        """None for one that is called from within another's training."""
        job = self._claimed_job()
        return None if job is None or isinstance(job.loop, KeptLoop) else job

    # PyTorch's compiler traces these functions too, and must meet nothing else of ours.

    def _calling(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_in_charge:
                return stock(module, *args, **kwargs)
            return self._spreader.call(module, args, kwargs, stock)

        return call

    def _iterating(self, stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(stock)
        def iterate(loader: Any) -> Any:
            is_ours = self._is_in_charge and internals.iterates_as_usual(loader)
            return self._loaders.iterate(loader) if is_ours else stock(loader)

        return iterate

    def _noting_the_loss(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def backward(loss: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                unscaled, self._unscaled_loss = self._unscaled_loss, None
                if self._job and self._job.loop and loss.numel() == 1:
                    self._job.loop.note_loss(loss if unscaled is None else unscaled)
            return stock(loss, *args, **kwargs)

        return backward

    def _noting_the_unscaled_loss(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def scale(scaler: Any, outputs: Any) -> Any:
            self._unscaled_loss = outputs.detach() if isinstance(outputs, torch.Tensor) else None
            return stock(scaler, outputs)

        return scale

    def _after_a_step(self, optimizer: Any, *arguments: Any) -> None:
        if not torch.compiler.is_compiling() and (job := self._claimed_job()):
            job.note_optimizer_step(optimizer)
            if self._watching:
                self._watch_the_warnings()
            if self._why_inexact:
                job.chief.mark_inexact(self._why_inexact)

    def _watch_the_warnings(self) -> None:
        """Again, if the script has silenced them or sent them elsewhere."""
        first_filter, show = self._watching or (None, None)
        if warnings.filters[:1] != [first_filter]:
            warnings.filterwarnings("always", f".*{_NOT_DETERMINISTIC}")
        if warnings.showwarning is not show:
            warnings.showwarning = functools.partial(self._watching_for_other_kernels, warnings.showwarning)
        self._watching = warnings.filters[0], warnings.showwarning

    def _watching_for_other_kernels(
        self, show: Callable[..., None], message: Any, *args: Any, **kwargs: Any
    ) -> None:
        if _NOT_DETERMINISTIC in str(message):
            self._why_inexact = f"{str(message).split()[0]} has no deterministic kernel"
        else:
            show(message, *args, **kwargs)
