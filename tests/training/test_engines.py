"""What `Engine` promises. A new engine joins `ENGINES`, and has to pass all of it. None needs TensorFlow."""

import contextlib
import os
import sys

import numpy as np
import pytest

from elastrain.training.engine import ALIGNMENT_BYTES, LinkError, aligned_empty
from tests.training.engines import in_threads, over_gloo

ENGINES = [in_threads, over_gloo]
ARRAYS = [((0,), "f4"), ((1,), "u1"), ((7,), "f2"), ((3, 5), "i8"), ((5,), "f8"), ((300_001,), "f4")]


def noise(shape, dtype, *key):
    """Any bits at all, so NaNs with payloads and denormal numbers too. It cannot be written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(key).bytes(size), dtype).reshape(shape)


def is_same(found, expected):
    return (found.shape, found.dtype, found.tobytes()) == (expected.shape, expected.dtype, expected.tobytes())


def moves_everything(engine):
    """The calls that did not."""
    rank, ranks, checks = engine.rank, range(engine.size), []
    for shape, dtype in ARRAYS:
        row, rows = noise(shape, dtype, rank), np.stack([noise(shape, dtype, rank, to) for to in ranks])
        data, sent = row.copy(), rows.copy()
        gathered, received = engine.all_gather(row), engine.all_to_all(sent)
        engine.broadcast(data)
        assert gathered.flags.writeable and received.flags.writeable
        assert not np.shares_memory(received, sent)
        checks += [
            ("all_gather", gathered, np.stack([noise(shape, dtype, each) for each in ranks])),
            ("all_to_all", received, np.stack([noise(shape, dtype, each, rank) for each in ranks])),
            ("broadcast", data, noise(shape, dtype, 0)),
            ("what was sent", sent, rows),
        ]
    # Only now, since a later call must not disturb an earlier result.
    return [(name, found.shape) for name, found, expected in checks if not is_same(found, expected)]


def calls_that_fail(engine):
    """Rank 0 is missing, which each of them needs. The first failure leaves the engine useless."""
    failed = []
    for name in ("all_to_all", "all_gather", "broadcast"):
        try:
            getattr(engine, name)(np.zeros((engine.size, 2)))
        except LinkError:
            failed.append(name)
    return len(failed)


def first_is_silent(engine):
    return calls_that_fail(engine) if engine.rank else None


def first_dies(engine):
    with contextlib.suppress(LinkError):
        engine.all_gather(np.zeros(1))  # so that it dies only once all are connected
    assert "tensorflow" not in sys.modules
    return calls_that_fail(engine) if engine.rank else os._exit(0)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("run", ENGINES)
def test_each_call_moves_the_bytes_that_it_should(run, size):
    assert run(size, moves_everything) == [[]] * size


@pytest.mark.parametrize("run", ENGINES)
def test_a_silent_member_fails_the_others_calls(run):
    assert run(3, first_is_silent, timeout_seconds=0.5) == [None, 3, 3]


@pytest.mark.parametrize("run", [each for each in ENGINES if each is not in_threads])
def test_a_dead_member_is_noticed_without_waiting_for_the_timeout(run):
    assert run(3, first_dies, timeout_seconds=3600) == [None, 3, 3]


def test_large_memory_is_used_again_but_only_once_no_view_of_it_is_left():
    view = aligned_empty((2**24,), "f4")[:4].view("u1")
    view[:] = 7
    other = aligned_empty((2**24,), "f4")
    assert not np.shares_memory(view, other)

    del view

    again = aligned_empty((2**24,), "f4")
    assert again[:4].tobytes() == bytes([7] * 16)
    assert again.ctypes.data % ALIGNMENT_BYTES == 0
