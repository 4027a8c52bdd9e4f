import pytest

from elastrain.v1.cluster_pb2 import Device
from elastrain.v1.job_pb2 import MemoryUse
from elastrain_mem_controller.foreign import ForeignMemory
from elastrain_mem_controller.grants import learnt_need, offered_bytes

MIB = 2**20


def test_a_device_offers_what_its_driver_does_not_keep():
    assert offered_bytes(Device(memory_bytes=1000, reserved_memory_bytes=30)) == 970


def test_an_unknown_size_is_not_zero():
    assert offered_bytes(Device()) is None


def test_a_strangers_memory_is_not_offered():
    assert offered_bytes(Device(memory_bytes=1000, reserved_memory_bytes=30), 900) == 70
    assert offered_bytes(Device(memory_bytes=1000), 2000) == 0


def test_a_strangers_peak_is_remembered_for_a_while():
    foreign = ForeignMemory()
    for now, size in [(0, 900), (100, 10), (110, 20)]:
        foreign.note("card", size, now)
    assert [foreign.bytes_on("card", now) for now in (111, 129, 131)] == [900, 900, 20]


@pytest.mark.parametrize(
    ("peak", "ran_out_at", "largest", "need"),
    [
        (0, 0, 0, 0),
        (1000, 0, 0, 1464),
        (1000, 1464, 40_000, 2928),
        (0, 10_000, 16_000, 15_000),  # the most that a device of its type offers
        (0, 16_000, 40_000, 32_000),
        (0, 14_400, 16_000, 15_120),  # it waits for a stranger to leave
        (35_000, 0, 0, 0),  # its headroom fits nowhere, so it keeps a whole device
    ],
)
def test_an_auto_job_gets_its_peak_with_headroom_or_twice_what_was_too_little(
    peak, ran_out_at, largest, need
):
    use = MemoryUse(
        peak_bytes=peak * MIB, ran_out_at_bytes=ran_out_at * MIB, largest_device_bytes=largest * MIB
    )
    assert learnt_need(use, [15_000 * MIB, 40_000 * MIB]) == need * MIB
