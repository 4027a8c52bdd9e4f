"""An update of Transformers' Trainer, with its micro-batches as the parts.

Then the model's head and its loss are spread too, and each part needs one exchange instead of two.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from elastrain_runtime.core.node import Settings
from elastrain_runtime.core.parts import parts_for
from elastrain_runtime.core.seeds import derive
from elastrain_runtime.core.tree_sum import share_of
from elastrain_runtime.frameworks.torch import internals, modes
from elastrain_runtime.frameworks.torch.copies import NotSpread
from elastrain_runtime.frameworks.torch.mirror import Version
from elastrain_runtime.frameworks.torch.modes import Modes
from elastrain_runtime.frameworks.torch.replica import Request
from elastrain_runtime.frameworks.torch.spreading.arguments import Arguments
from elastrain_runtime.frameworks.torch.spreading.branches import Branches
from elastrain_runtime.frameworks.torch.spreading.spreader import Spreader
from elastrain_runtime.frameworks.torch.spreading.trial import Trial
from elastrain_runtime.frameworks.torch.spreading.verdict import Verdict
from elastrain_runtime.frameworks.torch.tensors import Tensor

_NOT_A_SUM = "its loss is not a sum over the rows"


class DryRun:
    """It stands in for the model in the trainer's own step, and learns what that does around the call."""

    def __init__(self, model: Any, step: Callable[[Any], Tensor]) -> None:
        self.train, self._device = model.train, next(model.parameters()).device
        self._loss = torch.ones((), device=self._device, requires_grad=True)
        self.reported_factor = step(self)
        self.gradient = self._loss.grad

    def __call__(self, **inputs: Any) -> dict[str, Tensor]:
        self.arguments, self.modes = Arguments((), inputs), Modes.present(self._device.type)
        return {"loss": self._loss.clone()}


def losses_of(
    model: Any, runs: Sequence[DryRun], accumulation: int, spreader: Spreader, settings: Settings
) -> list[Tensor] | None:
    """As the trainer's steps would return them, with the gradients added. None if those have to run."""
    first = runs[0].arguments
    if any(run.arguments.signature != first.signature for run in runs):
        return None
    with contextlib.suppress(NotSpread), spreader.judging(model, f"loss {first.signature}") as verdict:
        for run in runs:
            run.arguments.require_sendable()
        if internals.norms_with_statistics(model):
            raise NotSpread("it has running statistics, which pass from one micro-batch to the next")

        def try_out(version: Version) -> None:
            _judge(
                verdict,
                Trial(version.blueprint, first, first.with_rows(), spreader.device),
                model,
                first,
                accumulation,
                settings,
                spreader.device,
            )

        if verdict.parts == 1:
            return None
        version = spreader.version_of(model, verdict, try_out)
        branches = Branches(verdict, version, spreader.device, _require_a_summed_loss)
        requests: list[Request] = []
        cut_batches: list[tuple[Arguments, slice]] = []
        key, owners = modes.next_key(), []
        for number, run in enumerate(runs):
            rows = run.arguments.rows_by(verdict.is_cut)
            pieces = max(min(math.ceil(verdict.parts / accumulation), rows), 1)
            if pieces > 1:
                branches.check_whole(run.arguments, run.modes)
                cut_batches.append((run.arguments, slice(len(requests), len(requests) + pieces)))
            for piece in range(pieces):
                span = slice(*share_of(rows, pieces, piece)) if pieces > 1 else slice(None)
                part, given = len(requests), run.arguments.taking(span, verdict.is_cut)
                needs = [False] * len(verdict.is_cut)
                requests.append(
                    Request(
                        "loss",
                        version.variable.index,
                        (0, part),
                        derive(key, part),
                        run.modes,
                        given,
                        needs,
                        [run.gradient],
                        notes_its_course=pieces > 1,
                    )
                )
                owners.append(number)
        outcome = spreader.run(type(model).__name__, verdict, version, requests)
        for batch, parts in cut_batches:
            branches.check_parts(batch, requests[parts], outcome.courses[parts])
        if outcome.first and outcome.first.has_drawn:
            modes.move_on()
        pairs = [
            pair
            for pair in zip(version.weights, outcome.gradients(version), strict=True)
            if pair[1] is not None
        ]
        torch.autograd.backward(*zip(*pairs, strict=True))  # so that the weights' hooks run
        found: list[Any] = list(zip(owners, (answer.tensors[0] for answer in outcome.answers), strict=True))
        return [
            run.reported_factor * sum(loss for owner, loss in found if owner == number)
            for number, run in enumerate(runs)
        ]
    return None


def _judge(
    verdict: Verdict,
    trial: Trial,
    model: Any,
    first: Arguments,
    accumulation: int,
    settings: Settings,
    device: str,
) -> None:
    """Raises NotSpread."""
    trial.require_no_state("loss")
    if not verdict.parts:
        size = first.batch_size._replace(rows=first.batch_size.rows * accumulation)
        parts = parts_for(
            size, settings.logical_workers, settings.logical_workers_defaulted, False, device == "cuda"
        )
        uncut = min(accumulation, settings.logical_workers)
        verdict.parts, verdict.is_cut = max(parts.number, uncut), first.with_rows()
        verdict.sentence = (
            ""
            if uncut >= parts.number and uncut == settings.logical_workers
            else parts.sentence or parts.remark
        )
    if verdict.parts > accumulation:
        # A router's loss is small beside the main one, so a trial could miss that it couples the rows.
        if getattr(getattr(model, "config", None), "output_router_logits", False):
            raise NotSpread(_NOT_A_SUM)
        _require_a_summed_loss(trial)
        verdict.note_tried(trial.places)


def _require_a_summed_loss(trial: Trial) -> None:
    if not trial.has_a_summed_loss():
        raise NotSpread(_NOT_A_SUM)
