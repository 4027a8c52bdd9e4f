"""What stands in the way of stopping the cluster on this machine."""

import contextlib

from elastrain import Client, ConflictError, ElastrainError
from elastrain.base import home
from elastrain.cli.output import say
from elastrain_cluster.local.cluster import LocalCluster, cluster_folder
from elastrain_kit.cluster_tokens import find_token

_NAMED_JOBS = 5


def prepare_to_stop(cluster: LocalCluster, *, force: bool) -> None:
    """Without `force`, it raises rather than lose work or leave VMs running."""
    try:
        with _as_admin(cluster) as client:
            if not force and (loss := _work_at_stake(client, cluster.node)):
                raise ConflictError(f"{loss} Wait for that, cancel it, or give --force.")
            _release_leases(client, force=force)
    except ConflictError:
        raise
    except ElastrainError as error:
        if not force:
            raise ElastrainError(f"{error} So nobody knows what would be lost. --force stops it.") from None
        say(f"warning: {error}")


def objection_to_stopping(cluster: LocalCluster) -> str:
    try:
        with _as_admin(cluster) as client:
            if loss := _work_at_stake(client, cluster.node):
                return loss
            _release_leases(client, force=False)
    except ConflictError:
        return "A lease plan is being applied, and its VMs would go on costing money."
    except ElastrainError as error:
        return str(error)
    return ""


def _as_admin(cluster: LocalCluster) -> Client:
    """A token that `up` got as a variable is only in the login."""
    login = home.saved_login()
    token = find_token(cluster_folder(), "admin")
    if login and login.address == cluster.address and not token:
        token = login.token
    return Client(cluster.address, token or "", retry_seconds=5)


def _release_leases(client: Client, *, force: bool) -> None:
    """Without its planner, a plan's VMs would be billed until their timers end them."""
    running = [plan.id for plan in client.leases.plans() if plan.state == "running"]
    if running and not force:
        raise ConflictError(
            f"Plan {', '.join(running)} is still being applied, and its VMs would go on costing money. Use "
            "`elastrain leases wait` or `leases cancel` first, or give --force, which cancels it."
        )
    for plan_id in running:
        with contextlib.suppress(ConflictError):  # it has just ended
            client.leases.cancel(plan_id)
    for plan_id in running:
        client.leases.wait(plan_id, say)


def _work_at_stake(client: Client, node: str) -> str:
    """Workers on other nodes go on while the job manager is away."""
    jobs = [
        f"{job.id} ({job.name}, of {job.user})"
        for job in client.jobs(active=True)
        if job.stop_loses_work
        and any(worker.node == node for worker in job.workers + job.standby_workers + job.frozen_workers)
    ]
    if not jobs:
        return ""
    named = ", ".join(jobs[:_NAMED_JOBS]) + (
        f" and {len(jobs) - _NAMED_JOBS} more" if jobs[_NAMED_JOBS:] else ""
    )
    return (
        f"{'Jobs' if jobs[1:] else 'Job'} {named} cannot resume, so stopping would lose the work done so far."
    )
