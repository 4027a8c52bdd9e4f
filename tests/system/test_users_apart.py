"""A job reaches no file, token, secret, variable or process of the cluster's or of another user's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.services.node_daemon.test_packages import wheel
from tests.support import accounts
from tests.support.cluster import Cluster, log_of, running, succeeded, until
from tests.support.folders import files_in
from tests.support.tools import free_port, lacking
from tests.support.waiting import is_running, wait_for

pytestmark = pytest.mark.slow

# As a job, this tries all that it is asked to, and prints what worked. Every secret here holds "hush".
SEARCH = """
import json, os, pathlib, socket, sys
asked, found = json.loads(pathlib.Path("asked.json").read_text()), []
def attempt(what, action):
    try:
        if action() is not False:
            found.append(what)
    except OSError:
        pass
for path in asked["files"]:
    attempt(f"read {path}", lambda: bool(open(path, "rb").read()))
for path in asked["unchangeable"]:
    attempt(f"may write {path}", lambda: os.access(path, os.W_OK))
for pid in asked["pids"]:
    attempt(f"may signal {pid}", lambda: False if pid == os.getpid() else os.kill(pid, 0))
    for part in ("environ", "cmdline"):
        attempt(f"{part} of {pid}", lambda: b"hu" + b"sh" in open(f"/proc/{pid}/{part}", "rb").read())
for path in asked["sockets"]:
    attempt(f"reached {path}", lambda: socket.socket(socket.AF_UNIX).connect(path))
found += [f"variable {name}" for name, value in os.environ.items() if "hu" + "sh" in value]
found += ["root"] if os.geteuid() == 0 else []
print(json.dumps(found))
"""

KEEP_SECRETS = """
import os, pathlib, socket, tempfile, time
pathlib.Path("made").write_text(os.environ["KEY"])
files = [tempfile.NamedTemporaryFile(dir=place) for place in (None, "/dev/shm")]
for file in files:
    file.write(b"private"); file.flush()
