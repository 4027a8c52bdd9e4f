"""On real clusters, under faults: a job runs once, and none of its work or files is dropped unasked."""

import os
import shutil
import signal
import sys
import time

import psutil
import pytest

from elastrain import ConflictError, ElastrainError, LimitError
from elastrain.base.blobs.listing import digest_of
from tests.support.cluster import (
    SHORT_NODE_TIMEOUT,
    SHORT_NODE_TIMEOUT_SECONDS,
    log_of,
    running,
    succeeded,
    until,
)
from tests.support.small_disk import SmallDisk
from tests.support.tools import is_listening
from tests.support.waiting import is_running, wait_for

pytestmark = pytest.mark.slow

OUT, SAVED = '"$ELASTRAIN_OUTPUT_DIR"', '"$ELASTRAIN_CHECKPOINT_DIR"'
SHIFTED_CLOCK = """
import pathlib, sys, time
shift, real = pathlib.Path(sys.argv.pop(1)), time.time
time.time = lambda: real() + shift.stat().st_mtime
from elastrain.cli.main import main
main()
"""


def once(gate):
    return f"until [ -e {gate} ]; do sleep 0.05; done"


def outputs(job, folder):
    paths = job.download_outputs(folder)
    return {str(path.relative_to(folder)): path.read_text() for path in paths if path.is_file()}


def restart_job_manager(machine, *flags, program=()):
    if "job-manager" in machine.processes:
        machine.kill("job-manager")
    machine.start(
        "job-manager",
        *(program or [machine.program]),
        "serve",
        "job-manager",
        "--listen",
        machine.address,
        *flags,
    )
    wait_for(
        lambda: is_listening(machine.ports["job-manager"]),
        describe=(machine.folder / "job-manager.log").read_text,
    )


@pytest.fixture
def one_node(machine):
    machine.serve("gpu-expander", interval="100ms", nats=False, node_timeout=SHORT_NODE_TIMEOUT)
    machine.join("one", "--slots", "2", "--grace", "1s")
    return machine


def test_after_down_and_up_only_a_job_with_a_retry_runs_again_and_in_an_empty_folder(machine, tmp_path):
    machine.up("--slots", "2")
    program = f"echo row >> {OUT}/rows; echo >> {tmp_path}/starts-$ELASTRAIN_JOB_ID; echo began; "
    program += once(tmp_path / "go")
    for retries in (0, 1):
        job = machine.submit(program, retries=retries)
        wait_for(lambda job=job: log_of(job))

    machine.cli("down", "--force")
    (tmp_path / "go").touch()
    machine.up("--slots", "2")

    first, second = map(machine.client().job, "12")
    assert (first.wait(60).state, succeeded(second).run) == ("failed", 2)
    assert [len((tmp_path / f"starts-{job}").read_text()) for job in "12"] == [1, 2]
    assert outputs(first, tmp_path / "first") == {"rows": "row\n"}
    assert outputs(second, tmp_path / "second") == {"rows": "row\n", "earlier-runs/1/rows": "row\n"}
    assert log_of(second) == "began\n\nelastrain: Run 2 starts here, from the top.\nbegan\n"
    assert b"".join(second.logs(run=1)) == b"began\n"


def test_pause_freezes_a_job_until_it_has_saved_something_and_then_stops_it(cluster, tmp_path):
    job = cluster.submit(
        f"cat {SAVED}/state {OUT}/rows && exit; echo row > {OUT}/rows; {once(tmp_path / 'go')}; "
        f"echo saved > {SAVED}/state; echo ready; sleep 600"
    )
    running(job)
    assert job.pause().frozen_workers
    job.resume()

    (tmp_path / "go").touch()
    until(job, lambda status: status.workers and not status.stop_loses_work)
    status = job.pause()
    assert (status.state, status.frozen_workers) == ("paused", [])
    assert [path.read_text() for path in job.download_checkpoint(tmp_path / "saved")] == ["saved\n"]
    job.resume()

    assert succeeded(job).run == 1
    assert log_of(job).endswith("saved\nrow\n")


def test_a_resumable_job_gets_its_working_directory_back(cluster):
    job = cluster.submit(
        "test -e state && exec cat state; echo mine > state; echo began; sleep 600", resumable=True
    )
    wait_for(lambda: log_of(job))
    job.pause()
    job.resume()
    succeeded(job)
    assert log_of(job) == "began\nmine\n"


