"""The checks that the full install adds to `doctor`."""

import os
import shutil
from collections.abc import Iterator
from importlib import metadata

from elastrain import ElastrainError
from elastrain.base import home
from elastrain.base.rpc import tls
from elastrain.base.units import format_size
from elastrain.cli.commands.doctor import Check
from elastrain_cluster.checks.gpu_trial import try_devices as try_devices
from elastrain_cluster.checks.probe import require_serving
from elastrain_cluster.local.cluster import reports_of_nodes, running_cluster
from elastrain_node_daemon.devices.discovery import find_gpus

_LOW_DISK_BYTES = 1024**3


def check_machine(needs_tensorflow: bool) -> Iterator[Check]:
    for package in ("tensorflow", "keras", "torch") if needs_tensorflow else ():
        try:
            yield Check(package, "ok", metadata.version(package))
        except metadata.PackageNotFoundError:
            yield Check(package, "note", "It is not installed. A job that needs it must name its `python`.")
    cards = find_gpus("", os.getenv("CUDA_VISIBLE_DEVICES"))
    names, remarks = [device.type for device in cards.devices], cards.remarks
    yield Check(
        "GPUs",
        "ok" if names and not remarks else "note",
        " ".join([", ".join(names), *remarks]).strip() or "None.",
    )
    if names and not any(d.name.startswith("nvidia-cudnn") for d in metadata.distributions()):
        yield Check(
            "CUDA", "note", "Unless CUDA and cuDNN are on the system, install Elastrain's `gpu` extra."
        )
    for report in reports_of_nodes():
        detail = " ".join([f"{report.node}:", report.method, *report.warnings])
        yield Check("isolation", "note" if report.warnings else "ok", detail)
    folder = next(path for path in [home.home(), *home.home().parents] if path.exists())
    free = shutil.disk_usage(folder).free
    yield Check(
        "disk", "ok" if free > _LOW_DISK_BYTES else "note", f"{format_size(free)} free for {home.home()}"
    )


def check_services(address: str) -> Iterator[Check]:
    """Those of the cluster at that address, if `up` runs it here."""
    local = running_cluster()
    for name, service in local.services.items() if local and local.address == address else []:
        try:
            require_serving(service, tls.authority_for(home.find_login().token), timeout_seconds=2)
        except ElastrainError:
            yield Check(name, "failed", f"{service} does not answer.")
        else:
            yield Check(name, "ok", service)
