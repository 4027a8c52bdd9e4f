"""`verify`."""

from typing import TYPE_CHECKING, Annotated

import typer

from elastrain import ConflictError, ElastrainError
from elastrain.cli.output import JsonFlag, print_json, print_table, say
from elastrain.cli.targets import JobId, connect

if TYPE_CHECKING:
    from elastrain import JobStatus


def verify(
    job_id: JobId,
    workers: Annotated[
        str | None,
        typer.Option(
            metavar="N|MIN..MAX", help="Default: 1 if the job ever had more, or else all it can use."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a finished job again at another size, and compare the weights. Exits with 1 if they differ."""
    with connect() as client:
        job = client.job(job_id)
        first = job.status()
        if first.state != "succeeded":
            raise ConflictError(f"Job {first.id} is {first.state}. Only one that succeeded can be verified.")
        if not first.weights_sha256:
            raise ConflictError(
                f"Job {first.id} has no weights to compare: it is not yours, or never trained."
            )
        again = job.run_again(
            workers or (1 if _most_workers(first) > 1 else f"1..{first.spec['logical_workers']}")
        )
        say(f"Running it again as job {again.id}.")
        second = again.wait()
    if second.state != "succeeded":
        raise ElastrainError(f"Job {second.id} {second.state}. {second.reason}")

    equal = first.weights_sha256 == second.weights_sha256
    rows = [(each.id, _most_workers(each), each.weights_sha256) for each in (first, second)]
    if as_json:
        keys = ("id", "most_workers", "weights_sha256")
        print_json({"equal": equal, "jobs": [dict(zip(keys, row, strict=True)) for row in rows]})
    else:
        print_table(["JOB", "MOST WORKERS", "SHA-256"], rows)
    if _most_workers(first) == _most_workers(second):
        say("Both runs reached the same size, so this shows only that the job repeats.")
    say("The weights are equal." if equal else "The weights differ.")
    raise typer.Exit(0 if equal else 1)


def _most_workers(job: "JobStatus") -> int:
    return max((resize.to_workers for resize in job.resizes), default=1)
