"""Which files a job's inputs stand for."""

import hashlib
import posixpath
from collections.abc import Iterable, Mapping, Sequence

from elastrain.base.blobs.listing import in_entry
from elastrain.base.errors import InvalidInputError
from elastrain.base.input_source import Source
from elastrain.base.job_status import job_status
from elastrain.base.ranking import rank_trials
from elastrain.v1.folder_pb2 import FolderEntry
from elastrain.v1.search_pb2 import Search
from elastrain_job_manager.domain import views
from elastrain_job_manager.domain.records import JobRecord, State

_MAX_LINKS = 40
_NAMED_FILES = 10


def chosen_of_sweep(source: Source, jobs: Sequence[JobRecord], search: Search | None) -> list[str]:
    """The ids of the jobs whose outputs it takes, once the sweep has ended."""
    if source.kind == "all":
        return [str(job.id) for job in jobs if job.state == State.SUCCEEDED]
    ranking = rank_trials([job_status(views.owners_job(job)) for job in jobs], search, source.metric, None)
    if ranking.best is None:
        raise InvalidInputError(f"{source.origin} has no best job. {ranking.summary}")
    return [ranking.best.id]


def part_of(outputs: Sequence[FolderEntry], path: str, job_id: int, place: str) -> list[FolderEntry]:
    """The file or the folder at `path`, moved to `place`. A link to a file becomes that file."""
    by_path = {entry.path: entry for entry in outputs}
    top = _followed(in_entry(path), by_path)
    inside = [entry for entry in outputs if not top or f"{entry.path}/".startswith(f"{top}/")]
    if top and not inside:
        files = [entry.path for entry in outputs if entry.digest]
        has = ", ".join(files[:_NAMED_FILES]) + (" and more" if files[_NAMED_FILES:] else "") or "none"
        raise InvalidInputError(f'job {job_id} has no output "{path[:200]}". It has: {has}.')
    moved = [] if top else [FolderEntry(path=place)]
    for entry in inside:
        target = by_path.get(_followed(entry.path, by_path), entry)
        moved.append(FolderEntry())
        moved[-1].CopyFrom(target if target.digest else entry)
        moved[-1].path = f"{place}/{entry.path[len(top) :].lstrip('/')}".rstrip("/")
    return moved


def digest_of_files(entries: Iterable[FolderEntry], name: str) -> str:
    """Equal for equal files, whichever job made them and whatever the input is called."""
    lines = sorted((each.path.removeprefix(name), each.digest, each.link_target) for each in entries)
    return hashlib.sha256(repr(lines).encode()).hexdigest()


def _followed(path: str, by_path: Mapping[str, FolderEntry]) -> str:
    for _ in range(_MAX_LINKS):
        if path not in by_path or not by_path[path].link_target:
            break
        path = posixpath.normpath(posixpath.join(posixpath.dirname(path), by_path[path].link_target))
    return path
