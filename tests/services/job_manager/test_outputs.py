"""How the files of a job's workers become one tree, and one checkpoint folder."""

from hypothesis import given
from hypothesis import strategies as st

from elastrain.v1.folder_pb2 import FolderEntry
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.node_service_pb2 import WorkerFiles
from elastrain_job_manager.domain.records import JobRecord, WorkerRecord
from elastrain_job_manager.store.files.log_store import LogStore
from elastrain_job_manager.store.files.outputs import outputs_of
from elastrain_kit.carried import combined


def files(contents, inherited=()):
    entries = [FolderEntry(path=path, digest=digest) for path, digest in contents.items()]
    return WorkerFiles(entries=entries, inherited=[list(contents).index(path) for path in inherited])


def outputs(*left, run=0):
    """Each of `left` is a run, a rank and what that worker stored."""
    job = JobRecord("u", JobSpec(), 0, run=max(each[0] for each in left), generation=1)
    workers = [
        WorkerRecord("n", [], 0, rank, "ended", 0, run=number, files_digest=str(index))
        for index, (number, rank, _) in enumerate(left)
    ]
    folder = outputs_of(job, workers, lambda digest: files(left[int(digest)][2]), run)
    return {entry.path: entry.digest for entry in folder.entries}


def test_outputs_of_the_same_name_are_both_kept():
    assert outputs((1, 0, {"work/model": "1", "output/model": "2"})) == {"model": "2", "workdir/model": "1"}


def test_an_earlier_runs_files_stay_apart():
    left = (1, 0, {"output/rows": "old", "output/only": "x"}), (2, 0, {"output/rows": "new"})
    assert outputs(*left) == {"rows": "new", "earlier-runs/1/rows": "old", "earlier-runs/1/only": "x"}
    assert outputs(*left, run=1) == {"rows": "old", "only": "x"}


def test_what_a_resumed_job_has_deleted_stays_deleted():
    assert outputs((1, 0, {"output/unfinished": "x"}), (1, 0, {"output/done": "y"})) == {"done": "y"}


def test_every_ranks_files_are_kept():
    left = [
        (1, rank, {f"output/part-{rank}": "p", "output/log": f"{rank}", "work/same": "s"}) for rank in (0, 1)
    ]
    assert outputs(*left) == {"part-0": "p", "part-1": "p", "log": "0", "rank-1/log": "1", "same": "s"}


NAMES = st.sampled_from(["a", "a/b", "workdir/a", "rank-1/a", "rank-1", "earlier-runs", "earlier-runs/1/a"])


@given(st.lists(st.tuples(NAMES, NAMES), min_size=4, max_size=4))
def test_no_file_hides_another_whatever_they_are_called(names):
    left = [
        (run, rank, {f"work/{work}": f"w{run}{rank}", f"output/{output}": f"o{run}{rank}"})
        for (run, rank), (work, output) in zip([(1, 0), (1, 1), (2, 0), (2, 1)], names, strict=True)
    ]
    tree = outputs(*left)
    assert len(set(tree.values())) == 8
    assert not any(path.startswith(f"{other}/") for path in tree for other in tree)


def test_ranks_resume_as_if_they_had_shared_one_checkpoint_folder():
    given = {"checkpoint/shard-0": "old", "checkpoint/shard-1": "old", "checkpoint/obsolete": "old"}
    first = files(
        {"checkpoint/shard-0": "new", "checkpoint/shard-1": "old", "checkpoint/state": "0"},
        inherited=["checkpoint/shard-1"],
    )
    second = files(
        given | {"checkpoint/shard-1": "new", "checkpoint/state": "1"},
        inherited=["checkpoint/shard-0", "checkpoint/obsolete"],
    )
    assert {entry.path: entry.digest for entry in combined([first, second], ["checkpoint"])} == {
        "checkpoint/shard-0": "new",
        "checkpoint/shard-1": "new",
        "checkpoint/state": "0",
    }


def test_a_log_is_kept_whole_until_its_owner_has_no_room(tmp_path):
    logs, piece = LogStore(tmp_path), b"x" * 8 * 1024**2

    def stored():
        return sum(path.stat().st_size for path in logs.folder(1).iterdir()) // len(piece)

    for index in range(10):
        logs.append(1, 1, index * len(piece), piece)
    assert stored() == 10
    for index in range(10, 13):
        logs.append(1, 1, index * len(piece), piece, may_grow=False)
    assert (stored(), logs.size(1, [1])) == (10, 13 * len(piece))
