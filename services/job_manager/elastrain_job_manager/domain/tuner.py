"""Chooses a search's next values, and which trials to stop. Optuna does both; it keeps nothing on disk.

Values come from a tree-structured Parzen estimator, and trials are stopped by asynchronous successive
halving. A new Tuner is brought up to date by telling it the trials and their reports again.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from elastrain.base import job_spec, search_space
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.search_pb2 import Search, SearchAxis
from elastrain_job_manager.domain.seeds import seeded

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution
    from optuna.trial import Trial

_KEPT_ONE_IN = 3


def trial_of(template: JobSpec, values: Mapping[str, str]) -> JobSpec:
    return seeded(job_spec.complete(search_space.trial_spec(template, values)))


class Tuner:
    """Trials are known by their numbers. Lower scores are better."""

    def __init__(self, search: Search, seed: int) -> None:
        import optuna  # half a second, which a cluster without searches need not spend

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._axes, self._min_reports = list(search.axes), search.min_reports
        self._space = {axis.name: _distribution(axis) for axis in search.axes}
        self._study = optuna.create_study(
            # The liar keeps trials that run side by side from all trying the same place.
            sampler=optuna.samplers.TPESampler(seed=seed, constant_liar=True),
            pruner=optuna.pruners.SuccessiveHalvingPruner(
                min_resource=search.min_reports, reduction_factor=_KEPT_ONE_IN
            ),
        )
        self._open: dict[int, Trial] = {}
        self._steps: dict[int, set[int]] = {}

    def propose(self) -> tuple[int, dict[str, str]]:
        """A new trial, and its values as the job gets them."""
        trial = self._study.ask(self._space)
        self._open[trial.number], self._steps[trial.number] = trial, set()
        values = trial.params
        return trial.number, {
            axis.name: values[axis.name] if axis.choices else search_space.text_of(axis, values[axis.name])
            for axis in self._axes
        }

    def adopt(self, values: Mapping[str, str]) -> int:
        """A trial that another Tuner has proposed."""
        self._study.enqueue_trial({axis.name: _value(axis, values[axis.name]) for axis in self._axes})
        return self.propose()[0]

    def should_stop(self, number: int, step: int, score: float) -> bool:
        """Trials are compared by how often they have reported, since a step's size may be a parameter."""
        steps, trial = self._steps[number], self._open[number]
        if step in steps:  # it has gone back to a checkpoint
            return False
        steps.add(step)
        if not self._is_a_rung(len(steps)):
            return False
        trial.report(score if math.isfinite(score) else math.nan, len(steps))
        return trial.should_prune()

    def finish(self, number: int, score: float) -> None:
        """A trial that failed or has no finite score counts as the worst, so that its like is tried less."""
        self._study.tell(self._close(number), score if math.isfinite(score) else math.inf)

    def abandon(self, number: int, *, was_stopped_early: bool) -> None:
        """Nothing is learnt from a trial that someone cancelled."""
        from optuna.trial import TrialState

        self._study.tell(
            self._close(number), state=TrialState.PRUNED if was_stopped_early else TrialState.FAIL
        )

    def _close(self, number: int) -> "Trial":
        del self._steps[number]
        return self._open.pop(number)

    def _is_a_rung(self, reports: int) -> bool:
        rung = self._min_reports
        while rung < reports:
            rung *= _KEPT_ONE_IN
        return rung == reports


def _distribution(axis: SearchAxis) -> "BaseDistribution":
    from optuna import distributions

    if axis.choices:
        return distributions.CategoricalDistribution(list(axis.choices))
    if axis.whole:
        return distributions.IntDistribution(int(axis.low), int(axis.high), log=axis.log)
    return distributions.FloatDistribution(axis.low, axis.high, log=axis.log)


def _value(axis: SearchAxis, text: str) -> Any:
    return text if axis.choices else int(text) if axis.whole else float(text)
