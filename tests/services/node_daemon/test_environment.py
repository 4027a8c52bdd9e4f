import os
import subprocess
import sys
import venv

import pytest

from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.node_service_pb2 import Assignment, Peer
from elastrain_kit.job_folders import JobFolders
from elastrain_node_daemon.devices import capacity
from elastrain_node_daemon.launch import seed_check
from elastrain_node_daemon.launch.environment import environment_of
from elastrain_node_daemon.launch.inheritance import Inheritance
from tests.support.cluster import log_of, succeeded


def test_a_job_inherits_what_it_needs_and_no_key():
    needed = {
        "PATH": "/opt/a@b/bin",
        "LC_ALL": "C",
        "LD_LIBRARY_PATH": "/cuda",
        "NCCL_SOCKET_IFNAME": "ib0",
        "no_proxy": "a.invalid,b.invalid",
    }
    keys = [
        "AWS_SECRET_ACCESS_KEY",
        "ANYTHING",
        "UV_PUBLISH_TOKEN",
        "UV_INDEX_LAB_PASSWORD",
        "ELASTRAIN_TOKEN",
    ]
    addresses = {
        "https_proxy": "me:pw@proxy.invalid:3128",
        "PIP_EXTRA_INDEX_URL": "https://me:p@w@a.invalid/simple https://b.invalid/simple?token=pw",
    }
    variables = needed | addresses | dict.fromkeys(keys, "pw") | {"PIP_CONFIG_FILE": os.devnull}

    assert Inheritance(variables).for_jobs() == needed | {
        "https_proxy": "proxy.invalid:3128",
        "PIP_EXTRA_INDEX_URL": "https://a.invalid/simple https://b.invalid/simple",
        "PIP_CONFIG_FILE": os.devnull,
    }
    assert "pw" not in str(Inheritance(variables).for_installs())
    extended = Inheritance(variables, ["AWS_*", "https_proxy", "ELASTRAIN_*"]).for_jobs()
    assert [name for name, value in extended.items() if "pw" in value] == ["https_proxy", keys[0]]


def test_a_password_in_pips_file_reaches_no_install_unless_the_admin_says_so(tmp_path):
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = https://me:pw@mirror.invalid/simple\n")
    variables = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf")}
    assert Inheritance(variables).for_installs()["UV_DEFAULT_INDEX"] == "https://mirror.invalid/simple"
    (name,) = Inheritance(variables).stripped()
    assert "me:pw@" in Inheritance(variables, [name]).for_installs()["UV_DEFAULT_INDEX"]


def test_a_variables_reference_to_itself_is_expanded_and_nothing_else_is(tmp_path):
    own = {"PATH": "./bin:${PATH}", "LIBS": "$LIBS:$LIBS_2", "NEW": "a${NEW}", "TEXT": "$PATH \\1"}
    spec = JobSpec(env=own, secrets={"KEY": "pa$KEY"}, resize_mode=JobSpec.RESIZE_MODE_LIVE)
    env = environment_of(Assignment(spec=spec), {"PATH": "/bin", "LIBS": "/l\\1"}, JobFolders(tmp_path), "")
    assert env["PATH"] == f"./bin:{os.path.dirname(sys.executable)}:/bin"
    assert [env[name] for name in ("LIBS", "NEW", "TEXT", "KEY")] == [
        "/l\\1:$LIBS_2",
        "a",
        "$PATH \\1",
        "pa$KEY",
    ]


