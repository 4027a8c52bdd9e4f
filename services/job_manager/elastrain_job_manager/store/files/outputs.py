"""A job's outputs, as one tree, from the files that its workers left."""

import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence

from elastrain.v1.folder_pb2 import Folder, FolderEntry
from elastrain.v1.node_service_pb2 import WorkerFiles
from elastrain_job_manager.domain.records import JobRecord, State, WorkerRecord
from elastrain_kit.job_folders import CHECKPOINT, OUTPUT, WORK, under

EARLIER_RUNS = "earlier-runs"

_Tree = dict[str, FolderEntry]
_Reader = Callable[[str], WorkerFiles]


def outputs_of(job: JobRecord, left: Sequence[WorkerRecord], read: _Reader, run: int = 0) -> Folder:
    """Of one run, or of the latest with the others beside it. `left` are workers with files, oldest first."""
    shown = run or job.run
    tree = _of_run(job, shown, left, read)
    apart = {} if run else {str(number): _of_run(job, number, left, read) for number in range(1, job.run)}
    for worker in left:
        if worker.late_files_digest and run in (0, worker.run):
            late = [read(worker.late_files_digest)]
            apart[f"{worker.run}-lost-worker-{worker.id}"] = _of_rank(late, is_output_carried=False)
    folder = _free_name(EARLIER_RUNS, tree)
    for name, earlier in apart.items():
        tree |= _moved(earlier, f"{folder}/{name}")
    return Folder(entries=[tree[path] for path in sorted(tree)])


def _of_run(job: JobRecord, run: int, left: Sequence[WorkerRecord], read: _Reader) -> _Tree:
    by_rank: dict[int, list[str]] = {}
    for worker in left:
        if worker.run == run and worker.files_digest:
            by_rank.setdefault(worker.rank, []).append(worker.files_digest)
    if job.resumable and job.state == State.SUCCEEDED and run == job.run and by_rank.get(0):
        del by_rank[0][:-1]  # the last chief got the earlier ones' files from its checkpoint
    # Jobs from before there were generations did not always get their output folder back.
    is_output_carried = bool(job.generation) and not job.resumable
    trees = {
        rank: _of_rank([read(digest) for digest in digests], is_output_carried=is_output_carried)
        for rank, digests in by_rank.items()
    }
    return _of_all_ranks(trees)


def _of_rank(left: Sequence[WorkerFiles], *, is_output_carried: bool) -> _Tree:
    """One tree from the output folder and the working directory. A later worker's file replaces an earlier's.

    If the two folders disagree about a path, all that is from the working directory goes under `workdir/`.
    """
    work: _Tree = {}
    output: _Tree = {}
    for files in left:
        inherited = {files.entries[index].path for index in files.inherited}
        entries = [entry for entry in _without_crossing_links(files.entries) if entry.path not in inherited]
        if is_output_carried:  # so what is missing from it has been deleted by the job
            output.clear()
        work |= {entry.path: entry for entry in under(WORK, entries)}
        output |= {entry.path: entry for entry in under(OUTPUT, entries)}
    if _clashing(work, output):
        work = _moved(work, _free_name("workdir", output))
    return work | output


def _of_all_ranks(trees: Mapping[int, _Tree]) -> _Tree:
    """What a lower rank has made differently goes under `rank-N/`."""
    merged: _Tree = {}
    apart: dict[int, _Tree] = {}
    for rank, tree in sorted(trees.items()):
        apart[rank] = {path: tree[path] for path in _clashing(tree, merged)}
        merged = {path: entry for path, entry in tree.items() if path not in apart[rank]} | merged
    for rank, tree in apart.items():
        if tree:
            merged |= _moved(tree, _free_name(f"rank-{rank}", merged))
    return merged


def _clashing(ours: _Tree, theirs: _Tree) -> set[str]:
    """Those of our paths that could not be laid over the other tree."""
    their_folders = {folder for path in theirs for folder in _folders_above(path)} if ours else set()
    their_files = {path for path, entry in theirs.items() if any(_content(entry))}
    return {
        path
        for path, entry in (ours.items() if theirs else ())
        if _content(theirs.get(path, entry)) != _content(entry)
        or (path in their_folders and any(_content(entry)))
        or not their_files.isdisjoint(_folders_above(path))
    }


def _content(entry: FolderEntry) -> tuple[str, str]:
    return entry.digest, entry.link_target


def _folders_above(path: str) -> Iterable[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _free_name(name: str, tree: _Tree) -> str:
    taken = {path.partition("/")[0] for path in tree}
    while name in taken:
        name += "_"
    return name


def _moved(tree: _Tree, folder: str) -> _Tree:
    """It takes over the entries."""
    for entry in tree.values():
        entry.path = f"{folder}/{entry.path}"
    return {entry.path: entry for entry in tree.values()}


def _without_crossing_links(entries: Sequence[FolderEntry]) -> list[FolderEntry]:
    """A link from one folder to another would lead out of the merged tree, so its file takes its place."""
    files = {entry.path: entry for entry in entries if entry.digest}
    kept = []
    for entry in entries:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(entry.path), entry.link_target))
        other_folders = {WORK, OUTPUT, CHECKPOINT} - {entry.path.partition("/")[0]}
        if entry.link_target and target.partition("/")[0] in other_folders and target in files:
            kept.append(FolderEntry())
            kept[-1].CopyFrom(files[target])
            kept[-1].path = entry.path
        else:
            kept.append(entry)
    return kept
