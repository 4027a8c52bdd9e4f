"""For limits.py: calls that the SDK would not let out. Without an argument, it makes a valid one."""

import http.client
import sys
from urllib.parse import urlsplit

from elastrain import Client, ElastrainError
from elastrain.v1 import job_service_pb2 as pb


def post(client: Client, body: str) -> None:
    connection = http.client.HTTPConnection(urlsplit(client.dashboard_url() or "").netloc)
    headers = {"Authorization": f"Bearer {client._session.connection.token}"}
    connection.request("POST", "/api/JobService/ListJobs", body, headers)
    if (reply := connection.getresponse()).status != 200:
        raise ElastrainError(reply.read().decode())


def call(client: Client, kind: str) -> None:
    if kind in ("message", "spec"):
        request = pb.CreateJobRequest()
        request.job.spec.shell_command = "x" * (65 if kind == "message" else 30) * 2**20
        client._session.jobs.CreateJob(request)
    elif kind == "sweep":
        axis = pb.SweepAxis(name="i", values=map(str, range(10**6)))
        client._session.jobs.CreateSweep(pb.CreateSweepRequest(spec={"shell_command": "true"}, axes=[axis]))
    elif kind == "body":
        post(client, " " * 2**20)
    elif kind == "nesting":
        post(client, "[" * 100_000)
    elif kind == "rate":
        listing = client._session.connection._channel.unary_unary("/elastrain.v1.JobService/ListJobs")
        calls = [listing.future(b"", metadata=client._session.connection._metadata()) for _ in range(200)]
        for error in filter(None, (each.exception() for each in calls)):
            raise ElastrainError(error.details())
    else:
        client.jobs(limit=1)


try:
    with Client() as connected:
        call(connected, "".join(sys.argv[1:2]))
except ElastrainError as refusal:
    sys.exit(str(refusal))
