"""Finds plans for one order at any deadline, and keeps them, so that each search starts from the others."""

import math
from collections.abc import Callable
from types import ModuleType

import numpy as np

from elastrain_planner.bound import Bound, cost_bound
from elastrain_planner.leasing import timeline
from elastrain_planner.leasing.problem import LeaseProblem, kernels_for
from elastrain_planner.model import Algorithm, Options, Order, Task, VmType
from elastrain_planner.per_task import per_task_schedule
from elastrain_planner.search import algorithms
from elastrain_planner.search.race import Race
from elastrain_planner.tables import Schedule, Tables, tabulate

CLOSE_ENOUGH = 1e-5  # a plan within this share of its bound ends the search
AS_GOOD_AS_FREE = 1e-5  # dollars
BOUND_SHARE = 0.2  # of a search's time, at most

_ONE_TASK = Order((Task("task", {"GPU": 1}),), (VmType("vm", "GPU", 1, 1.0),))
_SEARCHES: dict[Algorithm, algorithms.Search] = {
    Algorithm.GAACOA: algorithms.gaacoa,
    Algorithm.GENETIC: algorithms.genetic,
    Algorithm.ANT_COLONY: algorithms.ant_colony,
}


def compile_search(tables: Tables, algorithm: Algorithm) -> None:
    """Compiles, or loads from disk, the kernels that this order needs, by planning for one task."""
    if algorithm is not Algorithm.PER_TASK:
        for kernels in kernels_for(tables):
            problem = LeaseProblem(tabulate(_ONE_TASK), 3600, kernels)
            problem.to_schedule(problem.greedy()[0])


class Explorer:
    def __init__(
        self,
        tables: Tables,
        options: Options,
        clock: Callable[[], float],
        on_iteration: Callable[[float | None], None],
    ) -> None:
        """`on_iteration` is told the least cost so far at the deadline being searched."""
        self._tables = tables
        self._options = options
        self._clock = clock
        self._on_iteration = on_iteration
        self._rng = np.random.default_rng(options.seed % 2**64)
        self._bounds: dict[int, Bound] = {}
        self._sketches: dict[int, list[Schedule]] = {}
        self._found: list[Schedule] = []

    def front(self) -> list[Schedule]:
        """The plans found that no other beats in both time and cost, fastest first."""
        front: list[Schedule] = []
        for schedule in sorted(self._found, key=lambda schedule: (schedule.makespan, schedule.cost)):
            if not front or schedule.cost < front[-1].cost * (1 - 1e-9):
                front.append(schedule)
        self._found = front.copy()
        return front

    def cheapest(self, deadline: float = math.inf) -> Schedule | None:
        return next((schedule for schedule in reversed(self.front()) if schedule.makespan <= deadline), None)

    def fastest(self, budget: float = math.inf) -> Schedule | None:
        return next((schedule for schedule in self.front() if schedule.cost <= budget + 1e-9), None)

    def bound(self, deadline: int, seconds: float, whole_tasks: bool = True) -> float:
        """The best known for this deadline: a bound for a later one holds for it too."""
        if deadline not in self._bounds:
            bound = cost_bound(self._tables, deadline, seconds, whole_tasks)
            if not whole_tasks:
                return max(bound.cost, self._known_bound(deadline))
            self._bounds[deadline] = bound
        return self._known_bound(deadline)

    def sketch(self, deadline: int) -> None:
        """Adds the plans that take no search."""
        if deadline in self._sketches:
            return
        sketches = self._sketches[deadline] = [per_task_schedule(self._tables, deadline)]
        if self._options.algorithm is not Algorithm.PER_TASK:
            problem = LeaseProblem(self._tables, deadline, kernels_for(self._tables)[0])
            sketches += filter(None, map(problem.to_schedule, problem.greedy()))
        self._found += sketches

    def per_task_cost(self, deadline: int) -> float:
        sketches = self._sketches.get(deadline) or [per_task_schedule(self._tables, deadline)]
        return sketches[0].cost

    def search(self, deadline: int, seconds: float, budget: float | None = None) -> None:
        """Looks for the cheapest plan that ends by the deadline. Given a budget, any within it will do."""
        end = self._clock() + seconds
        self.sketch(deadline)
        least = self.bound(deadline, BOUND_SHARE * seconds)
        if self._options.algorithm in (Algorithm.PER_TASK, Algorithm.GREEDY):
            return
        if least > (budget or math.inf) or math.isinf(least):
            return
        good_enough = max(least * (1 + CLOSE_ENOUGH), budget or 0, AS_GOOD_AS_FREE)
        *first, last = kernels_for(self._tables)
        for kernels in first:  # the quick kernels find most, and the others what only they can express
            self._search_with(kernels, deadline, 0.7 * (end - self._clock()), good_enough)
        self._search_with(last, deadline, end - self._clock(), good_enough)

    def _search_with(self, kernels: ModuleType, deadline: int, seconds: float, good_enough: float) -> None:
        end = self._clock() + seconds
        problem = LeaseProblem(self._tables, deadline, kernels)
        good_enough = min(good_enough, problem.ceiling)
        starts = [problem.adopt(known) for known in (*self._sketches[deadline], *self._neighbours(deadline))]
        algorithm = self._options.algorithm

        def race(share: float) -> Race:
            def report() -> None:
                self._on_iteration(running.best.cost if running.best.cost <= problem.ceiling else None)

            running = Race(
                share * (end - self._clock()), self._options.iterations, good_enough, self._clock, report
            )
            return running

        if algorithm is Algorithm.AUTO:
            if (wishes := self._bounds[deadline].vm_types) is not None:
                starts.append(problem.packed(wishes))
            problem.anneal(annealing := race(self._annealing_share(kernels)), self._rng, starts)
            starts.append(annealing.best)
            algorithm = Algorithm.GAACOA
        final = race(1)
        if algorithm is Algorithm.ANNEALING:
            problem.anneal(final, self._rng, starts)
        else:
            _SEARCHES[algorithm](problem, final, self._rng, starts)
        if schedule := problem.to_schedule(final.best):
            self._found.append(schedule)

    def _annealing_share(self, kernels: ModuleType) -> float:
        """On a large timeline a step is so slow that one long walk beats a population of short ones."""
        return 0.95 if kernels is timeline and len(self._tables.tasks) > 60 else 0.3

    def _neighbours(self, deadline: int) -> list[Schedule]:
        """The plans found that end just before and just after the deadline."""
        front = self.front()
        in_time = sum(schedule.makespan <= deadline for schedule in front)
        return front[max(0, in_time - 1) : in_time + 1]

    def _known_bound(self, deadline: int) -> float:
        return max((bound.cost for later, bound in self._bounds.items() if later >= deadline), default=0.0)
