"""A job's checkpoints at the job manager: reading the newest, and writing new ones in the background."""

import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from elastrain.errors import ElastrainError, NotFoundError
from elastrain.files.job_folders import JobFolders
from elastrain.files.listing import Source, digest_of
from elastrain.files.transfer import Blobs, CorruptBlobError
from elastrain.rpc.connection import Connection, patiently
from elastrain.training import checkpoint
from elastrain.training.checkpoint import Draft, Entry
from elastrain.training.checkpoint_files import CheckpointFiles
from elastrain.training.fit_loop import FitLoop, Position
from elastrain.training.preparation import Prepared
from elastrain.v1 import worker_service_pb2 as pb
from elastrain.v1.worker_service_pb2_grpc import WorkerServiceStub


class Journal:
    def __init__(self, connection: Connection, job_id: str, folder: Path) -> None:
        self._stub = WorkerServiceStub(connection.channel)
        self._blobs = Blobs(connection, f"jobs/{job_id}")
        self._files = CheckpointFiles(JobFolders(folder))
        self._root = str(folder)
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._finished: list[Entry] = []
        self._unsent: list[tuple[str, Source]] = []
        self.last_saved = time.monotonic()

    def group(self) -> pb.Group:
        return patiently(lambda: self._stub.GetGroup(pb.GetGroupRequest()))

    # Reading

    def entries_of(self, saved: pb.Checkpoint) -> list[Entry]:
        return checkpoint.read_manifest(patiently(lambda: self._blobs.read(saved.manifest_digest)))

    def resume(self) -> list[Entry]:
        """The newest checkpoint that is whole. Later ones are written on top of its finished calls."""
        for saved in self.group().checkpoints:
            try:
                entries = self.entries_of(saved)
                for digest in {digest for entry in entries for digest in entry.digests()}:
                    patiently(lambda digest=digest: self._blobs.verify(digest))  # type: ignore[misc]
            except (CorruptBlobError, NotFoundError) as error:
                print(
                    f"elastrain: passing over the checkpoint of step {saved.step}. {error}", file=sys.stderr
                )
                continue
            self._finished = [entry for entry in entries if entry.finished]
            return entries
        return []

    def restore(self, entry: Entry, prepared: Prepared, loop: FitLoop) -> None:
        patiently(lambda: self._files.restore(entry.files, self._blobs))
        if not entry.finished:
            loop.begin_within(Position(**entry.position))
            patiently(lambda: self._files.restore(entry.files, self._blobs))  # callbacks start theirs afresh
        patiently(lambda: checkpoint.restore(entry, prepared, loop, self._blobs, self._root))
        if entry.finished:
            loop.catch_up_with_epochs(entry.seed)

    # Writing

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def save(self, prepared: Prepared, loop: FitLoop, seed: int, job_step: int, *, finished: bool) -> None:
        self.last_saved = time.monotonic()
        try:
            draft = checkpoint.capture(prepared, loop, seed, self._files, self._root, finished)
        except OSError as error:
            if finished:
                raise
            print(f"elastrain: no checkpoint at step {job_step}: {error}", file=sys.stderr)
            return
        self._writing = self._writer.submit(self._write, draft, job_step)

    def wait(self, seconds: float | None = None) -> bool:
        """True once all that was saved has been written, or given up."""
        try:
            if self._writing:
                self._writing.result(seconds)
        except TimeoutError:
            return False
        return True

    def _write(self, draft: Draft, job_step: int) -> None:
        draft.finish()
        entries = [*self._finished, draft.entry]
        if draft.entry.finished:
            self._finished = entries
        manifest = checkpoint.write_manifest(entries)
        saved = pb.Checkpoint(
            step=job_step, finished_fits=len(self._finished), manifest_digest=digest_of(manifest)
        )
        digests = {digest for entry in entries for digest in entry.digests()}
        # What a failed write left unsent may still be needed, since an unchanged file is captured only once.
        self._unsent += draft.sources.items()
        sources = {digest: source for digest, source in self._unsent if digest in digests}
        try:
            patiently(lambda: self._blobs.send(sources | {saved.manifest_digest: manifest}))
            patiently(
                lambda: self._stub.CreateCheckpoint(
                    pb.CreateCheckpointRequest(checkpoint=saved, digests=digests)
                )
            )
        except ElastrainError as error:
            print(f"elastrain: no checkpoint at step {job_step}. {error}", file=sys.stderr)
        else:
            sources = {}
        for digest, source in self._unsent:
            if isinstance(source, Path) and sources.get(digest) != source:
                source.unlink()
        self._unsent = list(sources.items())
