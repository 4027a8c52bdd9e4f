"""Every part of a cluster in one process. They still talk over gRPC."""

import asyncio
import json
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from elastrain import Client
from elastrain.base.home import write_private
from elastrain.base.rpc.wire import join_address, split_address
from elastrain_cluster.local.cluster import LocalCluster, cluster_folder, logged_in_locally, record_path
from elastrain_cluster.local.nats_server import TOKEN_FILE, running_nats
from elastrain_gpu_expander import service as gpu_expander
from elastrain_job_manager import service as job_manager
from elastrain_job_manager.settings import Settings
from elastrain_kit.bus import open_bus
from elastrain_kit.cluster_tokens import ensure_tokens
from elastrain_kit.folder_lock import locked
from elastrain_mem_controller import service as mem_controller
from elastrain_node_daemon import service as node_daemon
from elastrain_planner import service as planner

_ANY_PORT = "127.0.0.1:0"
_SLOW_INTERVAL_SECONDS = 30.0


@dataclass(frozen=True)
class ServiceOptions:
    job_manager: Settings
    interval_seconds: float
    pack: bool
    jobs_per_card: int
    overhead_bytes: int | None
    prices: Sequence[str]
    provider: str


@asynccontextmanager
async def embedded_cluster(
    host: str, port: int, node: node_daemon.NodeOptions, with_nats: bool, options: ServiceOptions
) -> AsyncIterator[LocalCluster]:
    folder = cluster_folder()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        stack.enter_context(locked(folder / "up", "cluster"))
        nats_url = await enter(running_nats(folder / "nats")) if with_nats else ""
        bus = await enter(open_bus(nats_url))
        listen = join_address(host, port or _last_port_if_free(host))
        address = await enter(job_manager.running(folder, listen, bus, options.job_manager))
        tokens = ensure_tokens(folder)
        # Entered before the expander, so that when its workers are stopped nothing places them again.
        joined = await enter(
            node_daemon.running(
                folder / "node", address, tokens.join, node, patience_seconds=10, owns_workers=True
            )
        )
        services = {"job-manager": address}
        services["mem-controller"] = await enter(
            mem_controller.running(
                _ANY_PORT, address, tokens.service, bus, _SLOW_INTERVAL_SECONDS, options.overhead_bytes
            )
        )
        services["planner"] = await enter(
            planner.running(
                _ANY_PORT,
                address,
                tokens.service,
                bus,
                _SLOW_INTERVAL_SECONDS,
                options.prices,
                options.provider,
            )
        )
        services["gpu-expander"] = await enter(
            gpu_expander.running(
                _ANY_PORT,
                address,
                services["mem-controller"],
                tokens.service,
                bus,
                options.interval_seconds,
                pack=options.pack,
                jobs_per_card=options.jobs_per_card,
            )
        )
        with Client(address, tokens.admin) as client:
            dashboard_url = await asyncio.to_thread(client.dashboard_url)
        devices = [device.id for device in joined.devices]
        cluster = LocalCluster(
            os.getpid(), address, services, devices, bool(nats_url), dashboard_url, joined.id
        )
        if nats_url:  # without its token, which only this account can read
            cluster = cluster._replace(
                nats_url=f"nats://{nats_url.rpartition('@')[2]}",
                nats_token_file=str(folder / "nats" / TOKEN_FILE),
            )
        stack.enter_context(logged_in_locally(address, tokens.admin))
        write_private(record_path(), json.dumps(cluster._asdict()))
        yield cluster


def _last_port_if_free(host: str) -> int:
    """Workers that outlived a killed cluster know only its old port."""
    try:
        port = split_address(json.loads(record_path().read_bytes())["address"])[1]
        socket.create_server((host, port)).close()
    except (OSError, ValueError, KeyError):
        return 0
    return port
