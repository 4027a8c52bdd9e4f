"""`exec`, `stacks`, `forward` and `tensorboard`."""

import io
import json
import os
import random
import socket
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import psutil
import pytest

import elastrain
from elastrain.v1 import tunnel_service_pb2 as pb
from elastrain.v1.tunnel_service_pb2_grpc import TunnelServiceStub
from tests.support.cluster import log_of, running, succeeded
from tests.support.folders import files_in, paths_in
from tests.support.terminal import PROMPT, ask, exit_code, login, on_a_terminal
from tests.support.waiting import wait_for
from tests.system.test_users_apart import SEARCH, lab  # noqa: F401

pytestmark = pytest.mark.slow

HANGS = """
import threading, time
def load_batch():
    time.sleep(600)
def wait_for_the_others():
    print("up")
    threading.Event().wait()
threading.Thread(target=load_batch, name="loader").start()
wait_for_the_others()
"""
# It answers once it has all of the input, so both ways must close by themselves.
REVERSES = """
import socket
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1])
while True:
    with server.accept()[0] as caller:
        caller.sendall(caller.makefile("rb").read()[::-1])
"""
WRITES_EVENTS = """
import os, pathlib, sys, time, types, elastrain
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")
from tensorboard.summary import Writer
writer = Writer(os.environ["ELASTRAIN_OUTPUT_DIR"] + "/logs")
for step in (1, 2):
    writer.add_scalar("written", step * int(sys.argv[1]), step)
    writer.flush()
    elastrain.report(step=step, told=step / 2)
    while step == 1 and not pathlib.Path(sys.argv[2]).exists():
        time.sleep(0.05)
"""


def started(cluster, script, client=None, *arguments, **keys):
    (cluster.workdir / "script.py").write_text(script)
    job = cluster.submit(["python", "script.py", *arguments], client, **keys)
    wait_for(lambda: log_of(job).endswith("\n"))
    running(job, int(keys.get("workers", 1)))
    return job


def said_by(job, command, **options):
    output = io.BytesIO()
    assert job.exec(command, stdin=b"", stdout=output, stderr=output, **options) == 0, output.getvalue()
    return output.getvalue().decode()


def sleepers(seconds):
    return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", seconds]]


def test_exec_runs_among_the_jobs_files_variables_and_processes(cluster):
    user, token = cluster.new_user()
    job = started(cluster, HANGS, user, env={"COLOUR": "green"})
    line = "cat; echo $COLOUR $(ls) $(grep -lsa 'script[.]py' /proc/[0-9]*/cmdline | wc -l) >&2; exit 4"

    done = cluster.cli(
        "exec", job.id, "--", line, input=b"\0\xff", text=False, env=login(cluster, token), code=4
    )

    assert (done.stdout, done.stderr) == (b"\0\xff", b"green script.py 1\n")
    with on_a_terminal(cluster, "exec", job.id, **login(cluster, token)) as shell:
        shell.expect(PROMPT)
        ask(shell, "echo $(stty size) $COLOUR", "30 120 green")
        shell.send("\x04")
        assert exit_code(shell) == 0
    assert log_of(job) == "up\n"


def test_every_way_in_has_the_jobs_own_walls(lab):  # noqa: F811
    lab.up("--slots", "2", "--no-nats")
    daemon = json.loads((lab.home / "cluster/up/cluster.json").read_text())["pid"]
    (alice, _), (bob, _) = lab.new_user(), lab.new_user()
    hers = started(lab, REVERSES, alice, env={"KEY": "hush"})
    (lab.workdir / "search.py").write_text(SEARCH)
    asked = {
        "files": [*files_in(lab.home), lab.personal / ".ssh/key"],
        "unchangeable": [lab.home / "cluster"],
        "pids": [daemon, hers.status().workers[0].pid],
        "sockets": paths_in(lab.home, "door"),
    }
    (lab.workdir / "asked.json").write_text(json.dumps(asked, default=str))
    his = started(lab, HANGS, bob)
    rights = "grep -E '^(Uid|Gid|Groups|Cap(Prm|Eff)|NoNewPrivs)' /proc/{}/status"

    assert asked["sockets"]
    assert json.loads(said_by(his, "python search.py")) == []
    (process,) = his.stacks()[0].processes
    assert process.threads[0].frames[-2].function == "wait_for_the_others"
    assert said_by(his, rights.format("self")) == said_by(his, rights.format(process.pid))
    with hers.forward(int(log_of(hers)), local_port=0) as forward:
        assert exchange(forward.port, b"abc") == b"cba"
    with his.forward(int(log_of(hers)), local_port=0) as forward, pytest.raises(OSError):
        exchange(forward.port, b"abc")
    shell, output = bob.shell("tty; id -u", workdir=lab.workdir), io.BytesIO()
    his_account = said_by(his, "id -u")
    his.cancel()
    assert (shell.attach(stdin=b"", stdout=output), output.getvalue().decode()) == (
        0,
        f"not a tty\n{his_account}",
    )


