"""Every HTTP route, and who may use it."""

from pathlib import Path
from typing import NamedTuple

from google.protobuf.descriptor import MethodDescriptor

from elastrain.v1 import cluster_service_pb2, history_service_pb2, job_service_pb2, tunnel_service_pb2

PAGE_FOLDER = Path(__file__).parent / "page"

ANYONE = "anyone"
METRICS_READERS = "whoever the job manager lets read its metrics"


class Route(NamedTuple):
    method: str
    path: str
    open_to: str
    """ANYONE, METRICS_READERS, or the full name of the gRPC method whose callers may use it."""


PAGE_FILES = {
    "/" if path.name == "index.html" else f"/{path.relative_to(PAGE_FOLDER)}": path
    for path in sorted(PAGE_FOLDER.rglob("*"))
    if path.suffix in (".html", ".css", ".js", ".svg")
}

# Only the services that are meant for people.
CALLS: dict[str, MethodDescriptor] = {
    f"/api/{service.name}/{method.name}": method
    for module in (job_service_pb2, cluster_service_pb2, history_service_pb2, tunnel_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
    if not method.client_streaming
}

HEALTH = Route("GET", "/healthz", ANYONE)
METRICS = Route("GET", "/metrics", METRICS_READERS)
DOWNLOAD = Route("POST", "/download", "elastrain.v1.JobService.GetOutputs")
"""A form with `token`, `job`, and `path` and `run` or else `code`. Others take the token in a header."""

ROUTES = [
    *(Route("GET", path, ANYONE) for path in PAGE_FILES),
    *(Route("POST", path, method.full_name) for path, method in CALLS.items()),
    HEALTH,
    METRICS,
    DOWNLOAD,
]
