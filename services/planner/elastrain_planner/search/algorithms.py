"""A genetic algorithm, an ant colony, and GAACOA, their hybrid.

All three take `BROOD` turns in an iteration, and share their ants, crossover, mutation and local search.
A turn makes one solution, or in GAACOA a few followers, which together take about as long.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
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
FOLLOWERS_A_TURN = 4
ELITE = 8  # a turn succeeds by adding to this many best
MEMORY = 0.9  # the share of past turns that still counts after an iteration
TRAIL_LAYERS = 4  # the members that lay trails in an iteration
CHAMPIONS = 8
SEEDING = 0.5  # the share of a new round's trails that the champions lay
ROUND_PATIENCE = 30  # iterations without a gain; a plain search waits longer, as it can only start afresh

Genes = NDArray[np.int64]
Rng = np.random.Generator


class Problem(Protocol):
    """A solution is a set of choices, such as a city's neighbour or a task's VM type. Each has a trail."""

    trail_shape: tuple[int, int]
    weakest_trail: float  # the strongest is 1

    def build(self, trails: NDArray[np.float64], rng: Rng) -> Genes:
        """An ant's walk: it favours choices that look good and have strong trails."""

    def follow(self, guide: Genes, trails: NDArray[np.float64], rng: Rng) -> Candidate:
        """An ant that keeps most of a finished solution, and makes a few of its choices anew by the trails.

        Since the rest is good already, it needs only a brief local search.
        """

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
    """One population lays the trails, and is renewed by children, by ants and by followers.

    A population that stalls is joined by the champions of earlier rounds. When it stalls again, a new round
    starts from their trails.
    """
    colony = _Colony(problem, race, rng, starts)
    mix = _Mix(colony, rng)
    population = list(starts)
    champions: list[Candidate] = []
    have_joined = True
    while race.next_iteration():
        if len(population) < BROOD // 2:
            population = colony.next_generation(population)
            colony.reinforce(population, evaporation=1)
        else:
            population = mix.next_generation(population)
        if not colony.stalled(population[0], ROUND_PATIENCE):
            continue
        # Champions join only now. In a young population they would leave no room for anything new.
        if not have_joined:
            champions = _fittest([population[0], *champions], CHAMPIONS)
            population, have_joined = _fittest([*champions, *population], POPULATION), True
        else:
            champions = _fittest([population[0], *champions], CHAMPIONS)
            population, have_joined = [], False
            colony.trails[:] = 1
            colony.reinforce(champions, SEEDING)


class _Mix:
    """Shares the turns among children, ants and followers, each in step with its recent success.

    Children spread what is good, and so make the members alike. A follower replaces only its own guide, so it
    improves a member and leaves the population as varied as it was. Ants bring what no member has.
    """

    def __init__(self, colony: "_Colony", rng: Rng) -> None:
        self._colony = colony
        self._rng = rng
        self._turns, self._successes = np.zeros((2, 3))

    def next_generation(self, population: Sequence[Candidate]) -> list[Candidate]:
        colony = self._colony
        colony.reinforce([colony.pick(population) for _ in range(TRAIL_LAYERS)])
        rates = (self._successes + 0.05) / (self._turns + 1)  # a way that is seldom tried gets another chance
        turns = self._rng.multinomial(BROOD, rates / rates.sum())
        bred, walked, followed = turns.tolist()
        members, followers = colony.followed(population, followed * FOLLOWERS_A_TURN)
        broods = (colony.children(members, bred), colony.ants(walked), followers)
        survivors = _fittest([*broods[0], *broods[1], *members], POPULATION)
        # What only equals a member is mostly its copy, and no success.
        old_costs = {member.cost for member in population}
        elite = {member for member in survivors[:ELITE] if member.cost not in old_costs}
        self._turns = MEMORY * self._turns + turns
        self._successes = MEMORY * self._successes + [len(elite.intersection(brood)) for brood in broods]
        return survivors


def _fittest(candidates: Iterable[Candidate], count: int) -> list[Candidate]:
    """Of equal costs only the first is kept: they are mostly copies, which would soon fill a population."""
    fittest: list[Candidate] = []
    for candidate in sorted(candidates, key=attrgetter("cost")):
        if not fittest or candidate.cost > fittest[-1].cost * (1 + 1e-12):
            fittest.append(candidate)
    return fittest[:count]


class _Colony:
    """The trails, and the ways of making solutions. Ants and children make one even when out of time."""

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

    def followed(
        self, population: Sequence[Candidate], count: int
    ) -> tuple[list[Candidate], list[Candidate]]:
        """The population in which followers have replaced the guides that they beat, and those followers."""
        members, winners = list(population), []
        for place in self._rng.integers(len(members), size=count).tolist():
            if self._race.must_stop():
                break
            follower = self._race.enter(self._problem.follow(members[place].genes, self.trails, self._rng))
            if follower.cost < members[place].cost and all(follower.cost != each.cost for each in members):
                members[place] = follower
                winners.append(follower)
        return members, winners

    def children(self, parents: Sequence[Candidate], count: int) -> list[Candidate]:
        def child() -> Genes:
            mother, father = self.pick(parents), parents[int(self._rng.random() * len(parents))]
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

    def pick(self, candidates: Sequence[Candidate]) -> Candidate:
        """The fitter of two drawn at random."""
        first, second = (candidates[int(self._rng.random() * len(candidates))] for _ in range(2))
        return first if first.cost <= second.cost else second

    def _make(self, count: int, make_genes: Callable[[], Genes]) -> list[Candidate]:
        made: list[Candidate] = []
        while len(made) < count and not (made and self._race.must_stop()):
            made.append(self._race.enter(self._problem.finish(make_genes(), self._rng)))
        return made