def test_nobody_else_gets_in(cluster):
    (owner, _), (stranger, _) = cluster.new_user(), cluster.new_user()
    job = owner.shell(workdir=cluster.workdir)
    running(job)
    stub, name = TunnelServiceStub(stranger._session.connection.channel), f"jobs/{job.id}"
    targets = [{"shell": {}}, {"command": {"argv": ["true"]}}, {"port": 80}]

    for start in (pb.TunnelStart(name=name, **target) for target in targets):
        with pytest.raises(elastrain.PermissionDeniedError):
            next(stub.OpenTunnel(iter([pb.OpenTunnelRequest(start=start)])))
    for method in ("GetStacks", "ReadEventFiles", "CreateNotebookLink"):
        with pytest.raises(elastrain.PermissionDeniedError):
            getattr(stub, method)(getattr(pb, f"{method}Request")(name=name))
    assert said_by(cluster.admin.job(job.id), "echo admin") == "admin\n"


@pytest.mark.parametrize("loss", ["token", "admin's right", "job"])
def test_a_command_ends_with_all_that_it_started(cluster, loss):
    (owner, _), (admin, _) = cluster.new_user(), cluster.new_user(admin=True)
    job, seconds = started(cluster, HANGS, owner), f"600.{os.getpid()}"
    with ThreadPoolExecutor() as pool:
        command = f"trap '' HUP; (setsid sleep {seconds} &); sleep {seconds}"
        call = pool.submit(admin.job(job.id).exec, command, stdin=b"")
        wait_for(lambda: len(sleepers(seconds)) == 2)

        name = admin.whoami().name
        ending, cause = {
            "token": (lambda: cluster.admin.revoke_user(name), "revoked"),
            "admin's right": (lambda: cluster.admin.set_admin(name, False), "belongs to"),
            "job": (job.cancel, "cut short"),
        }[loss]
        ending()

        with pytest.raises(elastrain.ElastrainError, match=cause):
            call.result(60)
    wait_for(lambda: not sleepers(seconds))


def test_a_command_counts_against_the_jobs_grant(cluster):
    job = started(cluster, HANGS, gpu_memory="64MiB")
    with pytest.raises(elastrain.ConflictError, match="cut short"):
        job.exec(["python", "-c", "import time; held = b'x' * 2**30 * 2; time.sleep(600)"], stdin=b"")
    assert "grant" in job.wait(60).reason


def test_a_freeze_ends_an_exec_and_says_so(cluster):
    job = started(cluster, HANGS)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(job.exec, ["sleep", "612"], stdin=b"")
        wait_for(lambda: sleepers("612"))
        job.pause()
        with pytest.raises(elastrain.ConflictError, match="frozen"):
            waiting.result(60)


def test_bad_input_is_told_its_cause(cluster):
    job, ended = started(cluster, HANGS), cluster.submit("true")
    succeeded(ended)
    for arguments, cause in [
        (["exec", ended.id, "--", "true"], "does not run: it is succeeded"),
        (["exec", job.id, "--worker", "3", "--", "true"], "has no worker 3"),
        (["attach", job.id], "is no shell"),
        (["forward", ended.id, "80"], "has ended"),
    ]:
        assert cause in cluster.cli(*arguments, code=1, stdin=subprocess.DEVNULL).stderr
    with pytest.raises(elastrain.InvalidInputError, match="128 KiB"):
        job.exec(["echo", "x" * 200_000], stdin=b"")


def test_stacks_show_every_thread_of_every_worker_and_no_secret(cluster, monkeypatch):
    monkeypatch.setenv("KEY", "hush-hush")
    (cluster.workdir / "script.py").write_text(HANGS)
    job = cluster.submit('python -Iu script.py "$KEY"; true', workers=2, resize="restart", secrets=["KEY"])
    running(job, 2)
    wait_for(lambda: log_of(job) and b"".join(job.logs(worker=1)))

    workers = cluster.json("stacks", job.id)

    assert [worker["rank"] for worker in workers] == [0, 1]
    for (process,) in (worker["processes"] for worker in workers):
        assert process["command"] == "python -Iu script.py *********"
        assert process["threads"][1]["name"] == "loader"
        assert process["threads"][1]["frames"][0] | {"file": ""} == {
            "function": "load_batch",
            "file": "",
            "line": 4,
        }
    assert "wait_for_the_others (" in cluster.cli("stacks", job.id).stdout
    assert said_by(job, "echo $RANK", worker=1) == "1\n"


