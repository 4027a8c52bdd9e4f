"""Fetches the weights that a job's newest whole checkpoint holds."""

from collections.abc import Sequence
from pathlib import Path

from elastrain.base.blobs.listing import digest_of
from elastrain.base.blobs.transfer import Blobs, CorruptBlobError
from elastrain.base.errors import ElastrainError, NotFoundError
from elastrain.v1.folder_pb2 import FolderEntry
from elastrain_runtime.core.checkpoints import export, manifest


def fetch_weights(blobs: Blobs, manifest_digests: Sequence[str], folder: Path) -> FolderEntry:
    """Of the last model that was trained. The entry's path is the file's name in `folder`."""
    for digest in manifest_digests:
        try:
            entry = [each for each in manifest.decoded(blobs.read(digest)) if each.variables][-1]
            blobs.unpack([FolderEntry(path="variables", digest=entry.variables)], folder)
        except (CorruptBlobError, NotFoundError):
            continue
        except manifest.NewerFormat as why:
            raise ElastrainError(f"The weights cannot be read, because {why}. Upgrade it.") from None
        export.write_npz(
            entry, folder / "variables", file := folder / ("variables.npz" if entry.old else "weights.npz")
        )
        return FolderEntry(path=file.name, digest=digest_of(file), size_bytes=file.stat().st_size)
    raise CorruptBlobError("The weights are damaged in each of the job's checkpoints.")
