"""What stands in the way of stopping the cluster on this machine."""

from typing import Protocol

from elastrain.base import home
from elastrain.base.errors import ConflictError, ElastrainError
from elastrain.cli.commands.leases import release_before_down
from elastrain.cli.output import say
from elastrain.sdk.client import Client
from elastrain_cluster.commands.serve import cluster_folder
from elastrain_kit.cluster_tokens import find_token

_NAMED_JOBS = 5


class Running(Protocol):
    @property
    def address(self) -> str: ...
    @property
    def node(self) -> str: ...


def prepare_to_stop(cluster: Running, *, force: bool) -> None:
    """Without `force`, it raises rather than lose work or leave VMs running."""
    try:
        with _as_admin(cluster) as client:
            if not force and (loss := _work_at_stake(client, cluster.node)):
                raise ConflictError(f"{loss} Wait for that, cancel it, or give --force.")
            release_before_down(client, force=force)
    except ConflictError:
        raise
    except ElastrainError as error:
        if not force:
            raise ElastrainError(f"{error} So nobody knows what would be lost. --force stops it.") from None
        say(f"warning: {error}")


def objection_to_stopping(cluster: Running) -> str:
    try:
        with _as_admin(cluster) as client:
            if loss := _work_at_stake(client, cluster.node):
                return loss
            release_before_down(client, force=False)
    except ConflictError:
        return "A lease plan is being applied, and its VMs would go on costing money."
    except ElastrainError as error:
        return str(error)
    return ""


def _as_admin(cluster: Running) -> Client:
    """A token that `up` got as a variable is only in the login."""
    login = home.saved_login()
    token = find_token(cluster_folder(), "admin")
    if login and login.address == cluster.address and not token:
        token = login.token
    client = Client(cluster.address, token or "")
    client._restart_seconds = 5
    return client


def _work_at_stake(client: Client, node: str) -> str:
    """Workers on other nodes go on while the job manager is away."""
    jobs = [
        f"{job.id} ({job.name}, of {job.user})"
        for job in client.jobs(active=True)
        if job.pause_loses_work and any(worker.node == node for worker in job.workers)
    ]
    if not jobs:
        return ""
    named = ", ".join(jobs[:_NAMED_JOBS]) + (
        f" and {len(jobs) - _NAMED_JOBS} more" if jobs[_NAMED_JOBS:] else ""
    )
    return (
        f"{'Jobs' if jobs[1:] else 'Job'} {named} cannot resume, so stopping would lose the work done so far."
    )
