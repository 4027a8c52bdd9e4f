"""The planner's view of the cluster: what is free from when, and what only a quota holds back."""

from dataclasses import replace

import pytest

from elastrain.base import job_spec
from elastrain.base.errors import InvalidInputError
from elastrain.base.job_status import job_status, node_status
from elastrain.v1.cluster_pb2 import Node
from elastrain.v1.job_pb2 import Job, JobSpec
from elastrain.v1.lease_service_pb2 import WaitingJob
from elastrain_gpu_expander.model.snapshot import User
from elastrain_gpu_expander.policy import decide
from elastrain_planner.applying.request import rented_part
from elastrain_planner.model import Algorithm, Options, own_machine
from elastrain_planner.own_machines import Owner, held_by_quota, own_machines
from elastrain_planner.planning import make_plan
from elastrain_planner.quote import read_queue
from tests.services.gpu_expander import builders as expander
from tests.services.planner.builders import T4, order, task
from tests.services.planner.test_providers import plan_flags
from tests.support.waiting import wait_for

NOW = 1_800_000_000
ANN = Owner("ann")


def node(*holders, **fields):
    devices = [
        {"type": "Tesla T4", "grants": [{"job_id": each, "user": "ann"}] if each else []} for each in holders
    ]
    return node_status(Node(**{"id": "lab", "online": True, "devices": devices} | fields))


def job(name, time_limit=None, **fields):
    spec = job_spec.complete(JobSpec(argv=["x"], time_limit=time_limit))
    return job_status(Job(id=name, user="ann", spec=spec, **fields))


def test_a_gpu_is_free_from_its_jobs_expected_end_or_time_limit():
    jobs = [
        job("measured", expected_end_time={"seconds": NOW + 500}),
        job("limited", {"seconds": 3600}, start_time={"seconds": NOW - 600}),
        job("endless"),
    ]
    nodes = [node("limited", "", "endless", "measured"), node("", draining=True), node("", leased=True)]
    machines, remarks = own_machines(nodes, jobs, ["T4", "V100"], NOW, ANN)
    assert machines == (own_machine("lab", "T4", [0, 500, 3000]),)
    assert remarks == ["Not counted: 1 own GPU under jobs that have no known end."]


def test_the_jobs_that_wait_take_their_gpus_first():
    jobs = [job("running", expected_end_time={"seconds": NOW + 500})]
    speed = {"device_types": ["Tesla T4"], "workers": 1, "step_seconds": 2}
    ahead = [
        WaitingJob(gpus=1, gpu_types=["V100"]),
        WaitingJob(gpus=4),
        WaitingJob(gpus=3, time_left={"seconds": 100}),
        WaitingJob(gpus=1, workers=1, logical_workers=1, steps_left=10, speeds=[speed]),
        WaitingJob(gpus=1),
    ]
    machines, remarks = own_machines([node("running", "", "")], jobs, ["T4"], NOW, ANN, ahead)
    assert machines == (own_machine("lab", "T4", [600, 620]),)
    assert remarks == ["Not counted: 1 own GPU under jobs that have no known end."]


def test_a_node_that_runs_only_admins_jobs_counts_only_for_an_admin():
    nodes = [node("", admins_only=True)]
    assert own_machines(nodes, [], ["T4"], NOW, replace(ANN, admin=True)) == (
        (own_machine("lab", "T4", [0]),),
        [],
    )
    assert own_machines(nodes, [], ["T4"], NOW, ANN) == (
        (),
        ["Not counted: 1 own GPU on nodes that run only admins' jobs."],
    )


@pytest.mark.parametrize(("quota", "free_after"), [(0, []), (1, [500]), (3, [0, 0, 500])])
def test_no_more_gpus_count_than_the_quota_allows_beside_the_owners_running_jobs(quota, free_after):
    jobs = [job("running", expected_end_time={"seconds": NOW + 500})]
    nodes = [node("running", id="busy"), node("", "", "", "")]
    machines, remarks = own_machines(nodes, jobs, ["T4"], NOW, replace(ANN, quota=quota))
    assert machines == ((own_machine("lab", "T4", free_after),) if quota else ())
    assert remarks == [f"Not counted: {5 - quota} own GPUs beyond your quota of {quota}."]


@pytest.mark.parametrize("quota", [0, 1])
def test_a_quota_is_the_cause_of_a_wait_only_while_devices_are_idle(quota):
    waiting = [expander.job(str(n), "ann") for n in range(30)]
    snapshot = expander.settled(expander.cluster(expander.node(), *waiting, ann=User(quota=quota)))
    changes = list(decide(snapshot, expander.NOON).items())
    jobs = [job(name, state="STATE_QUEUED", reason=change.reason) for name, change in changes]
    assert held_by_quota([node("")], jobs) == {str(n): "ann" for n in range(quota, 30)}
    assert held_by_quota([node("0")], jobs) == {}


def test_a_job_that_may_not_leave_still_takes_its_time_on_the_own_machines():
    jobs = [WaitingJob(id=str(n), workers=1, gpus=1, may_leave=bool(n)) for n in range(2)]
    own = own_machine("lab", "T4", [0])
    tasks = read_queue(jobs, [own, T4], 60, applying=True).tasks
    whole = order(*tasks, own=(own,))
    part, plan = rented_part(whole, make_plan(whole, Options(Algorithm.PER_TASK)).plan)
    assert [each.name for each in part.tasks] == [run.task for run in plan.runs] == ["job 1"]


def test_no_vm_is_leased_to_wait_for_an_own_machine():
    tasks = replace(task("a", T4=1), may_leave=False), task("b", after="a", T4=1)
    whole = order(*tasks, own=(own_machine("lab", "T4", [0]),))
    with pytest.raises(InvalidInputError, match='A VM would wait for "a"'):
        rented_part(whole, make_plan(whole, Options(Algorithm.PER_TASK)).plan)


@pytest.mark.slow
def test_the_command_names_a_quota_as_the_cause_and_counts_the_clusters_slots(machine):
    machine.up("--slots", "1", "--no-nats")
    alice, _ = machine.new_user()
    machine.admin.set_quota(alice.whoami().name, 0)
    waiting = machine.submit("true", alice, time_limit="1h")
    wait_for(lambda: "quota" in waiting.status().reason)
    flags = plan_flags(machine, "tasks: [{name: a, runtime: {CPU: 1h}}]")[:-1]

    said = machine.cli("plan", "--queue", *flags[2:], code=1).stderr
    assert f"the cause of the wait is {alice.whoami().name}'s quota" in said
    assert "nothing to rent" in said
    printed = machine.json(*flags, "--own")
    assert (printed["cost"], [lease["own"] for lease in printed["leases"]]) == (0, [True])

    # The file's machines are the cluster's once more, and must not count twice.
    flags = plan_flags(machine, "own: [{gpu_type: CPU}]\ntasks: [{name: a, runtime: {CPU: 1h}}]")[:-1]
    assert machine.json(*flags, "--own")["leases"][0]["instance_type"] == machine.admin.nodes()[0].name
