"""What processes hold at this moment, whatever is planned for them. The job manager checks starts by it."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from elastrain_gpu_expander.model.snapshot import Device, Job, Worker


def hole(device: Device, tenants: Collection[Worker], jobs_per_card: int) -> int:
    """The largest share that the device can grant beside these workers."""
    if len(tenants) >= jobs_per_card:
        return 0
    left = device.offered_bytes or 0
    for worker in tenants:
        if not worker.shared:
            return 0
        left -= worker.grant_bytes
    return max(left, 0)


class Occupancy:
    def __init__(self, jobs: Iterable[Job], jobs_per_card: int) -> None:
        self.jobs_per_card = jobs_per_card
        self.jobs = {job.id: job for job in jobs}
        self.tenants: dict[str, dict[str, Worker]] = {}
        """By device and job. An empty device has no entry."""
        self.cpus: defaultdict[str, int] = defaultdict(int)
        self.memory_bytes: defaultdict[str, int] = defaultdict(int)
        for job in self.jobs.values():
            for worker in job.workers:
                self.add(job, worker)
            for worker in job.data_workers:
                self.cpus[worker.node] += 1

    def add(self, job: Job, worker: Worker) -> None:
        self.cpus[worker.node] += job.cpus
        self.memory_bytes[worker.node] += job.memory_bytes
        for device_id in worker.device_ids:
            self.tenants.setdefault(device_id, {})[job.id] = worker

    def remove(self, job: Job, worker: Worker) -> None:
        self.cpus[worker.node] -= job.cpus
        self.memory_bytes[worker.node] -= job.memory_bytes
        for device_id in worker.device_ids:
            del self.tenants[device_id][job.id]
            if not self.tenants[device_id]:
                del self.tenants[device_id]

    def hole(self, device: Device) -> int:
        return hole(device, self.tenants.get(device.id, {}).values(), self.jobs_per_card)

    def admits(self, job: Job, device: Device, share_bytes: int) -> bool:
        """A `share_bytes` of 0 asks for the whole device."""
        tenants = self.tenants.get(device.id)
        return not tenants or (job.id not in tenants and 0 < share_bytes <= self.hole(device))
