"""`exec`, `stacks`, `forward` and `tensorboard`."""

from typing import TYPE_CHECKING, Annotated

import typer

from elastrain import ConflictError
from elastrain.cli.output import JsonFlag, plain, print_json, say
from elastrain.cli.targets import JobId, JobIds, connect, one_job

if TYPE_CHECKING:
    from elastrain import WorkerStacks

Rank = Annotated[int, typer.Option(min=0, max=10**9, metavar="RANK", help="0 is the chief.")]


def exec(
    job_id: JobId,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", show_default=False)
    ] = None,
    worker: Rank = 0,
) -> None:
    """Run a command, or else a shell, beside a running job: with its files, variables and devices.

    Exits with the command's code. The command ends if this one does.
    """
    from elastrain.cli.following import exit_by, on_signals

    is_a_line = command is not None and len(command) == 1 and " " in command[0]
    with connect() as client, on_signals(exit_by):
        code = one_job(client, job_id).exec(
            command[0] if command and is_a_line else command or None, worker=worker
        )
    raise typer.Exit(code)


def stacks(job_id: JobId, as_json: JsonFlag = False) -> None:
    """Show what each Python process of a running job is doing, without stopping it."""
    with connect() as client:
        workers = one_job(client, job_id).stacks()
    if as_json:
        print_json(workers)
    else:
        print(plain("\n\n".join(map(_described, workers))))
    processes = [process for worker in workers for process in worker.processes]
    has_failed = any(worker.error for worker in workers) or any(process.error for process in processes)
    if has_failed and not any(process.threads for process in processes):
        raise typer.Exit(1)


def _described(worker: "WorkerStacks") -> str:
    name = f"Data worker {worker.rank + 1}" if worker.data_worker else f"Worker {worker.rank}"
    lines = [f"{name}, on {worker.node}"]
    if worker.error or not worker.processes:
        lines.append(f"  {worker.error or 'It has no Python process.'}")
    for process in worker.processes:
        lines.append(f"  Process {process.pid}: {' '.join(process.command.split())}")
        lines += [f"    {process.error}"] if process.error else []
        for thread in process.threads:
            lines.append(f"    {thread.name} ({'running' if thread.active else 'waiting'})")
            lines += [f"      {frame.function} ({frame.file}:{frame.line})" for frame in thread.frames]
    return "\n".join(lines)


def forward(
    job_id: JobId,
    port: Annotated[int, typer.Argument(min=1, max=65535, metavar="PORT", show_default=False)],
    local_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="P", help="Default: the same if it is free, or any."),
    ] = None,
    worker: Rank = 0,
    as_json: JsonFlag = False,
) -> None:
    """Make a port of a running job reachable on this machine, and print its address. Ctrl-C ends that."""
    import sys

    from elastrain.cli.following import exit_by, on_signals

    with connect() as client, on_signals(exit_by):
        job = one_job(client, job_id)
        with job.forward(port, local_port=local_port, worker=worker) as forwarded:
            address = f"127.0.0.1:{forwarded.port}"
            say(f"This leads to port {port} of job {job.id}, until Ctrl-C.")
            print_json({"address": address}) if as_json else print(address)
            sys.stdout.flush()
            status = job.wait_until(lambda now: now.ended)
    if status.state != "succeeded":
        raise ConflictError(f"Job {job.id} has ended, as {status.state}. {status.reason}")
    say(f"Job {job.id} has ended.")


def tensorboard(
    job_ids: JobIds,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="P", help="Default: any.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Serve a live TensorBoard of jobs and sweeps on this machine, and print its address. Ctrl-C ends it.

    It shows their event files, and the metrics that they report.
    """
    import sys

    from elastrain.cli.following import exit_by, on_signals

    with connect() as client, on_signals(exit_by), client.tensorboard(job_ids, port=port) as board:
        say("TensorBoard follows the jobs until Ctrl-C.")
        print_json({"url": board.url}) if as_json else print(board.url)
        sys.stdout.flush()
        board.wait()
