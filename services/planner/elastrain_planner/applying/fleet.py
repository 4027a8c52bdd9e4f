"""Runs the provider's commands. It holds nothing that a restart would miss."""

import logging
import math
import re
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from elastrain.v1.lease_service_pb2 import Lease
from elastrain_planner.applying.provider import Command, Provider, lease_variables
from elastrain_planner.applying.steering import Sightings

log = logging.getLogger(__name__)

_IDLE_LIST_SECONDS = 300.0
_LIST_TIMEOUT_SECONDS = 300.0


class Fleet:
    def __init__(
        self,
        provider: Provider,
        start: Callable[[str, Path, Mapping[str, str], float], Command] = Command,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._start, self._clock = start, clock
        self.provider = provider
        self._launches: dict[str, Command] = {}
        self._releases: dict[str, Command] = {}
        self._listing: Command | None = None
        self._last_listing: Command | None = None
        self._listed: frozenset[str] | None = None
        self._busy_at = self._clock()  # a launch that an earlier planner began may still bear a VM

    @property
    def list_error(self) -> str:
        return self._last_listing.error if self._last_listing else ""

    def collect(self) -> None:
        """Takes in what the commands have found. Call it before reading the plans, which must be no older."""
        for command in [*self._launches.values(), *self._releases.values()]:
            command.has_ended()
        if self._listing and self._listing.has_ended():
            if self._listing.error and self._listing.error != self.list_error:
                log.warning("VMs cannot be listed: %s", self._listing.error)
            self._last_listing, self._listing = self._listing, None
            names = frozenset(re.findall(r"[\w-]+", self._last_listing.output))
            self._listed = None if self._last_listing.error else names

    def sightings(self, now: int) -> Sightings:
        errors = {name: command.error for name, command in self._launches.items() if command.error}
        if self._last_listing is None or self._listed is None:
            return Sightings(launch_errors=errors)
        gone = {name for name in self._releases if self._is_checked(name) and name not in self._listed}
        return Sightings(self._listed, now - (self._clock() - self._last_listing.started_at), errors, gone)

    def launch(self, lease: Lease, join_token: str) -> None:
        access = {"ELASTRAIN_ADDRESS": self.provider.address, "ELASTRAIN_JOIN_TOKEN": join_token}
        # Without a limit of its own: it is ended when its lease is released.
        self._launches[lease.id] = self._run(self.provider.launch, lease_variables(lease) | access, math.inf)

    def reconcile(self, leases: Collection[Lease], prefix: str) -> None:
        """Releases what is to be released, and every VM of this cluster that no lease accounts for."""
        wanted = {
            lease.id: lease for lease in leases if Lease.STATE_PLANNED < lease.state < Lease.STATE_RELEASED
        }
        unwanted = {
            name: lease_variables(lease)
            for name, lease in wanted.items()
            if lease.state == Lease.STATE_RELEASING
        }
        for name in (self._listed or frozenset()) - wanted.keys():
            if re.fullmatch(rf"{re.escape(prefix)}\d+-\d+", name):
                unwanted[name] = {"ELASTRAIN_LEASE": name}
        for name in self._launches.keys() & unwanted.keys() | self._launches.keys() - wanted.keys():
            self._launches.pop(name).kill()
        for name, variables in unwanted.items():
            self._release(name, variables)
        for name in self._releases.keys() - unwanted.keys():
            if self._releases[name].has_ended():
                del self._releases[name]
        if leases or unwanted:
            self._busy_at = self._clock()
        self._list_if_due()

    def _release(self, name: str, variables: Mapping[str, str]) -> None:
        if earlier := self._releases.get(name):
            is_over = self._is_checked(name) and (
                name in self._listed if self._listed is not None else earlier.error
            )
            if not is_over or self._clock() - earlier.started_at < self.provider.list_interval:
                return
            log.warning("%s is released again: %s", name, earlier.error or "it is still listed.")
        self._releases[name] = self._run(self.provider.release, variables, self.provider.launch_timeout)

    def _is_checked(self, name: str) -> bool:
        """Whether the latest list was asked for after the VM's release command had ended."""
        ended_at = self._releases[name].ended_at
        return bool(ended_at and self._last_listing and self._last_listing.started_at > ended_at)

    def _list_if_due(self) -> None:
        now, last = self._clock(), self._last_listing
        is_idle = now - self._busy_at > self.provider.launch_timeout
        interval = _IDLE_LIST_SECONDS if is_idle else self.provider.list_interval
        awaited = any(c.ended_at and not self._is_checked(name) for name, c in self._releases.items())
        if self._listing is None and (last is None or awaited or now - last.started_at >= interval):
            self._listing = self._run(self.provider.list, {}, _LIST_TIMEOUT_SECONDS)

    def _run(self, line: str, variables: Mapping[str, str], timeout: float) -> Command:
        return self._start(line, self.provider.folder, variables, timeout)
