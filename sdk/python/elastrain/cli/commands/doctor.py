"""`doctor`: a check of this machine and its cluster."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

import elastrain
from elastrain.base import home
from elastrain.base.errors import ElastrainError
from elastrain.base.units import count_of, format_size
from elastrain.cli.output import JsonFlag, print_json, print_table

if TYPE_CHECKING:
    from elastrain.sdk.client import Client

_LOW_DISK_BYTES = 1024**3


class Check(NamedTuple):
    name: str
    result: str  # "ok", "note" or "failed"
    detail: str


def doctor(
    gpu: Annotated[
        bool,
        typer.Option("--gpu", help="Also run small jobs on this machine's cards, to prove caps and hashes."),
    ] = False,
    tensorflow: Annotated[
        bool, typer.Option(help="Without it, --gpu tries only NVML and the watchdog.")
    ] = True,
    on_slots: Annotated[
        bool, typer.Option("--on-slots", help="Let --gpu try a CPU slot in place of a card.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check this machine and its cluster. Exits with 1 if something is broken."""
    from elastrain.sdk.client import Client

    checks, address, dashboard_url = list(_machine_checks(tensorflow)), None, None
    if gpu:
        from elastrain_cluster.checks.gpu_trial import try_devices

        checks.extend(try_devices(with_tensorflow=tensorflow, on_slots=on_slots))
    try:
        if home.is_configured():
            with Client() as client:
                address = client.address
                checks.extend(_cluster_checks(client))
                dashboard_url = client.dashboard_url()
        else:
            checks.append(Check("cluster", "note", "None is configured. `elastrain up --detach` starts one."))
    except ElastrainError as error:
        checks.append(Check("cluster", "failed", str(error)))
    ok = all(check.result != "failed" for check in checks)
    if as_json:
        print_json(
            {
                "ok": ok,
                "address": address,
                "dashboard_url": dashboard_url,
                "checks": [c._asdict() for c in checks],
            }
        )
    else:
        print_table(["CHECK", "RESULT", "DETAIL"], checks)
    raise typer.Exit(0 if ok else 1)


def _machine_checks(needs_tensorflow: bool) -> Iterator[Check]:
    import shutil
    from importlib import metadata

    from elastrain_cluster.commands.serve import describe_gpus, reports_of_nodes

    yield Check("elastrain", "ok", f"{elastrain.__version__}, on Python {sys.version.split()[0]}")
    for package in ("tensorflow", "keras") if needs_tensorflow else ():
        try:
            yield Check(package, "ok", metadata.version(package))
        except metadata.PackageNotFoundError:
            yield Check(package, "failed", "It is not installed, and workers on this machine need it.")
    names, remarks = describe_gpus()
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


def _cluster_checks(client: "Client") -> Iterator[Check]:
    from elastrain_cluster.commands.up import running_cluster

    cluster = client._describe_cluster()
    yield Check("cluster", "ok", f"{client.address}, version {cluster.version}, as {cluster.user.id}")
    local = running_cluster()
    for name, address in local.services.items() if local and local.address == client.address else []:
        yield Check(
            name,
            *(
                ("ok", address)
                if _is_serving(address, client._connection.authority)
                else ("failed", f"{address} does not answer.")
            ),
        )
    if cluster.uses_nats and not cluster.nats_connected:
        yield Check(
            "events", "failed", "NATS does not answer. Events are kept, and jobs start later than they could."
        )
    elif cluster.uses_nats and cluster.unpublished_events > 20:
        yield Check("events", "note", f"{cluster.unpublished_events} wait to be published.")
    else:
        yield Check("events", "ok", "Through NATS." if cluster.uses_nats else "Without NATS.")
    nodes = client.nodes()
    if broken := [device.id for node in nodes for device in node.devices if device.lost]:
        yield Check("devices", "note", f"Lost: {', '.join(broken)}.")
    if for_admins := [node.name for node in nodes if node.online and node.admins_only]:
        yield Check("users", "note", f"Only admins' jobs run on {', '.join(for_admins)}. Run `doctor` there.")
    online, lost = [node for node in nodes if node.online], [node.name for node in nodes if not node.online]
    detail = f"{len(online)} online, with {count_of(sum(len(node.devices) for node in online), 'device')}."
    result = "failed" if not online else "note" if lost else "ok"
    yield Check("nodes", result, f"{detail} Lost: {', '.join(lost)}." if lost else detail)


def _is_serving(address: str, authority: bytes | None) -> bool:
    from contextlib import closing

    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from elastrain.base.rpc.connection import Connection

    with closing(Connection(address, "", authority)) as connection:
        try:
            reply = health_pb2_grpc.HealthStub(connection.channel).Check(
                health_pb2.HealthCheckRequest(), timeout=2
            )
        except ElastrainError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
