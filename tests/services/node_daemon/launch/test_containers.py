"""Jobs with an image, under a real Podman. Where a test holds for plain processes too, it runs both."""

import json
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest

from elastrain.v1.node_service_pb2 import Assignment
from elastrain_node_daemon.fence import renew_lease
from elastrain_node_daemon.sandbox.process_tree import ProcessTree
from tests.support.cluster import log_of, running, succeeded, until
from tests.support.link import Link
from tests.support.podman import DEBIAN
from tests.support.tools import is_listening, python_environment, require
from tests.support.waiting import is_running, wait_for

pytestmark = pytest.mark.slow

SMALL = "localhost/small"
either_launcher = pytest.mark.parametrize("image", [SMALL, None], ids=["container", "process"])
TRAIN = """
import importlib.util, os, sys, time
import torch
from torch import nn

assert not importlib.util.find_spec("elastrain")
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters())
for step in range(120):
    nn.functional.cross_entropy(model(torch.randn(16, 6)), torch.randint(3, (16,))).backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0 if os.path.exists(sys.argv[1]) else 1)
"""
RESUMES = "cat /version; echo; touch $ELASTRAIN_CHECKPOINT_DIR/saved; exec sleep 600"


def output_of(lab, line, **keys):
    job = lab.submit(line, lab.alice, **keys)
    succeeded(job)
    return log_of(job)


def failure_of(lab, line, **keys):
    status = lab.submit(line, lab.alice, **keys).wait(120)
    assert status.state == "failed", status
    return status


def tree_of(lab, job):
    pid = running(job).workers[0].pid
    (tree,) = [
        each
        for each in map(
            ProcessTree, [*lab.home.glob("cluster/node/workers/*"), *lab.home.glob("nodes/*/workers/*")]
        )
        if each.pid == pid
    ]
    return tree


def test_a_job_runs_in_its_image_as_its_own_account_with_its_files_and_its_inputs(lab, tmp_path):
    (lab.workdir / "given").write_text("uploaded\n")
    first = lab.submit("cat given >made; id -u; exit 0", lab.alice, image=SMALL)
    line = """
    cat earlier/made
    echo $FROM_IMAGE $USER
    grep -e CapBnd -e NoNewPrivs /proc/self/status
    ! touch earlier/more /elastrain/lent/elastrain_runtime/more 2>/dev/null || exit 1
    test ! -e {home}
    echo to stderr >/dev/stderr
    exit 7
    """
    inputs = {"earlier": f"job:{first.id}"}

    second = lab.submit(line.format(home=lab.home), lab.alice, image=SMALL, inputs=inputs)

    status = second.wait(120)
    assert log_of(second) == f"uploaded\nyes {status.user}\nCapBnd:\t{0:016}\nNoNewPrivs:\t1\nto stderr\n"
    assert (status.state, status.exit_code) == ("failed", 7)
    assert log_of(first) == output_of(lab, "id -u") != "0\n"
    assert status.provenance.image_digest.startswith("localhost/small@sha256:")
    assert status.provenance.libraries == {}
    assert status.provenance.image_digest in lab.cli("status", second.id).stdout
    assert "small" not in str(lab.new_user()[0].job(second.id).status())


def test_variables_arrive_as_typed_and_no_secret_reaches_the_engine(lab, monkeypatch):
    text = "a 'b' \"c\" $(id) `id` \\n \x10\x11 é\n\n" + "long " * 20_000
    monkeypatch.setenv("KEY", "sesame-open")
    line = 'printf %s "$TEXT" | md5sum; echo $KEY | rev; echo $KEY'
    line += "; cat /proc/*/environ | grep -c hush; sleep 600"
    job = lab.submit(line, lab.alice, image=SMALL, env={"TEXT": text}, secrets=["KEY"])

    wait_for(lambda: log_of(job).count("\n") == 4, describe=lambda: f"{job.status()} {log_of(job)}")

    digest = subprocess.check_output(["md5sum"], input=text.encode()).decode()
    assert log_of(job) == f"{digest}nepo-emases\n***********\n0\n"
    kept = lab.podman.run("grep", "-rlsF", "-Dskip", "sesame-open", lab.podman.folder, "/run", check=False)
    assert kept.stdout == b""
    assert "sesame" not in lab.podman("inspect", *lab.containers())


