"""A NumPy back end, and a network in memory. With them a job's workers are threads that start in no time."""

import itertools
import threading

import numpy as np

from elastrain_runtime.core.coordinator import Coordinator
from elastrain_runtime.core.errors import Declined, LinkLost
from elastrain_runtime.core.link import Link
from elastrain_runtime.core.member import Member
from elastrain_runtime.core.replica import Recipe, Result, Work
from elastrain_runtime.core.tree_sum import Tree, share_of
from elastrain_runtime.core.vectors import HostVectors


class Regression:
    """Least squares with momentum. `padding` makes a second sum long enough to be shared out."""

    variable_count, vectors = 2, HostVectors()

    def __init__(self, padding=0):
        self.state = [np.zeros(3, "float32"), np.zeros(3, "float32")]
        self.padding = padding
        self.before = lambda call: None

    def read(self, index):
        return self.state[index]

    def write(self, index, value):
        self.state[index] = value.copy()

    def compute(self, inputs):
        self.before("compute")
        x, y = inputs
        error = x @ self.state[0] - y
        return Result([error @ x, np.full(self.padding, error.sum(), "float32")], [error])

    def commit(self, total, inputs):
        self.before("commit")
        ends = total.sums[1][:1].sum() + total.sums[1][-1:].sum()
        velocity = np.float32(0.5) * self.state[1] + total.sums[0] + np.float32(0.01) * ends
        self.state = [self.state[0] - inputs[0] * velocity, velocity]
        return b"".join(rows[0].tobytes() for rows in total.rows)

    def learn_to_measure(self, recipe):
        pass

    def measure(self, inputs):
        self.before("measure")
        return [inputs[0] @ self.state[0]]


def work_of(step, parts, padding=0):
    """Rows of such unlike sizes that any other order of addition rounds otherwise. Some batches are short."""
    rng = np.random.default_rng(step)
    rows = int(rng.integers(1, 3 * parts))
    x = (rng.normal(size=(rows, 3)) * 10.0 ** rng.integers(-3, 1, (rows, 1))).astype("float32")
    y, spans = (
        rng.normal(size=rows).astype("float32"),
        [share_of(rows, parts, n) for n in range(min(parts, rows))],
    )
    return Work(
        Tree(parts, len(spans)),
        [(3, "float32"), (padding, "float32")],
        [[x[a:b], y[a:b]] for a, b in spans],
        [np.array(0.01, "float32")],
    )


class Wire:
    """One worker's view of the network."""

    _numbers = itertools.count()

    def __init__(self, listeners):
        self._listeners, self.links, self.is_cut = listeners, [], False

    def listen(self, on_link):
        self._listeners[address := str(next(self._numbers))] = self, on_link
        return address

    def dial(self, address, hello):
        other, on_link = self._listeners[address]
        if self.is_cut or other.is_cut:
            raise LinkLost("no route")
        near, far = Link.pair()
        self.links.append(near), other.links.append(far)
        threading.Thread(target=on_link, args=(hello, far), daemon=True).start()
        return near

    def cut(self):
        self.is_cut = True
        for link in self.links:
            link.close()


class Added:
    def __init__(self, group, worker_id, load):
        self.id, self.wire, self.declined, self.replica = worker_id, Wire(group.listeners), None, None

        def load_and_keep(recipe):
            self.replica = load(recipe)
            return self.replica

        self.member = Member(worker_id, self.wire, load_and_keep, group.silence)
        link = self.wire.dial(group.address, {"worker_id": worker_id, "address": self.member.address})
        self.thread = threading.Thread(target=self._serve, args=[link], daemon=True)
        self.thread.start()

    def _serve(self, link):
        try:
            self.member.serve(link)
        except Declined as why:
            self.declined = str(why)
        except Killed:
            pass
        finally:
            self.wire.cut()


class Killed(Exception):
    pass


class Group:
    def __init__(
        self,
        load=lambda recipe: Regression(recipe.fields["padding"]),
        silence=30.0,
        exact=True,
        of_other_types=False,
    ):
        self.listeners, self.silence, self.added, self._load = {}, silence, [], load
        self.changed = threading.Event()
        self.coordinator = Coordinator(silence, exact, self.changed.set)
        self.wire = Wire(self.listeners)
        self.address = self.wire.listen(
            lambda hello, link: self.coordinator.admit(
                hello["worker_id"], hello["address"], link, of_other_types
            )
        )

    def begin(self, parts, padding=0):
        self.replica = Regression(padding)
        self.coordinator.begin(self.replica, Recipe({"padding": padding}, []), parts)
        self.coordinator.teach_measuring(Recipe({}, []))

    def add(self):
        self.added.append(added := Added(self, len(self.added) + 1, self._load))
        return added

    def add_and_wait(self):
        added = self.add()
        while added.id not in self.coordinator.ready_ids:
            assert added.thread.is_alive(), added.declined
            self.changed.wait(1)
            self.changed.clear()
        return added

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.wire.cut()
        for added in self.added:
            added.thread.join(10)
            assert not added.thread.is_alive()
