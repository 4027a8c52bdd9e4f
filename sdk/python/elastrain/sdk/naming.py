"""From the names that people give jobs to the ids that the cluster takes."""

from collections.abc import Mapping

from elastrain.base.errors import InvalidInputError, NotFoundError
from elastrain.base.input_source import parse_source
from elastrain.base.job_status import JobStatus
from elastrain.base.units import is_sweep
from elastrain.sdk.session import Session
from elastrain.v1 import job_service_pb2
from elastrain.v1.job_pb2 import JobSpec


def id_of_job(session: Session, text: str) -> str:
    if text.isascii() and text.isdecimal():
        return text
    request = job_service_pb2.ListJobsRequest(user=session.describe_cluster().user.id, name_prefix=text)
    return _choose_by_name(text, session.list_jobs(request, 1000) if text else []).id


def with_ids(keys: Mapping[str, object]) -> dict[str, object]:
    """In `after` and `inputs`, a job or a sweep can be given as the object that the SDK returned for it."""

    def source_of(given: object) -> object:
        if (its_id := getattr(given, "id", None)) is None:
            return given
        return f"best:{its_id}" if is_sweep(its_id) else f"job:{its_id}"

    found = dict(keys)
    if (after := keys.get("after")) is not None:
        earlier = after if isinstance(after, list | tuple) else [after]
        found["after"] = [getattr(each, "id", each) for each in earlier]
    if isinstance(inputs := keys.get("inputs"), Mapping):
        found["inputs"] = {name: source_of(given) for name, given in inputs.items()}
    return found


def resolve_earlier_jobs(session: Session, spec: JobSpec) -> None:
    """Those in `after` and in `inputs`."""
    key = "after"
    try:
        spec.after[:] = dict.fromkeys(job_id for text in spec.after for job_id in _awaited(session, text))
        for name, text in list(spec.inputs.items()):
            key, source = f"inputs: {name}", parse_source(text)
            if source.kind == "job":
                source = source._replace(origin=id_of_job(session, source.origin))
            spec.inputs[name] = str(source)
    except (NotFoundError, InvalidInputError) as error:
        raise InvalidInputError(f"{key}: {error}") from None


def _awaited(session: Session, text: str) -> list[str]:
    """A search stands for itself, since not all of its jobs exist yet, and not all need succeed."""
    if not is_sweep(text):
        return [id_of_job(session, text)]
    sweep = session.call(session.jobs.GetSweep, job_service_pb2.GetSweepRequest(name=f"sweeps/{text}"))
    return [text] if sweep.HasField("search") else list(sweep.job_ids)


def _choose_by_name(text: str, candidates: list[JobStatus]) -> JobStatus:
    """Among jobs whose names start with `text`, newest first. It never guesses between active ones."""
    named = [job for job in candidates if job.name == text] or candidates
    if not named:
        raise NotFoundError(f'There is no job "{text[:40]}". Give an id, or the name of one of your jobs.')
    if len(names := sorted({job.name for job in named})) > 1:
        raise InvalidInputError(f'"{text}" could be {", ".join(names[:5])}. Type more of the name, or an id.')
    if len(active := [job for job in named if not job.ended]) > 1:
        ids = ", ".join(job.id for job in active[:10])
        raise InvalidInputError(f'Several active jobs are called "{names[0]}": {ids}. Give an id.')
    return (active or named)[0]
