import json
import subprocess
import sys

import pytest

from tests.support.cluster import running, until
from tests.support.tools import free_port


def test_a_command_that_is_no_keras_script_just_runs_once(cluster):
    assert cluster.cli("run", "--workers", "2..4", "--", "echo", "hi").stdout == "hi\n"


def test_submit_prints_the_id_alone_and_status_has_the_promised_fields(cluster):
    (cluster.workdir / "job.yaml").write_text("name: '[bold]nap'\ncommand: sleep 600\n")
    job_id = cluster.cli("submit", "job.yaml", "--seed", "5").stdout.removesuffix("\n")
    running(cluster.admin.job(job_id))

    status = cluster.json("status", job_id)

    expected = {
        "id": job_id,
        "name": "[bold]nap",
        "user": "admin",
        "state": "running",
        "exit_code": None,
        "seed": 5,
    }
    assert (
        status.items()
        >= (expected | {"step": 0, "weights_sha256": None, "data_workers": [], "resizes": []}).items()
    )
    assert status["reason"].endswith(".")
    (worker,) = status["workers"]
    assert (worker["rank"], worker["node"], worker["device"][:10]) == (0, "local", "local/slot")
    assert job_id in [job["id"] for job in cluster.json("jobs")]
    assert "[bold]nap" in cluster.cli("jobs", "--active").stdout
    assert str(worker["pid"]) in cluster.cli("status", job_id).stdout
    assert f"job {job_id} (admin)" in cluster.cli("nodes").stdout


def test_run_exits_with_the_jobs_code_and_shows_its_traceback_once(cluster):
    (cluster.workdir / "bad.py").write_text("import atexit, os\natexit.register(os._exit, 7)\n1 / 0\n")

    result = cluster.cli("run", "--", "python", "bad.py", code=7)

    assert (result.stdout + result.stderr).count("ZeroDivisionError") == 1
    job = cluster.admin.jobs(limit=1)[0]
    assert "ZeroDivisionError" in job.reason
    assert cluster.cli("status", job.id).stdout.count("ZeroDivisionError") == 1


def test_a_missing_program_is_named(cluster):
    assert "cannot run no-such-program" in cluster.cli("run", "--", "no-such-program", code=127).stdout


def test_arguments_reach_the_program_untouched_by_any_shell(cluster):
    words = ["$HOME", "a b", "; echo x", "--workers", "--"]
    result = cluster.cli("run", "--", "python", "-c", "import sys; print(sys.argv[1:])", *words)
    assert result.stdout == f"{words}\n"


def test_outputs_are_what_the_job_made_or_changed(cluster, tmp_path):
    for name in ("kept", "changed"):
        (cluster.workdir / name).write_text("old")
    (cluster.workdir / "empty").mkdir()
    (cluster.workdir / "go.sh").write_text(
        "#!/bin/sh\nprintf new > changed\nhead -c 5000000 /dev/zero > empty/big\n"
        'echo 1 > "$ELASTRAIN_OUTPUT_DIR/result"\necho 2 > "$ELASTRAIN_CHECKPOINT_DIR/state"\n'
    )
    (cluster.workdir / "go.sh").chmod(0o755)
    job_id = cluster.cli("submit", "--", "./go.sh").stdout.strip()
    cluster.cli("wait", job_id)

    cluster.cli("outputs", job_id, tmp_path / "out")

    sizes = {
        str(p.relative_to(tmp_path / "out")): p.stat().st_size
        for p in (tmp_path / "out").rglob("*")
        if p.is_file()
    }
    assert sizes == {"changed": 3, "empty/big": 5000000, "result": 2}


def test_outputs_of_every_start_are_kept_and_a_link_between_folders_becomes_its_file(cluster, tmp_path):
    job = cluster.submit(
        'if (set -C; echo 1 > "$ELASTRAIN_CHECKPOINT_DIR/begun"); then echo 1 > first; exit 1; fi; '
        'echo 2 > second; ln -s "$PWD/second" "$ELASTRAIN_OUTPUT_DIR/best"',
        retries=1,
    )
    assert job.wait().state == "succeeded"
    files = {path.name: path.read_text() for path in job.download_outputs(tmp_path / "out")}
    assert files == {"first": "1\n", "second": "2\n", "best": "2\n"}


def test_run_saves_the_outputs_elsewhere_if_their_folder_cannot_be_written(cluster, tmp_path):
    (tmp_path / "taken").touch()
    result = cluster.cli(
        "run", "--outputs", tmp_path / "taken", "--", "touch", "made", env={"TMPDIR": str(tmp_path)}
    )
    (saved,) = tmp_path.glob("elastrain-outputs-*/made")
    assert str(saved.parent) in result.stderr


def test_logs_are_bytes_and_a_follower_sees_a_line_without_an_end(cluster, tmp_path):
    go = tmp_path / "go"
    job = cluster.submit(f"printf '\\200 10%%\\r'; until [ -e {go} ]; do sleep 0.02; done; echo é >&2")

    with subprocess.Popen(
        [cluster.program, "logs", "-f", job.id], env=cluster.env, stdout=subprocess.PIPE
    ) as follower:
        assert follower.stdout.read(6) == b"\x80 10%\r"
        go.touch()
        assert follower.stdout.read() == "é\n".encode()


