"""`elastrain plan`: the cheapest cloud leases for a list of tasks, or for the jobs that wait."""

import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from elastrain import Client, ElastrainError, InvalidInputError, Leases
from elastrain.base.units import count_of, parse_duration
from elastrain.cli.commands import leases
from elastrain.cli.output import JsonFlag, console, plain, print_json, print_table, say
from elastrain.cli.targets import connect

if TYPE_CHECKING:
    from elastrain_planner.model import Algorithm, Answer, Options, Order

T = TypeVar("T")

_CHART_SUFFIXES = (".svg", ".png", ".pdf")
_MOST_WARNINGS = 10
_SEARCH = "Search"
_CLUSTER = "With a cluster"
_TIGHT_BUDGET = 1.1


def plan(
    tasks: Annotated[
        Path | None, typer.Argument(help="The task file: YAML, or CSV.", show_default=False)
    ] = None,
    *,
    prices: Annotated[
        list[str],
        typer.Option(
            metavar="FILE|URL", help="A price list in SkyPilot's catalogue format. Repeat for more."
        ),
    ],
    deadline: Annotated[
        str | None,
        typer.Option(
            metavar="8h|Friday", help="Find the cheapest plan that ends within this time, or by this date."
        ),
    ] = None,
    margin: Annotated[
        str | None,
        typer.Option(
            metavar="10%", help="Meet the deadline even if all takes this much longer. Default: 10%."
        ),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(metavar="DOLLARS", help="The most to spend. Alone, it finds the fastest plan."),
    ] = None,
    region: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Lease only here. Repeat for more.")
    ] = None,
    spot: Annotated[bool | None, typer.Option(help="Allow spot VMs.", show_default=False)] = None,
    front: Annotated[
        bool, typer.Option("--front", help="Also show what finishing sooner or later costs.")
    ] = False,
    chart: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the plan as .svg, .png or .pdf.")
    ] = None,
    time_limit: Annotated[
        str | None,
        typer.Option(metavar="10s", help="How long to search. Default: 10s.", rich_help_panel=_SEARCH),
    ] = None,
    iterations: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Stop by count, so that a seed repeats a plan.", rich_help_panel=_SEARCH
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the search.", rich_help_panel=_SEARCH)] = 0,
    algorithm: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="auto, gaacoa, genetic, ant-colony, annealing, greedy or per-task.",
            rich_help_panel=_SEARCH,
        ),
    ] = "auto",
    queue: Annotated[
        bool,
        typer.Option("--queue", help="Plan for the jobs that wait, not a file.", rich_help_panel=_CLUSTER),
    ] = False,
    own: Annotated[
        bool | None,
        typer.Option(
            help="Count the cluster's machines as free once their jobs end. Default: with --queue.",
            show_default=False,
            rich_help_panel=_CLUSTER,
        ),
    ] = None,
    runtime: Annotated[
        str | None,
        typer.Option(
            metavar="2h", help="With --queue: for jobs that were never measured.", rich_help_panel=_CLUSTER
        ),
    ] = None,
    apply: Annotated[
        bool,
        typer.Option(
            "--apply", help="Lease the VMs and run the tasks. For admins.", rich_help_panel=_CLUSTER
        ),
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Apply without asking.", rich_help_panel=_CLUSTER)
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Follow the applied plan to its end.", rich_help_panel=_CLUSTER)
    ] = False,
    billing: Annotated[
        str | None, typer.Option(metavar="per-second|hourly", help="How VMs are billed.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the cheapest cloud VMs to lease for a list of tasks.

    Flags override the task file. If no plan meets the limits, it prints the nearest and exits with 1.
    """
    from elastrain_planner.files.order import read_order
    from elastrain_planner.files.tasks import (
        parse_billing,
        parse_budget,
        parse_deadline,
        parse_interval,
        parse_margin,
    )
    from elastrain_planner.model import Options, SpotRisk
    from elastrain_planner.own_machines import unused_types
    from elastrain_planner.validation import validate

    if queue == (tasks is not None):
        raise InvalidInputError("Give either a task file or --queue.")
    if (runtime and not queue) or ((yes or wait) and not apply):
        raise InvalidInputError("--runtime goes only with --queue, and --yes and --wait only with --apply.")
    seconds = _flag("--time-limit", time_limit, parse_duration)
    options = Options(_algorithm(algorithm), seconds, iterations, seed, front)
    if chart:
        _check_chart_path(chart)
    now, share = time.time(), _flag("--margin", margin, parse_margin)
    # With --own, the file's machines are most likely the cluster's, and must not count twice.
    overridden = [key for key, flag in (("deadline", deadline), ("own", own)) if flag is not None]
    order, warnings = read_order(tasks, prices, now, overridden)
    order = replace(
        order,
        deadline=_flag("--deadline", deadline, lambda text: parse_deadline(text, now)) or order.deadline,
        margin=order.margin if share is None else share,
        budget=_flag("--budget", budget, parse_budget) or order.budget,
        billing=_flag("--billing", billing, parse_billing) or order.billing,
        regions=tuple(region or order.regions),
        spot_risk=order.spot_risk if spot is None else (order.spot_risk or SpotRisk()) if spot else None,
    )
    if apply:
        if tasks and (own or order.own):
            raise InvalidInputError("--apply runs a task file only on leased VMs. Add --no-own.")
        # The job manager takes only leases that have GPUs.
        order = replace(order, vm_types=tuple(vm for vm in order.vm_types if vm.gpus))

    with ExitStack() as stack:
        client = stack.enter_context(connect()) if queue or apply or own else None
        calls = client.leases if client else None
        if client and (own or (queue and own is None)):
            order, remarks = _with_own_machines(order, client, now)
            here = {machine.gpu_type for machine in order.own}
            warnings = remarks + [each for each in warnings if not any(f'"{name}"' in each for name in here)]
        for warning in (unused_types(order) + warnings)[:_MOST_WARNINGS]:
            say(f"Warning: {warning}")
        job_ids: dict[str, str] = {}
        if client and queue:
            order, job_ids = _with_waiting_jobs(
                order, client, _flag("--runtime", runtime, parse_interval) or 0, applying=apply
            )
        validate(order, options)  # before the slow import of the search
        application = _Application(calls, order, tasks, job_ids) if calls and apply else None

        answer = _search(order, options)
        if application and not answer.plan.rented and not answer.shortfall:
            say("The cluster's own machines are enough, so nothing is leased.")
            application = None
        if application is None or answer.shortfall or not as_json:
            _print_answer(order, answer, as_json, now)
        if chart:
            from elastrain_planner.report.as_chart import draw_chart

            draw_chart(order, answer, chart)
        if answer.shortfall:
            raise ElastrainError(answer.shortfall + " Nothing was leased." * apply)
        if application:
            application.carry_out(options, answer, yes, wait, as_json)


def _with_own_machines(order: "Order", client: Client, now: float) -> tuple["Order", list[str]]:
    from elastrain_planner.own_machines import Owner, held_by_quota, own_machines

    # A task's own word for a card comes before a price list's.
    names = {name for task in order.tasks for name in task.runtimes} or {vm.gpu_type for vm in order.vm_types}
    nodes, jobs, user = client.nodes(), client.jobs(active=True), client.whoami()
    owner, ahead = Owner(user.name, user.admin, user.quota), []
    if order.tasks:
        held = held_by_quota(nodes, jobs)
        ahead = [job for job in client.leases.waiting_jobs() if job.id not in held]
    elif any(job.user != user.name for job in jobs if job.state == "queued"):
        owner = Owner("")  # the waiting jobs are the tasks, and what holds for you does not for all of them
    machines, remarks = own_machines(nodes, jobs, sorted(names), now, owner, ahead)
    if ahead:
        remarks.append(
            f"The cluster's queue has {count_of(len(ahead), 'job')}, which this plan lets go first."
        )
    return replace(order, own=machines), remarks


def _with_waiting_jobs(
    order: "Order", client: Client, assumed_seconds: int, *, applying: bool
) -> tuple["Order", dict[str, str]]:
    from elastrain_planner.own_machines import held_by_quota
    from elastrain_planner.quote import read_queue
    from elastrain_planner.validation import check_regions

    check_regions(order)
    jobs = client.leases.waiting_jobs()
    held = held_by_quota(client.nodes(), client.jobs(active=True))
    queue = read_queue(jobs, order.allowed_vm_types(), assumed_seconds, applying=applying, held_by_quota=held)
    for line in queue.remark_lines()[:_MOST_WARNINGS]:
        say(line)
    staying = sum(not job.may_leave for job in jobs if f"job {job.id}" in queue.job_ids)
    if staying and not applying:
        say(f"--apply would leave out {staying} of these jobs, for not being submitted with --allow-cloud.")
    if jobs and all(job.id in held for job in jobs):
        raise ElastrainError("There is nothing to rent: the jobs wait only for their owners' quotas.")
    if not queue.tasks:
        raise ElastrainError("No waiting job can be planned for." if jobs else "No job waits for devices.")
    return replace(order, tasks=tuple(queue.tasks)), queue.job_ids


class _Application:
    """It is made before the search, so that a refusal comes at once."""

    def __init__(
        self, calls: Leases, order: "Order", task_file: Path | None, job_ids: dict[str, str]
    ) -> None:
        from elastrain_planner.applying.request import job_specs

        self._calls, self._order, self._job_ids = calls, order, job_ids
        self._workdir = (
            (task_file.parent / os.path.expanduser(order.workdir)).resolve() if task_file else None
        )
        self._specs = job_specs(order, self._workdir) if self._workdir else {}
        self._provider = calls.provider_for(self._specs)

    def carry_out(self, options: "Options", answer: "Answer", yes: bool, wait: bool, as_json: bool) -> None:
        from elastrain_planner.applying.request import creation, rented_part
        from elastrain_planner.report.as_json import answer_json
        from elastrain_planner.wording import money

        order, rented = rented_part(self._order, answer.plan)
        request = creation(order, options, rented, self._specs, self._job_ids)
        if request.limit_usd < _TIGHT_BUDGET * request.plan.cost_usd:
            say("Warning: the budget leaves under 10% to spare, so a task that runs late may be stopped.")
        if not yes:
            trial = " on this machine, as a trial" if self._provider == "local" else ""
            _confirm(
                f"Launch {count_of(len(rented.leases), 'VM')}{trial}, for {money(request.plan.cost_usd)} as "
                f"planned and at most {money(request.limit_usd)}?"
            )
        applied = self._calls.apply(request, self._workdir)
        say(
            f"Applied as plan {applied.id}. `elastrain leases show {applied.id}` shows it, and "
            f"`elastrain leases cancel {applied.id}` stops it."
        )
        if wait:
            applied = self._calls.wait(applied.id, say)
        if as_json:
            print_json(answer_json(self._order, answer) | {"applied": applied})
        elif wait:
            print()
            leases.print_plan(applied, as_json=False)
        if wait:
            leases.require_success(applied)


def _confirm(question: str) -> None:
    print(plain(question), "[y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if answer.strip().lower() not in ("y", "yes"):
        if not answer.endswith("\n"):
            say("")
        raise ElastrainError("Nothing was leased. Answer y to apply the plan, or pass --yes.")


def _flag(name: str, text: str | None, parser: Callable[[str], T]) -> T | None:
    from elastrain.base.readers.yaml_file import Value

    return None if text is None else Value(text, name).parse(parser)


def _algorithm(name: str) -> "Algorithm":
    from elastrain_planner.model import Algorithm

    try:
        return Algorithm(name.lower())
    except ValueError:
        names = ", ".join(algorithm.value for algorithm in Algorithm)
        raise InvalidInputError(f'--algorithm: there is no "{name}". There are: {names}.') from None


def _check_chart_path(path: Path) -> None:
    if path.suffix.lower() not in _CHART_SUFFIXES:
        raise InvalidInputError(f'--chart: "{path}" must end in one of {", ".join(_CHART_SUFFIXES)}.')
    if not path.parent.is_dir():
        raise InvalidInputError(f'--chart: there is no folder "{path.parent}". Make it first.')


def _search(order: "Order", options: "Options") -> "Answer":
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    from elastrain_planner.planning import Watcher, make_plan
    from elastrain_planner.wording import money

    stderr = console(stderr=True)
    columns = ("{task.description}", BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        bar = progress.add_task("Planning", total=None)

        class Bar(Watcher):
            def compiling(self) -> None:
                say("Compiling the search. This takes some seconds, once, and is outside the time limit.")

            def searching(self, share_of_time: float, least_cost: float | None) -> None:
                text = "Searching" if least_cost is None else f"Searching: {money(least_cost)}"
                by_the_clock = options.time_limit is not None or options.iterations is None
                progress.update(
                    bar, description=text, completed=share_of_time, total=1 if by_the_clock else None
                )

        return make_plan(order, options, Bar())


def _print_answer(order: "Order", answer: "Answer", as_json: bool, now: float) -> None:
    from elastrain_planner.report import as_text
    from elastrain_planner.report.as_json import answer_json

    if as_json:
        print_json(answer_json(order, answer))
    else:
        print_table(as_text.LEASE_HEADER, as_text.lease_rows(answer.plan))
        width = min(shutil.get_terminal_size((100, 0)).columns, 140)
        print("", *map(plain, as_text.gantt_lines(answer.plan, width)), "", sep="\n")
        if answer.front:
            print_table(as_text.FRONT_HEADER, as_text.front_rows(order, answer, now))
            print()
        print(*as_text.summary_lines(order, answer, now), sep="\n")
    sys.stdout.flush()