def exchange(port, data):
    with socket.create_connection(("127.0.0.1", port), 60) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def test_forward_carries_both_ways_and_ends_with_the_token(cluster):
    user, token = cluster.new_user()
    job, data = started(cluster, REVERSES, user), random.Random(0).randbytes(20 * 1024**2)
    with on_a_terminal(cluster, "forward", job.id, int(log_of(job)), **login(cluster, token)) as forward:
        forward.expect(r"127.0.0.1:(\d+)\r")
        port = int(forward.match[1])
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(exchange, [port] * 3, [data, b"", b"ab"])) == [data[::-1], b"", b"ba"]
        if os.geteuid() == 0:  # another account of this machine
            line = f"exec 3<>/dev/tcp/127.0.0.1/{port}; cat <&3"
            subprocess.run(
                ["setpriv", "--reuid=65534", "bash", "-c", line], cwd="/", timeout=60, capture_output=True
            )
            forward.expect("not from this account")

        with socket.create_connection(("127.0.0.1", port), 60) as connection:
            connection.sendall(b"never answered")
            cluster.admin.revoke_user(user.whoami().name)
            with pytest.raises(ConnectionResetError):
                connection.recv(1)
        forward.expect("revoked")


def test_a_socket_that_the_job_has_swapped_for_a_link_is_not_followed(tmp_path):
    from elastrain_node_daemon.tunnels.entrances import _connect

    with socket.socket(socket.AF_UNIX) as other:
        other.bind(f"/proc/self/fd/{os.open(tmp_path, os.O_PATH)}/other.sock")
        other.listen()
        _connect(tmp_path, "other.sock", os.geteuid()).close()
        (tmp_path / "soft").symlink_to(tmp_path / "other.sock")
        for name, account in [("soft", None), ("other.sock", os.geteuid() + 1)]:
            with pytest.raises(PermissionError):
                _connect(tmp_path, name, account)
        (tmp_path / "hard").hardlink_to(tmp_path / "other.sock")
        with pytest.raises(PermissionError):
            _connect(tmp_path, "hard", None)


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as reply:
        return json.load(reply)


def test_tensorboard_follows_a_sweep_as_it_runs_and_ends_with_the_token(cluster, shared_disk):
    user, token = cluster.new_user()
    (cluster.workdir / "script.py").write_text(WRITES_EVENTS)
    command = f"python script.py {{scale}} {shared_disk}/go-{{scale}}"
    sweep = user.submit_sweep({"scale": [10, 20]}, command, workdir=cluster.workdir)
    first, second = (user.job(job.id) for job in sweep.jobs())

    with on_a_terminal(cluster, "tensorboard", sweep.id, **login(cluster, token)) as board:
        board.expect(r"(http://127.0.0.1:\d+)(/\w+/)")
        origin, url = board.match[1], board.match[0]

        def curves():
            return {
                (run.split()[0], tag): [
                    point[2]
                    for point in fetch(
                        f"{url}data/plugin/scalars/scalars?{urlencode({'run': run, 'tag': tag})}"
                    )
                ]
                for run, tags in fetch(f"{url}data/plugin/scalars/tags").items()
                for tag in tags
            }

        expected = {(first.id, "written"): [10], (second.id, "written"): [20]}
        expected |= {(first.id, "told"): [0.5], (second.id, "told"): [0.5]}
        wait_for(lambda: curves() == expected, describe=curves)
        (shared_disk / "go-10").touch()
        succeeded(first)
        expected |= {(first.id, "written"): [10, 20], (first.id, "told"): [0.5, 1]}
        wait_for(lambda: curves() == expected, describe=curves)
        with pytest.raises(urllib.error.HTTPError, match="404"):
            fetch(f"{origin}/data/runs")
        copies = Path(fetch(f"{url}data/environment")["data_location"])

        cluster.admin.revoke_user(user.whoami().name)

        board.expect("revoked")
        assert exit_code(board) == 1
    assert not copies.exists()
    with pytest.raises(urllib.error.URLError, match="refused"):
        fetch(url)
