"""A genetic algorithm, an ant colony, and GAACOA, their hybrid.

All three make `BROOD` solutions in an iteration, with the same operators, so that iterations compare.
GAACOA adds a few scouts to each of its rounds.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from statistics import median
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from elastrain_planner.search.race import Candidate, Race

BROOD = 16
POPULATION = 32
MUTATION_RATE = 0.3
EVAPORATION = 0.2
STALL_ITERATIONS = 100
# GAACOA's own
TRIAL_ITERATIONS = 8  # after fewer, ants often beat a population that would soon leave them far behind
SCOUTS = 4
ELITE = 24
CHAMPIONS = 8
SEEDING = 0.5  # the share of the trails that a handover replaces
HANDOVER_ITERATIONS = 20  # without a gain; a plain genetic search waits longer, as it can only start afresh

Genes = NDArray[np.int64]
Rng = np.random.Generator


class Problem(Protocol):
    """A solution is a set of choices, such as a city's neighbour or a task's VM type. Each has a trail."""

    trail_shape: tuple[int, int]
    weakest_trail: float  # the strongest is 1

    def build(self, trails: NDArray[np.float64], rng: Rng) -> Genes:
        """An ant's walk: it favours choices that look good and have strong trails."""

    def retrace(self, genes: Genes, trails: NDArray[np.float64], rng: Rng) -> Genes:
        """An ant that keeps most of a solution, and makes the rest of the choices anew."""

    def cross(self, mother: Genes, father: Genes, rng: Rng) -> Genes: ...

    def mutate(self, genes: Genes, rng: Rng) -> Genes: ...

    def finish(self, genes: Genes, rng: Rng) -> Candidate:
        """Applies the local search, if there is one, and prices the result. It may change `genes`."""

    def choices(self, genes: Genes) -> NDArray[np.int64]:
        """The flat indexes of the solution's trails."""


Search = Callable[[Problem, Race, Rng, Sequence[Candidate]], None]


def genetic(problem: Problem, race: Race, rng: Rng, starts: Sequence[Candidate] = ()) -> None:
    """The fittest of parents and children survive. A population that has stalled is replaced."""
    colony = _Colony(problem, race, rng, starts)
    population = list(starts)
    while race.next_iteration():
        population = colony.next_generation(population)
        if colony.stalled(population[0]):
            population = []


def ant_colony(problem: Problem, race: Race, rng: Rng, starts: Sequence[Candidate] = ()) -> None:
    """A MAX-MIN ant system: only the best ant lays a trail, and trails that have stalled are reset."""
    colony = _Colony(problem, race, rng, starts)
    best = list(starts)
    while race.next_iteration():
        best = colony.next_ants(best)
        if colony.stalled(best[0]):
            colony.trails[:] = 1
            best = []


def gaacoa(problem: Problem, race: Race, rng: Rng, starts: Sequence[Candidate] = ()) -> None:
    """In each round, the phase that suits the problem leads until it stalls. Then both refine the champions.

    Handing over after a fixed number of generations wastes a large problem's time: while a population still
    improves, a fresh ant costs three times as much as a child, and is far worse.
    """
    colony = _Colony(problem, race, rng, starts)
    scouts = _Colony(problem, race, rng.spawn(1)[0], ())
    champions: list[Candidate] = []
    population = list(starts)
    while race.next_iteration():
        population = colony.next_generation(population)
        for _ in range(TRIAL_ITERATIONS - 1):
            if race.next_iteration():
                population = colony.next_generation(population)
        if race.must_stop():
            return
        if _ants_do_better(scouts, population):
            best: list[Candidate] = []
            colony.reinforce(population[:ELITE], SEEDING)
            while not (best and colony.stalled(best[0])) and race.next_iteration():
                best = colony.next_ants(best)
            population = best or population
        else:
            while not colony.stalled(population[0], HANDOVER_ITERATIONS) and race.next_iteration():
                population = colony.next_generation(population)
        # Champions join only now. In a young population they would leave no room for anything new.
        elite = _fittest([*champions, *population[: ELITE - CHAMPIONS]], ELITE)
        colony.reinforce(elite, evaporation=0.8)
        champions = _fittest([_refine(colony, race, rng, elite), population[0], *champions], CHAMPIONS)
        colony.trails[:] = 1
        colony.reinforce(champions, evaporation=SEEDING)
        population = []


