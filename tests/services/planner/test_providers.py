import os
import socket
import time
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from elastrain.base.errors import InvalidInputError
from elastrain.v1.lease_service_pb2 import Lease
from elastrain_planner.applying.provider import Command, lease_variables, read_provider
from tests.support.waiting import is_running, wait_for

EXAMPLES = Path(__file__).parents[3] / "examples" / "planner"
PRICES = "InstanceType,AcceleratorName,AcceleratorCount,Price\nsmall,T4,1,3.6\n"
# A cloud in a folder. Its launch hangs, so that the planner can be killed in the middle of one.
FOLDER_CLOUD = """
launch: |
  echo "$ELASTRAIN_LEASE" >> launches
  echo $$ > "vms/$ELASTRAIN_LEASE"
  while [ -e "vms/$ELASTRAIN_LEASE" ]; do sleep 0.1; done
list: ls vms
release: rm "vms/$ELASTRAIN_LEASE"
list_interval: 200ms
"""


def run(line, folder, variables=None, timeout=60):
    command = Command(line, folder, variables or {}, timeout)
    wait_for(command.has_ended)
    return command


def plan_flags(machine, tasks):
    (machine.workdir / "vms.csv").write_text(PRICES)
    (machine.workdir / "tasks.yaml").write_text(tasks)
    return ["plan", "tasks.yaml", "--prices", "vms.csv", "--algorithm", "per-task", "--apply"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("launch: a\nlist: b", "no `release` command"),
        ("launch: a\nlist: b\nrelease: c\naddress: head", '"head" is not an address'),
        ("launch: a\nlist: b\nrelease: c\nlaunch_timeout: 0s", "from 1s to 1d"),
        ("lunch: a", "Did you mean launch"),
    ],
)
def test_a_bad_provider_file_is_named(tmp_path, text, message):
    (tmp_path / "cloud.yaml").write_text(text)
    with pytest.raises(InvalidInputError, match=message):
        read_provider(str(tmp_path / "cloud.yaml"), "head:1")


def test_a_command_gets_text_as_text_and_no_other_token_and_its_error_shows_none(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTRAIN_SERVICE_TOKEN", "service")
    lease = Lease(vm_type={"instance_type": "$(touch x); y"})
    variables = lease_variables(lease) | {"ELASTRAIN_JOIN_TOKEN": "secret"}
    line = 'echo "$ELASTRAIN_INSTANCE_TYPE/$ELASTRAIN_SERVICE_TOKEN/$ELASTRAIN_JOIN_TOKEN" >&2; exit 3'
    assert run(line, tmp_path, variables).error.endswith("code 3: $(touch x); y//[join token]")


def test_a_command_that_hangs_is_stopped(tmp_path):
    assert "was stopped after" in run("sleep 100", tmp_path, timeout=0.1).error


def test_the_skypilot_file_passes_the_lease_to_a_stand_in_for_sky(tmp_path):
    (tmp_path / "sky").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "sky").chmod(0o755)
    vm = {"cloud": "gcp", "region": "r", "zone": "z", "gpu_type": "T4", "gpus": 2, "spot": True}
    variables = lease_variables(Lease(id="lease-1", vm_type=vm)) | {"PATH": str(tmp_path)}
    words = run(read_provider(str(EXAMPLES / "skypilot.yaml"), "").launch, tmp_path, variables).output.split()
    assert {"lease-1", "gcp/r/z", "T4:2", "--use-spot", "--down"} <= set(words)
    assert {"ELASTRAIN_CONSTRAINTS", "--constraints"} <= set(words)


def test_a_zones_id_is_not_given_as_its_name():
    variables = lease_variables(Lease(vm_type={"zone": "use1-az1"}))
    assert (variables["ELASTRAIN_ZONE"], variables["ELASTRAIN_ZONE_ID"]) == ("", "use1-az1")


def test_a_vm_is_told_the_clusters_own_versions():
    pins = lease_variables(Lease())["ELASTRAIN_CONSTRAINTS"].split()
    assert {f"{name}=={version(name)}" for name in ("numpy", "keras", "tensorflow")} <= set(pins)


