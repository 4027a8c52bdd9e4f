"""The Compose stack in real containers, from the files that users get. `make compose-test` runs this.

Docker's own clients drive a Podman, in a network namespace of the test's. Only the base images are replaced.
"""

import contextlib
import json
import re
import shutil
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import pytest

from elastrain import Client
from tests.compose.base_images import make_base_images
from tests.support.cluster import log_of, succeeded, until
from tests.support.container_lab import container_lab
from tests.support.podman import TOOLS, Podman
from tests.support.tools import ROOT, require
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(3600)

STORAGE = TOOLS / "storage"
"""It outlasts the test, so that the next build finds its layers."""
NODES = ("node-1", "node-2")
OTHERS = (
    "job-manager",
    "gpu-expander",
    "mem-controller",
    "planner",
    "nats",
    "postgres",
    "jaeger",
    "prometheus",
)


def tell(news):
    print(f"{time.strftime('%H:%M:%S')} {news}", flush=True)


def copy_of_a_clone(folder):
    """So that the secrets of a stack that really runs from this clone are left alone."""
    listed = subprocess.check_output(
        ["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in (name for name in listed.split("\0") if (ROOT / name).is_file()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, folder / name)
    return folder


def build_where_packages_can_be_fetched(clone, folder):
    """The stack's own builds then find every layer made."""
    with Podman(folder, STORAGE, has_own_network=False) as podman:
        tell("Makes the base images, unless they are there.")
        replaced = make_base_images(podman)
        files = (clone / "deploy/compose.yaml").read_text() + (clone / "deploy/Dockerfile").read_text()
        named = re.findall(r"^(?:FROM|\s+image:) (\S+:\S+)$", files, re.MULTILINE)
        assert {f"docker.io/{'library/' * ('/' not in name)}{name}" for name in named} == replaced
        tell("Builds the image. The first time, that takes several minutes.")
        flags = ["--network=host", "--pull-never", "--format=docker", "--layers", "--tag=elastrain"]
        podman("build", *flags, "--file=deploy/Dockerfile", ".", cwd=clone)


@contextlib.contextmanager
def health_checks(podman):
    """Podman leaves them to systemd's timers, and no systemd runs in here."""
    done = threading.Event()

    def check_those_that_start():
        while not done.wait(1):
            listed = podman.run(
                "podman", "ps", "--format={{.Names}} {{.Status}}", check=False
            ).stdout.decode()
            for line in (line for line in listed.splitlines() if "(healthy)" not in line):
                podman.run("podman", "healthcheck", "run", line.split()[0], check=False)

    (thread := threading.Thread(target=check_those_that_start)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Stack:
    def __init__(self, lab, clone):
        self.lab, self.clone, self.podman = lab, clone, lab.podman
        require("docker")
        # Podman's service has only the builder that came before BuildKit.
        self.env = self.podman.docker_variables | {"DOCKER_BUILDKIT": "0"}
        (plugins := Path(self.env["DOCKER_CONFIG"], "cli-plugins")).mkdir(parents=True)
        (plugins / "docker-compose").symlink_to(require("docker-compose"))

    def up(self):
        """The README's one command."""
        with health_checks(self.podman):
            return self.podman.run("make", "compose", env=self.env, cwd=self.clone).stdout.decode()

    def compose(self, *arguments, **options):
        command = ["docker", "compose", "--file", "deploy/compose.yaml", *arguments]
        return self.podman.run(*command, env=self.env, cwd=self.clone, **options).stdout.decode()

    def await_health(self, name):
        check = ["podman", "healthcheck", "run", self.compose("ps", "--quiet", "--all", name).strip()]
        wait_for(lambda: self.podman.run(*check, check=False).returncode == 0, 180, lambda: name)

    def log_in(self, said):
        """By the line that the command has printed."""
        line = re.search(r"sed .* \| elastrain login \S+", said)[0].replace(
            "| elastrain", f"| {self.lab.program}"
        )
        subprocess.run(["sh", "-c", line], env=self.lab.env, cwd=self.clone, check=True, capture_output=True)
        self.address = self.podman.forward(7410)
        self.alices_token = self.lab.cli("users", "add", "alice").stdout.strip()
        self.jaeger, self.prometheus = self.podman.forward(16686), self.podman.forward(9090)

    def submit(self, *arguments):
        """As Alice, from this machine, with tracing on."""
        env = {"ELASTRAIN_ADDRESS": "127.0.0.1:7410", "ELASTRAIN_TOKEN": self.alices_token}
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = "http://127.0.0.1:4318"
        return self.lab.cli("submit", *arguments, env=env).stdout.strip()


@pytest.fixture
def stack(tmp_path):
    clone = copy_of_a_clone(tmp_path / "clone")
    build_where_packages_can_be_fetched(clone, tmp_path / "builder")
    with container_lab(STORAGE) as lab:
        lab.podman("rm", "--all", "--force", "--time=0")  # what a run that was killed has left
        lab.podman("volume", "rm", "--all", "--force")
        stack = Stack(lab, clone)
        try:
            yield stack
        finally:
            (TOOLS / "compose.log").write_text(stack.compose("logs", "--no-color", check=False))
            tell(f"The containers' logs are in {TOOLS / 'compose.log'}.")
            stack.compose("down", "--volumes", "--timeout=1", check=False)


def get(address, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}{path}"
    ) as reply:
        return json.load(reply)["data"]


def services_in_first_trace(stack):
    """The trace that begins with the first submit."""
    with contextlib.suppress(OSError):
        traces = get(stack.jaeger, "/api/traces?service=elastrain-client&lookback=2h&limit=100") or []
        first = min(traces, key=lambda trace: min(span["startTime"] for span in trace["spans"]), default=None)
        if first:
            return {each["serviceName"].removeprefix("elastrain-") for each in first["processes"].values()}
    return set()


def test_a_job_grows_across_both_nodes_and_nothing_is_lost_as_each_container_restarts(stack):
    tell("Starts the stack.")
    stack.log_in(stack.up())
    assert sorted(stack.compose("ps", "--services").split()) == sorted(NODES + OTHERS)
    shutil.copy(Path(__file__).with_name("train.py"), stack.lab.workdir)
    train = ["--seed=1", "--logical-workers=4", "--", "python", "train.py"]
    crossed = {"client", "job-manager", "gpu-expander", "mem-controller", "node", "worker"}
    online = "/api/v1/query?query=sum(elastrain_node_online)"

    with Client(stack.address, stack.alices_token) as alice:
        job, calm = alice.job(stack.submit(*train, "--slowly")), alice.job(stack.submit(*train))
        ended = alice.job(stack.submit("--gpus=0", "--", "echo kept >result; cat result"))

        def trains_on_both_nodes():
            step = until(job, lambda now: {each.node for each in now.workers} == set(NODES), 600).step
            return until(job, lambda now: now.step > step and now.workers, 600)

        def check_what_the_stack_keeps(folder):
            succeeded(ended)
            ended.download_outputs(folder)
            assert (folder / "result").read_text() == log_of(ended) == "kept\n"
            wait_for(lambda: alice.cluster().nats_connected and not alice.cluster().unpublished_events)
            wait_for(
                lambda: services_in_first_trace(stack) >= crossed, 60, lambda: services_in_first_trace(stack)
            )
            wait_for(lambda: [x["value"][1] for x in get(stack.prometheus, online)["result"]] == ["2"], 120)

        until(job, lambda now: now.step, 600)
        job.resize(3)  # by itself it would not take a worker that gains it nothing, and its steps are sleeps
        trains_on_both_nodes()
        tell("A job has grown across both nodes.")
        check_what_the_stack_keeps(stack.lab.folder / "before")
        tell(f"One trace in Jaeger crosses {', '.join(sorted(services_in_first_trace(stack)))}.")
        weights = succeeded(calm).weights_sha256

        for name in OTHERS + NODES:
            pids = {(each.node, each.pid) for each in job.status().workers}
            events = alice.events(job.id)
            # Podman's service gives a restart no grace. All but a node must bear such a kill with no loss.
            for verb in [["stop"], ["start"]] if name in NODES else [["restart", "--no-deps"]]:
                stack.compose(*verb, name)
            stack.await_health(name)
            after = trains_on_both_nodes()
            assert alice.events(job.id)[: len(events)] == events
            assert name in NODES or pids <= {(each.node, each.pid) for each in after.workers}
            succeeded(alice.submit("true", workdir=stack.lab.workdir, gpus=0))
            tell(f"{name} has restarted, and the job is at step {after.step}.")

        stack.compose("down")
        with health_checks(stack.podman):
            stack.compose("up", "--wait")
        tell("The stack has been taken down under the job, and started again.")
        for name in NODES:
            stack.compose("exec", "-T", name, "touch", "/tmp/hurry")
        disturbed = until(job, lambda now: now.state == "succeeded", 600)

        assert (disturbed.run, disturbed.inexact_since_step) == (1, None)
        assert weights and disturbed.weights_sha256 == weights
        epochs = [re.findall(r"^epoch \d+$", log_of(each), re.MULTILINE) for each in (job, calm)]
        assert epochs[0] == epochs[1] != []
        tell(f"It has repeated no epoch, and ended on the weights of an undisturbed run: {weights}.")
        check_what_the_stack_keeps(stack.lab.folder / "after")