def test_every_ranks_outputs_and_shards_outlast_a_stop(cluster, tmp_path):
    job = cluster.submit(
        f"echo start >> {OUT}/part-$RANK; if [ -e {SAVED}/shard-$RANK ]; then exec ls {SAVED}; fi; "
        f"echo $RANK > {SAVED}/shard-$RANK; touch {tmp_path}/saved-$RANK; sleep 600",
        workers=2,
        resize="restart",
    )
    wait_for(lambda: len(list(tmp_path.glob("saved-*"))) == 2 and not job.status().stop_loses_work)
    job.pause()
    job.resume()
    succeeded(job)
    assert log_of(job).endswith("shard-0\nshard-1\n")
    assert outputs(job, tmp_path / "out") == dict.fromkeys(["part-0", "part-1"], "start\nstart\n")


def test_a_damaged_stored_file_holds_the_job_until_its_owner_decides(cluster):
    job = cluster.submit(
        f"if [ -e {SAVED}/weights ]; then exec ls {SAVED}; fi; echo w > {SAVED}/weights; "
        f"echo l > {SAVED}/log.csv; echo began; sleep 600",
        resize="restart",
    )
    wait_for(lambda: log_of(job) and not job.status().stop_loses_work)
    job.pause()
    (cluster.home / f"cluster/blobs/jobs/{job.id}" / digest_of(b"l\n")).write_bytes(b"m\n")
    job.resume()

    with pytest.raises(ConflictError, match=r"checkpoint/log\.csv"):
        job.wait(60)
    job.resume(inexact=True)

    assert succeeded(job).inexact_since_step == 0
    assert log_of(job).endswith("\nweights\n") and "log.csv" not in log_of(job)


def test_a_dead_nodes_job_goes_on_from_what_it_saved_and_never_runs_beside_itself(one_node, tmp_path):
    job = one_node.submit(
        f"if [ -e {SAVED}/state ]; then cat {SAVED}/state {OUT}/rows; exec sleep 600; fi; "
        f"echo row > {OUT}/rows; echo saved > {SAVED}/state; exec sleep 600",
        resize="restart",
    )
    old = psutil.Process(
        until(job, lambda status: status.workers and not status.stop_loses_work).workers[0].pid
    )
    one_node.join("two", "--slots", "1", "--grace", "1s")
    wait_for(lambda: [path for path in one_node.home.glob("nodes/one/workers/*/lease") if path.read_text()])

    one_node.kill("one")
    wait_for(lambda: log_of(job) == "saved\nrow\n")
    wait_for(lambda: old.status() == psutil.STATUS_STOPPED, seconds=4)

    assert "A copy may still run on one" in one_node.cli("cancel", job.id).stderr
    one_node.start("one")
    wait_for(lambda: not is_running(old.pid) and not job.status().silent_nodes)


def test_a_job_that_ends_while_its_node_is_given_up_has_succeeded(one_node, tmp_path):
    program = f"{once(tmp_path / 'go')}; echo >> {tmp_path}/ends; echo done | tee {OUT}/result"
    jobs = [one_node.submit(program, retries=retries) for retries in (0, 1)]
    pids = [running(job).workers[0].pid for job in jobs]

    one_node.processes["one"].send_signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    wait_for(
        lambda: (
            [job.status().state for job in jobs] == ["failed", "queued"] and not any(map(is_running, pids))
        )
    )
    one_node.processes["one"].send_signal(signal.SIGCONT)

    wait_for(lambda: [job.status().state for job in jobs] == ["succeeded"] * 2)
    assert (tmp_path / "ends").read_text() == "\n\n"
    for job in jobs:
        assert (log_of(job), outputs(job, tmp_path / job.id)) == ("done\n", {"result": "done\n"})


def test_a_job_that_cannot_resume_outlasts_a_short_silence_of_its_node(one_node):
    job = one_node.submit("sleep 600")
    before = running(job).workers

    one_node.processes["one"].send_signal(signal.SIGSTOP)
    until(job, lambda status: status.silent_nodes)
    one_node.processes["one"].send_signal(signal.SIGCONT)

    assert until(job, lambda status: not status.silent_nodes).workers == before
    assert is_running(before[0].pid)


def test_an_outage_of_the_job_manager_costs_no_job_its_time_or_its_turn(one_node, tmp_path):
    limit = SHORT_NODE_TIMEOUT_SECONDS + 2
    job = one_node.submit(
        f"{once(tmp_path / 'go')}; touch {tmp_path}/done", time_limit=f"{limit}s", retries=1
    )
    running(job)

    one_node.kill("job-manager")
    down_at = time.monotonic()
    wait_for(lambda: time.monotonic() - down_at > limit + 1)  # past both its limit and the node timeout
    (tmp_path / "go").touch()
    wait_for((tmp_path / "done").exists)
    one_node.start("job-manager")

    assert succeeded(job).run == 1


