"""`run` with no cluster has the only copy of its job's work."""

import contextlib
import signal
import subprocess

import psutil
import pytest

pytestmark = pytest.mark.slow

JOB = (
    'echo made > out; echo kept > "$ELASTRAIN_CHECKPOINT_DIR/state"; '
    "trap 'echo last > words; exit 1' TERM; while :; do echo tick; sleep 0.1; done"
)


@contextlib.contextmanager
def following(machine):
    def with_default_signals():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    command = [machine.program, "run", "--command", JOB]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "preexec_fn": with_default_signals}
    with subprocess.Popen(command, cwd=machine.workdir, env=machine.env, **options) as run:
        try:
            assert b"tick\n" in run.stdout
            yield run
        finally:
            run.kill()


def saved_in(folder):
    return {path.name: path.read_text().strip() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("way", ["SIGPIPE", "SIGINT", "SIGHUP", "SIGTERM"])
def test_outputs_and_the_checkpoint_are_saved(machine, way):
    number = signal.Signals[way]
    with following(machine) as run:
        if way == "SIGTERM":  # as Slurm sends it: to every process
            for cluster in psutil.Process(run.pid).children():
                cluster.terminate()
        if way != "SIGPIPE":
            run.send_signal(number)
        if way == "SIGINT":  # an impatient second one
            next(line for line in run.stdout if b"Stopping" in line)
            run.send_signal(number)
        if way in ("SIGPIPE", "SIGHUP"):
            run.stdout.close()
        assert run.wait() == 128 + number

    assert saved_in(machine.workdir / "elastrain-outputs") == {
        "out": "made",
        "state": "kept",
        "words": "last",
    }
    assert not list(machine.home.glob("temporary-*"))


def test_what_a_killed_run_left_is_kept_and_named_by_the_next(machine):
    with following(machine) as run:
        (cluster,) = psutil.Process(run.pid).children()
    psutil.wait_procs([cluster], 60)
    (folder,) = machine.home.glob("temporary-*")

    assert str(folder) in machine.cli("run", "--", "true").stderr

    machine.env["ELASTRAIN_HOME"], machine.home = str(folder), folder
    machine.up("--slots", "1", "--no-nats")
    machine.cli("outputs", "1", "found")
    assert saved_in(machine.workdir / "found")["out"] == "made"
