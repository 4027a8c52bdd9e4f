"""The real launch loop and the job manager's real store, with a simulated cloud, nodes and clock."""

import threading
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

from elastrain.base import job_spec
from elastrain.v1 import lease_service_pb2 as pb
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.node_service_pb2 import WorkerExit
from elastrain.v1.scheduling_service_pb2 import Placement
from elastrain_job_manager.api import lease_changes
from elastrain_job_manager.domain import exits, lifecycle
from elastrain_job_manager.domain.records import JobRecord, NodeRecord, State, UserRecord, WorkerState
from elastrain_job_manager.loops.upkeep import lose_workers
from elastrain_job_manager.store import leases as store
from elastrain_job_manager.store.engines import open_engine
from elastrain_job_manager.store.transaction import Transaction
from elastrain_planner.applying.fleet import Fleet
from elastrain_planner.applying.loop import LaunchLoop
from elastrain_planner.applying.provider import Provider
from elastrain_planner.applying.request import creation
from elastrain_planner.model import Algorithm, Lease, Options, Plan, Run
from elastrain_planner.planning import make_plan

START = 1_800_000_000
STEP = 10
PREFIX = "lease-ours-"
PROVIDER = Provider("commands", "launch", "list", "release", Path(), "head:1", 120, STEP)
UNPACKED = Options(Algorithm.PER_TASK)  # it needs no compiling


class Crash(BaseException):
    pass


@dataclass
class Vm:
    instance_type: str
    launched_at: int
    timer: int
    ended_at: int | None = None


def one_vm_plan(order, vm):
    """The tasks one after another."""
    runs, time = [], order.boot_time
    for task in order.tasks:
        runs.append(Run(task.name, "only", time, time := time + task.runtimes[vm.gpu_type], (0,)))
    cost = time * vm.usd_per_hour / 3600
    return Plan((Lease("only", vm, 0, time, cost),), tuple(runs), cost, time)


class World:
    def __init__(self):
        self._connection = open_engine(Path(":memory:")).connect()
        self.now = START
        self.tx.save_user(UserRecord("admin", True, None, 1.0, None))
        self.vms, self.launches, self.starts = {}, [], []
        self.runtimes, self.exit_codes = {}, {}
        self.sold_out, self.never_join, self.never_start = set(), set(), set()
        self.broken_commands = set()
        self.moments_to_crash = -1
        self.planners = [self.new_planner()]

    @property
    def tx(self):
        return Transaction(self._connection, self.now, "")

    @property
    def plan(self):
        return store.read_plan(self.tx, 1)

    @property
    def events(self):
        return "\n".join(event.message for event in self.tx.page_of_events(0, 10_000, None))

    @property
    def vms_up(self):
        return [name for name, vm in self.vms.items() if vm.ended_at is None]

    def job_states(self):
        return {task.task.name: self.tx.job(int(task.job_id)).state for task in self.plan.tasks}

    def new_planner(self, provider=PROVIDER):
        return LaunchLoop(self, Fleet(provider, self._run_command, lambda: self.now))

    def add_job(self, spec):
        job = JobRecord("admin", job_spec.complete(spec), self.now)
        self.tx.add_job(job)
        return job

    def apply(self, order, plan=None, job_ids=None):
        for task in order.tasks:
            self.runtimes.setdefault(task.name, min(task.runtimes.values()))
        specs = {
            t.name: JobSpec(display_name=t.name, argv=["x"], retries=t.retries)
            for t in order.tasks
            if not job_ids
        }
        request = creation(order, UNPACKED, plan or make_plan(order, UNPACKED).plan, specs, job_ids or {})
        lease_changes.check(request)
        begun = pb.AppliedPlan(user="admin", provider="commands", lease_prefix=PREFIX)
        self.boot_time = order.boot_time
        return lease_changes.create(self.tx, request, specs, begun, self.add_job)

    def run(self, until=None, seconds=20_000):
        """By default, until the plan has ended."""
        until = until or (lambda: self.plan.state != pb.AppliedPlan.STATE_RUNNING)
        end = self.now + seconds
        while not until():
            assert self.now < end, self.events
            self._pass_time()
            for index, planner in enumerate(self.planners):
                try:
                    planner.run_round()
                except Crash:
                    self.planners[index] = self.new_planner()
            for thread in threading.enumerate():
                if thread.name.startswith("replan-"):
                    thread.join()
            self.now += STEP
        return self.plan

    def _moment(self):
        self.moments_to_crash -= 1
        if self.moments_to_crash == 0:
            raise Crash

    # The job manager

    def PollAppliedPlans(self, request):
        plans = store.running_plans(self.tx)
        return pb.PollAppliedPlansResponse(
            applied_plans=plans, lease_prefix=PREFIX, read_time={"seconds": self.now}
        )

    def GetAppliedPlan(self, request):
        plan = self.plan
        plan.terms.vm_types.extend(store.offers_of(self.tx, 1))
        return plan

    def UpdateAppliedPlan(self, request):
        self._moment()
        with self._connection.begin_nested():
            stored = lease_changes.update(self.tx, self.plan, request.applied_plan, list(request.remarks))
        self._moment()
        return stored

    # The cloud

    def _run_command(self, line, folder, variables, timeout):
        name, error = variables.get("ELASTRAIN_LEASE"), ""
        if line == "launch":
            self.launches.append(name)
        if line in self.broken_commands or (
            line == "launch" and variables["ELASTRAIN_INSTANCE_TYPE"] in self.sold_out
        ):
            error = f"{line} is refused"
        elif line == "launch":
            timer = int(variables["ELASTRAIN_SHUTDOWN_AT"])
            self.vms[name] = Vm(variables["ELASTRAIN_INSTANCE_TYPE"], self.now, timer)
        elif line == "release":
            self.end_vm(name)
        if line != "list":
            self._moment()
        return SimpleNamespace(
            started_at=self.now,
            ended_at=self.now,
            error=error,
            output="\n".join(self.vms_up),
            has_ended=lambda: True,
            kill=lambda: None,
        )

    def end_vm(self, name):
        if name in self.vms_up:
            self.vms[name].ended_at = self.now
            if node := self.tx.node(name):
                self.tx.save_node(replace(node, online=False))
                lose_workers(self.tx, name)

    def _pass_time(self):
        tx = self.tx
        for name in self.vms_up:
            vm = self.vms[name]
            if self.now >= vm.timer:
                self.end_vm(name)
                vm.ended_at = vm.timer
            elif self.now >= vm.launched_at + self.boot_time and vm.instance_type not in self.never_join:
                tx.save_node(tx.node(name) or NodeRecord(name, "", "", 8, [], True))
        for job in tx.scheduled_jobs():
            with tx.changing(job):
                self._advance_job(tx, job)

    def _advance_job(self, tx, job):
        name, states = job.spec.display_name, tx.states_of(job.spec.after)
        lifecycle.follow_earlier_jobs(job, states, self.now)
        if job.workers:
            stopped = job.chief.state == WorkerState.STOPPING
            if stopped or self.now >= job.held_since + self.runtimes[name]:
                end = WorkerExit(code=self.exit_codes.get(name, 0), stopped=stopped)
                exits.worker_ended(job, job.chief, end, "", self.now)
            return
        node = tx.node(job.pinned_node)
        is_ready = job.state == State.QUEUED and not lifecycle.awaited_jobs(job, states)
        if is_ready and node and node.online and not node.draining and name not in self.never_start:
            lifecycle.add_workers(job, [Placement(node=node.name)], "", self.now)
            lifecycle.worker_started(job, job.chief, 1, self.now)
            self.starts.append((name, node.name, self.now - START))
