"""Finds the files of a job's inputs: to check them at a submit, and for the node that runs the job."""

import functools
from collections.abc import Mapping

from elastrain.base.blobs.listing import in_entry
from elastrain.base.errors import ElastrainError, InvalidInputError
from elastrain.base.input_source import Source, parse_source
from elastrain.v1.folder_pb2 import FolderEntry
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.node_service_pb2 import Inputs
from elastrain_job_manager.domain import inputs
from elastrain_job_manager.domain.records import InputOrigin, JobRecord, State
from elastrain_job_manager.store import pipelines, searches
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.files.outputs import outputs_of
from elastrain_job_manager.store.transaction import Transaction


def check_inputs(tx: Transaction, blobs: BlobStore, user: str, spec: JobSpec) -> dict[str, InputOrigin]:
    """Settles those whose jobs have succeeded, so that a wrong path is refused before the job waits."""
    sources = {name: parse_source(text) for name, text in spec.inputs.items()}
    for name, source in sources.items():  # first, since an error about a path names the job's files
        pipelines.require_own(tx, user, name, source.origin)
    states = tx.states_of(source.origin for source in sources.values())
    for name, source in sources.items():
        if source.kind != "job" and states[source.origin] == State.CANCELLED:
            raise InvalidInputError(
                f"inputs: {name}: {source.origin} was cancelled. Name one of its jobs, as in job:41."
            )
    ready = {name: source for name, source in sources.items() if states[source.origin] == State.SUCCEEDED}
    return _find(tx, blobs, ready, {})[1]


def inputs_of(tx: Transaction, blobs: BlobStore, job: JobRecord) -> tuple[Inputs, dict[str, InputOrigin]]:
    """A job that has started before gets those of the same jobs again."""
    sources = {name: parse_source(text) for name, text in job.spec.inputs.items()}
    return _find(tx, blobs, sources, job.provenance.get("inputs", {}))


def _find(
    tx: Transaction, blobs: BlobStore, sources: Mapping[str, Source], settled: Mapping[str, InputOrigin]
) -> tuple[Inputs, dict[str, InputOrigin]]:
    found, origins = Inputs(), {}
    for name, source in sorted(sources.items()):
        try:
            job_ids = settled[name]["job_ids"] if name in settled else _chosen(tx, source)
            files = {job_id: _files(tx, blobs, tx.job(int(job_id)), name, source) for job_id in job_ids}
        except ElastrainError as error:
            raise InvalidInputError(f"inputs: {name}: {error}") from None
        for job_id, entries in files.items():
            found.files[job_id].entries.extend(entries)
        everything = (entry for entries in files.values() for entry in entries)
        origins[name] = settled.get(name) or InputOrigin(
            job_ids=job_ids, digest=inputs.digest_of_files(everything, name)
        )
    return found, origins


def _chosen(tx: Transaction, source: Source) -> list[str]:
    if source.kind == "job":
        return [source.origin]
    record = searches.find(tx, source.origin)
    return inputs.chosen_of_sweep(source, tx.jobs_of_sweep(source.origin), record.search if record else None)


def _files(tx: Transaction, blobs: BlobStore, job: JobRecord, name: str, source: Source) -> list[FolderEntry]:
    if job.files_expired:
        raise InvalidInputError(f"the files of job {job.id} have been deleted.")
    read = functools.partial(blobs.listing, f"jobs/{job.id}")
    outputs = outputs_of(job, tx.workers_with_files(job.id), read, job.run).entries
    if source.kind != "all":
        return inputs.part_of(outputs, source.path, job.id, name)
    # Each keeps the name of its file or folder, so that `folds/*/score.json` finds them all.
    place = "/".join([name, str(job.id), *source.path.split("/")[-1:]]).rstrip("/")
    return inputs.part_of(outputs, source.path, job.id, in_entry(place))
