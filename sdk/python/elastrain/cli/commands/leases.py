"""`elastrain leases`: the plans that were applied, their VMs, and their real cost beside the planned."""

import contextlib
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from elastrain.base.errors import ConflictError, ElastrainError
from elastrain.base.units import format_duration
from elastrain.cli.output import JsonFlag, plain, print_json, print_table, say
from elastrain.cli.targets import connect

if TYPE_CHECKING:
    from elastrain.sdk.client import Client
    from elastrain.v1.job_pb2 import JobSpec
    from elastrain.v1.lease_service_pb2 import AppliedPlan, CreateAppliedPlanRequest, WaitingJob

leases = typer.Typer()

PlanId = Annotated[str, typer.Argument(metavar="PLAN", show_default=False)]

_POLL_SECONDS = 0.5


class LeaseCalls:
    """LeaseService, with the client's login and patience."""

    def __init__(self, client: "Client") -> None:
        from elastrain.v1 import lease_service_pb2
        from elastrain.v1.lease_service_pb2_grpc import LeaseServiceStub

        self._client = client
        self._stub = LeaseServiceStub(client._connection.channel)
        self._pb = lease_service_pb2

    def waiting_jobs(self) -> "list[WaitingJob]":
        return list(self._client._call(self._stub.ListWaitingJobs, self._pb.ListWaitingJobsRequest()).jobs)

    def provider_for(self, specs: "Mapping[str, JobSpec]") -> str:
        """Raises if the caller may not apply a plan with these jobs, or nothing would launch its VMs."""
        request = self._pb.CreateAppliedPlanRequest(job_specs=specs, validate_only=True)
        return self._client._call(self._stub.CreateAppliedPlan, request).provider

    def create(self, request: "CreateAppliedPlanRequest", workdir: Path | None) -> "AppliedPlan":
        from elastrain.base.blobs.transfer import Blobs
        from elastrain.sdk.files.upload import select_upload

        if workdir:
            upload = select_upload(workdir)
            for sentence in upload.remarks():
                say(sentence)
            digest, sources = upload.blobs()
            self._client._call(Blobs(self._client._connection, "users/me").send, sources)
            for spec in request.job_specs.values():
                spec.workdir_digest = digest
        request.request_id = os.urandom(16).hex()
        return self._client._call(self._stub.CreateAppliedPlan, request)

    def get(self, plan_id: str) -> "AppliedPlan":
        request = self._pb.GetAppliedPlanRequest(name=f"appliedPlans/{plan_id}")
        return self._client._call(self._stub.GetAppliedPlan, request)

    def every(self) -> "list[AppliedPlan]":
        pages = self._client._pages(self._stub.ListAppliedPlans, self._pb.ListAppliedPlansRequest())
        return [plan for page in pages for plan in page.applied_plans][::-1]

    def cancel(self, plan_id: str) -> "AppliedPlan":
        request = self._pb.CancelAppliedPlanRequest(name=f"appliedPlans/{plan_id}")
        return self._client._call(self._stub.CancelAppliedPlan, request)

    def wait(self, plan_id: str) -> "AppliedPlan":
        """Until its VMs are gone. Meanwhile it tells of each change."""
        told: dict[str, str] = {}
        while True:
            plan = self.get(plan_id)
            shown = described(plan)
            news = {each["id"]: each["state"] for each in shown["leases"] if each["state"] != "planned"}
            news |= {f"{task['name']} (job {task['job']})": task["state"] for task in shown["tasks"]}
            news[f"Plan {plan.id}"] = plan.reason
            for name, state in news.items():
                if told.get(name, "queued") != state:
                    say(f"{name}: {state}")
            told = news
            if shown["state"] != "running":
                return plan
            time.sleep(_POLL_SECONDS)


def release_before_down(client: "Client", *, force: bool) -> None:
    """Without its planner, a plan's VMs would be billed until their timers end them."""
    calls = LeaseCalls(client)
    running = [plan.id for plan in calls.every() if plan.state == plan.STATE_RUNNING]
    if running and not force:
        raise ConflictError(
            f"Plan {', '.join(running)} is still being applied, and its VMs would go on costing money. Use "
            "`elastrain leases wait` or `leases cancel` first, or give --force, which cancels it."
        )
    for plan_id in running:
        with contextlib.suppress(ConflictError):  # it has just ended
            calls.cancel(plan_id)
    for plan_id in running:
        calls.wait(plan_id)


