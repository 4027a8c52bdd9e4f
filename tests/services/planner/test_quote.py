import pytest

from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.lease_service_pb2 import WaitingJob
from elastrain_job_manager.api.lease_queue import waiting_jobs
from elastrain_job_manager.domain.records import State
from elastrain_planner.model import Task, VmType
from elastrain_planner.quote import quote, read_queue
from tests.services.planner.builders import T4, V100, V100_X4
from tests.services.planner.world import World

OFFERS = [T4, V100, V100_X4, VmType("a", "A100", 1, 4), VmType("b", "A100-80GB", 1, 5)]
EVERYWHERE = ["A100", "A100-80GB", "T4", "V100"]


def job(**fields):
    return WaitingJob(
        **{"id": "1", "workers": 1, "gpus": 1, "logical_workers": 4, "steps_left": 100} | fields
    )


def speed(device_type, step_seconds, workers=1):
    return {"device_types": [device_type], "workers": workers, "nodes": 1, "step_seconds": step_seconds}


@pytest.mark.parametrize(
    ("waiting", "runtimes", "remark"),
    [
        (job(speeds=[speed("Tesla T4", 3), speed("Tesla V100-SXM2", 1)]), {"T4": 300, "V100": 100}, ""),
        (job(speeds=[speed("Tesla T4", 1, workers=4)]), {"T4": 400}, ""),
        (job(speeds=[speed("Tesla T4", 3), speed("Tesla T4", 1, workers=4)]), {"T4": 300}, ""),
        (job(speeds=[speed("NVIDIA A100-SXM4-80GB", 1)]), {"A100-80GB": 100}, ""),
        (job(speeds=[speed("T4", 3), speed("V100", 1)], device_type="Tesla T4"), {"T4": 300}, ""),
        (job(speeds=[speed("T4", 3)], time_left={"seconds": 50}), {"T4": 50}, ""),
        (job(speeds=[speed("RTX 3090", 2)]), dict.fromkeys(EVERYWHERE, 200), "as fast on any GPU"),
        (job(workers=2, gpus=2, time_left={"seconds": 60}), {"V100": 60}, "time limit"),
        (job(speeds=[speed("RTX 3090", 2)], device_type="RTX 3090"), None, "no VM on offer"),
        (job(gpu_types=["A10"], time_left={"seconds": 60}), None, "no VM on offer"),
        (job(after=["7"], time_left={"seconds": 60}), None, "following a job"),
        (job(), None, "no measured speed"),
    ],
)
def test_a_waiting_job_becomes_a_task_or_is_told_why_not(waiting, runtimes, remark):
    queue = read_queue([waiting], OFFERS)
    assert [task.runtimes for task in queue.tasks] == ([runtimes] if runtimes else [])
    assert [remark in line for line in queue.remark_lines()] == ([True] if remark else [])


def test_a_job_that_never_ran_takes_the_speed_of_its_like():
    world = World()
    measured = [{"types": ["T4"], "workers": 1, "nodes": 1, "step_seconds": 2.0}]
    for command in ("train", "train", "script", "script", "other"):
        world.add_job(JobSpec(shell_command=command))
    tx = world.tx
    with tx.changing(tx.job(1)) as suspended:
        suspended.speeds, suspended.step, suspended.last_step, suspended.resumable = measured, 70, 100, True
    with tx.changing(tx.job(3)) as done:
        done.state, done.held_seconds, done.device_type = State.SUCCEEDED, 45, "V100"

    queue = read_queue(waiting_jobs(tx, "admin"), [T4, V100], assumed_seconds=9)

    assert {task.name: task.runtimes for task in queue.tasks} == {
        "job 1": {"T4": 60},
        "job 2": {"T4": 200},
        "job 4": {"V100": 45},
        "job 5": {"T4": 9, "V100": 9},
    }


@pytest.mark.slow
def test_a_quote_packs_the_jobs_and_says_what_that_saves():
    said = quote([Task(f"job {number}", {"V100": 3420}) for number in range(4)], [V100, V100_X4])
    assert said.startswith(
        "Leasing 1 VM for 4 waiting jobs would cost $10.00, $2.00 less than a VM for each."
    )
    assert "3h48m of GPU time off the queue, within 1h" in said
