"""`simulated_nodes.py ADDRESS JOIN_TOKEN_FILE NODES GPUS`: nodes that speak the protocol, but run nothing.

Each makes the calls of a real daemon, as often. A job "runs" for a random time of up to an hour.
"""

import asyncio
import random
import sys
from pathlib import Path

import grpc

from elastrain.base.rpc.connection import CALL_TIMEOUT_SECONDS
from elastrain.v1 import node_service_pb2 as pb
from elastrain.v1.node_service_pb2_grpc import NodeServiceStub
from elastrain_node_daemon.devices.watchdog import SAMPLE_SECONDS

LONGEST_JOB_SECONDS = 3600


class Patient:
    """Repeats a call that got no answer, as a daemon does."""

    def __init__(self, stub):
        self._stub = stub

    def __getattr__(self, name):
        async def call(request, metadata):
            while True:
                try:
                    return await getattr(self._stub, name)(
                        request, metadata=metadata, timeout=CALL_TIMEOUT_SECONDS
                    )
                except grpc.RpcError as error:
                    if error.code().name not in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED"):
                        raise
                    print(name, error.code().name, flush=True)
                await asyncio.sleep(0.3)

        return call


async def node(address, join_token, name, gpus):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    stub = Patient(NodeServiceStub(grpc.aio.insecure_channel(address, options)))
    devices = [
        {"id": f"{name}/gpu{n}", "type": "A100", "uuid": f"GPU-{n}", "memory_bytes": 2**36}
        for n in range(gpus)
    ]
    request = pb.RegisterNodeRequest(node={"id": name, "host": "127.0.0.1", "cpus": 64, "devices": devices})
    joined = await stub.RegisterNode(request, metadata=[("authorization", f"Bearer {join_token}")])
    own = [("authorization", f"Bearer {joined.token}")]
    assignments, seen = [], set()

    async def work(worker_id):
        await stub.ReportWorker(pb.ReportWorkerRequest(worker_id=worker_id, pid=1), metadata=own)
        await asyncio.sleep(random.uniform(0, LONGEST_JOB_SECONDS))
        await stub.ReportWorker(pb.ReportWorkerRequest(worker_id=worker_id, exit={}), metadata=own)

    async def sample():
        await asyncio.sleep(random.uniform(0, SAMPLE_SECONDS))
        while True:
            on = {a.devices[0].id: [{"worker_id": a.worker_id, "used_bytes": 2**30}] for a in assignments}
            samples = [
                {"device_id": d["id"], "utilization": 0.9, "workers": on.get(d["id"])} for d in devices
            ]
            await stub.ReportSamples(pb.ReportSamplesRequest(samples=samples), metadata=own)
            await asyncio.sleep(SAMPLE_SECONDS)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(sample())
        poll = pb.WaitAssignmentsRequest()
        while True:
            reply = await stub.WaitAssignments(poll, metadata=own)
            poll.etag = reply.etag
            assignments = assignments if reply.unchanged else reply.assignments
            for worker_id in {each.worker_id for each in assignments} - seen:
                seen.add(worker_id)
                tasks.create_task(work(worker_id))


async def main(address, token_file, nodes, gpus):
    token = Path(token_file).read_text().strip()
    await asyncio.gather(*(node(address, token, f"node{number}", int(gpus)) for number in range(int(nodes))))


random.seed(0)
asyncio.run(main(*sys.argv[1:]))
