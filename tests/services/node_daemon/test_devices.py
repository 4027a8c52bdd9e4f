"""The real pynvml, against a stand-in for the driver's library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from elastrain_cluster.checks import scripts
from tests.support.cluster import log_of, running, succeeded, until
from tests.support.tools import require
from tests.support.waiting import is_running, wait_for

MIB = 2**20
DISCOVER = """
import json
from google.protobuf.json_format import MessageToDict
from elastrain_node_daemon.devices.discovery import find_devices
print(json.dumps([MessageToDict(device) for device in find_devices("n", None, 2, None).devices]))
"""
SAMPLE = """
import json, os
from google.protobuf.json_format import MessageToDict
from elastrain_node_daemon.devices import discovery, meters, watchdog
card = discovery.find_gpus("n", None).devices[0]
samples = {}
with meters.nvml_for([card]):
    for os.environ["FAKE_NVML_ERROR"] in "34":
        for call in "nothing ByUUID MemoryInfo_v2 MemoryInfo RunningProcesses Rates ProcessUtil".split():
            os.environ["FAKE_NVML_FAILS"] = call
            sample = watchdog.attribute(card, meters.meter_of(card).read([]), {7: [100, 101]})
            samples.setdefault(call, []).append(MessageToDict(sample))
print(json.dumps(samples))
"""


@pytest.fixture(scope="module")
def with_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run(
        [require("cc"), "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True
    )
    (folder / "libcuda.so.1").symlink_to("libnvidia-ml.so.1")
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return env | {
        "LD_LIBRARY_PATH": os.pathsep.join([str(folder), env.get("LD_LIBRARY_PATH", "")]).rstrip(os.pathsep)
    }


def discover(env, **more):
    return json.loads(subprocess.check_output([sys.executable, "-c", DISCOVER], env=env | more))


def test_cards_are_found_and_one_in_mig_mode_is_declined(with_driver):
    devices = discover(with_driver)
    assert [device["uuid"] for device in devices] == ["GPU-00ab", "GPU-10ab", "GPU-20ab"]
    assert (devices[0]["type"], int(devices[0]["memoryBytes"])) == ("NVIDIA L40S", 46068 * MIB)


@pytest.mark.parametrize(
    ("mask", "ids"),
    [
        ("2,0", ["n/gpu0", "n/gpu2"]),
        ("GPU-10", ["n/gpu1"]),
        ("1,-1,2", ["n/gpu1"]),
        ("", ["n/slot0", "n/slot1"]),
    ],
)
def test_the_daemons_own_mask_holds(with_driver, mask, ids):
    assert [device["id"] for device in discover(with_driver, CUDA_VISIBLE_DEVICES=mask)] == ids


@pytest.mark.parametrize(
    ("call", "kind", "unknown"),
    [
        ("Init", "CPU", "uuid"),
        ("HandleByIndex", "CPU", "uuid"),
        ("GetName", "unknown GPU", "grants"),
        ("MemoryInfo_v2", "NVIDIA L40S", "reservedMemoryBytes"),
        ("MemoryInfo", "NVIDIA L40S", "memoryBytes"),
    ],
)
def test_a_refused_call_leaves_a_field_unknown_and_the_node_starts(with_driver, call, kind, unknown):
    device = discover(with_driver, FAKE_NVML_FAILS=call)[0]
    assert device["type"] == kind
    assert unknown not in device


@pytest.mark.slow
def test_a_worker_sees_only_its_cards_by_uuid_and_is_granted_them_whole(machine, with_driver):
    machine.env = with_driver | {"ELASTRAIN_HOME": str(machine.home)}
    machine.up("--cpus", "4")
    show = 'echo "$CUDA_VISIBLE_DEVICES $TF_FORCE_GPU_ALLOW_GROWTH"'
    two_cards, no_card = machine.submit(show, gpus=2, gpu_types="l40s"), machine.submit(show, gpus=0)
    succeeded(two_cards), succeeded(no_card)
    running(machine.submit("sleep 600"))

    assert (log_of(two_cards), log_of(no_card)) == ("GPU-00ab,GPU-10ab true\n", " true\n")
    (grant,) = [grant for device in machine.admin.nodes()[0].devices for grant in device.grants]
    assert grant.memory_bytes == (46068 - 600) * MIB


@pytest.fixture
def cards(machine, with_driver, tmp_path):
    """The folder that holds what is on the cards. The machine's commands and jobs see them."""
    (tmp_path / "cards").mkdir()
    machine.env = with_driver | {
        "ELASTRAIN_HOME": str(machine.home),
        "FAKE_NVML_STATE": str(tmp_path / "cards"),
        "ELASTRAIN_INHERIT_ENV": "FAKE_NVML_STATE",
    }
    return tmp_path / "cards"