def test_a_stop_warns_each_process_once_and_then_kills_what_stays(lab):
    line = (
        "(trap '' TERM; sleep 600) & trap 'echo warned' TERM; echo up; while :; do sleep 0.1 & wait $!; done"
    )
    job = lab.submit(line, lab.alice, image=SMALL)
    wait_for(lambda: log_of(job))
    pids = tree_of(lab, job).process_ids()

    assert job.cancel().state == "cancelled"

    assert log_of(job).count("warned") == 1
    assert len(pids) >= 3 and not any(map(is_running, pids))


def test_without_its_daemon_it_goes_on_keeps_its_code_and_is_fenced(lab):
    lab.admin.drain("local")
    lab.add_node("brief", "--slots=2", f"--allow-mount={lab.scratch}")
    line = f"until [ -e {lab.scratch}/go ]; do sleep 0.05; done; echo done; exit 3"
    ending = lab.submit(line, lab.alice, image=SMALL, mounts=[lab.scratch])
    fenced = lab.submit("echo up; sleep 600", lab.alice, image=SMALL)
    first, tree = running(ending).workers[0].pid, tree_of(lab, fenced)
    wait_for(lambda: log_of(fenced))

    lab.kill("brief")
    (lab.scratch / "go").touch()
    renew_lease(tree.log.parent, Assignment.FENCE_FREEZE, time.monotonic())
    wait_for(lambda: {psutil.Process(pid).status() for pid in tree.process_ids()} == {"stopped"})
    wait_for(lambda: not is_running(first))
    lab.start("brief")

    assert (ending.wait(120).exit_code, log_of(ending)) == (3, "done\n")


def test_run_starts_a_cluster_of_its_own_that_allows_the_jobs_mounts(lab, tmp_path_factory):
    (lab.corpora / "words").write_text("some words\n")
    flags = [f"--image={SMALL}", f"--mount={lab.corpora}", "--", "cat", lab.corpora / "words"]
    said = lab.cli("run", *flags, env={"ELASTRAIN_HOME": str(tmp_path_factory.mktemp("home"))})
    assert said.stdout == "some words\n"


def test_a_container_ends_with_its_keeper(lab):
    job = lab.submit("sleep 600", lab.alice, image=SMALL)
    tree = tree_of(lab, job)
    first = tree.pid

    os.kill(tree.keeper_pid, signal.SIGKILL)

    assert job.wait(120).state == "failed"
    assert not is_running(first)


def keys_for_python(lab):
    python = python_environment("3.13")
    python = python.parent.resolve() / python.name
    if not lab.podman.has("localhost/python"):
        lab.podman.make_image_for("localhost/python", python)
    return {"image": "localhost/python", "mounts": [python.parents[1]]}


@either_launcher
def test_exec_has_the_jobs_walls_its_limits_and_its_variables(lab, image, monkeypatch):
    monkeypatch.setenv("KEY", "sesame-open")
    look = f"id -u; pwd; echo $KEY | rev; readlink /proc/self/ns/pid; ls {lab.home}/cluster 2>/dev/null"
    look += "; grep memory /proc/self/cgroup; grep NoNewPrivs /proc/self/status"
    keys = keys_for_python(lab) if image else {}
    job = lab.submit(f"{look}; sleep 600", lab.alice, secrets=["KEY"], memory="200MiB", **keys)
    wait_for(lambda: "NoNewPrivs" in log_of(job))

    result = lab.cli("exec", job.id, "--", f"{look}; cat; exit 5", input="typed\n", code=5)

    assert result.stdout == f"{log_of(job)}typed\n"


