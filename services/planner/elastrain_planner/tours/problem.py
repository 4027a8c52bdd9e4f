"""Tours for the search core. The genes are the cities in order, and each edge has a trail."""

import numpy as np
from numpy.typing import NDArray

from elastrain_planner.search.algorithms import Genes, Rng
from elastrain_planner.search.kernel import Dice, below, kernel, new_dice, uniform
from elastrain_planner.search.race import Candidate
from elastrain_planner.tours.three_opt import Ints, Tour, shorten, shorten_changes

NEIGHBOURS = 20
LONGEST_MUTATION = 50
MOST_NEW_EDGES = 20  # that a follower chooses freely

Floats = NDArray[np.float64]


class TourProblem:
    """For a symmetric table of whole distances between 4 or more cities."""

    def __init__(self, distance: NDArray[np.int32], local_search: bool = True) -> None:
        count = len(distance)
        self._distance = np.ascontiguousarray(distance, np.int32)
        self._local_search = local_search
        others = np.where(np.eye(count, dtype=bool), np.inf, distance)
        self._near = np.argsort(others, axis=1, kind="stable")[:, : min(NEIGHBOURS, count - 1)].copy()
        self._appeal = (np.take_along_axis(others, self._near, axis=1) + 0.1) ** -2
        # Edges to far cities share the last column, which no ant reads.
        self._rank = np.full((count, count), self._near.shape[1])
        np.put_along_axis(self._rank, self._near, np.arange(self._near.shape[1]), axis=1)
        self.trail_shape = (count, self._near.shape[1] + 1)
        self.weakest_trail = 1 / (2 * count)

    def build(self, trails: Floats, rng: Rng) -> Genes:
        tour = self._workspace(np.empty(len(self._near), np.int64))
        _walk(tour, trails, self._appeal, new_dice(rng))
        return tour.cities

    def follow(self, guide: Genes, trails: Floats, rng: Rng) -> Candidate:
        tour = self._workspace(np.empty_like(guide))
        _follow(tour, guide, trails, self._appeal, np.empty((len(guide), 2), np.int64), new_dice(rng))
        if self._local_search:
            shorten_changes(tour, guide)
        return Candidate(tour.cities, _length(self._distance, tour.cities))

    def cross(self, mother: Genes, father: Genes, rng: Rng) -> Genes:
        tour = self._workspace(np.empty_like(mother))
        _recombine(tour, mother, father, np.empty((len(mother), 4), np.int64), new_dice(rng))
        return tour.cities

    def mutate(self, genes: Genes, rng: Rng) -> Genes:
        """A double bridge: three short stretches in a row are put in the opposite order."""
        cities = np.roll(genes, rng.integers(len(genes)))
        i, j, k = np.cumsum(rng.integers(1, min(LONGEST_MUTATION, len(genes) // 3) + 1, 3))
        return np.concatenate([cities[j:k], cities[i:j], cities[:i], cities[k:]])

    def finish(self, genes: Genes, rng: Rng) -> Candidate:
        if self._local_search:
            shorten(self._workspace(genes))
        return Candidate(genes, _length(self._distance, genes))

    def choices(self, genes: Genes) -> Ints:
        indexes = np.empty(2 * len(genes), np.int64)
        _list_edges(genes, self._rank, self.trail_shape[1], indexes)
        return indexes

    def _workspace(self, cities: Genes) -> Tour:
        count = len(cities)
        position, is_waiting = np.zeros(count, np.int64), np.zeros(count, np.int64)
        return Tour(self._distance, self._near, cities, position, np.zeros(count + 1, np.int64), is_waiting)


@kernel
def _length(distance: NDArray[np.int32], cities: Ints) -> float:
    total = 0.0
    for index in range(len(cities)):
        total += distance[cities[index - 1], cities[index]]
    return total


@kernel
def _list_edges(cities: Ints, rank: Ints, columns: int, indexes: Ints) -> None:
    for index in range(len(cities)):
        a, b = cities[index - 1], cities[index]
        indexes[2 * index] = a * columns + rank[a, b]
        indexes[2 * index + 1] = b * columns + rank[b, a]


@kernel
def _walk(tour: Tour, trails: Floats, appeal: Floats, dice: Dice) -> None:
    city = _start(tour, dice)
    for step in range(1, len(tour.cities)):
        city = _visit(tour, step, _follow_trails(tour, trails, appeal, city, step, dice))


@kernel
def _follow(tour: Tour, guide: Ints, trails: Floats, appeal: Floats, links: Ints, dice: Dice) -> None:
    """Goes by the trails until it has a few edges that the guide lacks, then by the guide where it can."""
    count = len(guide)
    for index in range(count):
        links[guide[index], 0], links[guide[index - 1], 1] = guide[index - 1], guide[index]
    city = _start(tour, dice)
    edges_to_choose = 1 + below(dice, MOST_NEW_EDGES)
    for step in range(1, count):
        chosen = -1
        if edges_to_choose <= 0:
            first = below(dice, 2)
            for attempt in range(2):
                if tour.position[links[city, first ^ attempt]] >= step:
                    chosen = links[city, first ^ attempt]
        if chosen < 0:
            chosen = _follow_trails(tour, trails, appeal, city, step, dice)
            edges_to_choose -= chosen != links[city, 0] and chosen != links[city, 1]
        city = _visit(tour, step, chosen)


@kernel
def _follow_trails(tour: Tour, trails: Floats, appeal: Floats, city: int, step: int, dice: Dice) -> int:
    total = 0.0
    for rank in range(appeal.shape[1]):
        total += trails[city, rank] * appeal[city, rank] * (tour.position[tour.near[city, rank]] >= step)
    left, chosen = uniform(dice) * total, -1
    for rank in range(appeal.shape[1]):
        if left >= 0 and tour.position[tour.near[city, rank]] >= step:
            left, chosen = left - trails[city, rank] * appeal[city, rank], tour.near[city, rank]
    return chosen if chosen >= 0 else _nearest_unvisited(tour, city, step)


@kernel
def _recombine(tour: Tour, mother: Ints, father: Ints, links: Ints, dice: Dice) -> None:
    """Follows the father's edges for a stretch, then the mother's; the other's where those are taken."""
    count = len(mother)
    for index in range(count):
        links[mother[index], 0], links[mother[index - 1], 1] = mother[index - 1], mother[index]
        links[father[index], 2], links[father[index - 1], 3] = father[index - 1], father[index]
    city = _start(tour, dice)
    switch = below(dice, count // 2)
    for step in range(1, count):
        chosen = -1
        first = 2 * (step <= switch) + below(dice, 2)
        for attempt in range(4):
            if chosen < 0 and tour.position[links[city, first ^ attempt]] >= step:
                chosen = links[city, first ^ attempt]
        city = _visit(tour, step, chosen if chosen >= 0 else _nearest_unvisited(tour, city, step))


@kernel
def _start(tour: Tour, dice: Dice) -> int:
    """While a tour is built, the cities not yet visited fill the rest of it."""
    for city in range(len(tour.cities)):
        tour.cities[city] = tour.position[city] = city
    first = below(dice, len(tour.cities))
    tour.cities[0], tour.cities[first] = first, 0
    tour.position[first], tour.position[0] = 0, first
    return first


@kernel
def _visit(tour: Tour, step: int, city: int) -> int:
    displaced, index = tour.cities[step], tour.position[city]
    tour.cities[index], tour.position[displaced] = displaced, index
    tour.cities[step], tour.position[city] = city, step
    return city


@kernel
def _nearest_unvisited(tour: Tour, city: int, step: int) -> int:
    for other in tour.near[city]:
        if tour.position[other] >= step:
            return int(other)
    nearest = tour.cities[step]
    for other in tour.cities[step:]:
        if tour.distance[city, other] < tour.distance[city, nearest]:
            nearest = other
    return int(nearest)
