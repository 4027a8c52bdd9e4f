"""Sweeps, secrets, logs, names, and what a terminal gets."""

import contextlib
import fcntl
import hmac
import http.server
import json
import os
import pty
import signal
import struct
import subprocess
import termios
import threading

import psutil
import pytest

import elastrain
from elastrain.v1.job_service_pb2 import ReadLogRequest
from tests.support.cluster import log_of, running, succeeded, until
from tests.support.waiting import wait_for

REPORT_LOSS = """
import os, sys
from pathlib import Path
from elastrain_runtime.core.node import Node, patiently

Path("arguments").write_text(" ".join(sys.argv[1:]))
loss = abs(float(os.environ["lr"]) - 0.01) + 1 / int(os.environ["batch"])
node = Node(Path(os.environ["ELASTRAIN_WORKER_DIR"]))
patiently(lambda: node.call("ReportProgress", metrics={"val_loss": loss, "accuracy": loss}))
"""


@contextlib.contextmanager
def started(cluster, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": cluster.env} | options
    with subprocess.Popen([cluster.program, *arguments], cwd=cluster.workdir, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def in_terminal(cluster, *arguments, columns=80, until_seen=None):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 50, columns, 0, 0))
    env = {name: value for name, value in cluster.env.items() if name not in ("COLUMNS", "LINES")} | {
        "TERM": "xterm"
    }
    shown = b""
    with started(cluster, *arguments, stdout=theirs, stderr=theirs, env=env), contextlib.suppress(OSError):
        os.close(theirs)
        while not (until_seen and until_seen.encode() in shown):
            shown += os.read(ours, 65536)
    os.close(ours)
    return shown.decode(errors="replace")


def test_a_sweep_is_one_upload_that_is_listed_waited_for_and_compared(cluster, tmp_path):
    (cluster.workdir / "train.py").write_text(REPORT_LOSS)
    flags = ["--sweep", "lr=0.1,0.01", "--sweep", "batch=32,64", "--request-id", "once"]
    sweep, again = (
        cluster.cli("submit", *flags, "--", "python", "train.py").stdout.strip() for _ in range(2)
    )

    cluster.cli("wait", sweep)
    jobs = cluster.json("jobs", "--sweep", sweep)
    cluster.cli("outputs", sweep, tmp_path / "out")

    assert (again, len(jobs), len({job["seed"] for job in jobs})) == (sweep, 4, 4)
    assert (tmp_path / "out" / jobs[2]["id"] / "arguments").read_text() == "--lr=0.01 --batch=32"
    assert cluster.cli("compare", sweep).stdout.splitlines()[1].split()[:4] == [
        jobs[3]["id"],
        "64",
        "0.01",
        "0.01562",
    ]
    assert cluster.json("compare", sweep, "--by", "accuracy")[0]["id"] == jobs[0]["id"]
    assert "They have: accuracy, val_loss" in cluster.cli("compare", sweep, "--by", "auc", code=2).stderr


def test_a_sweep_is_cancelled_as_one_and_by_its_owner_alone(cluster):
    sweep = cluster.admin.submit_sweep({"n": range(6)}, "sleep 60{n}", workdir=cluster.workdir)
    with pytest.raises(elastrain.PermissionDeniedError):
        cluster.new_user()[0].sweep(sweep.id).cancel()
    assert [job["state"] for job in cluster.json("cancel", sweep.id)] == ["cancelled"] * 6


def test_a_secret_reaches_the_job_and_shows_nowhere(cluster):
    secret = "tOp-s3cret-value"
    script = 'echo "key: $KEY"; echo "$KEY" | rev; echo "bad key $KEY" >&2; exit 3'
    submitted = cluster.cli(
        "submit", "--secret", "KEY", "--json", "--", "sh", "-c", script, env={"KEY": secret}
    )
    job = cluster.admin.job(json.loads(submitted.stdout)["id"])
    status = job.wait()

    commands = [
        ["status", job.id],
        ["status", job.id, "--json"],
        ["events"],
        ["logs", job.id],
        ["jobs", "--json"],
    ]
    shown = [submitted.stdout, *(cluster.cli(*command).stdout for command in commands)]
    shown.append(
        cluster.cli("submit", "--dry-run", "--secret", "KEY", "--", "ls", env={"KEY": secret}).stdout
    )
    assert secret[::-1] in log_of(job)
    assert status.spec["secrets"] == ["KEY"]
    assert secret not in "".join(shown) + (cluster.home / "cluster/cluster.log").read_text()
    assert "not set" in cluster.cli("submit", "--secret", "UNSET", "--", "ls", code=2).stderr
    assert secret not in cluster.cli("submit", "--secret", f"KEY={secret}", "--", "ls", code=2).stderr