def test_a_shell_and_stacks_need_a_python_in_the_image(lab):
    keys = keys_for_python(lab)
    flags = [f"--image={keys['image']}", f"--mount={keys['mounts'][0]}"]
    assert lab.cli("shell", *flags, "--", "sh", input="pwd\n").stdout == "/elastrain/job/work\n"

    hangs = "import time\ndef hang(): print('hung', flush=True); time.sleep(600)\nhang()"
    job = lab.submit(["python", "-c", hangs], lab.alice, **keys)
    wait_for(lambda: "hung" in log_of(job))
    assert "hang (" in lab.cli("stacks", job.id).stdout

    running(bare := lab.submit("sleep 600", lab.alice, image=SMALL))
    refused = lab.cli("exec", bare.id, "--", "true", stdin=subprocess.DEVNULL, code=1)
    assert "needs Python in the job's image" in refused.stderr


def test_a_pause_freezes_the_containers_own_processes(lab):
    job = lab.submit("echo up; sleep 600", lab.alice, image=SMALL)
    tree = tree_of(lab, job)

    def states():
        return {psutil.Process(pid).status() for pid in tree.process_ids()}

    # Only once it has settled does none of its processes end, or wait for the disk.
    wait_for(lambda: log_of(job) and len(tree.process_ids()) > 1 and states() == {"sleeping"})
    job.pause()
    assert states() == {"stopped"}
    job.resume()
    wait_for(lambda: states() == {"sleeping"})


@either_launcher
def test_a_job_is_held_to_its_cpus_and_its_memory_and_is_told(lab, image):
    job = lab.submit("sleep 600", lab.alice, image=image, cpus=1)
    tree = tree_of(lab, job)
    listed = Path(f"/proc/{tree.pid}/cgroup").read_text().splitlines()
    _, kind, name = next(x.split(":") for x in listed if {"cpu", ""} & set(x.split(":")[1].split(",")))
    cgroup = Path("/sys/fs/cgroup", kind, name[1:])
    quota = next(filter(Path.exists, [cgroup / "cpu.max", cgroup / "cpu.cfs_quota_us"]))
    assert quota.read_text().split()[0] == "100000"
    job.cancel()
    assert not cgroup.exists()

    eat = "dd if=/dev/zero of=/dev/null count=1 bs={}M 2>/dev/null"
    assert output_of(lab, eat.format(8), image=image, memory="100MiB") == ""
    # Whether it hides the kill and ends at once, or would wait for ever.
    for rest in ("exit 0", "sleep 600"):
        status = failure_of(lab, f"{eat.format(300)}; {rest}", image=image, memory="100MiB", resumable=True)
        assert status.reason.startswith("It was killed for using more than its memory of 100MiB.")
        assert status.exit_code == 137


@either_launcher
def test_mounts_are_read_only_unless_marked_and_nothing_leads_out_of_them(lab, image):
    corpora, scratch = (each / ("container" if image else "process") for each in (lab.corpora, lab.scratch))
    for folder in (corpora / "v3", corpora / "other", corpora / "closed/inner", scratch):
        folder.mkdir(parents=True)
        folder.chmod(0o777)
    (corpora / "closed").chmod(0o700)
    (corpora / "v3/words").write_text("some words\n")
    (corpora / "v3/token").symlink_to(lab.home / "cluster/admin-token")
    (corpora / "latest").symlink_to("v3")
    (corpora / "out").symlink_to(lab.folder)
    line = f"""
    cat {corpora}/latest/words
    ls {corpora}/latest/..
    touch {corpora}/latest/new 2>&1 | grep -o Read-only
    cat {corpora}/latest/token 2>/dev/null || echo no token
    echo kept >{scratch}/result
    """

    said = output_of(lab, line, image=image, mounts=[corpora / "latest", f"{scratch}:rw"])

    assert said == "some words\nlatest\nRead-only\nno token\n"
    assert (scratch / "result").read_text() == "kept\n"
    whole = f"cat {corpora}/v3/words; touch {corpora}/new 2>&1 | grep -o Read-only"
    assert output_of(lab, whole, image=image, mounts=[lab.corpora]) == "some words\nRead-only\n"
    for name, why in [("out", "leads out of"), ("closed/inner", "may not enter"), ("none", "not a folder")]:
        assert why in failure_of(lab, "true", image=image, mounts=[corpora / name]).reason
    assert not list(lab.podman.path_of("/run").glob("elastrain-*"))


