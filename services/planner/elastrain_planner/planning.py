"""From an order to a checked plan: the cheapest for a deadline, the fastest for a budget, or the nearest."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from numba.core import event

from elastrain.base.errors import ElastrainError
from elastrain_planner import checker
from elastrain_planner.explorer import Explorer, compile_search
from elastrain_planner.model import DEFAULT_TIME_LIMIT, MAX_TIME_LIMIT, Answer, Options, Order, Plan
from elastrain_planner.tables import Schedule, Tables, tabulate, to_plan
from elastrain_planner.validation import validate
from elastrain_planner.wording import exact_duration, money

FRONT_POINTS = 12
FRONT_SHARE = 0.6  # of the time limit
DEADLINES_TRIED = 8  # by searches, on the way to the fastest plan
RESERVE = 0.03  # of the time limit, for ending the search and checking the plan
RESERVE_PER_TASK = 1e-4  # seconds, likewise


class Watcher:
    """Hears how planning goes. By default it does nothing."""

    def compiling(self) -> None:
        """The search is being compiled, which happens once and is outside the time limit."""

    def searching(self, share_of_time: float, least_cost: float | None) -> None:
        """Called many times a second."""


def make_plan(
    order: Order,
    options: Options,
    watcher: Watcher | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> Answer:
    """Raises InvalidInputError for an order that no plan can serve."""
    started = clock()
    validate(order, options)
    tables = tabulate(order)
    spent = clock() - started
    with event.install_listener("numba:compile", _CompileListener(watcher)) if watcher else nullcontext():
        compile_search(tables, options.algorithm)
    return _Planning(tables, options, watcher or Watcher(), clock, started=clock() - spent).answer()


class _CompileListener(event.Listener):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher: Watcher | None = watcher

    def on_start(self, event: Any) -> None:
        if self._watcher:
            self._watcher.compiling()
            self._watcher = None

    def on_end(self, event: Any) -> None:
        pass


class _Planning:
    def __init__(
        self, tables: Tables, options: Options, watcher: Watcher, clock: Callable[[], float], started: float
    ) -> None:
        limit = options.time_limit or (MAX_TIME_LIMIT if options.iterations else DEFAULT_TIME_LIMIT)
        self._tables = tables
        self._order = tables.order
        self._wants_front = options.front
        self._clock = clock
        plans_to_check = FRONT_POINTS if options.front else 1
        usable = limit * (1 - RESERVE) - RESERVE_PER_TASK * len(tables.tasks) * plans_to_check
        self._final_end = started + usable
        self._end = started + usable * (1 - FRONT_SHARE * options.front)
        self._explorer = Explorer(
            tables, options, clock, lambda cost: watcher.searching((clock() - started) / limit, cost)
        )
        self._horizon = tables.horizon()
        self._critical_path = tables.critical_path()

    def answer(self) -> Answer:
        self._search_for_limits()
        if self._wants_front:
            self._end = self._final_end
            self._search_front()
        self._end = self._final_end
        schedule = self._choose()
        plan = self._checked(schedule)
        in_time = checker.keeps_margin(self._order, plan)
        in_budget = checker.meets_budget(self._order, plan)
        # The bound and the saving speak of plans that end as soon as this one had to.
        if self._order.aim is not None and in_time:
            compared_at = min(self._order.aim, self._horizon)
        elif self._order.deadline is None and (self._order.budget is None or not in_budget):
            compared_at = self._horizon
        else:
            compared_at = plan.makespan
        lower_bound = self._explorer.bound(compared_at, 0.3 * self._left())
        soonest = self._critical_path
        if not in_time or (self._order.deadline is None and self._order.budget is not None and in_budget):
            budget = self._order.budget if in_budget else None
            soonest = self._soonest_possible(budget or math.inf, plan.makespan, self._left())
        return Answer(
            plan,
            lower_bound,
            soonest,
            per_task_cost=self._explorer.per_task_cost(compared_at),
            shortfall=self._shortfall(plan, soonest),
            front=tuple(map(self._checked, self._thinned_front(schedule))) if self._wants_front else (),
        )

    def _search_for_limits(self) -> None:
        deadline, budget = self._order.aim, self._order.budget
        explorer = self._explorer
        if deadline is not None:
            deadline = min(deadline, self._horizon)
            explorer.sketch(deadline)
            if self._meets(deadline, budget):
                explorer.search(deadline, self._left())
                return
            # The deadline is in doubt, so keep time for finding the nearest.
            explorer.search(deadline, 0.4 * self._left())
            if self._meets(deadline, budget):
                explorer.search(deadline, self._left())
                return
        explorer.sketch(self._horizon)
        if deadline is None and budget is None:
            explorer.search(self._horizon, self._left())
            return
        if budget is not None and not explorer.fastest(budget):
            explorer.search(self._horizon, 0.5 * self._left(), budget)
            if not explorer.fastest(budget):
                explorer.search(self._horizon, self._left(), budget)
            if not explorer.fastest(budget):
                explorer.search(self._horizon, self._left())
                return
        self._search_fastest(budget or math.inf)

    def _search_fastest(self, budget: float) -> None:
        """Bisects the deadline, with sketches and then with searches. Some plan is within the budget."""

        def achieved() -> int:
            fastest = self._explorer.fastest(budget)
            assert fastest is not None
            return fastest.makespan

        self._explorer.sketch(self._critical_path)
        too_soon, sketching_ends = self._critical_path - 1, self._clock() + 0.15 * self._left()
        while achieved() - too_soon > 1 and self._clock() < sketching_ends:
            self._explorer.sketch(middle := (too_soon + achieved()) // 2)
            too_soon = middle if achieved() > middle else too_soon
        soonest = self._soonest_possible(budget, achieved(), 0.15 * self._left())
        too_soon = soonest - 1
        for remaining in range(DEADLINES_TRIED, 0, -1):
            if achieved() - too_soon <= 1 or not self._left():
                break
            middle = (too_soon + achieved()) // 2
            self._explorer.search(middle, self._left() / (remaining + 2), budget)
            too_soon = middle if achieved() > middle else too_soon
        self._explorer.search(achieved(), 0.7 * self._left())

    def _search_front(self) -> None:
        """Searches the two ends, and then at deadlines that rise by equal factors between them."""
        for end in (self._critical_path, self._horizon):
            self._explorer.search(end, self._left() / FRONT_POINTS)
        front = self._explorer.front()
        deadlines = sorted(set(np.geomspace(front[0].makespan, front[-1].makespan, FRONT_POINTS - 2).round()))
        for done, deadline in enumerate(deadlines):
            if self._left():
                self._explorer.search(int(deadline), self._left() / (len(deadlines) - done + 1))

    def _soonest_possible(self, budget: float, achieved: int, seconds: float) -> int:
        """Bisects for the first deadline that the cost bound does not rule out."""
        too_soon, possible, end = self._critical_path - 1, achieved, self._clock() + seconds
        while possible - too_soon > max(1, possible // 2000) and (left := end - self._clock()) > 0:
            middle = (too_soon + possible) // 2
            least = self._explorer.bound(middle, left / 3, whole_tasks=False)
            if math.isinf(least) or least > budget + 1e-9:
                too_soon = middle
            else:
                possible = middle
        return too_soon + 1

    def _choose(self) -> Schedule:
        """Where the limits conflict, the budget is kept and the margin and then the deadline give way."""
        deadline, budget = self._order.aim, self._order.budget
        if deadline is not None and self._meets(deadline, budget):
            chosen = self._explorer.cheapest(deadline)
        elif deadline is None and budget is None:
            chosen = self._explorer.cheapest()
        else:
            chosen = self._explorer.fastest(budget or math.inf) or self._explorer.cheapest()
        assert chosen is not None
        return chosen

    def _shortfall(self, plan: Plan, soonest: int) -> str:
        deadline, budget = self._order.deadline, self._order.budget
        if budget is not None and not checker.meets_budget(self._order, plan):
            certain = self._explorer.bound(self._horizon, 0) > budget
            sentence = (
                f"No plan {'is' if certain else 'was found'} within the budget of {money(budget)}. "
                f"This one, the cheapest found, costs {money(plan.cost)}"
            )
            late = not checker.meets_deadline(self._order, plan)
            return sentence + (", and misses the deadline too." if late else ".")
        if deadline is None or checker.meets_deadline(self._order, plan):
            return ""
        within = f" within the budget of {money(budget)}" if budget is not None else ""
        sentence = (
            f"No plan {'can end' if soonest > deadline else 'was found that ends'} by the deadline of "
            f"{exact_duration(deadline)}{within}. "
            f"This one, the fastest found, takes {exact_duration(plan.makespan)}."
        )
        if in_time := self._explorer.cheapest(deadline):
            sentence += f" Meeting the deadline would cost {money(in_time.cost)}."
        return sentence

    def _thinned_front(self, chosen: Schedule) -> list[Schedule]:
        """Leaves out the plans that save little on the one before, so that the answer stays small."""
        front = self._explorer.front()
        step = max(1e-3 * front[-1].cost, (front[0].cost - front[-1].cost) / 30)
        kept = [front[0]]
        for schedule in front[1:]:
            if schedule is chosen or schedule is front[-1] or kept[-1].cost - schedule.cost >= step:
                kept.append(schedule)
        return kept

    def _checked(self, schedule: Schedule) -> Plan:
        plan = to_plan(self._tables, schedule)
        if faults := checker.find_faults(self._order, plan):
            raise ElastrainError(f"The plan failed its check: {faults[0]}. This is a bug in the planner.")
        return plan

    def _meets(self, deadline: int, budget: float | None) -> bool:
        fastest = self._explorer.fastest(budget or math.inf)
        return fastest is not None and fastest.makespan <= deadline

    def _left(self) -> float:
        return max(0.0, self._end - self._clock())
