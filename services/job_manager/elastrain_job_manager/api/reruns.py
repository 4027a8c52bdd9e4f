"""The call of JobService that repeats a job."""

import asyncio
import contextlib
import posixpath
import shutil
from dataclasses import replace

from elastrain.base.errors import ConflictError, NotFoundError, PermissionDeniedError
from elastrain.v1 import job_service_pb2 as pb
from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.api import names
from elastrain_job_manager.api.submissions import Submissions, accepted
from elastrain_job_manager.auth.access import Caller
from elastrain_job_manager.domain import memory, reruns, views
from elastrain_job_manager.domain.records import JobRecord
from elastrain_job_manager.store import libraries
from elastrain_job_manager.store.files import branches
from elastrain_job_manager.store.transaction import Transaction

_MAX_REQUIREMENTS_BYTES = 1024**2
_RESTORED = (
    "The checkpoint brings back the weights and the optimizer's state, with its learning rate. If the model "
    "or the data have changed, the job stays paused until `elastrain resume --inexact`."
)


class Reruns(Submissions):
    async def RerunJob(self, request: pb.RerunJobRequest, caller: Caller) -> pb.RerunJobResponse:
        old = await self._database.read(lambda tx: tx.job(names.job_id(request.name)))
        spec = self._spec_for(old, request, caller)
        places, warnings = await self._database.read(lambda tx: self._review(tx, old, spec))
        is_changed, branch, staged = bool(reruns.changed_settings(old, spec)), None, None
        if request.from_checkpoint:
            branch = await self._database.read(
                lambda tx: branches.branch_of(tx, self._blobs, old, trains_on=is_changed)
            )
            warnings += [_RESTORED] * bool(is_changed and branch.checkpoint)
            if not request.validate_only:
                staged = await asyncio.to_thread(branches.stage, self._blobs, old, branch)
        elif old.provenance.get("from_checkpoint"):
            warnings.append(f"Job {old.id} began at a checkpoint, and its rerun starts from the top.")

        def note_its_origin(tx: Transaction, jobs: list[JobRecord]) -> None:
            with tx.changing(jobs[0]) as job:
                job.provenance["rerun_of"] = str(old.id)
                if "image" in old.provenance and spec.image == old.spec.image:
                    job.provenance["image"] = old.provenance["image"]
                job.device_type = reruns.device_type_to_keep(old, spec, places)
                if branch and staged:
                    job.inexact_since_step = old.inexact_since_step
                    branches.give(tx, self._blobs, job, branch, staged)

        try:
            # Shielded, since the write goes on when its caller hangs up, and needs the staged files.
            (job, *_) = await asyncio.shield(self._create([spec], request, caller, note_its_origin))
        except Exception:
            if staged:
                shutil.rmtree(staged, ignore_errors=True)
            raise
        if staged:  # still there if the request id had been used
            shutil.rmtree(staged, ignore_errors=True)
        return pb.RerunJobResponse(job=views.owners_job(job), warnings=warnings)

    def _spec_for(self, old: JobRecord, request: pb.RerunJobRequest, caller: Caller) -> JobSpec:
        if old.user != caller.name:
            raise PermissionDeniedError(f"Job {old.id} belongs to {old.user}, and so do its files.")
        if old.spec.interactive:
            raise ConflictError(f"Job {old.id} is a shell or a notebook, whose work cannot be repeated.")
        given = reruns.spec_for_rerun(old, request.spec if request.HasField("spec") else None)
        for name in (name for name, value in given.secrets.items() if not value):
            raise ConflictError(
                f"Job {old.id} had the secret {name}. Export it, and use `elastrain rerun {old.id}`."
            )
        code = given.workdir_digest
        if code and code == old.spec.workdir_digest and self._blobs.missing(f"users/{old.user}", [code]):
            raise NotFoundError(
                f"The files of job {old.id} have been deleted. Give --workdir to send others."
            )
        spec = accepted(given)
        if spec.seed == old.spec.seed:
            spec.seed_was_given = old.spec.seed_was_given
        return spec

    def _review(self, tx: Transaction, old: JobRecord, spec: JobSpec) -> tuple[list[reruns.Place], list[str]]:
        rerun, places = replace(old, spec=spec, pinned_node=""), []
        for node in tx.nodes():
            types = {device.type for device in memory.usable_devices(rerun, [node])}
            if not node.draining and (types or (node.online and not spec.gpus)):
                places.append(reruns.Place(node.name, types, libraries.read(tx, node.libraries_digest)))
        then = libraries.read(tx, old.provenance.get("node_libraries", ""))
        return places, list(reruns.warnings(old, spec, then, places, self._requirements_of(old.user, spec)))

    def _requirements_of(self, user: str, spec: JobSpec) -> str:
        parent, wanted = f"users/{user}", posixpath.normpath(spec.requirements)
        with contextlib.suppress(NotFoundError, FileNotFoundError):
            listed = spec.requirements and spec.workdir_digest
            for entry in self._blobs.entries(parent, spec.workdir_digest) if listed else []:
                if entry.path == wanted and entry.digest:
                    with self._blobs.path(parent, entry.digest).open(errors="replace") as file:
                        return file.read(_MAX_REQUIREMENTS_BYTES)
        return ""
