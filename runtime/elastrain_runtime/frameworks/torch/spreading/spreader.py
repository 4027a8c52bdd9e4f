"""Chooses which calls are spread: the outermost that pass their trial, or else their children.

Nothing here may depend on how many workers there are, or the bits would too.
"""

import contextlib
import hashlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from elastrain_runtime.core import machine
from elastrain_runtime.core.coordinator import Coordinator
from elastrain_runtime.core.errors import cause_of
from elastrain_runtime.core.node import Settings
from elastrain_runtime.core.parts import parts_for
from elastrain_runtime.frameworks.torch import internals
from elastrain_runtime.frameworks.torch.copies import NotSpread
from elastrain_runtime.frameworks.torch.mirror import ChiefReplica, Mirror, Outcome, Version
from elastrain_runtime.frameworks.torch.modes import Modes
from elastrain_runtime.frameworks.torch.replica import Request
from elastrain_runtime.frameworks.torch.spreading.arguments import Arguments
from elastrain_runtime.frameworks.torch.spreading.branches import Branches
from elastrain_runtime.frameworks.torch.spreading.call import SpreadCall
from elastrain_runtime.frameworks.torch.spreading.trial import Trial
from elastrain_runtime.frameworks.torch.spreading.verdict import Verdict

_LEAST_SHARE = 0.01
"""Of the outermost module's weights. A smaller child costs more to send than to run."""
_SETBACKS = 8
"""So many new trials and wasted calls in short order, and a kind of call runs whole for good."""
_CALLS_TO_FORGIVE_ONE = 50
_REMEMBERED_TRIALS = 100
_IDLE_STEPS = 8
"""After so many steps without a call, a module's copies are dropped. The script may be done with it."""


@dataclass
class _Known:
    name: str
    weights: int
    runs_whole: str
    """Why neither it nor its children can be spread, as a clause."""
    mirror: Mirror | None = None
    called_at_step: int = 0
    digest: str = ""
    """Of its present switches and numbers."""