def test_a_clock_that_is_a_year_off_fails_no_job(one_node, tmp_path):
    (shift := tmp_path / "shift").touch()
    os.utime(shift, (0, 0))
    shifted = [sys.executable, "-c", SHIFTED_CLOCK, shift]
    restart_job_manager(one_node, program=shifted)
    running(job := one_node.submit("sleep 600", time_limit="1h"))

    os.utime(shift, (0, 365 * 86400))
    assert one_node.submit("sleep 600", time_limit="1s").wait(60).out_of_time
    restart_job_manager(one_node, program=shifted)
    assert one_node.submit("sleep 600", time_limit="1s").wait(60).out_of_time

    assert job.status().state == "running"


def test_files_that_a_full_disk_refuses_wait_on_their_node(one_node, tmp_path):
    with SmallDisk(tmp_path / "head") as disk:
        one_node.kill("job-manager")
        shutil.copytree(one_node.home, disk.view, dirs_exist_ok=True)
        on_disk = [*disk.prefix, "env", f"ELASTRAIN_HOME={disk.path}", one_node.program]
        restart_job_manager(one_node, program=on_disk)
        (filler := disk.view / "other").write_bytes(bytes(80 * 1024**2))
        kept, cancelled = (one_node.submit(f"head -c 25000000 /dev/zero > {OUT}/model") for _ in range(2))

        for job in (kept, cancelled):
            until(job, lambda status: "is full" in status.reason and not status.ended)
        succeeded(one_node.submit("true", workers=2, resize="restart"))  # so they hold no slot
        assert cancelled.cancel().state == "cancelled"
        with disk.full(), pytest.raises(ElastrainError, match=f"{disk.path}.* is full"):
            for _ in range(100):  # the database has a little room in its own files
                one_node.submit("true", workers=3)
        one_node.kill("one")
        filler.unlink()
        one_node.start("one")

        succeeded(kept)
        for job in (kept, cancelled):
            (model,) = wait_for(lambda job=job: job.download_outputs(tmp_path / job.id))
            assert model.stat().st_size == 25_000_000
        one_node.kill("job-manager")


def test_a_refused_upload_takes_none_of_its_users_storage(machine):
    machine.serve(nats=False)
    restart_job_manager(machine, "--storage-per-user", "5MiB")
    user, _ = machine.new_user()
    for number in range(70):
        (machine.workdir / f"{number}.bin").write_bytes(os.urandom(100_000))
    with pytest.raises(LimitError):
        machine.submit("true", user)

    for path in machine.workdir.iterdir():
        path.write_bytes(os.urandom(50_000))
    machine.submit("true", user).cancel()


def test_a_job_that_deletes_the_folder_around_its_outputs_fails_once(cluster):
    job = cluster.submit(f'rm -rf "$(dirname {OUT})"; true', resumable=True)
    status = job.wait(60)
    assert status.state == "failed" and "$ELASTRAIN_OUTPUT_DIR was deleted" in status.reason
    assert sum("It gets" in event.message for event in cluster.admin.events(job.id)) == 1


@pytest.mark.parametrize("name", ["d", "deeper"])
def test_folders_of_any_depth_are_removed(cluster, name):
    # Without the hook, which asks for the working directory at each level. That is slow so far down.
    job = cluster.submit(
        ["python", "-Sc", f"import os\nfor _ in range(1100): os.mkdir('{name}'), os.chdir('{name}')"]
    )
    succeeded(job)
    wait_for(lambda: not list((cluster.home / "cluster/node/workers").iterdir()))


def test_odd_names_links_and_unreadable_files_are_among_the_outputs(cluster, tmp_path):
    job = cluster.submit(
        f"cd {OUT}; echo a > \"$(printf 'caf\\351.txt')\"; ln -s /etc/hostname link; mkdir shut; "
        "echo b > shut/file; chmod 0 shut/file shut"
    )
    succeeded(job)
    job.download_outputs(out := tmp_path / "out")
    assert sorted(os.listdir(os.fsencode(out)))[-3:] == [b"caf\xe9.txt", b"link", b"shut"]
    assert (os.readlink(out / "link"), (out / "shut/file").read_text()) == ("/etc/hostname", "b\n")


def test_a_program_that_never_calls_fit_comes_to_hold_one_device(cluster):
    job = cluster.submit("sleep 600", workers=4)
    running(job)
    succeeded(cluster.submit("true", workers=3, resize="restart"))
    assert not job.status().standby_workers and "one process" in job.status().reason
