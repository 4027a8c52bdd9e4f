"""Every part of a cluster in one process. They still talk over gRPC."""

import asyncio
import json
import logging
import os
import shutil
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from elastrain.bus import open_bus
from elastrain.cli import serve
from elastrain.cli.lifetime import ends_with_parent
from elastrain.cli.local import LocalCluster, logged_in_locally, record_path
from elastrain.client import Client
from elastrain.cluster_tokens import ensure_tokens, new_token
from elastrain.folder_lock import locked
from elastrain.home import write_private
from elastrain.rpc.wire import join_address, split_address
from elastrain.units import parse_duration
from elastrain_gpu_expander import service as gpu_expander
from elastrain_job_manager import service as job_manager
from elastrain_job_manager.settings import Settings
from elastrain_mem_controller import service as mem_controller
from elastrain_node_daemon import service as node_daemon
from elastrain_planner import service as planner

log = logging.getLogger(__name__)

_ANY_PORT = "127.0.0.1:0"
_SLOW_INTERVAL_SECONDS = 30.0


@dataclass(frozen=True)
class ServiceOptions:
    job_manager: Settings
    pack: bool
    jobs_per_card: int
    overhead_bytes: int | None
    prices: Sequence[str]
    provider: str


@asynccontextmanager
async def embedded_cluster(
    host: str, port: int, node: node_daemon.NodeOptions, with_nats: bool, options: ServiceOptions
) -> AsyncIterator[LocalCluster]:
    folder = serve.cluster_folder()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        stack.enter_context(locked(folder / "up", "cluster"))
        nats_url = stack.enter_context(_nats_server(folder / "nats")) if with_nats else ""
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
                parse_duration(serve.INTERVAL),
                pack=options.pack,
                jobs_per_card=options.jobs_per_card,
            )
        )
        with Client(address, tokens.admin) as client:
            dashboard_url = await asyncio.to_thread(client.dashboard_url) or ""
        devices = [device.id for device in joined.devices]
        cluster = LocalCluster(os.getpid(), address, services, devices, bool(nats_url), dashboard_url)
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


@contextmanager
def _nats_server(folder: Path) -> Iterator[str]:
    """Yields its URL, or "" if there is no server to start."""
    program = shutil.which("nats-server", path=os.pathsep.join([os.getenv("PATH", ""), "/usr/sbin"]))
    if program is None:
        yield ""
        return
    token = new_token()
    settings = {
        "listen": "127.0.0.1:-1",
        "ports_file_dir": str(folder),
        "authorization": {"token": token},
        "jetstream": {"store_dir": str(folder)},
    }
    write_private(folder / "nats.conf", json.dumps(settings, indent=1, ensure_ascii=False))
    with (folder / "nats.log").open("w") as output:
        server = subprocess.Popen(
            [program, "-c", str(folder / "nats.conf")],
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=ends_with_parent(),
        )
    try:
        url = _await_url(server, folder)
        if not url:
            log.warning(
                "nats-server did not start (see %s), so events stay in this process.", folder / "nats.log"
            )
        yield url.replace("://", f"://{token}@")
    finally:
        server.terminate()
        server.wait()


def _await_url(server: "subprocess.Popen[bytes]", folder: Path) -> str:
    deadline = time.monotonic() + 15
    while server.poll() is None and time.monotonic() < deadline:
        for ports in folder.glob(f"*_{server.pid}.ports"):
            if (content := ports.read_text()).endswith("}"):
                return str(json.loads(content)["nats"][0])
        time.sleep(0.01)
    return ""
