from elastrain.v1.cluster_pb2 import Device
from elastrain_mem_controller.grants import offered_bytes


def test_a_device_offers_what_its_driver_does_not_keep():
    assert offered_bytes(Device(memory_bytes=1000, reserved_memory_bytes=30)) == 970


def test_an_unknown_size_is_not_zero():
    assert offered_bytes(Device()) is None