def test_wait_succeeds_only_if_every_job_does(cluster):
    good, bad = cluster.submit("true").id, cluster.submit("false").id
    cluster.cli("wait", good)
    assert [job["state"] for job in cluster.json("wait", good, bad, code=1)] == ["succeeded", "failed"]


def test_pause_resume_resize_and_cancel(cluster):
    job = cluster.submit(
        'echo x >> "$ELASTRAIN_CHECKPOINT_DIR/n"; wc -l < "$ELASTRAIN_CHECKPOINT_DIR/n"; sleep 600',
        workers="1..2",
    )
    follower = job.logs(follow=True)
    assert next(follower) == b"1\n"
    until(job, lambda status: not status.stop_loses_work)  # until its file is stored, a pause would freeze it

    paused = cluster.json("pause", job.id)
    assert (paused["state"], paused["workers"]) == ("paused", [])
    cluster.cli("resume", job.id)
    assert next(follower) == b"2\n"
    assert cluster.json("resize", job.id, "2")["spec"]["workers"] == "2"
    assert "logical_workers is 2" in cluster.cli("resize", job.id, "3", code=2).stderr
    assert cluster.json("cancel", job.id)["state"] == "cancelled"
    assert [event["type"] for event in cluster.json("events", job.id)][-1] == "job_ended"


def test_retries_time_limits_and_order(cluster, tmp_path):
    flaky = cluster.submit(
        f"echo try; [ -e {tmp_path}/once ] || {{ touch {tmp_path}/once; exit 1; }}", retries=1
    )
    second = cluster.submit(f"ls {tmp_path}/once", after=[flaky.id])
    slow = cluster.submit("sleep 600", time_limit="1s")
    never = cluster.submit("true", after=[slow.id])

    assert (flaky.wait().state, b"".join(flaky.logs()).count(b"try\n")) == ("succeeded", 2)
    assert cluster.cli("logs", flaky.id, "--run", "1").stdout == "try\n"
    assert second.wait().state == "succeeded"
    assert "time limit of 1s" in slow.wait().reason
    assert (never.wait().state, never.status().started_at) == ("failed", None)


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"workers": 5}, "Needs 5 devices, but the cluster has only 4."),
        ({"gpu_types": ["A100"]}, "Needs 1 A100 device, but the cluster has none."),
        ({"gpu_memory": "5GiB"}, "Needs 1 device with 5GiB, but the cluster has none."),
    ],
)
def test_a_job_that_cannot_fit_says_why_and_blocks_nobody(cluster, keys, why):
    until(cluster.submit("true", **keys), lambda status: status.reason == why)
    assert cluster.submit("true", gpu_memory="4GiB").wait().state == "succeeded"


def test_a_proxy_is_the_jobs_business_alone_and_tokens_are_not(cluster):
    proxy = f"http://127.0.0.1:{free_port()}"
    env = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}
    seen = cluster.cli("run", "--env", "A=1 2", "--", "env", env=env).stdout

    assert {"A=1 2", "TF_FORCE_GPU_ALLOW_GROWTH=true", "CUDA_VISIBLE_DEVICES="} <= set(seen.splitlines())
    assert "ELASTRAIN_HOME" not in seen
    assert "TOKEN" not in "".join(line for line in seen.splitlines() if line.startswith("ELASTRAIN"))


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["submit"], 2, "give one command"),
        (["submit", "train.py"], 2, "elastrain submit -- python train.py"),
        (["submit", "missing.yaml"], 2, "No such file"),
        (["submit", "--gpu-memory", "16", "--", "ls"], 2, '--gpu-memory: "16" has no unit'),
        (["submit", "--requirements", "r.txt", "--", "ls"], 2, "r.txt is not among the uploaded files"),
        (["submit", "--after", "999999", "--", "ls"], 2, "there is no job 999999"),
        (["status", "nope"], 1, 'There is no job "nope"'),
        (["users", "add", "../x"], 2, "cannot be a user's name"),
    ],
)
def test_bad_input_gets_one_clear_line(cluster, arguments, code, message):
    result = cluster.cli(*arguments, code=code)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert message in result.stderr


def test_a_dry_run_needs_no_cluster_and_prints_a_job_file(machine):
    printed = machine.cli(
        "submit", "--dry-run", "--workers", "1..4", "--env", "A=010", "--", "python", "t.py"
    ).stdout
    (machine.workdir / "job.yaml").write_text(printed)

    job = machine.json("submit", "job.yaml", "--dry-run")

    assert (job["workers"], job["logical_workers"], job["env"], job["command"]) == (
        "1..4",
        4,
        {"A": "010"},
        ["python", "t.py"],
    )
    assert "No cluster is configured" in machine.cli("jobs", code=1).stderr


def test_listing_jobs_imports_nothing_heavy(cluster):
    program = (
        "import sys, atexit, json;"
        "atexit.register(lambda: print(json.dumps(list(sys.modules)), file=sys.stderr));"
        "sys.argv[1:] = ['jobs', '--json']; import elastrain.__main__"
    )
    result = subprocess.run([sys.executable, "-c", program], env=cluster.env, capture_output=True, check=True)
    imported = {name.split(".")[0] for name in json.loads(result.stderr)}

    assert "grpc" in imported
    assert not imported & {
        "numpy",
        "pydantic",
        "tensorflow",
        "sqlalchemy",
        "opentelemetry",
        "yaml",
        "nats",
        "psutil",
        "elastrain_planner",
    }
