"""What every step of a decision looks up: the cluster's devices, and the jobs that contend for them."""

from collections import Counter
from functools import cached_property

from elastrain_gpu_expander.outlook import Outlook
from elastrain_gpu_expander.room import Room
from elastrain_gpu_expander.snapshot import Job, Snapshot, Worker


class Survey:
    def __init__(self, cluster: Snapshot, now: float) -> None:
        self.cluster = cluster
        self.now = now
        self.open_nodes = [node for node in cluster.nodes if not node.draining]
        self.open_names = {node.name for node in self.open_nodes}
        self.type_of = {device.id: device.type for node in cluster.nodes for device in node.devices}
        self.devices = Counter(device.type for node in self.open_nodes for device in node.devices)
        self._widest = max((len(node.devices) for node in self.open_nodes), default=1)
        self._outlooks: dict[str, Outlook] = {}
        self._pools: dict[tuple[object, ...], list[tuple[str, ...]]] = {}
        self.jobs = [
            job for job in cluster.jobs if job.max_workers and (job.staying or self._can_ever_run(job))
        ]

    @cached_property
    def whole(self) -> Room:
        """The cluster with no job on it."""
        return Room(self.open_nodes)

    def outlook(self, job: Job) -> Outlook:
        if job.id not in self._outlooks:
            self._outlooks[job.id] = Outlook(job, self.type_of, self._widest)
        return self._outlooks[job.id]

    def pools(self, job: Job) -> list[tuple[str, ...]]:
        """The sets of device types that can hold the job: each type alone, then all mixed if it allows."""
        needs = job.needs
        if needs not in self._pools:
            types = [name for name in sorted(self.devices) if job.takes(name)]
            pools: list[tuple[str, ...]] = [(name,) for name in types] if job.gpus else [()]
            if len(pools) > 1 and not job.exact:
                pools.append(tuple(types))
            self._pools[needs] = [pool for pool in pools if self.whole.find(job, job.min_workers, pool)]
        return self._pools[needs]

    def most_missed_first(self, job: Job) -> list[Worker]:
        """The chief first. A job that keeps the first few stays on few nodes, and off draining ones."""
        if len(job.staying) < 3:
            return list(job.staying)
        (chief, *others), crowd = job.staying, Counter(worker.node for worker in job.staying)
        others.sort(
            key=lambda w: (w.node not in self.open_names, w.node != chief.node, -crowd[w.node], w.node)
        )
        return [chief, *others]

    def type_under(self, worker: Worker) -> str:
        return self.type_of.get(worker.device_ids[0], "") if worker.device_ids else ""

    def quota(self, user: str) -> int:
        quota = self.cluster.users[user].quota
        return 2**31 if quota is None else quota

    def _can_ever_run(self, job: Job) -> bool:
        return job.min_workers * job.gpus <= self.quota(job.user) and bool(self.pools(job))