def test_writing_to_dev_stderr_loses_nothing(cluster):
    job = cluster.submit("seq 3; echo oops > /dev/stderr; echo more | tee /dev/stdout")
    succeeded(job)
    assert log_of(job).split() == ["1", "2", "3", "oops", "more", "more"]


def test_logs_have_a_tail_and_each_workers_can_be_read(cluster):
    job = cluster.submit('seq 5; printf "rank $RANK"', resize="restart", workers=2)
    succeeded(job)
    assert cluster.cli("logs", job.id, "--tail", "2").stdout == "5\nrank 0"
    assert cluster.cli("logs", job.id, "--tail", "1", "--worker", "1").stdout == "rank 1"
    assert cluster.cli("logs", job.id, "--tail", "0").stdout == ""
    assert "no worker 2" in cluster.cli("logs", job.id, "--worker", "2", code=1).stderr


@pytest.mark.slow
def test_under_a_log_limit_a_gigabyte_keeps_its_ends_and_never_waits_for_a_stalled_reader(machine):
    machine.up("--slots", "1", "--no-nats", "--log-limit", "64MiB")
    flood = "import os\nfor _ in range(1024): os.write(1, (b'x' * 1023 + b'\\n') * 1024)"
    (machine.workdir / "flood.py").write_text(flood)
    job = machine.submit("echo first; python flood.py; seq 10")
    stalled = machine.admin._session.jobs.ReadLog(ReadLogRequest(name=f"jobs/{job.id}", follow=True))
    next(stalled)

    succeeded(job)

    whole = b"".join(job.logs())
    assert machine.cli("logs", job.id, "--tail", "10").stdout.split() == list(map(str, range(1, 11)))
    assert whole.startswith(b"first\n") and b"of this log were dropped here" in whole and b"\0" not in whole
    assert sum(path.stat().st_size for path in (machine.home / "cluster/logs").rglob("*.log*")) <= 64 * 2**20
    cluster_pid = json.loads((machine.home / "cluster/up/cluster.json").read_text())["pid"]
    assert psutil.Process(cluster_pid).memory_info().rss < 400 * 2**20


@pytest.mark.slow
def test_logs_and_events_are_followed_through_a_restart_of_the_job_manager(machine):
    machine.serve("gpu-expander", nats=False)
    machine.join("n", "--slots", "1", "--no-isolate-users")
    job = machine.submit(f"echo before; until [ -e {machine.folder}/go ]; do sleep 0.1; done; echo after")
    with (
        started(machine, "logs", "-f", job.id) as logs,
        started(machine, "events", "-f", "--json", job.id) as events,
    ):
        assert (logs.stdout.readline(), json.loads(events.stdout.readline())["type"]) == (
            b"before\n",
            "job_submitted",
        )
        machine.kill("job-manager")
        (machine.folder / "go").touch()
        machine.start("job-manager")

        assert (logs.stdout.read(), logs.wait()) == (b"after\n", 0)
        assert [json.loads(line)["type"] for line in events.stdout].count("job_ended") == 1


def test_outputs_can_be_fetched_while_they_are_being_written(cluster, tmp_path):
    job = cluster.submit(
        "mkdir -p logs/train; while :; do echo step >> logs/train/events.out.tfevents; sleep 0.01; done"
    )
    events = tmp_path / "out/logs/train/events.out.tfevents"
    wait_for(lambda: running(job) and job.download_outputs(tmp_path / "out"))
    first = events.read_text()

    wait_for(lambda: job.download_outputs(tmp_path / "out") and len(events.read_text()) > len(first))
    assert events.read_text().startswith(first)
    assert job.status().state == "running"


def test_an_unchanged_upload_is_not_sent_again(cluster):
    (cluster.workdir / "data").write_bytes(os.urandom(3 * 2**20))
    client, sent = cluster.new_user()[0], []
    client._session.on_transfer = lambda done, total: sent.append(total)
    cluster.submit("true", client)
    assert set(sent) == {3 * 2**20}

    sent.clear()
    (cluster.workdir / "new.py").write_text("1234")
    cluster.submit("true", client)
    assert set(sent) == {4}