def hold(machine, mib, **keys):
    script = Path(scripts.__file__).with_name("hold_memory.py")
    return machine.submit(["python", script, mib, machine.folder / "done"], **keys)


def first_card(machine):
    return machine.admin.nodes()[0].devices[0]


def test_what_the_driver_refuses_to_say_is_unknown_and_not_zero(machine, cards):
    (cards / "ours").write_text("0 101 1000 30")
    (cards / "theirs").write_text("0 555 200 20")

    samples = json.loads(subprocess.check_output([sys.executable, "-c", SAMPLE], env=machine.env))

    assert all(not_supported == no_permission for not_supported, no_permission in samples.values())
    whole = samples["nothing"][0]
    assert (int(whole["usedBytes"]), int(whole["foreignBytes"]), whole["utilization"]) == (
        1000 * MIB,
        200 * MIB,
        0.5,
    )
    assert {call: whole.keys() - sample.keys() for call, (sample, _) in samples.items()} == {
        "nothing": set(),
        "ByUUID": {"usedBytes", "foreignBytes", "freeBytes", "utilization"},
        "MemoryInfo_v2": set(),
        "MemoryInfo": {"foreignBytes", "freeBytes"},
        "RunningProcesses": {"usedBytes", "foreignBytes"},
        "Rates": {"utilization"},
        "ProcessUtil": set(),
    }
    assert samples["MemoryInfo_v2"][0] == whole


@pytest.mark.slow
def test_shares_count_overhead_and_strangers_and_only_the_offender_is_stopped(machine, cards):
    with subprocess.Popen(["sleep", "600"]) as stranger:
        try:
            (cards / "stranger").write_text(f"0 {stranger.pid} 20000 0")
            (cards / "in-another-namespace").write_text("0 4000000 15000 0")
            machine.env["CUDA_VISIBLE_DEVICES"] = "0"
            machine.up("--cpus", "30", "--jobs-per-card", "30")
            # 46068 - 600 - 35000 leaves room for five caps of 2000, but for three with their overhead.
            neighbours = [hold(machine, 1984, gpu_memory="2000MiB") for _ in range(2)]
            offender = machine.submit(
                f"until [ -e {machine.folder}/go ]; do sleep 0.1; done; "
                f"setsid python {Path(scripts.__file__).with_name('hold_memory.py')} 4096 /never",
                gpu_memory="2000MiB",
            )
            last = hold(machine, 64, gpu_memory="2000MiB")
            for job in [*neighbours, offender]:
                running(job)
            wait_for(lambda: first_card(machine).used_bytes == 2 * (1984 + 300) * MIB)

            card = first_card(machine)
            assert (card.granted_bytes, card.foreign_bytes) == (3 * (2000 + 1280) * MIB, 35000 * MIB)
            assert "memory" in until(last, lambda status: status.queue_place).reason
            assert "34.2GiB" in machine.cli("top").stdout

            (machine.folder / "go").touch()
            assert "of local/gpu0, where its grant is 3.2GiB" in offender.wait(60).reason
            running(last)
            (machine.folder / "done").touch()
            for job in [*neighbours, last]:
                succeeded(job)
            assert is_running(stranger.pid)
        finally:
            stranger.kill()


@pytest.mark.slow
def test_an_idle_job_is_flagged_and_a_lost_cards_job_moves(machine, cards):
    machine.up("--cpus", "4", "--idle-after", "1s")
    job = machine.submit("sleep 600", retries=1)
    (before,) = until(job, lambda status: status.idle_since).workers
    index = before.device[-1]
    assert "idle" in machine.cli("jobs").stdout

    (cards / "busy").write_text(f"{index} {before.pid} 100 80")
    until(job, lambda status: not status.idle_since)
    (cards / f"lost-{index}").touch()
    until(job, lambda status: status.workers and status.workers[0].device != before.device)

    assert not is_running(before.pid)
    assert [device.id for device in machine.admin.nodes()[0].devices if device.lost] == [before.device]
    assert {"job_idle", "device_changed"} <= {event.type for event in machine.admin.events()}
    (cards / f"lost-{index}").unlink()
    wait_for(lambda: not any(device.lost for device in machine.admin.nodes()[0].devices))


@pytest.mark.slow
def test_doctor_proves_discovery_and_the_watchdog_without_tensorflow(machine, cards):
    checks = {check["name"]: check for check in machine.json("doctor", "--gpu", "--no-tensorflow")["checks"]}
    assert (checks["discovery"]["result"], checks["watchdog"]["result"]) == ("ok", "ok")
    assert "Its neighbour finished" in checks["watchdog"]["detail"]


def test_doctor_fails_where_there_is_no_card(machine):
    assert "discovery   failed" in machine.cli("doctor", "--gpu", code=1).stdout
