import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from elastrain_runtime.core.collectives import offer
from elastrain_runtime.core.collectives.choice import NcclOffer, obstacle_to_nccl
from elastrain_runtime.core.collectives.collective import Sockets
from elastrain_runtime.core.parts import BatchSize, parts_for
from tests.runtime.core.kit import Group, work_of


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    source, library = Path(__file__).with_name("stand_in_nccl.c"), str(tmp_path / "libstand_in.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    monkeypatch.setenv("STAND_IN_FOLDER", str(tmp_path))
    return library


def conformance(*arguments):
    command = [sys.executable, "-m", "elastrain_runtime.gpu_check.conformance", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.slow
def test_the_sockets_conform():
    conformance("numpy")


@pytest.mark.slow
@pytest.mark.parametrize("vectors", ["numpy", "torch:cpu", "tensorflow:CPU:0"])
def test_nccl_conforms_on_a_stand_in(stand_in, vectors):
    conformance(vectors, stand_in, stand_in)


def test_a_node_offers_nccl_only_after_its_self_test(stand_in, monkeypatch):
    assert offer.failure_of(stand_in, stand_in) == ""
    assert "libabsent.so" in offer.failure_of("libabsent.so")
    monkeypatch.setenv("STAND_IN_FLIPS_A_BIT", "1")
    assert "changed the bytes" in offer.failure_of(stand_in, stand_in)


def test_nccl_crosses_the_network_only_where_every_node_trusts_it():
    here, there = (
        NcclOffer("libnccl.so.2", "", host, trusts) for host, trusts in (("a", False), ("b", True))
    )
    assert not obstacle_to_nccl([here, here])
    assert "--trusted-network" in obstacle_to_nccl([here, there])
    assert not obstacle_to_nccl([there, NcclOffer("libnccl.so.2", "", "c", True)])


@pytest.mark.parametrize(
    ("parts", "workers", "of_a_ring"), [(2, 2, 1), (3, 3, 1), (4, 3, 1), (8, 4, 1), (5, 5, 1), (8, 3, 1.34)]
)
def test_a_step_moves_no_more_than_a_ring_unless_the_parts_divide_unevenly(
    monkeypatch, parts, workers, of_a_ring
):
    length, moved, start = 2**20, [], Sockets.start

    def counting(sockets, turn, sends, receives):
        moved.extend(len(each) for some in sends.values() for each in some)
        return start(sockets, turn, sends, receives)

    work = next(each for n in range(99) if len((each := work_of(n, parts, length)).part_inputs) == parts)
    with Group() as group:
        group.begin(parts, length)
        for _ in range(workers - 1):
            group.add_and_wait()
        monkeypatch.setattr(Sockets, "start", counting)
        group.coordinator.step(work)
        group.coordinator.compare_replicas()
    assert len(group.coordinator.members) == workers - 1
    assert 0.99 < np.sum(moved) / (2 * (workers - 1) * length) < of_a_ring + 0.01


@pytest.mark.parametrize(
    ("batch", "is_defaulted", "has_statistics", "is_on_a_gpu", "parts", "says"),
    [
        (BatchSize(64), True, False, False, 4, ""),
        (BatchSize(64), True, True, False, 2, "BatchNorm needs 32 rows"),
        (BatchSize(64), False, True, False, 4, ""),
        (BatchSize(7), False, True, False, 1, "BatchNorm needs two rows"),
        (BatchSize(64), True, False, True, 2, "to keep a GPU busy"),
        (BatchSize(64), False, False, True, 4, "to keep a GPU busy"),
        (BatchSize(16, 2048), True, False, True, 4, ""),
    ],
)
def test_a_part_is_large_enough_or_the_job_is_told(
    batch, is_defaulted, has_statistics, is_on_a_gpu, parts, says
):
    chosen = parts_for(batch, 4, is_defaulted, has_statistics, is_on_a_gpu)
    said = chosen.sentence + chosen.remark
    assert (chosen.number, says in said, bool(said)) == (parts, True, bool(says))


def gpu_check(*flags, **options):
    command = [sys.executable, "-m", "elastrain_runtime.gpu_check", *flags]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_the_gpu_check_fails_without_a_gpu():
    ended = gpu_check(env={"PATH": ""})
    assert (ended.returncode, ended.stderr) == (1, "There is no GPU here: nvidia-smi lists none.\n")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", ["PyTorch", "Keras"])
def test_the_gpu_check_can_be_rehearsed_on_a_cpu(tmp_path, framework):
    ended = gpu_check("--on-cpu", f"--only={framework}", cwd=tmp_path)
    assert ended.returncode == 0, ended.stdout
    results = {
        each["name"]: each["result"]
        for each in json.loads((tmp_path / "gpu-check.json").read_text())["checks"]
    }
    assert (results[f"{framework}: one hash"], results[f"{framework}: sums over NCCL"]) == ("ok", "skipped")
    assert "Nothing in it ran on a GPU" in ended.stdout
