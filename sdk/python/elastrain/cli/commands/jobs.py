"""Commands that show jobs."""

import math
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from elastrain.base.periods import parse_moment
from elastrain.base.units import format_duration, format_size
from elastrain.cli.commands.results import compare
from elastrain.cli.job_text import short, state_of
from elastrain.cli.live import WatchFlag, show
from elastrain.cli.output import JsonFlag, plain, print_json, print_table, say
from elastrain.cli.targets import JobId, connect, is_sweep, one_job

if TYPE_CHECKING:
    from elastrain import Client, JobStatus

_TABLE_ROWS = 50
_EVENT_ROWS = 200
_NAMED_LIBRARIES = ("python", "tensorflow", "keras", "torch", "numpy")


def jobs(
    user: Annotated[str, typer.Option(metavar="NAME", help="Only this user's.")] = "",
    active: Annotated[bool, typer.Option("--active", help="Only those that have not ended.")] = False,
    sweep: Annotated[str, typer.Option(metavar="ID", help="Only this sweep's.")] = "",
    state: Annotated[
        list[str] | None,
        typer.Option("--state", metavar="A,B", help="Only those in these states, such as failed."),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Only those submitted since a date, or a time ago.")
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option("--tag", metavar="TAG", help="Only those with it. Can be repeated.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help=f"Not only the newest {_TABLE_ROWS}.")] = False,
    watch: WatchFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """List jobs: what runs, what waits, and why."""
    limit = None if everything or as_json or sweep else _TABLE_ROWS
    start = parse_moment(since, datetime.now().astimezone()) if since else None
    filters: dict[str, Any] = {"user": user, "state": state or (), "since": start, "tags": tag or ()}

    def draw() -> None:
        found = client.jobs(active=active, limit=limit, sweep=sweep, **filters)
        if len(found) == limit:
            older = [job for job in client.jobs(active=True, **filters) if int(job.id) < int(found[-1].id)]
            found += (added := _most_telling(older))
            more = f", and {len(added)} of {len(older):,} older ones that have not ended" if older else ""
            say(f"Showing the newest {limit}{more}. --all shows every job.")
        if sweep and not found:
            client.sweep(sweep).jobs()
        if as_json:
            return print_json(found[::-1])
        if not found and (state or since or tag):
            return say("No job matches.")
        if not found:
            return say("There are no jobs. Submit one with `elastrain submit -- python train.py`.")
        return print_table(
            ["ID", "NAME", "USER", "STATE", "WORKERS", "STEP", "REASON"], map(_row, found[::-1])
        )

    with connect() as client:
        show(draw, watch)


def _most_telling(unended: "list[JobStatus]") -> "list[JobStatus]":
    """Those that run or are paused, and then the head of the queue. Newest first."""
    by_interest = sorted(
        unended, key=lambda job: (job.state == "queued", job.queue_place or math.inf, int(job.id))
    )
    return sorted(by_interest[:_TABLE_ROWS], key=lambda job: -int(job.id))


def _row(job: "JobStatus") -> list[str]:
    name = " ".join(
        [
            job.name,
            *([f"[{job.sweep}]"] if job.sweep else []),
            *_parameters(job),
            *(f"#{tag}" for tag in job.tags),
        ]
    )
    state = f"{job.state}, idle" if job.idle_since else state_of(job)
    return [
        job.id,
        name,
        job.user,
        state,
        f"{len(job.workers)} of {job.spec['workers']}",
        steps(job),
        f"Should start at {_time(job.expected_start)}. {job.reason}" if job.expected_start else job.reason,
    ]


def status(job_id: JobId, watch: WatchFlag = False, as_json: JsonFlag = False) -> None:
    """Show one job: its state, workers, progress and resizes."""
    if is_sweep(job_id):
        return compare([job_id], watch=watch, as_json=as_json)

    def draw() -> bool:
        now = job.status()
        print_json(now) if as_json else _print_status(now)
        return now.ended

    with connect() as client:
        job = client.job(job_id)
        return show(draw, watch)


def _print_status(job: "JobStatus") -> None:
    speed = f", at {format_duration(job.step_seconds)} each" if job.step_seconds and not job.ended else ""
    waiting = f"It waits for input {job.input_wait:.0%} of the time." if job.input_wait is not None else ""
    facts = {
        "Job": f"{job.id} ({job.name}), of {job.user}",
        "Sweep": job.sweep and " ".join([job.sweep, *_parameters(job)]),
        "Tags": ", ".join(job.tags),
        "State": f"{state_of(job)}. {job.reason.split(' Its last line:')[0]}",
        "Run": job.run > 1 and f"{job.run}. `logs` and `outputs` show an earlier one with --run.",
        "Inexact": job.inexact_since_step is not None and f"since step {job.inexact_since_step}",
        "Unsaved": job.checkpoint_error and f"Its latest checkpoint failed. {job.checkpoint_error}",
        "Idle": job.idle_since and f"It has not used its devices since {_time(job.idle_since)}.",
        "Unused": job.idle_pause_at
        and f"It will be paused at {_time(job.idle_pause_at)}, unless it is used.",
        "Queue": job.queue_place
        and f"place {job.queue_place}"
        + (f", and it should start at {_time(job.expected_start)}" if job.expected_start else ""),
        "Workers": "{workers}, with {logical_workers} logical, and resize: {resize}".format(**job.spec),
        "Memory": job.peak_memory_bytes and f"Its allocator's peak is {format_size(job.peak_memory_bytes)}.",
        "Input": f"{waiting} {job.input_cut or ''}".strip(),
        "Secrets": ", ".join(job.spec["secrets"]),
        "Seed": job.seed is not None and str(job.seed),
        **_origins(job),
        "Step": job.step and steps(job) + speed,
        "Metrics": ", ".join(f"{name} {value:.4g}" for name, value in job.metrics.items()),
        "Weights": job.weights_sha256 and f"SHA-256 {job.weights_sha256}",
        "Submitted": _time(job.submitted_at),
        "Started": _time(job.started_at),
        "Should end": _time(job.expected_end_at),
        "Ended": _time(job.ended_at),
        "Files": job.files_expired and (job.files_removal or "deleted"),
    }
    for label, fact in facts.items():
        if fact:
            print(plain(f"{label:<10} {fact}"))
    trainers = job.workers + job.standby_workers + job.frozen_workers
    feeders = job.data_workers + job.standby_data_workers
    rows = [
        [
            "data" if worker in feeders else worker.rank,
            worker.node,
            worker.device or "-",
            format_size(worker.grant_bytes)
            if worker.shared and worker.grant_bytes
            else "all"
            if worker.device
            else "-",
            worker.pid or "-",
            worker.state.replace("_", " "),
        ]
        for worker in trainers + feeders
    ]
    if rows:
        print()
        print_table(["RANK", "NODE", "DEVICE", "MEMORY", "PID", "STATE"], rows)
    if job.resizes:
        print()
        rows = [
            [f"{r.from_workers} -> {r.to_workers}", r.step, format_duration(r.pause_seconds)]
            for r in job.resizes[-10:]
        ]
        print_table(["RESIZE", "AT STEP", "PAUSE"], rows)
    if job.error_output:
        print("\n" + plain(job.error_output.rstrip()))


def _origins(job: "JobStatus") -> dict[str, str | None]:
    known = job.provenance
    tree = {True: "clean", False: "with changes that are not committed", None: ""}[known.git_clean]
    inputs = [
        f"{name} from {source}"
        + (
            f" (job {known.inputs[name]['jobs'][0]})"
            if source.startswith("best:") and name in known.inputs
            else ""
        )
        for name, source in job.spec["inputs"].items()
    ]
    named = [f"{name} {known.libraries[name]}" for name in _NAMED_LIBRARIES if name in known.libraries]
    more = len(known.libraries) - len(named)
    return {
        "Rerun of": known.rerun_of
        and f"job {known.rerun_of}" + ", from its checkpoint" * known.from_checkpoint,
        "Commit": known.git_commit
        and ", ".join(filter(None, [known.git_commit[:10], known.git_branch, tree])),
        "Inputs": ", ".join(inputs),
        "Image": known.image_digest or job.spec["image"],
        "Mounts": ", ".join(job.spec["mounts"]),
        "Devices": ", ".join(known.devices),
        "Libraries": f"{', '.join(named)}, and {more} more in --json" if named else None,
    }


def events(
    job_id: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="The last ten, and then each new one.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help=f"Not only the last {_EVENT_ROWS}.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON. With -f, one object a line.")] = False,
) -> None:
    """List what has happened to a job, or in the whole cluster."""
    with connect() as client:
        job_id = job_id and one_job(client, job_id).id
        if follow:
            return _follow_events(client, job_id, as_json)
        found = client.events(job_id, last=(last := None if everything or as_json else _EVENT_ROWS))
    if as_json:
        return print_json(found)
    if len(found) == last:
        say(f"Showing the last {last}. --all shows every event.")
    return print_table(["TIME", "JOB", "EVENT"], [[_time(e.time), e.job or "-", e.message] for e in found])


def _follow_events(client: "Client", job_id: str | None, as_json: bool) -> None:
    import json

    for event in client.follow_events(job_id):
        line = plain(f"{_time(event.time)}  {event.job or '-':<4}  {event.message}")
        print(json.dumps(vars(event)) if as_json else line, flush=True)


def steps(job: "JobStatus") -> str:
    if job.last_step and job.last_step != job.step:
        return f"{job.step}/{job.last_step}"
    return str(job.step or "-")


def _parameters(job: "JobStatus") -> list[str]:
    return [f"{name}={short(value)}" for name, value in job.parameters.items()]


def _time(stamp: str | None) -> str:
    return f"{stamp[:19]}Z" if stamp else ""
