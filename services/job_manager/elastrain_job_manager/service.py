"""The job manager, put together."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from elastrain.bus import Bus, NatsBus, in_background
from elastrain.cluster_tokens import ensure_tokens, kept_secret
from elastrain.folder_lock import locked
from elastrain.rpc.server import serving
from elastrain.rpc.wire import join_address, split_address
from elastrain.v1 import (
    blob_service_pb2,
    cluster_service_pb2,
    history_service_pb2,
    job_service_pb2,
    lease_service_pb2,
    node_service_pb2,
    scheduling_service_pb2,
    worker_service_pb2,
)
from elastrain_job_manager.access import Access
from elastrain_job_manager.api.blobs import BlobApi
from elastrain_job_manager.api.cluster import ClusterApi
from elastrain_job_manager.api.history import HistoryApi
from elastrain_job_manager.api.jobs import JobApi
from elastrain_job_manager.api.leases import LeaseApi
from elastrain_job_manager.api.nodes import NodeApi
from elastrain_job_manager.api.scheduling import SchedulingApi
from elastrain_job_manager.api.workers import WorkerApi
from elastrain_job_manager.dashboard.server import serving_dashboard
from elastrain_job_manager.files.blob_store import BlobStore
from elastrain_job_manager.files.log_store import LogStore
from elastrain_job_manager.outbox import relay_events
from elastrain_job_manager.store.database import Database, open_engine
from elastrain_job_manager.store.transaction import Transaction
from elastrain_job_manager.upkeep import Liveness, keep_up


@asynccontextmanager
async def running(folder: Path, listen: str, bus: Bus, node_timeout_seconds: float) -> AsyncIterator[str]:
    """Yields the address at which it answers."""
    async with AsyncExitStack() as stack:
        stack.enter_context(locked(folder, "job manager"))
        database = Database(open_engine(folder / "elastrain.db"))
        stack.push_async_callback(database.close)
        blobs, logs = BlobStore(folder / "blobs"), LogStore(folder / "logs")
        access = Access(database, ensure_tokens(folder), kept_secret(folder / "signing-key"))
        online = [node.name for node in await database.read(Transaction.nodes) if node.online]
        liveness = Liveness(online, node_timeout_seconds)
        cluster_api = ClusterApi(database, access, uses_nats=isinstance(bus, NatsBus))
        await cluster_api.ensure_first_admin()

        apis = {
            job_service_pb2: JobApi(database, blobs, logs),
            cluster_service_pb2: cluster_api,
            blob_service_pb2: BlobApi(database, blobs),
            node_service_pb2: NodeApi(database, access, blobs, logs, liveness),
            worker_service_pb2: WorkerApi(database, blobs),
            scheduling_service_pb2: SchedulingApi(database),
            lease_service_pb2: LeaseApi(database, access, blobs),
            history_service_pb2: HistoryApi(database),
        }
        await stack.enter_async_context(
            in_background(relay_events(database, bus, access.cluster_id), keep_up(database, liveness))
        )

        async def metrics(token: str) -> bytes:
            return b""

        cluster_api.dashboard_port = await stack.enter_async_context(
            serving_dashboard(join_address(split_address(listen)[0], 0), apis, access.guard, None, metrics)
        )
        yield await stack.enter_async_context(serving("job-manager", listen, apis, access.guard))