def test_a_job_is_found_by_its_name_or_the_start_of_it_but_never_guessed(cluster):
    client, _ = cluster.new_user()
    old = cluster.submit("true", client, name="fashion")
    old.wait()
    assert client.job("fash").id == old.id
    active, _ = (
        cluster.submit("sleep 600", client, name="fashion"),
        cluster.submit("true", client, name="fast"),
    )
    assert client.job("fashion").id == active.id
    with pytest.raises(elastrain.InvalidInputError, match="could be fashion, fast"):
        client.job("fas")
    cluster.submit("sleep 600", client, name="fashion")
    with pytest.raises(elastrain.InvalidInputError, match="Several active jobs"):
        client.job("fashion")
    with pytest.raises(elastrain.NotFoundError):
        cluster.admin.job("fashion")


def test_tables_fit_a_narrow_terminal_and_a_pipe_gets_all_of_them_without_colour(cluster):
    name = "a very long name, 日本語 too, " * 3
    job = cluster.submit("sleep 600", name=name.strip(), gpus=9)
    until(job, lambda status: "9" in status.reason)

    for command in (["jobs", "--active"], ["nodes"], ["top", "--once"]):
        assert max(map(len, in_terminal(cluster, *command, columns=70).splitlines())) <= 70, command
    assert name.strip() in cluster.cli("jobs").stdout
    assert "\x1b" not in "".join(cluster.cli(*words).stdout for words in (["jobs"], ["top"], ["--help"]))


def test_watching_a_job_ends_with_it_and_waiting_shows_a_bar(cluster, tmp_path):
    job = cluster.submit(f"until [ -e {tmp_path}/go ]; do sleep 0.1; done")
    assert "━" in in_terminal(cluster, "wait", job.id, until_seen="━")
    with started(cluster, "status", job.id, "--watch", text=True) as watching:
        next(line for line in watching.stdout if line.startswith("State      running"))
        (tmp_path / "go").touch()
        assert "succeeded" in watching.stdout.read()


def test_ctrl_c_in_run_says_that_the_job_goes_on(cluster):
    reset = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with started(cluster, "run", "--", "sh", "-c", "echo up; sleep 600", text=True, **reset) as run:
        run.stdout.readline()
        run.send_signal(signal.SIGINT)
        assert (run.wait(), "goes on" in run.stderr.read()) == (130, True)
    assert cluster.admin.jobs(limit=1)[0].state == "running"


def test_the_shell_completes_commands_and_jobs(cluster):
    def complete(line):
        env = {"_ELASTRAIN_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return cluster.cli(env=env).stdout.split()

    cluster.submit("true", name="completed")
    assert (complete("elastrain resi"), complete("elastrain logs compl")) == (["resize"], ["completed"])
    assert complete("elastrain submit --work") == ["--workdir", "--workers"]


@pytest.mark.slow
def test_a_webhook_gets_each_change_signed_and_old_files_expire(machine):
    received, failures = [], [503]

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status = failures.pop() if failures else 200
            if (
                status == 200
                and self.headers["X-Elastrain-Signature"]
                == "sha256=" + hmac.new(b"key", body, "sha256").hexdigest()
            ):
                received.append(json.loads(body))
            self.send_response(status)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        machine.env |= {"ELASTRAIN_WEBHOOK_SECRET": "key", "no_proxy": "127.0.0.1"}
        machine.up(
            "--slots", "2", "--webhook", f"http://127.0.0.1:{server.server_port}/", "--keep-files", "1s"
        )
        kept = machine.submit("echo kept; sleep 600")
        job = machine.submit("echo hello | tee out", name="<!channel> & co")
        wait_for(lambda: any("expired" in event["message"] for event in received))
        server.shutdown()

    (ended,) = [event for event in received if event["type"] == "job_ended"]
    assert received[0]["type"] == "node_joined"
    assert ended["text"] == f"Job {job.id} (&lt;!channel&gt; &amp; co, of admin): It is now succeeded."
    assert "have been deleted" in machine.cli("logs", job.id, code=1).stderr
    blobs, logs = machine.home / "cluster/blobs/jobs", machine.home / "cluster/logs"
    assert job.id not in os.listdir(blobs) + os.listdir(logs)
    assert wait_for(lambda: log_of(kept)) == "kept\n"
