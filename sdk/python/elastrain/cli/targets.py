"""How commands name a cluster, a job or a sweep."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from elastrain import ElastrainError, InvalidInputError
from elastrain.base.printable import say
from elastrain.base.units import is_sweep as is_sweep

if TYPE_CHECKING:
    from elastrain import Client, Job


def connect() -> "Client":
    from elastrain import Client

    return Client(on_remark=say)


def _complete(incomplete: str) -> list[str]:
    try:
        with connect() as client:
            recent = client.jobs(user=client.whoami().name, limit=50)
    except ElastrainError:
        return []
    words = {
        word
        for job in recent
        for word in (job.id, job.name, job.sweep or "")
        if re.fullmatch(r"[\w.-]+", word)
    }
    return sorted(word for word in words if word.startswith(incomplete))


_HELP = "A job's id, or the name of one of your jobs, or its start."
JobId = Annotated[str, typer.Argument(metavar="ID", show_default=False, help=_HELP, autocompletion=_complete)]
JobIds = Annotated[
    list[str],
    typer.Argument(
        metavar="ID...", show_default=False, help=f"{_HELP} Or a sweep.", autocompletion=_complete
    ),
]
OptionalJobIds = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[ID...]", show_default=False, help=f"{_HELP} Or a sweep.", autocompletion=_complete
    ),
]


def one_job(client: "Client", text: str) -> "Job":
    if is_sweep(text):
        raise InvalidInputError(f"{text} is a sweep. Give one of its jobs: `elastrain jobs --sweep {text}`.")
    return client.job(text)


def all_jobs(client: "Client", texts: Iterable[str]) -> "list[Job]":
    """Sweeps stand for their jobs. A typo fails before anything is done."""
    found = [
        job
        for text in texts
        for job in (client.sweep(text).jobs() if is_sweep(text) else [client.job(text).status()])
    ]
    return [client.job(job_id) for job_id in dict.fromkeys(job.id for job in found)]
