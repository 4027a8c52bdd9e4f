"""An exact job's added workers on other types of device, through the job manager's own API."""

import pytest

from elastrain.v1 import node_service_pb2 as node_pb
from elastrain.v1 import scheduling_service_pb2 as plan_pb
from elastrain.v1.cluster_pb2 import Device, Node
from elastrain.v1.node_service_pb2_grpc import NodeServiceStub
from elastrain.v1.worker_service_pb2 import DeclineToJoinRequest
from elastrain.v1.worker_service_pb2_grpc import WorkerServiceStub
from tests.services.job_manager.test_pausing import _job_manager, stage  # noqa: F401

pytestmark = pytest.mark.slow


def test_a_type_that_gives_other_bits_is_ruled_out_and_the_job_still_grows_on_the_rest(stage):  # noqa: F811
    def add(device):
        start = [plan_pb.Placement(node="m", device_ids=[f"m/{device}"])]
        change = plan_pb.JobChange(job_id=job.id, etag=stage.demand().job.etag, start=start)
        return not stage.scheduling.ApplyPlan(
            plan_pb.ApplyPlanRequest(plan={"changes": [change]})
        ).skipped_job_ids

    devices = [Device(id=f"m/{name}", type=name.rstrip("'")) for name in ("A10", "A10'", "L4", "CPU")]
    request = node_pb.RegisterNodeRequest(node=Node(id="m", cpus=4, devices=devices), instance_id="m")
    token = NodeServiceStub(stage.connect(stage.cluster.token("join")).channel).RegisterNode(request).token
    job = stage.cluster.submit("true", workers="1..4")
    stage.start(job)
    assert stage.demand().other_device_types == ["A10", "L4"]
    assert not add("CPU") and add("A10")

    node = NodeServiceStub(stage.connect(token).channel)
    (added,) = node.WaitAssignments(node_pb.WaitAssignmentsRequest()).assignments
    WorkerServiceStub(stage.connect(added.token).channel).DeclineToJoin(
        DeclineToJoinRequest(reason="Other bits.")
    )

    demand = stage.demand()
    assert (demand.device_type, demand.other_device_types, demand.max_workers) == ("T4", ["L4"], 4)
    assert not add("A10'") and add("L4")