class Spreader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.coordinator = self._alone = Coordinator(0.0, settings.exact, lambda: None)
        """One without members, except while the job trains."""
        self.verdicts: dict[str, Verdict] = {}
        self.used: dict[str, Verdict] = {}
        """Since the caller last cleared this, the outermost first."""
        self._known: dict[int, _Known] = {}
        self._replica: ChiefReplica | None = None
        self._outermost: _Known | None = None
        self._is_inside, self._steps = False, 0
        self._set_back: set[int] = set()
        """The verdicts that have had a setback in this step, by id."""

    def call(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], whole: Callable[..., Any]
    ) -> Any:
        if not self._is_inside and self._settings.exact and torch.backends.cudnn.benchmark:
            torch.backends.cudnn.benchmark = False  # it chooses kernels by the clock
        if self._is_inside or self._settings.logical_workers == 1 or not torch.is_grad_enabled():
            return whole(module, *args, **kwargs)
        known, outermost = self._known_of(module), self._outermost
        is_small = outermost and (
            known.weights < _LEAST_SHARE * outermost.weights or isinstance(module, torch.nn.Embedding)
        )
        if known.runs_whole:
            self.used.setdefault(known.name, Verdict(known.runs_whole))
        if known.runs_whole or not known.weights or is_small or internals.is_being_transformed():
            with self.leaving_calls_alone():
                return whole(module, *args, **kwargs)
        arguments = Arguments(args, kwargs)
        with contextlib.suppress(NotSpread), self.judging(module, arguments.signature) as verdict:
            return self._spread(module, arguments, verdict)
        self._outermost = outermost or known
        try:
            return whole(module, *args, **kwargs)
        finally:
            self._outermost = outermost

    @contextlib.contextmanager
    def judging(self, module: Any, kind_of_call: str) -> Iterator[Verdict]:
        """Raises NotSpread. One from the block that has a cause holds for all later calls of this kind."""
        known = self._known_of(module)
        key = f"{known.name} {hashlib.sha256(kind_of_call.encode()).hexdigest()[:8]}"
        verdict = self.used[key] = self.verdicts.setdefault(key, Verdict(known.runs_whole))
        try:
            if verdict.why_whole:
                raise NotSpread
            with self.leaving_calls_alone():
                yield verdict
        except NotSpread as why:
            if str(why):
                verdict.why_whole, known.mirror = str(why), None
            raise

    @contextlib.contextmanager
    def leaving_calls_alone(self) -> Iterator[None]:
        was_inside, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = was_inside

    def version_of(
        self, module: Any, verdict: Verdict, try_out: Callable[[Version], None], numbers: str = ""
    ) -> Version:
        """As it is now. Other switches or numbers may take another branch, so they get another trial.

        `numbers` are those among the arguments. Raises NotSpread.
        """
        known = self._known_of(module)
        if self._replica is None:
            device = next(module.parameters()).device.type
            if why := machine.unusable_card("PyTorch", torch.cuda.is_available()) or (
                device not in ("cpu", "cuda") and f"it is on {device}"
            ):
                raise NotSpread(why)
            self._replica = ChiefReplica(device, self._settings.exact, self._settings.logical_workers)
        if known.mirror is None or known.mirror.refresh():
            known.mirror = known.mirror or Mirror(module, self._replica)
            known.digest = known.mirror.watch.digest()
        known.called_at_step = self._steps
        verdict.setbacks = max(verdict.setbacks - 1 / _CALLS_TO_FORGIVE_ONE, 0.0)
        if (digest := known.digest + numbers) not in verdict.tried:
            self._note_setback(verdict, "a number that it holds or is given keeps changing")
            try_out(known.mirror.version)
            verdict.most_rows = 0
            verdict.tried = [*verdict.tried[-_REMEMBERED_TRIALS:], digest]
        return known.mirror.version

    @property
    def device(self) -> str:
        return self._replica.device if self._replica else "cpu"

    def run(self, kernels: str, verdict: Verdict, version: Version, requests: Sequence[Request]) -> Outcome:
        assert self._replica
        try:
            with self.leaving_calls_alone():
                outcome = self._replica.run(self.coordinator, version, requests, kernels)
        except (NotSpread, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if requests[0].kind == "backward":
                raise
            # If the batch is at fault, the whole call raises the script's own error.
            raise NotSpread(f"it fails on a part of the batch ({cause_of(error)})") from None
        for change in filter(None, (answer.change for answer in outcome.answers)):
            self._note_setback(verdict, f"its call changes {change}")
            raise NotSpread  # it may have filled a cache, which has to be the script's own
        return outcome

    def _note_setback(self, verdict: Verdict, why: str) -> None:
        """More in one step count for little, since a model's layers share a verdict."""
        verdict.setbacks += 2 / _CALLS_TO_FORGIVE_ONE if id(verdict) in self._set_back else 1
        self._set_back.add(id(verdict))
        if verdict.setbacks > _SETBACKS:
            raise NotSpread(why)

    def go_on_alone(self) -> None:
        self.coordinator.end()
        self.coordinator = self._alone
        if self._replica:
            self._replica.forget_the_coordinator()

    def note_step(self) -> None:
        self._steps += 1
        self._set_back.clear()
        for known in list(self._known.values()):
            if known.mirror and self._steps - known.called_at_step > _IDLE_STEPS:
                known.mirror = None

    def saved(self) -> dict[str, Any]:
        return {key: asdict(verdict) for key, verdict in self.verdicts.items()}

    def restore(self, saved: dict[str, Any]) -> None:
        self.verdicts = {key: Verdict(**fields) for key, fields in saved.items()}

    def _spread(self, module: Any, arguments: Arguments, verdict: Verdict) -> Any:
        arguments.require_sendable()
        is_cut = verdict.is_cut if verdict.parts else arguments.with_rows()
        if not any(is_cut):
            raise NotSpread("it is given no tensor with a row for each example")
        if (rows := arguments.rows_by(is_cut)) < 2:
            raise NotSpread

        def try_out(version: Version) -> None:
            trial = Trial(version.blueprint, arguments, is_cut, self.device)
            verdict.axes = trial.axes_of_the_rows()
            verdict.note_tried(trial.places)
            verdict.has_statistics |= bool(internals.norms_with_statistics(module))
            if not verdict.parts:
                asked, is_defaulted = self._settings.logical_workers, self._settings.logical_workers_defaulted
                parts = parts_for(
                    arguments.batch_size, asked, is_defaulted, verdict.has_statistics, self.device == "cuda"
                )
                verdict.is_cut, verdict.parts, verdict.sentence = (
                    is_cut,
                    parts.number,
                    parts.sentence or parts.remark,
                )

        if verdict.parts == 1:
            return _whole(module, arguments)
        version = self.version_of(module, verdict, try_out, arguments.numbers)
        count = min(verdict.parts, rows // 2 if verdict.has_statistics else rows)
        if count < 2 or not (version.weights or any(each.requires_grad for each in arguments.tensors)):
            return _whole(module, arguments)

        def try_a_branch(trial: Trial) -> None:
            if trial.axes_of_the_rows() != verdict.axes:
                raise NotSpread("the shapes that it returns depend on the data")

        def run(version: Version, requests: Sequence[Request]) -> Outcome:
            try:
                outcome = self.run(self._known_of(module).name, verdict, version, requests)
                if requests[0].kind == "forward":
                    branches.check_parts(arguments, requests, outcome.courses)
            except NotSpread:
                assert self._replica
                self._replica.forget_passes_of(requests)
                raise
            return outcome

        branches = Branches(verdict, version, self.device, try_a_branch)
        branches.check_whole(arguments, Modes.present(self.device))
        return SpreadCall(version, arguments, is_cut, verdict.axes, count, run, self.device).result()

    def _known_of(self, module: Any) -> _Known:
        if (known := self._known.get(id(module))) is None:
            with_shapes = [
                (name, () if torch.nn.parameter.is_lazy(each) else tuple(each.shape))
                for name, each in module.named_parameters()
            ]
            name = f"{type(module).__name__} {hashlib.sha256(repr(with_shapes).encode()).hexdigest()[:8]}"
            known = self._known[id(module)] = _Known(
                name, sum(math.prod(shape) for _, shape in with_shapes), _why_whole(module)
            )
            weakref.finalize(module, self._known.pop, id(module), None).atexit = False
        return known


def _whole(module: Any, arguments: Arguments) -> Any:
    args, kwargs = arguments.given
    return module(*args, **kwargs)


def _why_whole(module: Any) -> str:
    if internals.is_compiled(module):
        return "it is compiled"
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return (
            f"it is a {type(module).__name__}. With `resize: restart`, the script can start its own workers"
        )
    if any(kind.__module__.startswith("keras.") for kind in type(module).__mro__):
        return "it is a Keras model on PyTorch"
    return ""
