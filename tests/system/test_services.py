"""The services as processes of their own, on a real nats-server."""

import asyncio
from contextlib import closing

import grpc
import nats
import pytest
from google.protobuf.duration_pb2 import Duration
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from elastrain.base.rpc.connection import Connection
from elastrain.v1 import event_pb2, gpu_expander_pb2, memory_controller_pb2, planner_pb2
from elastrain.v1.gpu_expander_pb2_grpc import GpuExpanderServiceStub
from elastrain.v1.memory_controller_pb2_grpc import MemoryControllerServiceStub
from elastrain.v1.planner_pb2_grpc import PlannerServiceStub
from tests.support.cluster import succeeded
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

SERVICES = {
    "job-manager": "JobService",
    "gpu-expander": "GpuExpanderService",
    "mem-controller": "MemoryControllerService",
    "planner": "PlannerService",
}
NO_TIMER = "1h"


def as_service(machine, name):
    return closing(Connection(f"127.0.0.1:{machine.ports[name]}", machine.token("service")))


def test_each_service_has_health_and_reflection_and_answers_its_own_call(machine):
    machine.serve("gpu-expander", "mem-controller", "planner", interval=NO_TIMER)
    machine.join("one", "--slots", "1", "--slot-memory", "1GiB")

    for name, service in SERVICES.items():
        with grpc.insecure_channel(
            f"127.0.0.1:{machine.ports[name]}", [("grpc.enable_http_proxy", 0)]
        ) as channel:
            request = health_pb2.HealthCheckRequest(service=f"elastrain.v1.{service}")
            assert (
                health_pb2_grpc.HealthStub(channel).Check(request).status
                == health_pb2.HealthCheckResponse.SERVING
            )
            reflected = ProtoReflectionDescriptorDatabase(channel)
            assert request.service in reflected.get_services()
            assert reflected.FindFileContainingSymbol(request.service).service[0].method

    with as_service(machine, "mem-controller") as connection:
        request = memory_controller_pb2.ComputeGrantsRequest(device_ids=["one/slot0"])
        assert MemoryControllerServiceStub(connection.channel).ComputeGrants(request).offered_bytes == {
            "one/slot0": 2**30
        }

    with as_service(machine, "gpu-expander") as connection:
        request = gpu_expander_pb2.PreviewPlanRequest()
        request.snapshot.jobs.add(min_workers=1, max_workers=1).job.id = "1"
        assert (
            GpuExpanderServiceStub(connection.channel).PreviewPlan(request).changes[0].reason
            == "No node is online."
        )

    with as_service(machine, "planner") as connection:
        hours = {"T4": Duration(seconds=4 * 3600), "V100": Duration(seconds=3600)}
        request = planner_pb2.PlanLeasesRequest(
            algorithm=planner_pb2.PLAN_ALGORITHM_PER_TASK, boot_time=Duration()
        )
        request.tasks.add(name="resnet", runtimes=hours)
        request.vm_types.add(instance_type="small", gpu_type="T4", gpus=1, usd_per_hour=1)
        request.vm_types.add(instance_type="large", gpu_type="V100", gpus=1, usd_per_hour=3)
        plan = PlannerServiceStub(connection.channel).PlanLeases(request, timeout=120).plan
        assert (plan.leases[0].vm_type.instance_type, plan.cost_usd) == ("large", pytest.approx(3))


def test_with_no_timers_events_alone_wake_the_services(machine, tmp_path):
    (tmp_path / "vms.csv").write_text(
        "InstanceType,AcceleratorName,AcceleratorCount,Price,Region\nbig,H100,1,6,east\n"
    )
    flags = ["--prices", tmp_path / "vms.csv"]
    machine.serve("gpu-expander", "mem-controller", "planner", interval=NO_TIMER, planner_flags=flags)
    machine.join("one", "--slots", "1", "--slot-memory", "1GiB")
    job = machine.submit("true")
    succeeded(job)

    # The controller already knows this device, so only the event can tell it of the new size.
    machine.kill("one")
    machine.join("one", "--slots", "1", "--slot-memory", "2GiB")
    with as_service(machine, "mem-controller") as connection:
        compute = MemoryControllerServiceStub(connection.channel).ComputeGrants
        request = memory_controller_pb2.ComputeGrantsRequest(device_ids=["one/slot0"])
        wait_for(lambda: compute(request).offered_bytes["one/slot0"] == 2**31)

    machine.submit("true", gpu_types="H100", time_limit="57m")
    quotes = wait_for(
        lambda: [event.message for event in machine.admin.events() if event.type == "lease_quoted"]
    )
    assert "1 waiting job would cost $6.00" in quotes[0]

    async def first_submission():
        connection = await nats.connect(machine.env["ELASTRAIN_NATS_URL"])
        message = await (await connection.jetstream().subscribe("elastrain.events.job_submitted")).next_msg(
            10
        )
        await connection.close()
        return event_pb2.Event.FromString(message.data)

    assert asyncio.run(first_submission()).job_id == job.id


def test_events_wait_for_nats_and_consumers_come_back_by_themselves(machine):
    machine.serve("gpu-expander", interval=NO_TIMER)
    machine.join("one", "--slots", "1")
    succeeded(machine.submit("true"))
    wait_for(lambda: machine.admin.cluster().unpublished_events == 0)

    machine.kill("nats")
    job = machine.submit("true")
    assert machine.admin.cluster().unpublished_events > 0
    machine.start("nats")

    succeeded(job)


def test_without_nats_or_the_memory_controller_timers_keep_jobs_running(machine):
    machine.serve("gpu-expander")
    machine.kill("nats")
    machine.join("one", "--slots", "1")
    succeeded(machine.submit("true"))
