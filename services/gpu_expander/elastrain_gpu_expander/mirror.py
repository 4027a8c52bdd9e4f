"""The expander's copy of the cluster, kept up by partial snapshots. A job is read only when it changes."""

from dataclasses import dataclass

from elastrain.v1 import scheduling_service_pb2 as pb
from elastrain.v1.memory_controller_pb2 import ComputeGrantsRequest, ComputeGrantsResponse
from elastrain_gpu_expander import proto_mapping
from elastrain_gpu_expander.forecast import Forecast
from elastrain_gpu_expander.model.snapshot import Change, Job, Snapshot, User

_EXACT_PLACES = 50
_START_TOLERANCE = 0.02
_LEAST_START_TOLERANCE_SECONDS = 2.0


@dataclass
class _Entry:
    """The fields that each decision needs are copied out, since reading a message is slow."""

    demand: pb.JobDemand
    user: str
    reason: str
    queue_place: int
    asks_for_memory: bool
    asks_of_nodes: tuple[bool, tuple[str, ...]]
    """Containers, and mounts."""
    setting: tuple[object, ...] = ()
    job: Job | None = None


class Mirror:
    def __init__(self, snapshot: pb.Snapshot | None = None) -> None:
        self._entries: dict[str, _Entry] = {}
        self.claims: dict[str, int] = {}
        """After a restart they are drawn anew, which delays a waiting job by one round of starts at most."""
        self.update(snapshot or pb.Snapshot())

    def update(self, snapshot: pb.Snapshot) -> None:
        self._snapshot, self.cursor = snapshot, snapshot.cursor
        self.now = proto_mapping.seconds(snapshot.read_time)
        entries = self._entries if snapshot.partial else {}
        for job_id in snapshot.gone_job_ids:
            del entries[job_id]
        known = len(entries)
        for sent in snapshot.jobs:
            demand = pb.JobDemand()
            demand.CopyFrom(sent)  # or it would keep the whole snapshot in memory
            job = demand.job
            asks_for_memory = bool(job.spec.gpu_memory_bytes or job.spec.auto_gpu_memory)
            of_nodes = demand.needs_containers, tuple(demand.mounts)
            entries[job.id] = _Entry(demand, job.user, job.reason, job.queue_place, asks_for_memory, of_nodes)
        if snapshot.partial and len(entries) > known:  # one that was paused returns to its place
            entries = {job_id: entries[job_id] for job_id in sorted(entries, key=int)}
        self._entries = entries

    @property
    def has_jobs(self) -> bool:
        return bool(self._entries)

    def grants_request(self) -> ComputeGrantsRequest:
        jobs = [entry.demand.job for entry in self._entries.values() if entry.asks_for_memory]
        return ComputeGrantsRequest(
            device_ids=[device.id for node in self._snapshot.nodes if node.online for device in node.devices],
            requested_bytes={job.id: job.spec.gpu_memory_bytes for job in jobs},
            learnt={job.id: job.memory_use for job in jobs if job.spec.auto_gpu_memory},
        )

    def cluster(
        self, grants: ComputeGrantsResponse, *, pack: bool = False, jobs_per_card: int = 4
    ) -> Snapshot:
        online = [node for node in self._snapshot.nodes if node.online]
        is_crowded = any(map(proto_mapping.has_crowded_slots, online))
        for_admins = frozenset(node.id for node in online if node.admins_only)
        barred = {user.id: frozenset[str]() for user in self._snapshot.users if user.admin}
        needs, jobs = dict(grants.needed_bytes), []
        lacks = {
            asked: frozenset(proto_mapping.lacks_of(online, *asked))
            for asked in {entry.asks_of_nodes for entry in self._entries.values()}
        }
        for job_id, entry in self._entries.items():
            setting = (
                needs.get(job_id),
                self.claims.get(job_id, 0),
                barred.get(entry.user, for_admins),
                is_crowded,
                lacks[entry.asks_of_nodes],
            )
            if entry.job is None or entry.setting != setting:
                entry.job, entry.setting = (
                    proto_mapping.read_job(entry.demand, proto_mapping.Setting(*setting)),
                    setting,
                )
            jobs.append(entry.job)
        users = dict.fromkeys((job.user for job in jobs), User())
        users |= {user.id: proto_mapping.read_user(user) for user in self._snapshot.users}
        nodes = tuple(proto_mapping.read_node(node, grants) for node in online)
        return Snapshot(users, nodes, tuple(jobs), pack, jobs_per_card)

    def plan(self, changes: dict[str, Change]) -> pb.Plan:
        """The changes that change something. Their claims are kept for the next decision."""
        self.claims = {job_id: change.claim for job_id, change in changes.items() if change.claim}
        plan = pb.Plan()
        for job_id, change in changes.items():
            entry = self._entries[job_id]
            is_told = change.reason in ("", entry.reason) and _is_near(entry.queue_place, change.queue_place)
            if change.acts or not is_told:
                plan.changes.append(proto_mapping.write_change(job_id, entry.demand.job.etag, change))
        return plan

    def forecasts(self, found: dict[str, Forecast]) -> list[pb.Forecast]:
        """Those that differ enough from what their jobs' owners have been told."""
        news = []
        for job_id, (start, unknown) in found.items():
            demand = self._entries[job_id].demand
            drift = abs((start or 0) - demand.job.expected_start_time.seconds)
            tolerance = max(_START_TOLERANCE * ((start or 0) - self.now), _LEAST_START_TOLERANCE_SECONDS)
            if drift > tolerance or unknown != demand.unknown_start:
                news.append(pb.Forecast(job_id=job_id, unknown=unknown))
                news[-1].start_time.FromSeconds(round(start or 0))
        return news


def _is_near(told: int, place: int) -> bool:
    """Far back, a place may be off by 10%. Otherwise each start would rewrite every job in a long queue."""
    return abs(place - told) <= (place // 10 if place >= _EXACT_PLACES else 0)
