"""Each engine as a function that runs `work(engine)` in every member of a group, and returns the results."""

import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from elastrain.training.engine import LinkError
from elastrain.training.gloo_engine import GlooEngine
from tests.support.tools import ROOT


class ThreadEngine:
    def __init__(self, rank, table, barrier):
        self.rank, self.size, self._table, self._barrier = rank, len(table), table, barrier

    def all_gather(self, row):
        self._table[self.rank] = row.copy()
        try:
            self._barrier.wait()
            rows = np.stack(self._table)
            self._barrier.wait()
        except threading.BrokenBarrierError:
            raise LinkError("a member is gone or silent") from None
        return rows

    def all_to_all(self, rows):
        return self.all_gather(rows)[:, self.rank].copy()

    def broadcast(self, data):
        first = self.all_gather(data)[0]
        if self.rank:
            data[...] = first


def in_threads(size, work, timeout_seconds=60):
    table, barrier = [None] * size, threading.Barrier(size, timeout=timeout_seconds)
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: work(ThreadEngine(rank, table, barrier)), range(size)))


def over_gloo(size, work, timeout_seconds=60):
    """In processes, since Gloo holds the GIL. The result of one that has died is None."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    members = [subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, **pipes) for _ in range(size)]
    try:
        for rank, member in enumerate(members):
            _send((rank, size, work, timeout_seconds), member.stdin)
        addresses = [_receive(member.stdout) for member in members]
        for member in members:
            _send(addresses, member.stdin)
        return [_receive(member.stdout) for member in members]
    finally:
        for member in members:
            member.kill()
            member.communicate()


def _send(value, pipe):
    pickle.dump(value, pipe)
    pipe.flush()


def _receive(pipe):
    return pickle.load(pipe) if pipe.peek(1) else None


def _gloo_member(orders, replies):
    def swap_addresses(own):
        _send(own, replies)
        return _receive(orders)

    rank, size, work, timeout_seconds = _receive(orders)
    engine = GlooEngine(rank, size, "127.0.0.1", swap_addresses, timeout_seconds)
    _send(work(engine), replies)
    orders.read()  # the others may still need what this one has sent


if __name__ == "__main__":
    _gloo_member(sys.stdin.buffer, sys.stdout.buffer)
