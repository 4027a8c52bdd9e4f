"""`doctor`: a check of this machine and its cluster."""

import sys
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import typer

from elastrain import Client, ElastrainError, __version__
from elastrain.base import full_install, home
from elastrain.base.units import count_of
from elastrain.cli.output import JsonFlag, print_json, print_table
from elastrain.cli.targets import connect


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
    machine = (
        full_install.require("machine_checks", "`doctor --gpu`")
        if gpu
        else full_install.find("machine_checks")
    )
    release = f"{__version__}{'' if machine else ', the client alone'}, on Python {sys.version.split()[0]}"
    checks, address, dashboard_url = [Check("elastrain", "ok", release)], None, None
    if machine:
        checks.extend(machine.check_machine(tensorflow))
    if gpu:
        checks.extend(machine.try_devices(with_tensorflow=tensorflow, on_slots=on_slots))
    try:
        if home.is_configured():
            with connect() as client:
                address = client.address
                checks.extend(_cluster_checks(client))
                checks.extend(machine.check_services(address) if machine else [])
                dashboard_url = client.dashboard_url()
        else:
            checks.append(
                Check(
                    "cluster",
                    "note",
                    "None is configured. Use `elastrain login`, or `elastrain up --detach`.",
                )
            )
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


def _cluster_checks(client: Client) -> Iterator[Check]:
    cluster = client.cluster()
    yield Check("cluster", "ok", f"{client.address}, version {cluster.version}, as {cluster.user.name}")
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
