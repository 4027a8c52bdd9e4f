"""`users`, `login` and `dashboard`."""

import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from elastrain import InvalidInputError
from elastrain.base.units import parse_duration
from elastrain.cli.output import JsonFlag, print_json, print_table, say
from elastrain.cli.quota import consequences, running_jobs
from elastrain.cli.targets import connect

if TYPE_CHECKING:
    from elastrain import User

users = typer.Typer(help="Add, list, change and revoke users.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", show_default=False)]
Quota = Annotated[
    str | None, typer.Option(metavar="N|none", help="The most devices that they may hold at once.")
]
Expires = Annotated[str | None, typer.Option(metavar="TIME|never", help="How long the token lasts from now.")]
GpuHours = Annotated[
    str | None,
    typer.Option(
        metavar="N/PERIOD|none", help="A budget, such as 500/month. Once it is used up, their new jobs wait."
    ),
]
_WEIGHT_HELP = "Fair shares are in proportion to it."


@users.command()
def add(
    name: Name,
    quota: Quota = None,
    weight: Annotated[float, typer.Option(metavar="W", help=_WEIGHT_HELP)] = 1.0,
    admin: Annotated[
        bool, typer.Option("--admin", help="May manage users and nodes, and every job.")
    ] = False,
    expires: Expires = None,
    gpu_hours: GpuHours = None,
    as_json: JsonFlag = False,
) -> None:
    """Add a user, and print their token. It cannot be shown again."""
    hours, period = _budget(gpu_hours)
    with connect() as client:
        new_token = client.add_user(
            name,
            quota=_quota(quota),
            weight=weight,
            admin=admin,
            valid_seconds=_lifetime(expires),
            gpu_hours=hours,
            budget_period=period,
        )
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
    expires: Expires = None,
    gpu_hours: GpuHours = None,
    admin: Annotated[
        bool | None, typer.Option("--admin/--no-admin", help="Make them an admin, or an ordinary user again.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Change a user's quota, budget, weight or role, or when their token expires.

    Under a lower quota their jobs shrink, or are suspended if they can resume. The command says which.
    """
    if quota is None and weight is None and expires is None and admin is None and gpu_hours is None:
        raise InvalidInputError("Give --quota, --gpu-hours, --weight, --expires or --admin.")
    limit, lifetime, budget = _quota(quota), _lifetime(expires), _budget(gpu_hours)
    with connect() as client:
        if gpu_hours is not None:
            user = client.set_budget(name, *budget)
            if user.budget_warning:
                say(user.budget_warning)
        if weight is not None:
            user = client.set_weight(name, weight)
        if expires is not None:
            user = client.set_expiry(name, lifetime)
        if quota is not None:
            running = running_jobs(client, name)
            user = client.set_quota(name, limit)
            for line in consequences(client, running, limit) if limit is not None else ():
                say(line)
        if admin is not None:  # last, since an admin may be giving up their own rights
            user = client.set_admin(name, admin)
    return print_json(user) if as_json else _print_users([user])


@users.command()
def revoke(name: Name, as_json: JsonFlag = False) -> None:
    """End a user's token. Their running jobs go on, and the others wait."""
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

    from elastrain import Client
    from elastrain.base import home

    if user_token is None:
        user_token = getpass.getpass("Token: ") if sys.stdin.isatty() else sys.stdin.readline()
    with Client(address, user_token) as client:
        user = client.whoami()
    home.save_login(home.Login(address, user_token.strip()))
    say(f"Logged in to {address} as {user.name}.")


def dashboard(as_json: JsonFlag = False) -> None:
    """Print the address of the cluster's web page."""
    with connect() as client:
        url = client.dashboard_url()
    say("It asks for your token, which is in login.json under ELASTRAIN_HOME (~/.elastrain).")
    return print_json({"url": url}) if as_json else print(url)


def _lifetime(text: str | None) -> float | None:
    return None if text is None or text.lower() == "never" else parse_duration(text)


def _quota(text: str | None) -> int | None:
    if text is None or text.lower() == "none":
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise InvalidInputError(f'--quota: "{text}" is not a number of devices, or none.')
    return int(text)


def _budget(text: str | None) -> tuple[float | None, str]:
    if text is None or text.lower() == "none":
        return None, "month"
    if not (found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)h? ?/ ?(day|week|month)", text.strip().lower())):
        raise InvalidInputError(
            f'--gpu-hours: "{text[:40]}" is not a budget. Write, say, 500/month, 100/week, 24/day or none.'
        )
    return float(found[1]), found[2]


def _print_users(found: "list[User]") -> None:
    rows = [
        [
            u.name,
            "none" if u.quota is None else u.quota,
            f"{u.weight:g}",
            "revoked" if u.revoked else "admin" if u.admin else "user",
            u.expires_at or "never",
            "no budget"
            if u.gpu_hours is None
            else f"{u.used_gpu_hours:.1f} of {u.gpu_hours:g}/{u.budget_period}",
        ]
        for u in found
    ]
    print_table(["NAME", "QUOTA", "WEIGHT", "ROLE", "EXPIRES", "GPU HOURS"], rows)