def test_a_job_waits_for_a_node_that_has_what_it_needs(lab):
    lab.admin.drain("local")
    lab.add_node("bare", "--slots=1", "--containers=none", f"--allow-mount={lab.corpora}")
    with_image = lab.submit("true", lab.alice, image=SMALL)
    writing = lab.submit("true", lab.alice, mounts=[f"{lab.corpora}:rw"])

    until(with_image, lambda status: "bare cannot run an image" in status.reason)
    until(writing, lambda status: "cannot give its mounts" in status.reason)
    assert f"podman {lab.corpora}, {lab.scratch}:rw" in " ".join(lab.cli("nodes").stdout.split())
    lab.admin.undrain("local")
    succeeded(with_image)
    refused = lab.cli(
        "join", "127.0.0.1:7410", "--token=t", "--name=x", f"--allow-mount={lab.folder}", code=2
    )
    assert "which jobs must not see" in refused.stderr


def test_an_image_without_a_shell_or_the_program_says_so(lab):
    lab.podman("import", "-", "localhost/empty", input=bytes(10240))
    assert "An image needs a /bin/sh" in failure_of(lab, "true", image="localhost/empty").reason
    status = failure_of(lab, ["python", "train.py"], image=SMALL)
    assert status.exit_code == 127 and "python: not found" in status.reason
    assert (
        failure_of(lab, "true", image="localhost/none").reason
        == "The image localhost/none is not on this node."
    )


class SlowLink(Link):
    """It holds an answer back after its first megabyte."""

    def __init__(self, port):
        super().__init__(port)
        self.may_go_on = threading.Event()

    def _forward(self, source, sink):
        class Held:
            passed = 0

            def recv(held, size):
                held.passed += len(data := source.recv(size))
                if held.passed > 2**20:
                    self.may_go_on.wait()
                return data

        super()._forward(Held(), sink)


@pytest.fixture(scope="module")
def registry(_lab):
    """A real one, with a function that pushes a new build under a tag and keeps no copy on the node."""
    podman, folder = _lab.podman, _lab.folder / "registry"
    settings = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(folder)}}}
    (_lab.folder / "registry.json").write_text(json.dumps(settings | {"http": {"addr": "127.0.0.1:5000"}}))
    podman.serve("registry", DEBIAN / "usr/bin/docker-registry", "serve", _lab.folder / "registry.json")
    wait_for(lambda: podman.in_network(lambda: is_listening(5000)))

    def push(name, version):
        podman.make_small_image(f"127.0.0.1:5000/{name}", files={"version": version})
        podman("push", f"127.0.0.1:5000/{name}")
        podman("rmi", f"127.0.0.1:5000/{name}")

    push.folder = folder
    return push


def test_a_resume_and_a_rerun_get_the_same_image_wherever_its_tag_has_moved(lab, registry):
    def forget(image):
        lab.podman("rmi", lab.podman("image", "inspect", "--format={{.Id}}", image))

    name = "127.0.0.1:5000/moving:latest"
    registry("moving:latest", "one")
    job = lab.submit(RESUMES, lab.alice, image=name, resumable=True)
    wait_for(lambda: log_of(job) == "one\n", describe=job.status)
    digest = job.pause().provenance.image_digest
    registry("moving:latest", "two")
    assert output_of(lab, "cat /version", image=name) == "two"
    forget(digest)  # as on another node

    job.resume()
    wait_for(lambda: log_of(job) == "one\none\n", describe=lambda: f"{job.status()} {log_of(job)}")
    again = job.rerun(command="cat /version")
    assert (succeeded(again).provenance.image_digest, log_of(again)) == (digest, "one")

    job.pause()
    forget(digest)
    shutil.rmtree(next(registry.folder.glob(f"**/moving/_manifests/revisions/*/{digest[-64:]}")))
    job.resume()
    held = until(job, lambda status: status.held)
    assert "could not be pulled" in held.reason and "--inexact" in held.reason
    job.resume(inexact=True)
    wait_for(lambda: log_of(job).endswith("two\n"), describe=job.status)
    assert job.status().inexact_since_step == 0 and job.status().provenance.image_digest != digest


