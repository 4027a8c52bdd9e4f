"""Why a job waits, or has the size that it has."""

from elastrain.units import count_of, format_size
from elastrain_gpu_expander.room import Room
from elastrain_gpu_expander.snapshot import Job, Snapshot


def why_it_never_fits(job: Job, cluster: Snapshot, whole: Room) -> str | None:
    quota = cluster.users[job.user].quota
    if quota is not None and job.min_workers * job.gpus > quota:
        return f"Needs {_need(job)}, but {job.user}'s quota is {quota}."
    if not cluster.nodes:
        return "No node is online."
    if whole.claim(job, job.min_workers):
        return None
    suitable = whole.free_devices(job)
    if suitable < job.min_workers * job.gpus:
        return f"Needs {_need(job)}, but the cluster has {f'only {suitable}' if suitable else 'none'}."
    each = f"{count_of(job.gpus, 'device')} and {count_of(job.threads, 'CPU')}"
    alike = ", all devices of one type" if job.exact and job.gpus else ""
    return f"Needs {count_of(job.min_workers, 'worker')}, each with {each} on one node{alike}; no nodes fit."


def why_it_waits(job: Job, cluster: Snapshot, room: Room, held_by_user: int) -> str:
    quota = cluster.users[job.user].quota
    if job.gpus and quota is not None and held_by_user + job.min_workers * job.gpus > quota:
        return f"Needs {_need(job)}, and {job.user}'s jobs already take {held_by_user} of a quota of {quota}."
    free = room.free_devices(job)
    if free >= job.min_workers * job.gpus:
        each = f"{count_of(job.gpus, 'device')} and {count_of(job.threads, 'CPU')}"
        return f"Needs {each} for each worker on one node, and too few nodes have both free."
    holders = [other for other in cluster.jobs if other.staying and other.gpus]
    listed = ", ".join(f"job {other.id} holds {len(other.staying) * other.gpus}" for other in holders[:3])
    more = f" and {count_of(len(holders) - 3, 'other job')} the rest" if len(holders) > 3 else ""
    return f"Needs {_need(job)}, with {free} free; {listed or 'other jobs come first'}{more}."


def waiting_for_stops(job: Job, leaving: list[str]) -> str:
    others = [f"job {job_id}" for job_id in leaving if job_id != job.id]
    if job.workers:
        return "It starts again once its workers have stopped."
    return f"Needs {_need(job)}, and waits for workers of {', '.join(others[:3]) or 'other jobs'} to stop."


def running_at(job: Job, size: int) -> str:
    if size >= max(job.sizes()):
        return f"It has {count_of(size, 'worker')}, all that it can use now."
    return f"It has {size} of up to {job.max_workers} workers, and grows when there is room in its share."


def _need(job: Job) -> str:
    if not job.gpus:
        return count_of(job.min_workers * job.threads, "CPU")
    types = " or ".join([job.device_type] if job.device_type else job.gpu_types)
    need = count_of(job.min_workers * job.gpus, f"{types} device".strip())
    return f"{need} with {format_size(job.needed_bytes)}" if job.needed_bytes else need
