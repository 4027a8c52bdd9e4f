"""The real pynvml, against a stand-in for the driver's library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import log_of, running, succeeded
from tests.support.tools import require

MIB = 2**20
DISCOVER = """
import json
from google.protobuf.json_format import MessageToDict
from elastrain_node_daemon.devices import find_devices
print(json.dumps([MessageToDict(device) for device in find_devices("n", None, 2, None).devices]))
"""


@pytest.fixture(scope="module")
def with_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run(
        [require("cc"), "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True
    )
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
