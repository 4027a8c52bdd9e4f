"""The folders that all of a job's ranks share from one start to the next."""

from collections import Counter
from collections.abc import Sequence

from elastrain.v1.folder_pb2 import FolderEntry
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.node_service_pb2 import WorkerFiles
from elastrain_kit.job_folders import CHECKPOINT, WORK


def shared_folders(spec: JobSpec) -> tuple[str, ...]:
    return (CHECKPOINT, WORK) if spec.resumable else (CHECKPOINT,)


def folder_of(entry: FolderEntry) -> str:
    return entry.path.partition("/")[0]


def has_checkpoint(entries: Sequence[FolderEntry]) -> bool:
    return any(entry.digest and folder_of(entry) == CHECKPOINT for entry in entries)


def combined(left_by_ranks: Sequence[WorkerFiles], folders: Sequence[str]) -> list[FolderEntry]:
    """As if the ranks had worked on one disk: what any has written is there, and what any has deleted is not.

    Where several have written one path, the lowest rank's file counts.
    """
    written: dict[str, FolderEntry] = {}
    untouched: dict[str, FolderEntry] = {}
    keepers: Counter[str] = Counter()
    for files in left_by_ranks:
        inherited = set(files.inherited)
        for index, entry in enumerate(files.entries):
            if folder_of(entry) in folders:
                (untouched if index in inherited else written).setdefault(entry.path, entry)
                keepers[entry.path] += 1
    kept = {path: entry for path, entry in untouched.items() if keepers[path] == len(left_by_ranks)} | written
    return [kept[path] for path in sorted(kept)]
