import itertools
import math

import numpy as np
import pytest

from elastrain_planner.search.algorithms import BROOD, SCOUTS, ant_colony, gaacoa, genetic
from elastrain_planner.search.race import Race
from elastrain_planner.tours.problem import TourProblem

pytestmark = pytest.mark.slow
SEARCHES = [gaacoa, genetic, ant_colony]


def distances(points: np.ndarray) -> np.ndarray:
    return np.rint(np.linalg.norm(points[:, None] - points[None], axis=2)).astype(np.int32)


def scattered(count: int, seed: int = 0) -> np.ndarray:
    return distances(np.random.default_rng(seed).uniform(0, 1000, (count, 2)))


def length(distance: np.ndarray, tour) -> int:
    return int(distance[tour, np.roll(tour, 1)].sum())


def run(search, problem, iterations: int, seed: int = 0) -> Race:
    race = Race(math.inf, iterations)
    search(problem, race, np.random.default_rng(seed))
    return race


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("count", [4, 8])
def test_a_few_cities_are_solved_without_local_search(search, count):
    distance = scattered(count)
    optimum = min(length(distance, [0, *rest]) for rest in itertools.permutations(range(1, count)))
    assert run(search, TourProblem(distance, local_search=False), 120).best.cost == optimum


def test_gaacoa_solves_a_grid_of_144_cities():
    grid = 100 * np.array(list(itertools.product(range(12), repeat=2)))
    assert run(gaacoa, TourProblem(distances(grid)), 30).best.cost == 144 * 100


@pytest.mark.parametrize("count", [4, 5, 9, 60])
def test_every_operator_gives_a_tour_that_local_search_never_lengthens(count):
    distance, rng = scattered(count), np.random.default_rng(1)
    problem = TourProblem(distance)
    trails = rng.uniform(0.01, 1, problem.trail_shape)
    for _ in range(50):
        mother, father = rng.permutation(count), rng.permutation(count)
        for tour in (
            problem.build(trails, rng),
            problem.retrace(mother, trails, rng),
            problem.cross(mother, father, rng),
            problem.mutate(mother, rng),
        ):
            before = length(distance, tour)
            finished = problem.finish(tour, rng)
            assert sorted(finished.genes) == list(range(count))
            assert finished.cost == length(distance, finished.genes) <= before


@pytest.mark.parametrize("search", SEARCHES)
def test_a_seed_repeats_a_tour(search):
    problem = TourProblem(scattered(50), local_search=False)
    first, again, other = (run(search, problem, 10, seed).best.genes.tolist() for seed in (1, 1, 2))
    assert first == again != other


class Spy(TourProblem):
    def __init__(self, distance):
        super().__init__(distance, local_search=False)
        self.trails_seen, self.finished = [], 0

    def build(self, trails, rng):
        self.trails_seen.append(trails.copy())
        return super().build(trails, rng)

    def finish(self, genes, rng):
        self.finished += 1
        return super().finish(genes, rng)


@pytest.mark.parametrize("search", SEARCHES)
def test_an_iteration_is_the_same_work_for_every_algorithm(search):
    spy = Spy(scattered(30))
    run(search, spy, 12)
    assert spy.finished == 12 * BROOD + SCOUTS * (search is gaacoa)


def test_the_genetic_phase_seeds_trails_that_stay_within_bounds():
    spy = Spy(scattered(30))
    run(gaacoa, spy, 60)
    founder, first_of_the_colony = spy.trails_seen[0], spy.trails_seen[BROOD]
    assert np.ptp(founder) == 0 < np.ptp(first_of_the_colony)
    assert np.min(spy.trails_seen) == spy.weakest_trail
    assert np.max(spy.trails_seen) == 1


def test_gaacoa_does_not_leave_a_population_that_still_improves():
    problem = TourProblem(scattered(400))
    assert run(gaacoa, problem, 25).best.cost == run(genetic, problem, 25).best.cost


def test_gaacoa_hands_over_to_the_ants_where_they_do_better():
    problem = TourProblem(scattered(200), local_search=False)
    assert run(gaacoa, problem, 150).best.cost < 0.97 * run(genetic, problem, 150).best.cost
