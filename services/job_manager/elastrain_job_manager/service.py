"""The job manager, put together."""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from elastrain.base.errors import ElastrainError
from elastrain.base.rpc import tls
from elastrain.base.rpc.wire import join_address, split_address
from elastrain.v1 import (
    blob_service_pb2,
    cluster_service_pb2,
    history_service_pb2,
    job_service_pb2,
    lease_service_pb2,
    node_service_pb2,
    node_tunnel_service_pb2,
    scheduling_service_pb2,
    tunnel_service_pb2,
    worker_service_pb2,
)
from elastrain_job_manager.api.blobs import BlobApi
from elastrain_job_manager.api.cluster import ClusterApi
from elastrain_job_manager.api.full_disk import RefusingWhenFull
from elastrain_job_manager.api.history import HistoryApi
from elastrain_job_manager.api.jobs import JobApi
from elastrain_job_manager.api.leases import LeaseApi
from elastrain_job_manager.api.node_tunnels import NodeTunnelApi
from elastrain_job_manager.api.nodes import NodeApi
from elastrain_job_manager.api.scheduling import SchedulingApi
from elastrain_job_manager.api.tunnels import TunnelApi
from elastrain_job_manager.api.workers import WorkerApi
from elastrain_job_manager.auth.access import Access
from elastrain_job_manager.auth.limits import CallRate, Storage
from elastrain_job_manager.dashboard.server import serving_dashboard
from elastrain_job_manager.domain.samples import Samples
from elastrain_job_manager.loops import webhook
from elastrain_job_manager.loops.budgeting import keep_budgets
from elastrain_job_manager.loops.expiry import Expiry
from elastrain_job_manager.loops.outbox import relay_events
from elastrain_job_manager.loops.searching import run_searches
from elastrain_job_manager.loops.upkeep import Liveness, keep_up
from elastrain_job_manager.notebooks.server import serving_notebooks
from elastrain_job_manager.settings import Settings
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.files.job_blobs import JobBlobs
from elastrain_job_manager.store.files.log_store import LogStore
from elastrain_job_manager.store.missing_key import pause_jobs_without_key
from elastrain_job_manager.store.secrets_key import keyring_of
from elastrain_job_manager.store.transaction import Transaction
from elastrain_job_manager.store.upgraded_jobs import review_upgraded_jobs
from elastrain_job_manager.switchboard import Switchboard
from elastrain_kit.bus import Bus, in_background
from elastrain_kit.cluster_tokens import ensure_tokens, kept_secret
from elastrain_kit.folder_lock import locked
from elastrain_kit.restore_mark import refuse_if_half_restored
from elastrain_kit.rpc_server import serving

_DASHBOARD_OFFSET, _NOTEBOOKS_OFFSET = 4, 6


@asynccontextmanager
async def running(folder: Path, listen: str, bus: Bus, settings: Settings) -> AsyncIterator[str]:
    """Yields the address at which it answers."""
    async with AsyncExitStack() as stack:
        stack.enter_context(locked(folder, "job manager"))
        refuse_if_half_restored(folder)
        database = Database(settings.database_url or folder / "elastrain.db", keyring_of(folder))
        stack.push_async_callback(database.close)
        await database.write(pause_jobs_without_key)
        blobs, logs = BlobStore(folder / "blobs"), LogStore(folder / "logs", settings.log_limit_bytes)
        await database.write(lambda tx: review_upgraded_jobs(tx, blobs))
        signing_key, rate = kept_secret(folder / "signing-key"), CallRate(settings.calls_per_second)
        access = Access(database, ensure_tokens(folder), signing_key, rate)
        online = [node.name for node in await database.read(Transaction.nodes) if node.online]
        liveness, samples = Liveness(online, settings.node_timeout_seconds), Samples()
        job_blobs = JobBlobs(database, blobs)
        storage = Storage(database, blobs, logs, settings.storage_per_user_bytes)
        cluster_api = ClusterApi(database, access, samples, bus)
        scheduling_api = SchedulingApi(database, samples)
        switchboard = Switchboard()
        tunnel_api = TunnelApi(database, access, switchboard, settings.notebook_url)
        await cluster_api.ensure_first_admin()
        apis = {
            job_service_pb2: JobApi(database, blobs, job_blobs, logs, storage, settings.jobs_per_user),
            cluster_service_pb2: cluster_api,
            blob_service_pb2: BlobApi(database, blobs, storage),
            node_service_pb2: NodeApi(
                database, access, blobs, job_blobs, logs, storage, liveness, samples, bus, settings
            ),
            worker_service_pb2: WorkerApi(database, job_blobs),
            scheduling_service_pb2: scheduling_api,
            lease_service_pb2: LeaseApi(database, access, blobs),
            history_service_pb2: HistoryApi(database, blobs),
            tunnel_service_pb2: tunnel_api,
            node_tunnel_service_pb2: NodeTunnelApi(database, switchboard, settings.pause_idle_seconds),
        }

        for service in (job_service_pb2, cluster_service_pb2):
            apis[service] = RefusingWhenFull(apis[service], folder)

        loops = [
            relay_events(database, bus, access.cluster_id),
            keep_up(database, liveness, samples, settings.idle_seconds),
            run_searches(database),
            keep_budgets(database),
            Expiry(database, blobs, logs).run(settings.keep_files_seconds),
        ]
        if settings.webhook_url:
            await webhook.mark_start(database, folder / "webhook-cursor")
            loops.append(webhook.call_webhook(database, settings.webhook_url, folder / "webhook-cursor"))
        await stack.enter_async_context(in_background(*loops))

        calls: Counter[tuple[str, str]] = Counter()

        async def metrics(token: str) -> bytes:
            from elastrain_job_manager.api.metrics import exposition

            await access.guard("Metrics", token)
            asked_at, counts = scheduling_api.asked_at, dict(calls)
            return await database.read(lambda tx: exposition(tx, samples, folder, asked_at, counts))

        host, port = split_address(listen)
        https = identity.for_https() if (identity := tls.identity()) else None

        async def beside_the_api(
            serve: Callable[[str], AbstractAsyncContextManager[int]], asked: int | None, offset: int
        ) -> int:
            if asked is None and 0 < port < 65536 - offset:
                with suppress(OSError, ElastrainError):
                    return await stack.enter_async_context(serve(join_address(host, port + offset)))
            return await stack.enter_async_context(serve(join_address(host, asked or 0)))

        cluster_api.dashboard_port = await beside_the_api(
            lambda at: serving_dashboard(at, apis, access.guard, https, metrics, access.while_valid),
            settings.dashboard_port,
            _DASHBOARD_OFFSET,
        )
        tunnel_api.notebook_port = await beside_the_api(
            lambda at: serving_notebooks(at, database, access, switchboard, https),
            settings.notebook_port,
            _NOTEBOOKS_OFFSET,
        )
        yield await stack.enter_async_context(
            serving("job-manager", listen, apis, access.guard, calls, access.while_valid)
        )
