"""A job's outputs, from the folders that its chiefs left."""

import posixpath
from collections.abc import Iterable, Sequence

from elastrain.files.job_folders import OUTPUT, WORK, under
from elastrain.v1.folder_pb2 import Folder, FolderEntry


def merge_outputs(left_by_chiefs: Iterable[Sequence[FolderEntry]]) -> Folder:
    """One tree from the output folder and the working directory. A later chief's file replaces an earlier's.

    If the two folders disagree about a path, all that is from the working directory goes under `workdir/`.
    """
    work: dict[str, FolderEntry] = {}
    output: dict[str, FolderEntry] = {}
    for entries in map(_without_crossing_links, left_by_chiefs):
        work |= {entry.path: entry for entry in under(WORK, entries)}
        output |= {entry.path: entry for entry in under(OUTPUT, entries)}
    work_folders = {path.rsplit("/", up)[0] for path in work for up in range(1, path.count("/") + 1)}
    if any(
        work.get(path, entry) != entry or (path in work_folders and (entry.digest or entry.link_target))
        for path, entry in output.items()
    ):
        for entry in work.values():
            entry.path = f"workdir/{entry.path}"
    merged = {entry.path: entry for entry in [*work.values(), *output.values()]}
    return Folder(entries=[merged[path] for path in sorted(merged)])


def _without_crossing_links(entries: Sequence[FolderEntry]) -> list[FolderEntry]:
    """A link from one folder to another would lead out of the merged tree, so its file takes its place."""
    files = {entry.path: entry for entry in entries if entry.digest}
    kept = []
    for entry in entries:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(entry.path), entry.link_target))
        if not entry.link_target or target.split("/")[0] == entry.path.split("/")[0]:
            kept.append(entry)
        elif file := files.get(target):
            kept.append(FolderEntry(path=entry.path, digest=file.digest, size_bytes=file.size_bytes))
    return kept
