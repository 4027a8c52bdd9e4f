import itertools
import math

import numpy as np
import pytest

from elastrain_planner.search.algorithms import BROOD, FOLLOWERS_A_TURN, ant_colony, gaacoa, genetic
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
            problem.cross(mother, father, rng),
            problem.mutate(mother, rng),
        ):
            before = length(distance, tour)
            finished = problem.finish(tour, rng)
            assert sorted(finished.genes) == list(range(count))
            assert finished.cost == length(distance, finished.genes) <= before
        follower = problem.follow(mother, trails, rng)
        assert sorted(follower.genes) == list(range(count))
        assert follower.cost == length(distance, follower.genes)


@pytest.mark.parametrize("search", SEARCHES)
def test_a_seed_repeats_a_tour(search):
    problem = TourProblem(scattered(50), local_search=False)
    first, again, other = (run(search, problem, 10, seed).best.genes.tolist() for seed in (1, 1, 2))
    assert first == again != other


class Spy(TourProblem):
    def __init__(self, distance):
        super().__init__(distance, local_search=False)
        self.trails_seen, self.finished, self.followed = [], 0, 0

    def build(self, trails, rng):
        self.trails_seen.append(trails.copy())
        return super().build(trails, rng)

    def follow(self, guide, trails, rng):
        self.followed += 1
        return super().follow(guide, trails, rng)

    def finish(self, genes, rng):
        self.finished += 1
        return super().finish(genes, rng)


@pytest.mark.parametrize("search", SEARCHES)
def test_an_iteration_is_the_same_work_for_every_algorithm(search):
    spy = Spy(scattered(30))
    run(search, spy, 12)
    assert bool(spy.followed) == (search is gaacoa)
    assert spy.finished + spy.followed / FOLLOWERS_A_TURN == 12 * BROOD


def test_the_population_lays_trails_that_stay_within_bounds():
    spy = Spy(scattered(30))
    run(gaacoa, spy, 60)
    founder, first_of_the_colony = spy.trails_seen[0], spy.trails_seen[BROOD]
    assert np.ptp(founder) == 0 < np.ptp(first_of_the_colony)
    assert np.min(spy.trails_seen) == spy.weakest_trail
    assert np.max(spy.trails_seen) == 1


def test_a_follower_takes_the_edges_that_have_trails():
    problem, rng = TourProblem(scattered(200), local_search=False), np.random.default_rng(0)
    guide, other = (run(genetic, TourProblem(scattered(200)), 1, seed).best.genes for seed in (0, 1))
    news = np.setdiff1d(problem.choices(other), problem.choices(guide))

    def taken(trails) -> int:
        return sum(
            np.isin(news, problem.choices(problem.follow(guide, trails, rng).genes)).sum() for _ in range(50)
        )

    laid = np.full(problem.trail_shape, problem.weakest_trail)
    laid.reshape(-1)[problem.choices(other)] = 1
    assert taken(laid) > 2 * taken(np.ones(problem.trail_shape))


def test_gaacoa_takes_turns_away_from_ants_that_fail():
    class LostAnts(Spy):
        def build(self, trails, rng):
            return rng.permutation(super().build(trails, rng))

    spy = LostAnts(scattered(100))
    run(gaacoa, spy, 40)
    assert len(spy.trails_seen) < 40 * BROOD / 6  # an even share is a third


def test_gaacoa_beats_the_genetic_algorithm_where_ants_do():
    problem = TourProblem(scattered(200), local_search=False)
    assert run(gaacoa, problem, 150).best.cost < 0.97 * run(genetic, problem, 150).best.cost
