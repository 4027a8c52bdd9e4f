"""Real processes and real memory, on one CPU slot."""

import asyncio
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from elastrain_cluster.checks import scripts
from elastrain_kit.bus import in_background, open_bus, type_name
from elastrain_node_daemon.launch.environment import cap_variables
from elastrain_runtime import hook
from tests.support.cluster import log_of, running, succeeded, until
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

MIB = 2**20
HOLD = Path(scripts.__file__).with_name("hold_memory.py")
# TensorFlow is told that there are two cards, and the test reads the options that it would set them up with.
OPTIONS = """
import json
import tensorflow as tf
from tensorflow.python.eager import context

found = context.pywrap_tfe.TF_ListPhysicalDevices()
found += [b"/physical_device:GPU:0", b"/physical_device:GPU:1"]
context.pywrap_tfe.TF_ListPhysicalDevices = lambda: found

def limits_after(script):
    fresh = context.Context()
    script(fresh, fresh.list_physical_devices("GPU"))
    options = fresh.config.gpu_options
    return [list(card.memory_limit_mb) for card in options.experimental.virtual_devices]

def split(fresh, cards, *limits):
    fresh.set_logical_device_configuration(cards[0], list(map(context.LogicalDeviceConfiguration, limits)))

print(json.dumps({
    "nothing": limits_after(lambda fresh, cards: None),
    "growth": limits_after(lambda fresh, cards: [fresh.set_memory_growth(card, True) for card in cards]),
    "one visible": limits_after(lambda fresh, cards: fresh.set_visible_devices(cards[1], "GPU")),
    "none visible": limits_after(lambda fresh, cards: fresh.set_visible_devices([], "GPU")),
    "its own, lower": limits_after(lambda fresh, cards: split(fresh, cards, 1000)),
    "its own, higher": limits_after(lambda fresh, cards: split(fresh, cards, 3072, 1024)),
}))
"""


def test_tensorflow_would_hand_the_cap_to_its_gpu_allocator_whatever_the_script_sets(machine):
    env = (
        machine.env
        | cap_variables(2048 * MIB, on_gpus=True)
        | {"PYTHONPATH": str(Path(hook.__file__).parent)}
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", OPTIONS], env=env)) == {
        "nothing": [[2048], [2048]],
        "growth": [[2048], [2048]],
        "one visible": [[2048]],
        "none visible": [],
        "its own, lower": [[1000], [2048]],
        "its own, higher": [[1536, 512], [2048]],
    }


async def first_sample(url):
    heard = asyncio.Queue()
    async with (
        open_bus(url) as bus,
        in_background(bus.listen("test", lambda each: heard.put_nowait(each.event))),
    ):
        while type_name(event := await heard.get()) != "devices_sampled" or not event.samples[0].workers:
            pass
    return event.samples[0]


def test_three_jobs_share_a_slot_and_a_hog_is_stopped_even_without_the_controller(machine):
    machine.serve("gpu-expander", "mem-controller")
    machine.join("n", "--slots", "1", "--slot-memory", "2GiB", "--cpus", "4", "--no-isolate-users")
    alice, _ = machine.new_user(quota=1)
    done, go = machine.folder / "done", machine.folder / "go"
    neighbours = [machine.submit(["python", HOLD, 128, done], alice, gpu_memory="256MiB") for _ in range(2)]
    hog = machine.submit(
        f"until [ -e {go} ]; do sleep 0.1; done; python -I {HOLD} 1024 /never", alice, gpu_memory="256MiB"
    )
    assert {running(job).workers[0].device for job in [*neighbours, hog]} == {"n/slot0"}
    wait_for(lambda: (machine.admin.nodes()[0].devices[0].used_bytes or 0) > 256 * MIB)
    assert machine.cli("top").stdout.count("a share") == 3
    assert (
        asyncio.run(asyncio.wait_for(first_sample(machine.env["ELASTRAIN_NATS_URL"]), 60)).device_id
        == "n/slot0"
    )

    machine.kill("mem-controller")
    go.touch()
    status = hog.wait(60)
    done.touch()

    assert status.state == "failed"
    assert "where its grant is 592MiB" in status.reason
    assert "larger gpu_memory" in status.reason
    for job in neighbours:
        succeeded(job)
    assert not running(machine.submit("sleep 600", gpu_memory="256MiB")).workers[0].shared


def test_auto_makes_room_then_runs_out_gets_more_and_ends_on_the_same_bits(machine):
    machine.up("--slots", "1", "--slot-memory", "2GiB", "--cpus", "4")
    shutil.copy(Path(__file__).with_name("scripts") / "hungry.py", machine.workdir)
    gate = machine.folder / "gate"

    def allow(step):
        gate.with_suffix(".new").write_text(str(step))
        gate.with_suffix(".new").replace(gate)

    def submit():
        return machine.submit("python hungry.py", env={"GATE": gate, "NEED": 100}, gpu_memory="auto", seed=3)

    allow(2)
    job = submit()
    first = until(job, lambda status: status.peak_memory_bytes and status.step == 2)
    assert (first.workers[0].grant_bytes, first.workers[0].shared) == (2048 * MIB, False)

    waiting = machine.submit("sleep 600", gpu_memory="256MiB")
    until(job, lambda status: status.standby_workers)
    step = 2
    while (
        not (status := job.status()).workers or not status.workers[0].shared
    ):  # its signal acts at a step's end
        if status.step == step < 8 and any(each.state == "stopping" for each in status.standby_workers):
            allow(step := step + 1)
        assert not status.ended, log_of(job)
        wait_for(lambda status=status: job.status() != status, 120)
    running(waiting)
    assert status.workers[0].grant_bytes < 450 * MIB

    allow(100)
    ended = succeeded(job)
    assert "ResourceExhaustedError" in log_of(job)
    assert "resuming at step" in log_of(job)
    assert sum(event.type == "grant_changed" for event in machine.admin.events(job.id)) == 2

    again = submit()
    assert running(again).workers[0].shared
    assert succeeded(again).weights_sha256 == ended.weights_sha256
    assert "ResourceExhaustedError" not in log_of(again)
