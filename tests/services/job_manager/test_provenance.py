"""What a job records of its origins, and `rerun` and `compare`, which use it."""

import subprocess

import pytest

import elastrain
from elastrain.sdk.files.git_state import git_state
from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.domain import reruns
from elastrain_job_manager.domain.records import JobRecord
from tests.support.cluster import log_of, running, succeeded


def git(folder, *words):
    command = ["git", "-c", "user.name=Ann", "-c", "user.email=ann@example.org", *words]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def commit_all(folder):
    git(folder, "init", "--quiet", "--initial-branch=work")
    git(folder, "add", ".")
    git(folder, "commit", "--quiet", "--no-gpg-sign", "--message=first")
    return git(folder, "rev-parse", "HEAD")


def test_a_tree_is_clean_until_it_has_a_file_that_the_commit_lacks(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    commit = commit_all(tmp_path)
    (tmp_path / "elastrain-outputs/job-1").mkdir(parents=True)
    (tmp_path / "elastrain-outputs/job-1/model").touch()
    assert git_state(tmp_path).clean

    (tmp_path / "new.py").touch()
    assert (git_state(tmp_path).clean, git_state(tmp_path).branch) == (False, "work")

    monkeypatch.setenv("PATH", "")
    assert (git_state(tmp_path).commit, git_state(tmp_path).HasField("clean")) == (commit, False)


def test_a_rerun_has_the_old_code_and_seed_and_compare_shows_what_a_new_job_changed(cluster):
    (cluster.workdir / "run.sh").write_text("echo first $ELASTRAIN_SEED $@")
    commit = commit_all(cluster.workdir)
    first = cluster.submit(["sh", "run.sh", "--lr", "0.1"], tags="paper")
    known = succeeded(first).provenance
    (cluster.workdir / "run.sh").write_text("echo second")

    said = cluster.cli("rerun", first.id)
    again = cluster.admin.job(said.stdout.strip())
    edited = first.rerun(workdir=cluster.workdir, command=["sh", "run.sh", "--lr=0.2"], tags="later")

    assert (known.git_commit, known.git_clean, known.devices) == (commit, True, ["CPU"])
    assert known.libraries["pytest"] == pytest.__version__
    assert (said.stderr, succeeded(again).provenance.rerun_of, again.status().tags) == (
        "",
        first.id,
        ["paper"],
    )
    assert (log_of(again), succeeded(edited).provenance.git_clean) == (log_of(first), False)
    differences = cluster.admin.compare([first, edited]).differences
    assert list(differences) == ["flag --lr", "setting tags", "code git commit", "code run.sh"]
    assert differences["flag --lr"] == {first.id: "0.1", edited.id: "0.2"}
    assert "flag --lr" in cluster.cli("compare", first.id, edited.id).stdout
    assert "changed its seed" in cluster.cli("rerun", first.id, "--seed", 1, "--dry-run", code=1).stderr


def test_nobody_reruns_or_compares_anothers_job_or_sees_its_origins(cluster):
    owner, other = cluster.new_user()[0], cluster.new_user()[0]
    succeeded(job := cluster.submit("true", owner))

    assert other.job(job.id).status().provenance.libraries == {}
    for attempt in (cluster.admin.job(job.id).rerun, lambda: other.compare([job.id]), other.job(job.id).tag):
        with pytest.raises(elastrain.PermissionDeniedError):
            attempt()


def test_a_rerun_needs_the_secrets_again(cluster, monkeypatch):
    monkeypatch.setenv("KEY", "first-secret")
    succeeded(job := cluster.submit('test "$KEY" = first-secret', secrets="KEY"))
    assert succeeded(job.rerun()).spec["secrets"] == ["KEY"]
    monkeypatch.delenv("KEY")
    with pytest.raises(elastrain.InvalidInputError, match="had the secret KEY"):
        job.rerun()


@pytest.mark.parametrize(
    ("types", "numpy", "requirements", "warning"),
    [
        ({"A100", "H100"}, "2.0", "tqdm==4.66", None),
        ({"A100"}, "2.1", "", "On gpu-1, numpy was 2.0 and is now 2.1."),
        ({"H100"}, "2.0", "", "Job 7 ran on A100, and the rerun can get H100."),
        ({"A100"}, "2.0", "tqdm>=4", "r.txt does not pin tqdm>=4, so another version may be installed."),
    ],
)
def test_a_rerun_warns_of_what_has_changed(types, numpy, requirements, warning):
    old = JobRecord("ann", JobSpec(exact=True, gpus=1, requirements="r.txt"), 0, id=7, device_type="A100")
    places = [reruns.Place("gpu-1", types, {"numpy": numpy, "added": "1"})]
    found = list(reruns.warnings(old, old.spec, {"numpy": "2.0"}, places, requirements))
    assert found == ([warning] if warning else [])


def test_a_branch_goes_on_from_the_saved_files_even_once_the_old_job_is_cleaned(cluster):
    first = cluster.submit(
        "echo $N >> $ELASTRAIN_CHECKPOINT_DIR/n; cat $ELASTRAIN_CHECKPOINT_DIR/n", env={"N": 1}
    )
    succeeded(first)
    blocker = cluster.submit("sleep 600", gpus=4)
    running(blocker)

    branch = first.rerun(from_checkpoint=True, env={"N": 2})
    first.clean()
    blocker.cancel()

    assert (succeeded(branch).provenance.from_checkpoint, log_of(branch)) == (True, "1\n2\n")
    with pytest.raises(elastrain.ConflictError, match="has saved no checkpoint"):
        blocker.rerun(from_checkpoint=True)
