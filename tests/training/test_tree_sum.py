import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastrain.training.gloo_engine import GlooEngine, LinkError
from elastrain.training.tree_sum import finish_sum, share_of, subtrees_of, sum_subtrees


class ThreadEngine:
    def __init__(self, rank, table, barrier):
        self.rank, self.size, self._table, self._barrier = rank, len(table), table, barrier

    def all_gather(self, row):
        self._table[self.rank] = row.copy()
        self._barrier.wait()
        rows = np.stack(self._table)
        self._barrier.wait()
        return rows

    def all_to_all(self, rows):
        return self.all_gather(rows)[:, self.rank].copy()


def vectors(parts, length):
    """Of such unlike sizes that any other order of addition rounds otherwise."""
    rng = np.random.default_rng(0)
    return (rng.normal(size=(parts, length)) * 10.0 ** rng.integers(-4, 4, (parts, length))).astype("float32")


def total(parts, length, engine):
    mine = sum_subtrees(parts, engine.size, engine.rank, lambda part: vectors(parts, length)[part])
    return finish_sum(parts, mine, engine)


def alone(parts, length):
    return sum_subtrees(parts, 1, 0, lambda part: vectors(parts, length)[part])[0]


@given(st.data(), st.integers(1, 17), st.integers(1, 40))
def test_the_sum_has_the_same_bits_on_any_number_of_workers(data, parts, length):
    size = data.draw(st.integers(1, parts))
    table, barrier = [None] * size, threading.Barrier(size)

    with ThreadPoolExecutor(size) as pool:
        sums = list(
            pool.map(lambda rank: total(parts, length, ThreadEngine(rank, table, barrier)), range(size))
        )

    assert {each.tobytes() for each in sums} == {alone(parts, length).tobytes()}
    np.testing.assert_allclose(
        sums[0], vectors(parts, length).astype(float).sum(axis=0), rtol=1e-3, atol=1e-2
    )


def test_these_vectors_would_reveal_another_order():
    assert alone(8, 40).tobytes() != sum(vectors(8, 40)).tobytes()


@given(st.integers(0, 100), st.integers(1, 20))
def test_shares_cover_everything_once_and_differ_by_at_most_one(count, shares):
    spans = [share_of(count, shares, index) for index in range(shares)]
    assert [item for span in spans for item in range(*span)] == list(range(count))
    assert {stop - start for start, stop in spans} <= {count // shares, count // shares + 1}


def test_a_worker_holds_few_subtrees_however_many_parts_it_has():
    assert max(len(subtrees_of(1024, size, rank)) for size in (3, 7, 100) for rank in range(size)) <= 2 * 10


def _gloo_member(rank, size, addresses, barrier, results):
    def swap(own):
        addresses[rank] = own
        barrier.wait()
        return [addresses[each] for each in range(size)]

    engine = GlooEngine(rank, size, "127.0.0.1", swap, 30)
    state = np.full(100_001, rank + 5, np.uint8)
    engine.broadcast(state)
    summed = total(5, 1001, engine).tobytes()
    barrier.wait()
    if rank == 1:
        os._exit(0)
    with pytest.raises(LinkError):
        total(5, 1001, engine)
    results[rank] = set(state.tolist()), summed


def test_gloo_gives_the_same_sum_and_notices_a_dead_member():
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        addresses, results, barrier = manager.dict(), manager.dict(), context.Barrier(3)
        members = [
            context.Process(target=_gloo_member, args=(r, 3, addresses, barrier, results)) for r in range(3)
        ]
        for member in members:
            member.start()
        for member in members:
            member.join()
        assert dict(results) == dict.fromkeys([0, 2], ({5}, alone(5, 1001).tobytes()))
