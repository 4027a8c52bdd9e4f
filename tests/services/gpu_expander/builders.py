"""Small clusters for the policy, and a job manager in miniature that carries out its changes."""

from dataclasses import replace
from itertools import count

from elastrain_gpu_expander.model.snapshot import Device, Job, Node, Snapshot, User, Worker
from elastrain_gpu_expander.model.throughput import Shape, Speeds
from elastrain_gpu_expander.policy import decide

NOON = 43200.0
ALL_FOUR = ("n/0", "n/1", "n/2", "n/3")

_worker_ids = count(1)


def node(name="n", gpus=4, cpus=64, kind="T4", offers=(), overhead=0, lost=(), **fields):
    """Its cards have 16 bytes, and offer them all unless `offers` says otherwise."""
    devices = tuple(
        Device(f"{name}/{index}", kind, offer, overhead, 16, index in lost)
        for index, offer in enumerate(offers or [16] * gpus)
    )
    return Node(name, cpus, devices, **fields)


def job(name, user, low=1, high=None, holds=(), share=0, data_on=(), **fields):
    """With `share`, it needs and holds so many bytes of each device."""
    workers = tuple(
        Worker(
            next(_worker_ids), device.split("/")[0], (device,), grant_bytes=share or 16, shared=bool(share)
        )
        for device in holds
    )
    defaults = {
        "logical_workers": high or low,
        "resumable": True,
        "waiting_since": NOON,
        "needed_bytes": share,
    }
    data_workers = tuple(Worker(next(_worker_ids), each, ()) for each in data_on)
    return Job(name, user, low, high or low, **defaults | fields, workers=workers, data_workers=data_workers)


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
        regrants = {regrant.worker_id: regrant.grant_bytes for regrant in change.regrants}
        workers = [
            _successor(worker, change)
            if worker.stopping
            else replace(
                worker,
                stopping=worker.id in change.stop or worker.id in regrants,
                next_grant_bytes=regrants.get(worker.id, 0),
            )
            for worker in each.workers
            if worker.next_grant_bytes or not worker.stopping
        ]
        if workers and each.workers[0].id in change.stop:
            workers = [replace(worker, stopping=True, next_grant_bytes=0) for worker in workers]
        data_workers = [
            replace(w, stopping=w.id in change.stop_data_workers) for w in each.staying_data_workers
        ]
        data_workers += [Worker(next(_worker_ids), name, ()) for name in change.start_data_workers]
        for place in change.start:
            devices = tuple(device.id for device in place.devices)
            workers.append(
                Worker(next(_worker_ids), place.node, devices, False, place.grant_bytes, place.shared)
            )
            each = replace(each, sized_at=now, held_since=each.held_since if each.workers else now)
            if each.exact and place.devices:
                each = replace(each, device_type=place.devices[0].type)
        if each.workers and not workers:
            each = replace(each, waiting_since=now, device_seconds=1.0)
        each = replace(each, claim=change.claim)
        jobs.append(replace(each, workers=tuple(workers), data_workers=tuple(data_workers)))
    return replace(snapshot, jobs=tuple(jobs))


def _successor(worker, change):
    stopping = worker.id in change.stop
    return Worker(next(_worker_ids), worker.node, worker.device_ids, stopping, worker.next_grant_bytes, True)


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


def devices_of(snapshot, now=NOON):
    jobs = settled(snapshot, now).jobs
    return {each.id: sorted(device for w in each.workers for device in w.device_ids) for each in jobs}