def test_a_pull_shows_its_progress_and_a_failed_one_is_the_reason(lab, registry):
    registry("large:1", random.Random(0).randbytes(4 * 2**20).hex())
    link = lab.podman.in_network(lambda: SlowLink(5000).__enter__())
    try:
        job = lab.submit("wc -c </version", lab.alice, image=f"{link.address}/large:1")
        until(job, lambda status: "local pulls its image: " in status.reason and "MiB" in status.reason)
        assert job.cancel().state == "cancelled"
        link.may_go_on.set()
        assert output_of(lab, "wc -c </version", image=f"{link.address}/large:1") == f"{8 * 2**20}\n"
    finally:
        link.may_go_on.set()
        link.__exit__()

    reason = failure_of(lab, "true", image="127.0.0.1:5000/large:2").reason
    assert reason.startswith("The image 127.0.0.1:5000/large:2 could not be pulled: ")
    assert "manifest unknown" in reason


def test_a_container_gets_only_its_own_cards(lab, tmp_path_factory):
    """The driver is a stand-in, and so are the cards' device files."""
    driver = tmp_path_factory.mktemp("driver")
    source = Path(__file__).parent.with_name("fake_nvml.c")
    subprocess.run(
        [require("cc"), "-shared", "-fPIC", "-o", driver / "libnvidia-ml.so.1", source], check=True
    )
    cards = {
        f"GPU-{n}0ab": {"path": f"/dev/nvidia{n}", "type": "c", "major": 1, "minor": 3} for n in range(3)
    }
    devices = [{"name": uuid, "containerEdits": {"deviceNodes": [node]}} for uuid, node in cards.items()]
    lab.podman.path_of("/run/cdi").mkdir()
    lab.podman.path_of("/run/cdi/nvidia.json").write_text(
        json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices})
    )
    lab.add_node("cards", env={"LD_LIBRARY_PATH": driver, "CUDA_VISIBLE_DEVICES": "0,1,2"})
    line = "echo $CUDA_VISIBLE_DEVICES /dev/nvidia*"

    uuids, *files = output_of(lab, line, image=SMALL, gpus=2, gpu_types="L40S").split()

    assert len(files) == 2 and files == sorted(cards[uuid]["path"] for uuid in uuids.split(","))
    assert output_of(lab, line, image=SMALL, gpus=0) == "/dev/nvidia*\n"


def test_dockers_own_client_runs_a_job(lab, docker, registry):
    """Against Podman's service, which speaks Docker's API."""
    registry("docked:1", "one")
    lab.admin.drain("local")
    lab.add_node("docked", "--slots=1", "--containers=docker", f"--allow-mount={lab.corpora}", env=docker)
    keys = {"image": "127.0.0.1:5000/docked:1", "mounts": [lab.corpora], "memory": "100MiB", "cpus": 1}

    status = failure_of(lab, f"cat /version; test -d {lab.corpora} && exit 4", **keys)

    assert (status.exit_code, status.error_output) == (4, "one")
    assert status.provenance.image_digest.startswith("127.0.0.1:5000/docked@sha256:")


def test_a_job_grows_in_an_image_without_elastrain_and_ends_on_the_bits_of_a_plain_one(lab):
    python = python_environment("oldest-torch")
    python = python.parent.resolve() / python.name
    lab.podman.make_image_for("localhost/torch", python)
    go = lab.scratch / "grown"
    (lab.workdir / "train.py").write_text(TRAIN)
    command = ["python", "train.py", go]
    keys = {"seed": 1, "logical_workers": 2, "mounts": [python.parents[1], lab.scratch]}

    grown = lab.submit(command, lab.alice, image="localhost/torch", workers=2, **keys)
    until(grown, lambda status: status.resizes, 240)
    assert len(lab.containers()) == 2
    go.touch()
    weights = succeeded(grown).weights_sha256
    plain = lab.submit(command, lab.alice, python=python, **keys)

    assert weights and succeeded(plain).weights_sha256 == weights