def _ants_do_better(scouts: "_Colony", population: Sequence[Candidate]) -> bool:
    """Whether a few ants on the population's trails beat its typical member."""
    scouts.trails[:] = 1
    scouts.reinforce(population[:ELITE], evaporation=0.8)
    return median(ant.cost for ant in scouts.ants(SCOUTS)) < median(each.cost for each in population)


def _refine(colony: "_Colony", race: Race, rng: Rng, elite: list[Candidate]) -> Candidate:
    """Makes ants that retrace the elite, and children, each in step with its recent success."""
    success = np.ones(2)
    while not colony.stalled(elite[0], HANDOVER_ITERATIONS) and race.next_iteration():
        retracing, bred = rng.multinomial(BROOD, success / success.sum()).tolist()
        broods = [colony.followers(elite, retracing), colony.children(elite, bred)]
        elite = _fittest(itertools.chain(elite, *broods), ELITE)
        top = set(elite[: ELITE // 3])
        rates = [len(top.intersection(brood)) / max(1, len(brood)) for brood in broods]
        success = 0.8 * success + rates + 0.01  # so that neither dies out
    return elite[0]


def _fittest(candidates: Iterable[Candidate], count: int) -> list[Candidate]:
    """Of equal costs only the first is kept: they are mostly copies, which would soon fill a population."""
    fittest: list[Candidate] = []
    for candidate in sorted(candidates, key=attrgetter("cost")):
        if not fittest or candidate.cost > fittest[-1].cost * (1 + 1e-12):
            fittest.append(candidate)
    return fittest[:count]


class _Colony:
    """The trails, and the ways of making solutions. Each way makes one even when out of time."""

    def __init__(self, problem: Problem, race: Race, rng: Rng, starts: Sequence[Candidate]) -> None:
        self._problem = problem
        self._race = race
        self._rng = rng
        self._record = np.inf
        self._record_iteration = 0
        self.trails = np.ones(problem.trail_shape)
        for start in starts:
            race.enter(start)

    def ants(self, count: int) -> list[Candidate]:
        return self._make(count, lambda: self._problem.build(self.trails, self._rng))

    def followers(self, leaders: Sequence[Candidate], count: int) -> list[Candidate]:
        return self._make(
            count, lambda: self._problem.retrace(self._pick(leaders).genes, self.trails, self._rng)
        )

    def children(self, parents: Sequence[Candidate], count: int) -> list[Candidate]:
        def child() -> Genes:
            mother, father = self._pick(parents), parents[int(self._rng.random() * len(parents))]
            genes = self._problem.cross(mother.genes, father.genes, self._rng)
            if mother is father or self._rng.random() < MUTATION_RATE:
                return self._problem.mutate(genes, self._rng)
            return genes

        return self._make(count, child)

    def next_generation(self, population: Sequence[Candidate]) -> list[Candidate]:
        founding = len(population) < BROOD // 2
        newcomers = self.ants(BROOD) if founding else self.children(population, BROOD)
        return _fittest([*newcomers, *population], POPULATION)

    def next_ants(self, best: Sequence[Candidate]) -> list[Candidate]:
        """One iteration of the ant system. It takes and returns the best so far, if there is one."""
        ants = _fittest(self.ants(BROOD), 1)
        best = _fittest([*ants, *best], 1)
        self.reinforce(best if self._race.iteration % 3 == 0 else ants)
        return best

    def reinforce(self, solutions: Sequence[Candidate], evaporation: float = EVAPORATION) -> None:
        self.trails *= 1 - evaporation
        for solution in solutions:
            self.trails.reshape(-1)[self._problem.choices(solution.genes)] += evaporation / len(solutions)
        np.clip(self.trails, self._problem.weakest_trail, 1, out=self.trails)

    def stalled(self, best: Candidate, patience: int = STALL_ITERATIONS) -> bool:
        """True once when the best has long stood still. The count then starts afresh."""
        if best.cost < self._record:
            self._record, self._record_iteration = best.cost, self._race.iteration
        if self._race.iteration - self._record_iteration < patience:
            return False
        self._record = np.inf
        return True

    def _pick(self, candidates: Sequence[Candidate]) -> Candidate:
        """The fitter of two drawn at random."""
        first, second = (candidates[int(self._rng.random() * len(candidates))] for _ in range(2))
        return first if first.cost <= second.cost else second

    def _make(self, count: int, make_genes: Callable[[], Genes]) -> list[Candidate]:
        made: list[Candidate] = []
        while len(made) < count and not (made and self._race.must_stop()):
            made.append(self._race.enter(self._problem.finish(make_genes(), self._rng)))
        return made
