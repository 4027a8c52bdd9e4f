"""The node daemon, put together."""

import asyncio
import logging
import os
import re
import socket
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from elastrain.base.errors import ElastrainError, InvalidInputError
from elastrain.base.mounts import Mount
from elastrain.base.rpc.connection import patiently
from elastrain.base.rpc.wire import split_address
from elastrain.v1.cluster_pb2 import Node
from elastrain_kit.folder_lock import locked
from elastrain_node_daemon.daemon import Daemon, DaemonSettings
from elastrain_node_daemon.devices.capacity import core_count, memory_bytes
from elastrain_node_daemon.devices.discovery import SLOT_TYPE, find_devices
from elastrain_node_daemon.devices.freezer import find_out_which_can_freeze
from elastrain_node_daemon.launch.containers import ContainerLauncher
from elastrain_node_daemon.launch.engine import find_engine
from elastrain_node_daemon.launch.inheritance import Inheritance
from elastrain_node_daemon.launch.launchers import Launchers
from elastrain_node_daemon.launch.processes import ProcessLauncher
from elastrain_node_daemon.report import Report, write_report
from elastrain_node_daemon.sandbox.cgroups import find_cgroups
from elastrain_node_daemon.sandbox.isolation import choose_isolation, state_of
from elastrain_node_daemon.sandbox.mounts import allowed_folders
from elastrain_node_daemon.sandbox.walls import personal_folders
from elastrain_runtime.core.collectives.offer import nccl_offer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NodeOptions:
    """None stands for the default."""

    name: str | None = None
    host: str | None = None
    slots: int | None = None
    slot_memory_bytes: int | None = None
    cpus: int | None = None
    grace_seconds: float = 30.0
    fallback_slots: int | None = None
    """How many CPU slots to offer if there turns out to be no GPU."""
    memory_bytes: int | None = None
    isolate_users: bool | None = None
    inherit_env: Sequence[str] = ()
    """Patterns for the names of variables that jobs get, beyond the usual ones."""
    hidden: Sequence[Path] = ()
    shared: Sequence[Path] = ()
    trusts_network: bool = False
    containers: str | None = None
    """One of podman, docker and none."""
    mounts: Sequence[Mount] = ()
    stops_workers: bool = False
    """At its exit, as it must in a container, which would take them along unwarned."""

    @property
    def node_name(self) -> str:
        return self.name or re.sub(r"[^A-Za-z0-9-]", "-", socket.gethostname().split(".")[0])[:63] or "node"


@asynccontextmanager
async def running(
    folder: Path,
    job_manager: str,
    join_token: str,
    options: NodeOptions,
    *,
    patience_seconds: float,
    owns_workers: bool,
) -> AsyncIterator[Node]:
    """Yields once the node has joined. Workers outlive the block unless it `owns_workers`."""
    with locked(folder, "node daemon"):
        node = describe_node(options, job_manager)
        launchers = await asyncio.to_thread(_launchers_for, folder.resolve(), options, owns_workers)
        node.MergeFrom(launchers.offer())
        has_cards = any(device.type != SLOT_TYPE for device in node.devices)
        nccl = await asyncio.to_thread(nccl_offer, node.host, has_cards, options.trusts_network)
        await asyncio.to_thread(find_out_which_can_freeze, node.devices)
        daemon = Daemon(DaemonSettings(folder, job_manager, join_token, node, launchers, nccl))
        await asyncio.to_thread(patiently, daemon.register, patience_seconds)
        for loop in (
            daemon.run,
            daemon.keep_leases,
            daemon.watch_devices,
            daemon.report_samples,
            daemon.keep_house,
            daemon.calls.listen,
            daemon.calls.report_idleness,
        ):
            threading.Thread(target=_run_or_exit, args=[loop], name=loop.__name__, daemon=True).start()
        try:
            yield node
        finally:
            if owns_workers or options.stops_workers:
                await asyncio.to_thread(daemon.stop_workers)
            daemon.detach()


def _launchers_for(folder: Path, options: NodeOptions, is_embedded: bool) -> Launchers:
    allowed = allowed_folders(options.mounts, state_of(folder, options.hidden), personal_folders())
    inheritance = Inheritance(dict(os.environ), options.inherit_env)
    isolation = choose_isolation(
        folder,
        options.isolate_users,
        inheritance.for_jobs(),
        hidden=options.hidden,
        shared=options.shared,
        is_embedded=is_embedded,
    )
    warnings = isolation.warnings() + [
        f"Jobs get {name} without its password. `--inherit-env {name}` gives that to all of them."
        for name in inheritance.stripped()
    ]
    try:
        engine = find_engine(options.containers)
    except ElastrainError as error:
        if options.containers:
            raise InvalidInputError(f"--containers: {error}") from None
        engine, warnings = None, [*warnings, f"This node takes no job with an image. {error}"]
    if allowed and not (engine or isolation.gives_own_views):
        raise InvalidInputError("--allow-mount: this node has neither containers nor namespaces to mount in.")
    for warning in warnings:
        log.warning("%s", warning)
    write_report(folder, Report(options.node_name, isolation.method.value, warnings))
    shared = isolation, inheritance, allowed, options.grace_seconds
    return Launchers(
        ProcessLauncher(*shared, folder / "packages", find_cgroups()),
        ContainerLauncher(*shared, engine) if engine else None,
    )


def describe_node(options: NodeOptions, job_manager: str) -> Node:
    inventory = find_devices(
        options.node_name, options.slots, options.fallback_slots, options.slot_memory_bytes
    )
    for remark in inventory.remarks:
        log.info(remark)
    slots = sum(device.type == SLOT_TYPE for device in inventory.devices)
    cpus = core_count() + slots if options.cpus is None else options.cpus
    return Node(
        id=options.node_name,
        host=options.host or _host_towards(job_manager),
        cpus=cpus,
        cores=core_count(),
        memory_bytes=options.memory_bytes or memory_bytes(),
        devices=inventory.devices,
    )


def _host_towards(address: str) -> str:
    """This machine's address on the network that leads to the job manager. Nothing is sent."""
    host, port = split_address(address)
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise InvalidInputError(f"There is no way to {host}: {error.strerror}.") from None


def _run_or_exit(loop: Callable[[], None]) -> None:
    try:
        loop()
    except Exception:
        # A daemon that lives on without its loop would look healthy to whatever restarts it.
        log.exception("The node daemon failed. Its workers go on, and the next daemon will find them.")
        os._exit(1)