@pytest.mark.slow
def test_an_applied_plan_runs_on_the_local_provider_and_leaves_nothing(machine):
    machine.up("--slots", "0", "--provider", "local")
    flags = plan_flags(
        machine,
        "env: {GREETING: hello}\n"
        "tasks:\n"
        "- {name: first, runtime: {T4: 10m}, command: 'echo $GREETING $PWD > said'}\n"
        "- {name: second, runtime: {T4: 10m}, after: first, command: [cat, vms.csv]}\n",
    )
    _, token = machine.new_user()
    assert "admin" in machine.cli(*flags, "--yes", env={"ELASTRAIN_TOKEN": token}, code=1).stderr
    assert "Nothing was leased" in machine.cli(*flags, input="n\n", code=1).stderr
    assert machine.admin.jobs() == []

    applied = machine.json(*flags, "--wait", input="y\n")["applied"]

    assert (applied["state"], applied["planned_cost"]) == ("succeeded", pytest.approx(1.56))
    assert applied["cost"] == pytest.approx(
        sum(max(each["seconds"], 60) / 1000 for each in applied["leases"])
    )
    (said,) = machine.admin.job(applied["tasks"][0]["job"]).download_outputs(machine.folder / "out")
    assert said.read_text().startswith(f"hello {machine.home / 'leases' / applied['leases'][0]['id']}")
    assert list(machine.home.glob("leases/*")) == []
    assert [node.name for node in machine.admin.nodes() if node.name.startswith("lease")] == []

    # A job from the queue, which is running on its VM when the plan is cancelled.
    job = machine.submit("sleep 600", time_limit="1h", retries=1)
    lease = machine.json("plan", "--queue", *flags[2:], "--yes")["applied"]["leases"][0]["id"]
    (worker,) = wait_for(lambda: [worker for worker in job.status().workers if worker.pid])
    assert worker.node == lease
    assert machine.json("leases", "cancel", "2")["state"] == "cancelled"
    assert (job.status().state, is_running(worker.pid)) == ("queued", False)
    assert [plan["state"] for plan in machine.json("leases")] == ["succeeded", "cancelled"]


@pytest.mark.slow
def test_a_local_vm_shuts_itself_down_at_its_time(tmp_path):
    provider = read_provider("local", "")
    lease = Lease(id="lease-timer", vm_type={"gpus": 0}, shutdown_time={"seconds": int(time.time()) + 2})
    # An address that this test holds and never answers on, so the daemon would wait there.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        access = {"ELASTRAIN_ADDRESS": f"127.0.0.1:{silent.getsockname()[1]}", "ELASTRAIN_JOIN_TOKEN": "0123"}
        error = run(provider.launch, tmp_path, lease_variables(lease) | access).error
    assert error.endswith("Its timer has run out.")
    assert run(provider.list, tmp_path).output.strip() == ""
    inside = str(tmp_path / "home/leases/lease-timer")
    found = psutil.process_iter(["environ"])
    assert [each for each in found if (each.info["environ"] or {}).get("ELASTRAIN_HOME") == inside] == []


@pytest.mark.slow
def test_a_planner_killed_during_a_launch_does_not_launch_again_and_releases_the_vm(machine):
    vms = machine.folder / "vms"
    vms.mkdir()
    (machine.folder / "cloud.yaml").write_text(FOLDER_CLOUD)
    machine.serve("planner", nats=False, planner_flags=["--provider", machine.folder / "cloud.yaml"])
    try:
        machine.cli(*plan_flags(machine, "tasks: [{name: a, runtime: {T4: 1h}, command: 'true'}]"), "--yes")
        (name,) = wait_for(lambda: os.listdir(vms))
        machine.kill("planner")
        machine.start("planner")
        (stray := vms / f"{name}0").touch()
        wait_for(lambda: not stray.exists())  # so the new planner has been through its rounds
        assert os.listdir(vms) == [name]

        (lease,) = machine.json("leases", "cancel", "1")["leases"]
        assert (lease["state"], lease["cost"] > 0, os.listdir(vms)) == ("released", True, [])
        assert (machine.folder / "launches").read_text().split() == [name]
    finally:
        for vm in vms.iterdir():
            vm.unlink()
