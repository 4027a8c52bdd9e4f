"""Small clusters for the policy, and a job manager in miniature that carries out its changes."""

from dataclasses import replace
from itertools import count

from elastrain_gpu_expander.policy import decide
from elastrain_gpu_expander.snapshot import Device, Job, Node, Snapshot, User, Worker
from elastrain_gpu_expander.speeds import Shape, Speeds

NOON = 43200.0
ALL_FOUR = ("n/0", "n/1", "n/2", "n/3")

_worker_ids = count(1)


def node(name="n", gpus=4, cpus=64, kind="T4", draining=False):
    return Node(name, cpus, tuple(Device(f"{name}/{index}", kind, 16) for index in range(gpus)), draining)


def job(name, user, low=1, high=None, holds=(), **fields):
    workers = tuple(Worker(next(_worker_ids), device.split("/")[0], (device,)) for device in holds)
    defaults = {"logical_workers": high or low, "resumable": True, "waiting_since": NOON}
    return Job(name, user, low, high or low, **defaults | fields, workers=workers)


def measured(seconds, kind="T4"):
    """Step times by workers on one node, or by (workers, nodes)."""
    keys = {key: key if isinstance(key, tuple) else (key, 1) for key in seconds}
    return Speeds({Shape(kind, *keys[key]): value for key, value in seconds.items()})


def cluster(*things, **users):
    jobs = tuple(each for each in things if isinstance(each, Job))
    nodes = tuple(each for each in things if isinstance(each, Node))
    return Snapshot({each.user: User() for each in jobs} | users, nodes, jobs)


def carried_out(snapshot, changes, now=NOON):
    """The next snapshot: warned workers are gone, and the changes have been made."""
    jobs = []
    for each in snapshot.jobs:
        change = changes[each.id]
        workers = [replace(worker, stopping=worker.id in change.stop) for worker in each.staying]
        for place in change.start:
            workers.append(
                Worker(next(_worker_ids), place.node, tuple(device.id for device in place.devices))
            )
            each = replace(each, sized_at=now, held_since=each.held_since if each.workers else now)
            if each.exact and place.devices:
                each = replace(each, device_type=place.devices[0].type)
        if each.workers and not workers:
            each = replace(each, waiting_since=now, device_seconds=1.0)
        jobs.append(replace(each, workers=tuple(workers)))
    return replace(snapshot, jobs=tuple(jobs))


def settled(snapshot, now=NOON, check=lambda before, changes, after: None):
    for _ in range(30):
        changes = decide(snapshot, now)
        after = carried_out(snapshot, changes, now)
        check(snapshot, changes, after)
        if after == snapshot:
            return snapshot
        snapshot = after
    raise AssertionError("the policy never settles")


def sizes(snapshot, now=NOON):
    return {each.id: len(each.workers) for each in settled(snapshot, now).jobs}


def nodes_of(snapshot, now=NOON):
    return {each.id: sorted(worker.node for worker in each.workers) for each in settled(snapshot, now).jobs}
