"""Gives a new job the last checkpoint of another, so that it resumes as if that were its own."""

import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from elastrain.base.blobs.listing import digest_of
from elastrain.base.errors import ConflictError
from elastrain.v1.node_service_pb2 import WorkerFiles
from elastrain.v1.worker_service_pb2 import Checkpoint
from elastrain_job_manager.domain import runs
from elastrain_job_manager.domain.records import JobRecord
from elastrain_job_manager.store import checkpoints
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.transaction import Transaction
from elastrain_kit.carried import combined, folder_of, shared_folders
from elastrain_kit.job_folders import OUTPUT


@dataclass(frozen=True)
class Branch:
    """Either the training runtime's checkpoint, or the files that the job saved by itself."""

    listing: bytes
    """A manifest, or a WorkerFiles message."""
    digests: set[str]
    checkpoint: Checkpoint | None = None


def branch_of(tx: Transaction, blobs: BlobStore, job: JobRecord, *, trains_on: bool) -> Branch:
    """With `trains_on`, a training call that had returned is entered again, since it may now be longer."""
    parent = f"jobs/{job.id}"
    if job.files_expired:
        raise ConflictError(f"The checkpoints of job {job.id} have been deleted.")
    if saved := checkpoints.of_run(tx, job.id, job.run):
        checkpoint = saved[0]
        digests = checkpoints.digests_of_manifest(tx, job.id, checkpoint.manifest_digest)
        blobs.require(parent, digests)
        content = blobs.path(parent, checkpoint.manifest_digest).read_bytes()
        if trains_on and (manifest := json.loads(content))["fits"][-1].get("outcome") == "finished":
            if not manifest["fits"][-1].get("can_train_on", True):
                raise ConflictError(
                    f"The trainer of job {job.id} had finished, and cannot be entered again. "
                    f"To go on from what it saved, give a new job --input model=job:{job.id}."
                )
            manifest["fits"][-1]["outcome"] = "unfinished"
            content, checkpoint.finished_fits = json.dumps(manifest).encode(), checkpoint.finished_fits - 1
        digests.discard(checkpoint.manifest_digest)
        checkpoint.manifest_digest = digest_of(content)
        return Branch(content, digests, checkpoint)
    left = [each for each in tx.workers_with_files(job.id) if each.run == job.run and each.files_digest]
    listings = [blobs.listing(parent, each.files_digest) for each in runs.last_generation(left)]
    entries = combined(listings, shared_folders(job.spec))
    if not any(entry.digest for entry in entries):
        raise ConflictError(
            f"Job {job.id} has saved no checkpoint. Without --from-checkpoint it starts anew."
        )
    entries += [entry for entry in listings[0].entries if folder_of(entry) == OUTPUT]
    return Branch(WorkerFiles(entries=entries).SerializeToString(), {e.digest for e in entries} - {""})


def stage(blobs: BlobStore, old: JobRecord, branch: Branch) -> Path:
    """Hard links, which take no room and outlast the old job's files. The caller removes the folder."""
    folder = Path(tempfile.mkdtemp(dir=blobs.folder("drafts")))
    try:
        for digest in branch.digests:
            try:
                os.link(blobs.path(f"jobs/{old.id}", digest), folder / digest)
            except OSError:  # a disk without hard links
                shutil.copyfile(blobs.path(f"jobs/{old.id}", digest), folder / digest)
        with (folder / digest_of(branch.listing)).open("wb") as file:
            file.write(branch.listing)
            file.flush()
            os.fsync(file.fileno())
    except FileNotFoundError:
        shutil.rmtree(folder)
        raise ConflictError(f"Job {old.id} has just replaced its checkpoint. Try again.") from None
    return folder


def give(tx: Transaction, blobs: BlobStore, job: JobRecord, branch: Branch, staged: Path) -> None:
    """The job then looks like one that was suspended."""
    job.has_run, job.generation, job.provenance["from_checkpoint"] = True, 1, True
    if branch.checkpoint:
        job.resumable, job.step = True, branch.checkpoint.step
        checkpoints.add(tx, job, branch.checkpoint, {branch.checkpoint.manifest_digest, *branch.digests})
    else:
        job.carried_digest = digest_of(branch.listing)
    place = blobs.folder(f"jobs/{job.id}")
    shutil.rmtree(place, ignore_errors=True)  # of a job whose commit failed, and whose id came free
    place.parent.mkdir(exist_ok=True)
    staged.rename(place)
    blobs.sync(f"jobs/{job.id}")