def confirm(question: str) -> None:
    print(plain(question), "[y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if answer.strip().lower() not in ("y", "yes"):
        if not answer.endswith("\n"):
            say("")
        raise ElastrainError("Nothing was leased. Answer y to apply the plan, or pass --yes.")


@leases.callback(invoke_without_command=True)
def list_plans(context: typer.Context, as_json: JsonFlag = False) -> None:
    """List the applied plans, with their real cost beside the planned. For admins."""
    if context.invoked_subcommand:
        return None
    with connect() as client:
        plans = list(map(described, LeaseCalls(client).every()))
    if as_json:
        return print_json(plans)
    if not plans:
        return say(
            "No plan has been applied. `elastrain plan TASKS.yaml --prices VMS.csv --apply` does that."
        )
    rows = []
    for plan in plans:
        done = sum(task["state"] == "succeeded" for task in plan["tasks"])
        up = sum(lease["state"] not in ("planned", "released") for lease in plan["leases"])
        money = (_money(plan[key]) for key in ("planned_cost", "cost", "limit"))
        rows.append(
            [plan["id"], plan["state"], f"{done} of {len(plan['tasks'])}", up, *money, plan["reason"]]
        )
    return print_table(["PLAN", "STATE", "TASKS DONE", "VMS UP", "PLANNED", "REAL", "LIMIT", "REASON"], rows)


@leases.command()
def show(plan: PlanId, as_json: JsonFlag = False) -> None:
    """Show a plan's VMs and tasks."""
    with connect() as client:
        print_plan(LeaseCalls(client).get(plan), as_json)


@leases.command()
def wait(plan: PlanId, as_json: JsonFlag = False) -> None:
    """Follow a plan until its VMs are gone. It exits with 0 only if every task succeeded."""
    with connect() as client:
        ended = LeaseCalls(client).wait(plan)
    print_plan(ended, as_json)
    require_success(ended)


@leases.command()
def cancel(
    plan: PlanId,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return before its VMs are gone.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Release a plan's VMs and cancel its tasks. Jobs that it took from the queue go back there."""
    with connect() as client:
        calls = LeaseCalls(client)
        cancelled = calls.cancel(plan)
        if cancelled.state == cancelled.STATE_RUNNING:
            say("The planner service now releases its VMs. If it is down, their timers end them.")
        print_plan(cancelled if no_wait else calls.wait(plan), as_json)


def require_success(plan: "AppliedPlan") -> None:
    if plan.state != plan.STATE_SUCCEEDED:
        raise ElastrainError(f"Plan {plan.id} did not succeed. {plan.reason}")


def print_plan(applied: "AppliedPlan", as_json: bool) -> None:
    plan = described(applied)
    if as_json:
        return print_json(plan)
    print_table(
        ["LEASE", "VM", "WHERE", "STATE", "PLANNED", "REAL", "REASON"],
        [
            [
                lease["id"],
                lease["instance_type"],
                f"{lease['cloud']} {lease['region']}".strip(),
                lease["state"],
                f"{_money(lease['planned_cost'])} for {format_duration(lease['planned_seconds'])}",
                f"{_money(lease['cost'])} for {format_duration(lease['seconds'])}",
                lease["reason"],
            ]
            for lease in plan["leases"]
        ],
    )
    print()
    rows = [[task["job"], task["state"], task["lease"] or "-", task["name"]] for task in plan["tasks"]]
    print_table(["JOB", "STATE", "LEASE", "TASK"], rows)
    so_far = " so far" if plan["state"] == "running" else ""
    trial = " The local provider bills nothing." if plan["provider"] == "local" else ""
    return print(
        "",
        plain(f"State:  {plan['state']}. {plan['reason']}"),
        f"Cost:   {_money(plan['cost'])}{so_far}, against {_money(plan['planned_cost'])} planned and a limit "
        f"of {_money(plan['limit'])}.{trial}",
        f"Time:   {format_duration(plan['seconds'])}{so_far}, against "
        f"{format_duration(plan['planned_seconds'])} planned.",
        sep="\n",
    )


def described(plan: "AppliedPlan") -> dict[str, Any]:
    """What `--json` prints."""
    from elastrain.v1.job_pb2 import Job

    now = int(time.time())
    vm_keys = ("instance_type", "gpu_type", "gpus", "usd_per_hour", "cloud", "region", "zone", "spot")
    return {
        "id": plan.id,
        "user": plan.user,
        "provider": plan.provider,
        "state": _word(plan.State.Name(plan.state)),
        "reason": plan.reason,
        "cost": round(plan.cost_usd, 9),
        "planned_cost": round(plan.planned_cost_usd, 9),
        "limit": round(plan.limit_usd, 9),
        "created_at": plan.create_time.ToJsonString(),
        "seconds": max((plan.end_time.seconds or now) - plan.create_time.seconds, 0),
        "planned_seconds": plan.planned_end_time.seconds - plan.create_time.seconds,
        "new_plans": plan.revisions,
        "leases": [
            {
                "id": lease.id,
                **{key: getattr(lease.vm_type, key) for key in vm_keys},
                "state": _word(lease.State.Name(lease.state)),
                "reason": lease.reason,
                "cost": round(lease.cost_usd, 9),
                "planned_cost": round(lease.planned_cost_usd, 9),
                "seconds": max((lease.end_time.seconds or now) - (lease.launch_time.seconds or now), 0),
                "planned_seconds": lease.planned_duration.seconds,
                "shutdown_at": lease.shutdown_time.ToJsonString() if lease.shutdown_time.seconds else None,
            }
            for lease in plan.leases
        ],
        "tasks": [
            {
                "name": task.task.name,
                "job": task.job_id,
                "state": _word(Job.State.Name(task.job_state)),
                "lease": task.lease or None,
                "given_up": task.left_reason or None,
            }
            for task in plan.tasks
        ],
    }


def _word(state: str) -> str:
    return state.removeprefix("STATE_").lower()


def _money(dollars: float) -> str:
    return f"${dollars:,.2f}" if dollars >= 0.1 or dollars == 0 else f"${dollars:.2g}"
