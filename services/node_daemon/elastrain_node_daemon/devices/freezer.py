"""Freezes a worker's processes, and takes their memory off their cards. It is given only process ids.

What it has done is in a file in the worker's folder, so a new daemon goes on where the last one stopped.
"""

import contextlib
import json
import logging
import signal
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from elastrain.base.home import write_private
from elastrain.base.units import format_size
from elastrain.v1.cluster_pb2 import Device
from elastrain_node_daemon.devices.meters import CardMeter, Reading, SlotMeter, nvml_for
from elastrain_runtime.core import cuda_checkpoint
from elastrain_runtime.core.cuda_checkpoint import DriverError
from elastrain_runtime.core.cuda_checkpoint_trial import failure_of_trial

log = logging.getLogger(__name__)

_STILL_SECONDS = 10.0
_SPARE_HOST_BYTES = 512 * 1024**2
_MOVING = (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)  # one that waits for a disk stops as that ends


class Refused(Exception):
    """The processes run on unharmed. The message is a clause."""


class Harmed(Exception):
    """Their GPU memory cannot be brought back. The message is a clause."""


class Held(NamedTuple):
    host_bytes: int
    device_bytes: int


def find_out_which_can_freeze(devices: Sequence[Device]) -> None:
    """Sets `can_freeze`. One card of each type takes the self-test: the emptiest."""
    cards = [device for device in devices if device.uuid]
    failures: dict[str, str] = {}
    with nvml_for(cards):
        for card in sorted(cards, key=lambda card: _read(card).used_bytes or 0):
            if card.type not in failures:
                failures[card.type] = _failure_on(card)
    for device in devices:
        device.can_freeze = not failures.get(device.type)
    for name, failure in failures.items():
        if failure:
            log.info("No job is frozen on the %s, because %s.", name, failure)


def _failure_on(card: Device) -> str:
    return failure_of_trial(card.uuid, lambda pid: pid in (_read(card).bytes_of_process or ()))


class Freezer:
    def __init__(
        self, folder: Path, pids: Callable[[], Collection[int]], devices: Sequence[Device], limit_bytes: int
    ) -> None:
        """`pids` gives all of the worker's processes as they are at that moment. A limit of 0 is none."""
        self._file, self._pids, self._limit_bytes = folder / "frozen.json", pids, limit_bytes
        self._cards = [device for device in devices if device.uuid]

    @property
    def has_begun(self) -> bool:
        """From the start of a freeze to the end of the thaw."""
        return self._file.exists()

    def freeze(self) -> Held:
        """It can be repeated. Raises Refused or Harmed."""
        if not self.has_begun:
            self._begin()
        record = json.loads(self._file.read_bytes())
        try:
            if self._on_cards():
                self._signal_all(signal.SIGCONT)
                cuda_checkpoint.move_off(record["pids"])
            self._stop_all()
            if self._on_cards():
                raise Refused("it began to use its GPU just then")
        except (DriverError, Refused) as error:
            self._bring_back(record["pids"])
            raise Refused(str(error)) from None
        if "host_bytes" not in record:  # its cards' memory is in there now, and is counted apart
            moved = sum(record["bytes"].values())
            record["host_bytes"] = max((SlotMeter().read(self._pids()).used_bytes or 0) - moved, 0)
            with contextlib.suppress(OSError):
                write_private(self._file, json.dumps(record))
        return Held(record["host_bytes"], sum(record["bytes"].values()))

    def thaw(self) -> bool:
        """False while other processes leave it no room on its cards. Raises Harmed."""
        record = json.loads(self._file.read_bytes())
        if not self._on_cards():
            for card in self._cards:
                free = card.memory_bytes - card.reserved_memory_bytes - (_read(card).used_bytes or 0)
                if card.memory_bytes and free < record["bytes"].get(card.uuid, 0):
                    return False
        self._bring_back(record["pids"])
        return True

    def _begin(self) -> None:
        if not all(card.can_freeze for card in self._cards):
            raise Refused("its GPU's driver has not passed the node's self-test for that")
        own, pids, sizes = set(self._pids()), set(), {}
        for card in self._cards:
            if (processes := _read(card).bytes_of_process) is None:
                raise Refused("NVML does not say what is on its GPU")
            pids |= own.intersection(processes)
            sizes[card.uuid] = sum(processes[pid] or card.memory_bytes for pid in own.intersection(processes))
        if why := cuda_checkpoint.obstacle(sorted(pids)):
            raise Refused(why)
        if (needed := sum(sizes.values())) and needed + _SPARE_HOST_BYTES > psutil.virtual_memory().available:
            raise Refused(f"its node lacks the host memory for the {format_size(needed)} on its GPU")
        if needed and 0 < self._limit_bytes < needed + (SlotMeter().read(own).used_bytes or 0):
            raise Refused(f"the {format_size(needed)} on its GPU would not fit within its `memory`")
        try:
            write_private(self._file, json.dumps({"pids": sorted(pids), "bytes": sizes}))
        except OSError as error:
            raise Refused(f"its node cannot write to its disk ({error.strerror})") from None

    def _bring_back(self, pids: Sequence[int]) -> None:
        self._signal_all(signal.SIGCONT)
        try:
            cuda_checkpoint.move_back(sorted(set(pids).intersection(self._pids())))
        except DriverError as error:
            if any(map(_is_alive, set(pids).intersection(self._pids()))):  # else it has ended by itself
                raise Harmed(str(error)) from None
        self._file.unlink()

    def _on_cards(self) -> bool:
        own = set(self._pids())
        return any(own.intersection(_read(card).bytes_of_process or ()) for card in self._cards)

    def _stop_all(self) -> None:
        """Until a look finds all of them still, and the next finds no new one: a process may be forking."""
        deadline, seen = time.monotonic() + _STILL_SECONDS, set[int]()
        while time.monotonic() < deadline:
            processes = self._signal_all(signal.SIGSTOP)
            if any(map(_is_moving, processes)):
                seen = set()
                time.sleep(0.01)
            elif (pids := {process.pid for process in processes}) <= seen:
                return
            else:
                seen = pids
        raise Refused(f"its processes did not stand still within {_STILL_SECONDS:g} s")

    def _signal_all(self, number: signal.Signals) -> list[psutil.Process]:
        """Parents stop first and go on last, so that no shell sees its child stopped."""
        depths = {}
        for pid in self._pids():
            with contextlib.suppress(psutil.NoSuchProcess):
                depths[process := psutil.Process(pid)] = 0
                depths[process] = len(process.parents())
        for process in sorted(depths, key=depths.__getitem__, reverse=number == signal.SIGCONT):
            with contextlib.suppress(psutil.Error):  # one that may not be signalled keeps moving
                process.send_signal(number)
        return list(depths)


def _read(card: Device) -> Reading:
    return CardMeter(card).read(())


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _is_moving(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() in _MOVING
    return False
