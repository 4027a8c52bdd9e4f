"""`nodes`, `drain`, `undrain`, `users` and `login`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from elastrain.cli.jobs import connect
from elastrain.cli.output import JsonFlag, print_json, print_table, say
from elastrain.errors import InvalidInputError
from elastrain.units import format_size

if TYPE_CHECKING:
    from elastrain.client import User

nodes = typer.Typer()
users = typer.Typer(help="Add, list, change and revoke users.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", show_default=False)]
NodeName = Annotated[str, typer.Argument(metavar="NODE", show_default=False)]
Quota = Annotated[
    str | None, typer.Option(metavar="N|none", help="The most devices that they may hold at once.")
]
_WEIGHT_HELP = "Fair shares are in proportion to it."


@nodes.callback(invoke_without_command=True)
def list_nodes(context: typer.Context, as_json: JsonFlag = False) -> None:
    """List nodes, their devices, and who holds each."""
    if context.invoked_subcommand:
        return None
    with connect() as client:
        found = client.nodes()
    if as_json:
        return print_json(found)
    rows = []
    for node in found:
        in_use = "draining" if node.booked_cpus else "drained"
        state = "lost" if not node.online else in_use if node.draining else "online"
        about = [node.name, state, f"{node.booked_cpus} of {node.cpus}"]
        for device in node.devices:
            memory = format_size(device.memory_bytes) if device.memory_bytes else "unknown"
            holders = ", ".join(f"job {grant.job} ({grant.user})" for grant in device.grants)
            rows.append([*about, device.id, device.type, memory, holders or "-"])
            about = ["", "", ""]
        if not node.devices:
            rows.append([*about, "-", "-", "-", "-"])
    return print_table(["NODE", "STATE", "CPUS", "DEVICE", "TYPE", "MEMORY", "HELD BY"], rows)


@nodes.command()
def token() -> None:
    """Print the token with which a machine joins."""
    with connect() as client:
        print(client.join_token())


def drain(node: NodeName, as_json: JsonFlag = False) -> None:
    """Move jobs off a node, and start none there. A job that would lose work stays until it ends."""
    with connect() as client:
        drained = client.drain(node)
    if as_json:
        return print_json(drained)
    if drained.booked_cpus:
        return say(f"{node} is draining. `elastrain nodes` shows it as drained once its jobs are gone.")
    return say(f"{node} is drained.")


def undrain(node: NodeName, as_json: JsonFlag = False) -> None:
    """Let a drained node take jobs again."""
    with connect() as client:
        undrained = client.undrain(node)
    return print_json(undrained) if as_json else say(f"{node} takes jobs again.")


@users.command()
def add(
    name: Name,
    quota: Quota = None,
    weight: Annotated[float, typer.Option(metavar="W", help=_WEIGHT_HELP)] = 1.0,
    admin: Annotated[
        bool, typer.Option("--admin", help="May manage users and nodes, and every job.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Add a user, and print their token. It cannot be shown again."""
    with connect() as client:
        new_token = client.add_user(name, quota=_quota(quota), weight=weight, admin=admin)
    if as_json:
        return print_json({"name": name, "token": new_token})
    return print(new_token)


@users.command("list")
def list_users(as_json: JsonFlag = False) -> None:
    """List users."""
    with connect() as client:
        found = client.users()
    return print_json(found) if as_json else _print_users(found)


@users.command("set")
def set_user(
    name: Name,
    quota: Quota = None,
    weight: Annotated[float | None, typer.Option(metavar="W", help=_WEIGHT_HELP)] = None,
    as_json: JsonFlag = False,
) -> None:
    """Change a user's quota or weight."""
    if quota is None and weight is None:
        raise InvalidInputError("Give --quota, --weight or both.")
    limit = _quota(quota)
    with connect() as client:
        if weight is not None:
            user = client.set_weight(name, weight)
        if quota is not None:
            user = client.set_quota(name, limit)
    return print_json(user) if as_json else _print_users([user])


@users.command()
def revoke(name: Name, as_json: JsonFlag = False) -> None:
    """End a user's token. Their jobs go on."""
    with connect() as client:
        user = client.revoke_user(name)
    return print_json(user) if as_json else _print_users([user])


def login(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", show_default=False)],
    user_token: Annotated[
        str | None, typer.Option("--token", help="Default: asked for, or read from stdin.")
    ] = None,
) -> None:
    """Remember a cluster's address and your token."""
    import getpass

    from elastrain import home
    from elastrain.client import Client

    if user_token is None:
        user_token = getpass.getpass("Token: ") if sys.stdin.isatty() else sys.stdin.readline()
    with Client(address, user_token) as client:
        user = client.whoami()
    home.save_login(home.Login(address, user_token.strip()))
    say(f"Logged in to {address} as {user.name}.")


def _quota(text: str | None) -> int | None:
    if text is None or text.lower() == "none":
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise InvalidInputError(f'--quota: "{text}" is not a number of devices, or none.')
    return int(text)


def _print_users(found: "list[User]") -> None:
    rows = [
        [
            u.name,
            "none" if u.quota is None else u.quota,
            f"{u.weight:g}",
            "revoked" if u.revoked else "admin" if u.admin else "user",
        ]
        for u in found
    ]
    print_table(["NAME", "QUOTA", "WEIGHT", "ROLE"], rows)