server = socket.socket(socket.AF_UNIX); server.bind("../own.sock"); server.listen()
print(os.environ["ELASTRAIN_WORKER_DIR"], *(file.name for file in files))
time.sleep(600)
"""


@pytest.fixture(params=["root", "ordinary", "container"])
def lab(request, shared_disk):
    """A machine whose daemons run as root, as an ordinary account, or as root that may not mount."""
    is_root = os.geteuid() == 0
    if not is_root and request.param != "ordinary":
        pytest.skip("needs root")
    if subprocess.run(["unshare", "--user", "--map-root-user", "--mount", "true"]).returncode:
        lacking("user namespaces")
    with Cluster(folder := shared_disk) as lab:
        lab.kind, lab.disk, lab.personal = request.param, folder / "disk", folder / "personal"
        wheel(folder / "wheels", "tool", "2")
        lab.disk.mkdir()
        lab.disk.chmod(0o777)
        (lab.personal / ".ssh").mkdir(parents=True, mode=0o700)
        (lab.personal / ".ssh/key").write_text("hush")
        (lab.personal / "corpus").mkdir()
        (lab.personal / "corpus/words").write_text("shared on purpose")
        lab.env |= {
            "HOME": str(lab.personal),
            "CLOUD_KEY": "hush",
            "HTTPS_PROXY": "http://me:hush@127.0.0.1:9",
        }
        lab.env |= {
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(folder / "wheels"),
            "PIP_CONFIG_FILE": os.devnull,
        }
        if lab.kind != "root":
            lab.program = str(folder / "elastrain")
            Path(lab.program).write_text(
                f'#!/bin/sh\nexec {sys.executable} {accounts.__file__} {lab.kind} "$@"'
            )
            Path(lab.program).chmod(0o755)
        if lab.kind == "ordinary" and is_root:
            subprocess.run(
                ["chown", "-R", f"{accounts.ORDINARY_ID}:{accounts.ORDINARY_ID}", folder], check=True
            )
        yield lab


def search(lab, client, **asked):
    asked = {"files": [], "unchangeable": [], "pids": [], "sockets": []} | asked
    (lab.workdir / "search.py").write_text(SEARCH)
    (lab.workdir / "asked.json").write_text(json.dumps(asked, default=str))
    job = lab.submit("python search.py", client)
    succeeded(job)
    return json.loads(log_of(job))


def test_a_job_reaches_the_shared_disk_and_nothing_of_the_clusters_or_another_users(
    lab, tmp_path, monkeypatch
):
    monkeypatch.setenv("KEY", "hush-of-alice")
    lab.up("--slots", "2", "--no-nats", "--share", lab.personal / "corpus")
    daemon = json.loads((lab.home / "cluster/up/cluster.json").read_text())["pid"]
    (alice, _), (bob, _) = lab.new_user(), lab.new_user()
    (lab.workdir / "keep.py").write_text(KEEP_SECRETS)
    hers = lab.submit("exec python keep.py", alice, secrets=["KEY"])
    her_pid = running(hers).workers[0].pid
    her_root, *her_temporary_files = wait_for(lambda: log_of(hers).endswith("\n") and log_of(hers).split())
    assert psutil.Process(her_pid).cmdline()[-1] == "keep.py"
    files = [*files_in(lab.home), *her_temporary_files, lab.personal / ".ssh/key"]
    assert {lab.home / "cluster/admin-token", Path(her_root, "work/made")} <= set(files)
    files += [f"/proc/{pid}/root{lab.home}/cluster/admin-token" for pid in (1, daemon)]

    found = search(
        lab,
        bob,
        files=files,
        unchangeable=[sys.prefix, accounts.walls.__file__, lab.personal, lab.home, her_root],
        pids=[daemon, her_pid, psutil.Process(her_pid).ppid()],
        sockets=[f"/proc/{her_pid}/cwd/../own.sock", f"{her_root}/own.sock"],
    )

    assert found == []
    (lab.disk / "data").write_text("the lab's data, ")
    (lab.workdir / "requirements.txt").write_text("tool==${VERSION}\n")
    his = lab.submit(
        f"cat {lab.disk}/data {lab.personal}/corpus/words > $ELASTRAIN_OUTPUT_DIR/copy\n"
        f"echo $HTTPS_PROXY > {lab.disk}/result\n"
        "python -c 'import tool, multiprocessing as m; m.Manager().list(); print(tool.__version__)'",
        bob,
        requirements="requirements.txt",
        env={"VERSION": "2"},
    )
    succeeded(his)
    assert log_of(his) == "2\n"
    assert (lab.disk / "result").read_text() == "http://127.0.0.1:9\n"
    assert [path.read_text() for path in his.download_outputs(tmp_path)] == [
        "the lab's data, shared on purpose"
    ]
    assert hers.cancel().state == "cancelled"
    assert not is_running(her_pid)


def test_a_node_that_joins_keeps_its_token_and_its_neighbours_home_from_a_job_and_its_install(lab):
    lab.up("--slots", "0", "--no-nats")
    node_home = lab.folder / "node"
    lab.env, env_of_up = lab.env | {"ELASTRAIN_HOME": str(node_home)}, lab.env
    lab.join("second", "--slots", "1")
    lab.env = env_of_up
    daemon = lab.processes["second"].pid
    assert lab.token("join") not in " ".join(psutil.Process(daemon).cmdline())
    bob, _ = lab.new_user()
    files = [*files_in(lab.home), *files_in(node_home)]

    assert search(lab, bob, files=files, pids=[daemon]) == []

    # A package's build runs the user's code too. This one fails with what the same search finds.
    (lab.workdir / "backend.py").write_text(f"{SEARCH}\nsys.exit(f'The build found {{found}}.')")
    (lab.workdir / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (lab.workdir / "requirements.txt").write_text(".\n")
    assert "The build found []." in lab.submit("true", bob, requirements="requirements.txt").wait(300).reason


def test_an_admins_job_keeps_their_home_and_sees_no_token(cluster, tmp_path):
    (tmp_path / "notes").write_text("mine")
    found = search(cluster, cluster.admin, files=[tmp_path / "notes", *files_in(cluster.home)])
    assert [each for each in found if each != "root"] == [f"read {tmp_path / 'notes'}"]


def test_a_users_job_ends_by_its_signals_and_has_a_pid_like_no_other(cluster):
    bob, _ = cluster.new_user()
    jobs = [cluster.submit("trap 'echo warned; exit' TERM; echo $$; sleep 600 & wait", bob) for _ in range(2)]
    assert len({wait_for(lambda job=job: log_of(job)) for job in jobs}) == 2
    jobs[0].cancel()
    assert log_of(jobs[0]).endswith("warned\n")
    assert "SIGSEGV" in cluster.submit("kill -SEGV $$", bob).wait(120).reason


def test_a_node_that_cannot_keep_users_apart_takes_only_admins_jobs_until_it_is_told_otherwise(machine):
    # Root of a user namespace has no other account to give.
    real = machine.program
    machine.program = str(machine.folder / "elastrain")
    Path(machine.program).write_text(f'#!/bin/sh\nexec unshare --user --map-root-user {real} "$@"')
    Path(machine.program).chmod(0o755)
    assert "--isolate-users: " in machine.cli("up", "-d", "--port=0", "--isolate-users", code=2).stderr
    flags = ["--slots", "1", "--no-nats", "--port", free_port()]
    started = machine.cli("up", "--detach", "--json", *flags)
    machine.address = json.loads(started.stdout)["address"]
    assert "takes only admins' jobs" in started.stderr
    bob, _ = machine.new_user()

    his = machine.submit("true", bob)
    succeeded(machine.submit("true"))

    assert until(his, lambda status: "--no-isolate-users" in status.reason).state == "queued"
    assert "admins only" in machine.cli("nodes").stdout
    machine.cli("down")
    machine.up(*flags, "--no-isolate-users")
    succeeded(his)


def test_an_input_is_read_only_for_its_job_and_out_of_reach_for_another_users(lab):
    lab.up("--slots", "2", "--no-nats")
    alice, bob = lab.new_user()[0], lab.new_user()[0]
    inputs = {"data": lab.submit("echo hush > made", alice)}
    line = (
        "! (chmod +w data/made || echo x >> data/made || touch data/new) 2>&- && cat data/made && sleep 600"
    )
    taker = lab.submit(line, alice, inputs=inputs)
    until(taker, lambda status: log_of(taker) == "hush\n")

    copies = [*lab.home.glob("cluster/node/inputs/user-*/*"), *files_in(lab.home, "inputs/data/made")]

    assert len(copies) == 2
    assert search(lab, bob, files=copies) == []
