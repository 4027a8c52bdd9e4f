import os
import stat

import pytest

from elastrain import ElastrainError
from tests.support.cluster import running
from tests.support.waiting import wait_for


def texts_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_outputs_keep_their_modes_their_names_and_their_links(cluster, tmp_path):
    out = tmp_path / "out"
    job = cluster.submit(
        "echo 1 > key; chmod 600 key; mkdir -m 700 own; echo 1 > own/tool; chmod 4750 own/tool; "
        "echo 2 > \"$(printf 'caf\\351.txt')\"; ln -s /etc/hostname far; ln -s gone broken"
    )
    job.wait()

    listed = cluster.cli("outputs", job.id, out, umask=0o022).stdout

    modes = [stat.S_IMODE((out / name).stat().st_mode) for name in ("key", "own", "own/tool")]
    assert modes == [0o600, 0o700, 0o750]
    assert (out / os.fsdecode(b"caf\xe9.txt")).read_text() == "2\n" and "caf\\xe9.txt" in listed
    assert [os.readlink(out / name) for name in ("far", "broken")] == ["/etc/hostname", "gone"]


def test_a_jobs_code_and_checkpoint_can_be_fetched_by_its_owner(cluster, tmp_path):
    name = os.fsdecode(b"donn\xe9es")
    (cluster.workdir / name).write_text("given")
    (owner, token), stranger = cluster.new_user(), cluster.new_user()[0]
    job = cluster.submit('cat donn* > "$ELASTRAIN_CHECKPOINT_DIR/weights"; exit 1', owner)
    bare = cluster.submit("true")
    job.wait(), bare.wait()

    cluster.cli("outputs", job.id, tmp_path / "saved", "--checkpoint")
    cluster.cli("outputs", job.id, tmp_path / "code", "--code", env={"ELASTRAIN_TOKEN": token})

    assert (texts_in(tmp_path / "saved"), texts_in(tmp_path / "code")) == (
        {"weights": "given"},
        {name: "given"},
    )
    assert "no checkpoint" in cluster.cli("outputs", bare.id, tmp_path / "no", "--checkpoint", code=1).stderr
    for fetch in (stranger.job(job.id).download_code, stranger.job(job.id).download_checkpoint):
        with pytest.raises(ElastrainError, match="belongs to"):
            fetch(tmp_path / "stolen")


def test_a_folder_that_is_refreshed_through_a_retry_holds_each_run_apart(cluster, tmp_path):
    go, out = tmp_path / "go", tmp_path / "out"
    job = cluster.submit(
        f"if [ -e {go} ]; then echo 2 > rows; else echo 1 > rows; echo 1 > first; "
        f"until [ -e {go} ]; do sleep 0.05; done; exit 1; fi",
        retries=1,
    )
    wait_for(lambda: running(job) and job.download_outputs(out) and (out / "first").exists())
    go.touch()
    job.wait()

    job.download_outputs(out)
    cluster.cli("outputs", job.id, tmp_path / "one", "--run", "1")

    assert (sorted(os.listdir(out)), (out / "rows").read_text()) == (["earlier-runs", "rows"], "2\n")
    assert texts_in(out / "earlier-runs/1") == texts_in(tmp_path / "one") == {"rows": "1\n", "first": "1\n"}
