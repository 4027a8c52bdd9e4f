"""`nodes`, `top`, `drain` and `undrain`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from elastrain import ElastrainError, InvalidInputError
from elastrain.base.units import format_size, parse_duration
from elastrain.cli.live import WatchFlag, show
from elastrain.cli.output import JsonFlag, print_json, print_table, say
from elastrain.cli.targets import connect

if TYPE_CHECKING:
    from elastrain import DeviceStatus, NodeStatus

nodes = typer.Typer()

NodeName = Annotated[str, typer.Argument(metavar="NODE", show_default=False)]

_MEMORY_HEADER = ["MEMORY", "GRANTED", "USED", "FOREIGN", "FREE", "BUSY"]


@nodes.callback(invoke_without_command=True)
def list_nodes(context: typer.Context, watch: WatchFlag = False, as_json: JsonFlag = False) -> None:
    """List nodes, their devices, and who holds each."""
    if not context.invoked_subcommand:
        with connect() as client:
            show(lambda: (print_json if as_json else _print_nodes)(client.nodes()), watch)


def _print_nodes(found: "list[NodeStatus]") -> None:
    rows = []
    for node in found:
        in_use = "draining" if node.booked_cpus or node.frozen_jobs else "drained"
        state = (
            "lost" if not node.online else in_use if node.draining else "leased" if node.leased else "online"
        )
        state += ", admins only" if node.admins_only else ""
        rows.append(
            [node.name, state, f"{node.booked_cpus} of {node.cpus}", node.host, node.drain_reason or ""]
        )
    print_table(["NODE", "STATE", "CPUS", "HOST", "REASON" * any(row[-1] for row in rows)], rows)
    if any(node.container_engine or node.mounts for node in found):
        rows = [[node.name, node.container_engine or "-", ", ".join(node.mounts) or "-"] for node in found]
        print()
        print_table(["NODE", "CONTAINERS", "MOUNTS"], rows)
    rows = [
        [
            device.id,
            _type(device),
            *_memory(device),
            ", ".join(f"job {g.job} ({g.user})" for g in device.grants) or "-",
        ]
        for node in found
        for device in node.devices
    ]
    if rows:
        print()
        print_table(["DEVICE", "TYPE", *_MEMORY_HEADER, "HELD BY"], rows)


def top(
    once: Annotated[bool, typer.Option("--once", help="Do not refresh. In a pipe it never does.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show each device's memory and use, by job and by user."""
    with connect() as client:
        is_live = sys.stdout.isatty() and not (once or as_json)
        show(lambda: (print_json if as_json else _print_top)(client.nodes()), is_live)


def _print_top(found: "list[NodeStatus]") -> None:
    devices = [device for node in found if node.online for device in node.devices]
    print_table(
        ["DEVICE", "TYPE", *_MEMORY_HEADER], [[each.id, _type(each), *_memory(each)] for each in devices]
    )
    grants = [(device, grant) for device in devices for grant in device.grants]
    if not grants:
        return
    rows = [
        [
            g.job,
            g.user,
            device.id,
            _size(g.memory_bytes),
            _size(g.used_bytes),
            ("a share" if g.shared else "all of it") + ", idle" * g.idle,
        ]
        for device, g in grants
    ]
    print()
    print_table(["JOB", "USER", "DEVICE", "GRANTED", "USED", "HOLDS"], rows)
    rows = []
    for user in sorted({grant.user for _, grant in grants}):
        own = [(device, grant) for device, grant in grants if grant.user == user]
        held = sum(g.memory_bytes / d.memory_bytes if g.shared and d.memory_bytes else 1 for d, g in own)
        granted, used = sum(g.memory_bytes for _, g in own), sum(g.used_bytes or 0 for _, g in own)
        rows.append([user, f"{round(held, 2):g}", _size(granted), _size(used)])
    print()
    print_table(["USER", "DEVICES", "GRANTED", "USED"], rows)


def _type(device: "DeviceStatus") -> str:
    return "LOST" if device.lost else device.type.removeprefix("NVIDIA ")


def _memory(device: "DeviceStatus") -> list[str]:
    sizes = [
        device.memory_bytes,
        device.granted_bytes,
        device.used_bytes,
        device.foreign_bytes,
        device.free_bytes,
    ]
    return [*map(_size, sizes), "?" if device.utilization is None else f"{device.utilization:.0%}"]


def _size(size_bytes: int | None) -> str:
    return "?" if size_bytes is None else format_size(size_bytes) if size_bytes else "0"


@nodes.command()
def token() -> None:
    """Print the token with which a machine joins."""
    with connect() as client:
        print(client.join_token())


@nodes.command()
def remove(node: NodeName) -> None:
    """Forget a node whose daemon has stopped. Its hours stay in `usage`, and it can join again."""
    with connect() as client:
        client.remove_node(node)
    say(f"{node} is removed.")


def drain(
    node: NodeName,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="Shown to everyone, in `nodes` and on the page.")
    ] = "",
    wait: Annotated[bool, typer.Option("--wait", help="Return only once its jobs are gone.")] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="With --wait, give up after, say, 1h.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Move jobs off a node, and start none there. A job that would lose work stays until it ends."""
    if timeout and not wait:
        raise InvalidInputError("--timeout goes with --wait.")
    seconds = parse_duration(timeout) if timeout else None
    with connect() as client:
        drained = client.drain(node, reason=reason)
        if wait and (drained.booked_cpus or drained.frozen_jobs):
            for job in client.jobs(active=True):
                everyone = job.workers + job.standby_workers + job.data_workers + job.standby_data_workers
                if job.id in drained.frozen_jobs:
                    say(f"Waiting for job {job.id} ({job.name}, of {job.user}) to end. It is frozen there.")
                elif any(worker.node == drained.name for worker in everyone):
                    how = "to end, since a move would lose its work" if job.stop_loses_work else "to move"
                    say(f"Waiting for job {job.id} ({job.name}, of {job.user}) {how}.")
            try:
                drained = client.wait_until_drained(drained.name, seconds)
            except TimeoutError as error:
                raise ElastrainError(str(error)) from None
    if as_json:
        return print_json(drained)
    if drained.booked_cpus or drained.frozen_jobs:
        return say(f"{node} is draining. `elastrain nodes` shows it as drained once its jobs are gone.")
    return say(f"{node} is drained.")


def undrain(node: NodeName, as_json: JsonFlag = False) -> None:
    """Let a drained node take jobs again."""
    with connect() as client:
        undrained = client.undrain(node)
    return print_json(undrained) if as_json else say(f"{node} takes jobs again.")
