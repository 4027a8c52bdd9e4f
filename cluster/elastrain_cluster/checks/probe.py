"""gRPC's health check, which needs no token."""

from contextlib import closing

from grpc_health.v1 import health_pb2, health_pb2_grpc

from elastrain import UnavailableError
from elastrain.base.rpc.connection import Connection


def require_serving(address: str, authority: bytes | None, timeout_seconds: float) -> None:
    with closing(Connection(address, "", authority)) as connection:
        check = health_pb2_grpc.HealthStub(connection.channel).Check
        reply = check(health_pb2.HealthCheckRequest(), timeout=timeout_seconds)
    if reply.status != health_pb2.HealthCheckResponse.SERVING:
        raise UnavailableError(f"{address} answers, but is not serving.")
