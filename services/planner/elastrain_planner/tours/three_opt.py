"""Shortens a tour by exchanging two or three of its edges, until no exchange among near cities helps."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from elastrain_planner.search.kernel import kernel

Ints = NDArray[np.int64]
NEIGHBOURS_TRIED = 8


class Tour(NamedTuple):
    distance: NDArray[np.int32]
    near: Ints  # [city, rank]
    cities: Ints
    position: Ints
    waiting: Ints  # a stack of the cities to look at; its last item is its height
    is_waiting: Ints


@kernel
def shorten(tour: Tour) -> None:
    count = len(tour.cities)
    tour.waiting[count] = 0
    for index in range(count):
        tour.position[tour.cities[index]] = index
        tour.is_waiting[tour.cities[index]] = 0
        _wake(tour, tour.cities[index])
    _exchange_until_none_waits(tour)


@kernel
def shorten_changes(tour: Tour, earlier: Ints) -> None:
    """Starts only where the tour lacks an edge of an `earlier` one. Its positions must be up to date."""
    count = len(earlier)
    for index in range(count):
        a, b = earlier[index - 1], earlier[index]
        if _next(tour, a, 1) != b and _next(tour, b, 1) != a:
            _wake(tour, a)
            _wake(tour, b)
    _exchange_until_none_waits(tour)


@kernel
def _exchange_until_none_waits(tour: Tour) -> None:
    count = len(tour.cities)
    while tour.waiting[count]:
        tour.waiting[count] -= 1
        city = tour.waiting[tour.waiting[count]]
        tour.is_waiting[city] = 0
        for way in range(-1, 2, 2):
            if _exchange_from(tour, city, way):
                break


@kernel
def _exchange_from(tour: Tour, a: int, way: int) -> bool:
    """Breaks the edge a-b, joins b-c, breaks c-d, and closes the tour at once or after d-e and e-f."""
    distance = tour.distance
    tried = min(NEIGHBOURS_TRIED, tour.near.shape[1])
    b = _next(tour, a, way)
    for c in tour.near[b, :tried]:
        gain_at_c = distance[a, b] - distance[b, c]
        if gain_at_c <= 0:
            break
        for side in range(-1, 2, 2):
            d = _next(tour, c, way * side)
            if d == b:
                continue
            gain_at_d = gain_at_c + distance[c, d]
            if side < 0 and gain_at_d > distance[d, a]:
                _reverse(tour, a, b, d, c)
                return True
            for e in tour.near[d, :tried]:
                gain_at_e = gain_at_d - distance[d, e]
                if gain_at_e <= 0:
                    break
                if e != c and _close(tour, a, b, c, d, e, way, side, gain_at_e):
                    return True
    return False


@kernel
def _close(tour: Tour, a: int, b: int, c: int, d: int, e: int, way: int, side: int, gain: int) -> bool:
    distance = tour.distance
    inside = _between(tour, b, e, c, way)
    if side < 0:
        f = _next(tour, e, way if inside else -way)
        if e != a and f != d and gain + distance[e, f] > distance[f, a]:
            _reverse(tour, a, b, d, c)
            _reverse(tour, a, d, f, e)
            return True
    elif inside:
        f = _next(tour, e, way)
        if gain + distance[e, f] > distance[f, a]:  # the two stretches change places
            _reverse(tour, a, b, c, d)
            _reverse(tour, a, c, f, e)
            _reverse(tour, c, e, b, d)
            return True
        f = _next(tour, e, -way)
        if e != b and gain + distance[e, f] > distance[f, a]:  # each is reversed where it is
            _reverse(tour, a, b, f, e)
            _reverse(tour, b, e, c, d)
            return True
    return False


@kernel
def _next(tour: Tour, city: int, way: int) -> int:
    index = tour.position[city] + way
    return int(tour.cities[0 if index == len(tour.cities) else index])


@kernel
def _between(tour: Tour, first: int, city: int, last: int, way: int) -> bool:
    to_city = (tour.position[city] - tour.position[first]) * way
    to_last = (tour.position[last] - tour.position[first]) * way
    count = len(tour.cities)
    return bool(to_city + count * (to_city < 0) <= to_last + count * (to_last < 0))


@kernel
def _reverse(tour: Tour, before: int, first: int, last: int, behind: int) -> None:
    """Turns the path before, first ... last, behind into before, last ... first, behind."""
    for city in (before, first, last, behind):
        _wake(tour, city)
    count = len(tour.cities)
    if tour.cities[tour.position[first] - 1] != before:
        first, last = last, first
    left, right = tour.position[first], tour.position[last]
    length = (right - left) % count + 1
    if 2 * length > count:  # reversing the rest gives the same cycle
        left, right, length = (right + 1) % count, (left - 1) % count, count - length
    for _ in range(length // 2):
        tour.cities[left], tour.cities[right] = tour.cities[right], tour.cities[left]
        tour.position[tour.cities[left]], tour.position[tour.cities[right]] = left, right
        left = left + 1 if left + 1 < count else 0
        right = right - 1 if right else count - 1


@kernel
def _wake(tour: Tour, city: int) -> None:
    if not tour.is_waiting[city]:
        tour.is_waiting[city] = 1
        tour.waiting[tour.waiting[-1]] = city
        tour.waiting[-1] += 1
