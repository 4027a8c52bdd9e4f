import weakref

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from elastrain.training.sparse_gradients import Slices, joined, merged
from elastrain.training.tree_sum import Sum, finish_sum, share_of, subtrees_of, sum_subtrees
from tests.training.engines import in_threads


def vectors(parts, length):
    """Of such unlike sizes that any other order of addition rounds otherwise."""
    rng = np.random.default_rng(0)
    return (rng.normal(size=(parts, length)) * 10.0 ** rng.integers(-4, 4, (parts, length))).astype("float32")


def pairwise(rows):
    """The tree of additions. Checkpoints resume to the same bits only as long as it stays so."""
    middle = (len(rows) + 1) // 2
    return rows[0] if len(rows) == 1 else pairwise(rows[:middle]) + pairwise(rows[middle:])


def slices_of(part):
    """For two tables. Some parts have none."""
    counts = [(part % 3, (2,)), (1, ())]
    return [Slices(np.arange(n) + part, np.full((n, *shape), part, "float32")) for n, shape in counts]


@given(st.data(), st.integers(1, 17), st.lists(st.integers(0, 40), min_size=1, max_size=3))
def test_the_sum_has_the_same_bits_on_any_number_of_workers(data, parts, lengths):
    rows = vectors(parts, sum(lengths))
    rows.flags.writeable = False

    def total(engine):
        def sum_of(part):
            return Sum(np.split(rows[part], np.cumsum(lengths)[:-1]), [slices_of(part)])

        mine = sum_subtrees(parts, engine.size, engine.rank, sum_of)
        return finish_sum(parts, mine, engine) if engine.size > 1 else mine[0]

    for found in in_threads(data.draw(st.integers(1, parts)), total):
        assert [len(piece) for piece in found.pieces] == lengths
        assert np.concatenate(found.pieces).tobytes() == pairwise(rows).tobytes()
        np.testing.assert_equal(found.slices, [slices_of(part) for part in range(parts)])


def test_these_vectors_would_reveal_another_order():
    assert pairwise(vectors(8, 40)).tobytes() != sum(vectors(8, 40)).tobytes()


def test_a_part_is_let_go_once_it_has_been_added():
    made, most_alive = [], 0

    def sum_of(part):
        nonlocal most_alive
        made.append(weakref.ref(piece := np.ones(3)))
        most_alive = max(most_alive, sum(each() is not None for each in made))
        return Sum([piece], [[]])

    assert sum_subtrees(64, 1, 0, sum_of)[0].pieces[0].tolist() == [64] * 3
    assert most_alive == 2


def test_slices_are_joined_in_order_or_merged_by_their_occurrence():
    parts = [
        Slices(np.array([7, 2, 7]), np.array([1.0, 2, 4])),
        Slices(np.array([7, 3]), np.array([8.0, 16])),
    ]

    np.testing.assert_equal(tuple(joined(parts)), ([7, 2, 7, 7, 3], [1, 2, 4, 8, 16]))
    np.testing.assert_equal(tuple(merged(parts)), ([2, 3, 7, 7], [2, 16, 9, 4]))


@given(st.integers(0, 100), st.integers(1, 20))
def test_shares_cover_everything_once_and_differ_by_at_most_one(count, shares):
    spans = [share_of(count, shares, index) for index in range(shares)]
    assert [item for span in spans for item in range(*span)] == list(range(count))
    assert {stop - start for start, stop in spans} <= {count // shares, count // shares + 1}


def test_a_worker_holds_few_subtrees_however_many_parts_it_has():
    assert max(len(subtrees_of(1024, size, rank)) for size in (3, 7, 100) for rank in range(size)) <= 2 * 10