def test_each_worker_of_a_restart_job_is_a_node_of_its_own_to_torchruns_programs(tmp_path):
    peers = [Peer(host=host, ports=[1, 2]) for host in "abc"]
    assignment = Assignment(
        job_id="7", rank=2, peers=peers, spec=JobSpec(resize_mode=JobSpec.RESIZE_MODE_RESTART)
    )
    env = environment_of(assignment, {}, JobFolders(tmp_path), "")
    expected = (
        "RANK=2 NODE_RANK=2 GROUP_RANK=2 ROLE_RANK=2 LOCAL_RANK=0 WORLD_SIZE=3 GROUP_WORLD_SIZE=3 "
        "ROLE_WORLD_SIZE=3 LOCAL_WORLD_SIZE=1 MASTER_ADDR=a MASTER_PORT=2 TORCHELASTIC_RUN_ID=7"
    )
    assert set(expected.split()) <= {f"{name}={value}" for name, value in env.items()}


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/a/b", {"a/memory.max": "4096", "a/b/memory.max": "max", "a/b/cpu.max": "50000 100000"}),
        ("0::/", {"memory.max": "4096", "cpu.max": "100000 100000"}),
        (
            "4:memory:/outside\n2:cpu,cpuacct:/a",
            {
                "memory/memory.limit_in_bytes": "4096",
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/a/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_a_node_offers_what_its_cgroup_allows(tmp_path, monkeypatch, cgroup, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert capacity.core_count(tmp_path) == 64
    for name, text in {"../../../proc/self/cgroup": cgroup, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert (capacity.core_count(tmp_path), capacity.memory_bytes(tmp_path)) == (1, 4096)


def test_the_daemon_opens_a_jobs_files_through_no_link(tmp_path):
    (tmp_path / "job/work").mkdir(parents=True)
    (tmp_path / "job/work/own").write_text("own")
    (tmp_path / "token").write_text("private")
    (tmp_path / "job/work/folder").symlink_to(tmp_path)
    (tmp_path / "job/work/file").symlink_to(tmp_path / "token")
    os.mkfifo(tmp_path / "job/work/pipe")
    folders = JobFolders(tmp_path / "job")
    with folders.open("work/own") as file:
        assert file.read() == b"own"
    for path in ("work/folder/token", "work/file", "work/pipe", "../token"):
        with pytest.raises(PermissionError):
            folders.open(path)


@pytest.mark.parametrize(
    ("command", "is_refused", "needs_the_hook"),
    [
        ("python -uS t.py", True, True),
        ("python prep.py && nice -n 5 /opt/bin/python3.12 -X dev -S t.py", True, True),
        ("bash run.sh", True, True),
        ("sh -c 'A=1 python -S t.py'", True, True),
        ("python t.py -S", False, True),
        ("python -Werror::SyntaxWarning -m t -S", False, True),
        ("env -i ./t.py", False, True),
        ("python --version; echo python -S; cat t.py; ./simulate $ELASTRAIN_SEED", False, False),
    ],
)
def test_a_seed_needs_the_hook_only_where_python_is_run(tmp_path, command, is_refused, needs_the_hook):
    folders = JobFolders(tmp_path)
    folders.work.mkdir()
    (folders.work / "run.sh").write_text(". run.sh\nfor n in 1 2; do python -S t.py; done\n")
    spec = JobSpec(shell_command=command, seed_was_given=True, resize_mode=JobSpec.RESIZE_MODE_LIVE)
    assert bool(seed_check.refusal(spec, folders)) == is_refused
    assert bool(seed_check.verdict(spec, folders)) == needs_the_hook
    spec.seed_was_given = False
    assert seed_check.refusal(spec, folders) == seed_check.verdict(spec, folders) == ""


@pytest.mark.slow
def test_a_job_that_asks_for_a_seed_is_seeded_or_fails_with_the_cause(cluster, tmp_path):
    (cluster.workdir / "t.py").write_text("import random; print(random.random())")
    seeded = subprocess.check_output(
        [sys.executable, "-c", "import random as r; print(r.Random(1).random())"]
    )
    venv.create(tmp_path / "own", symlinks=True)
    own = tmp_path / "own/bin/python"
    works = ["PYTHONPATH=src python t.py", "python -I t.py", f"PYTHONPATH=src:$PYTHONPATH {own} t.py"]
    fails = ["python -S t.py", f"PYTHONPATH=src {own} t.py", f"env -i {sys.executable} t.py"]
    jobs = {command: cluster.submit(command, seed=1) for command in works + fails}

    for command in works:
        succeeded(jobs[command])
        assert log_of(jobs[command]) == seeded.decode()
    for command in fails:
        status = jobs[command].wait(120)
        assert status.state == "failed" and "asks for a seed" in status.reason
