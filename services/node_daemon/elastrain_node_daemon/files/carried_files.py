"""Puts in place the files that a worker starts with: its job's upload, and what the run has saved."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from elastrain.base.blobs.transfer import Blobs, CorruptBlobError
from elastrain.base.errors import ElastrainError, NotFoundError
from elastrain.v1.folder_pb2 import FolderEntry
from elastrain.v1.node_service_pb2 import Assignment, WorkerFiles
from elastrain_kit.carried import combined, folder_of, shared_folders
from elastrain_kit.job_folders import OUTPUT, JobFolders

_NAMED_FILES = 5


class DamageError(ElastrainError):
    """Stored files cannot be read back as they were written."""


class Carried(NamedTuple):
    shared: list[FolderEntry]
    left_out: str
    """A sentence that names the damaged files, if it goes on without any."""


def unpack_upload(uploads: Blobs, assignment: Assignment, folders: JobFolders) -> None:
    try:
        uploads.unpack(uploads.read_folder(assignment.spec.workdir_digest), folders.work)
    except (CorruptBlobError, NotFoundError) as error:
        raise DamageError(f"Its upload is damaged. {error} Submitting the same folder repairs it.") from None
    folders.remember_upload()


def unpack_carried(blobs: Blobs, assignment: Assignment, folders: JobFolders) -> Carried:
    damaged: list[str] = []

    def listing(digest: str) -> WorkerFiles | None:
        try:
            return WorkerFiles.FromString(blobs.read(digest))
        except (CorruptBlobError, NotFoundError):
            damaged.append("the list of its files")
            return None

    digests = {*assignment.checkpoint_digests, assignment.carried_digest} - {""}
    listings = {digest: files for digest in digests if (files := listing(digest)) is not None}
    left = [listings[digest] for digest in assignment.checkpoint_digests if digest in listings]
    shared = combined(left, shared_folders(assignment.spec))
    own = listings.get(assignment.carried_digest, WorkerFiles()).entries
    entries = [*shared, *(entry for entry in own if folder_of(entry) == OUTPUT)]
    if not damaged and _succeeds(lambda: _unpack(blobs, entries, folders)):
        return Carried(shared, "")

    lost = {digest for digest in {e.digest for e in entries} - {""} if not _is_whole(blobs, digest)}
    damaged += [entry.path for entry in entries if entry.digest in lost]
    more = f" and {len(damaged) - _NAMED_FILES} more" if len(damaged) > _NAMED_FILES else ""
    news = f"These stored files are damaged: {', '.join(damaged[:_NAMED_FILES])}{more}." if damaged else ""
    if news and not assignment.may_resume_inexact:
        raise DamageError(news)
    for entry in entries:  # a file that was cut short must not pass for a whole one
        if entry.digest in lost:
            folders.discard(entry.path)
    _unpack(blobs, [entry for entry in entries if entry.digest not in lost], folders)
    return Carried([entry for entry in shared if entry.digest not in lost], news)


def _unpack(blobs: Blobs, entries: Sequence[FolderEntry], folders: JobFolders) -> None:
    if entries:
        blobs.unpack(entries, folders.root)


def _is_whole(blobs: Blobs, digest: str) -> bool:
    return _succeeds(lambda: blobs.verify(digest))


def _succeeds(read: Callable[[], None]) -> bool:
    try:
        read()
    except (CorruptBlobError, NotFoundError):
        return False
    return True
