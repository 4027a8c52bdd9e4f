"""A job keeps the image that its first worker found, wherever its tag has moved since."""

from elastrain.v1.job_pb2 import Image
from elastrain.v1.node_service_pb2 import FoundImage
from elastrain_job_manager.domain import pausing, runs
from elastrain_job_manager.domain.records import JobRecord, WorkerRecord, WorkerState


def image_of(job: JobRecord) -> Image | None:
    known = job.provenance.get("image")
    return Image(digest=known["digest"], id=known["id"]) if known else None


def image_found(job: JobRecord, worker: WorkerRecord, found: FoundImage) -> None:
    """Of workers that start together the first decides, also where an inexact resume replaces the image."""
    worker.pull_progress, known = "", image_of(job)
    may_replace = job.inexact_generation == job.generation and runs.keeps_files(job, worker)
    if known and found.replaces == known and may_replace:
        pausing.mark_inexact(job, job.step, "Its image was gone, so it has the one that its tag names now.")
    elif known:
        return
    job.provenance["image"] = {"digest": found.image.digest, "id": found.image.id}


def describe_pull(job: JobRecord) -> str:
    pulling = (each for each in job.everyone if each.pull_progress and each.state == WorkerState.STARTING)
    return next((f"{each.node} pulls its image: {each.pull_progress}." for each in pulling), "")
