"""The admin's commands that launch, list and release VMs."""

import contextlib
import importlib.metadata
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from elastrain.base.errors import InvalidInputError
from elastrain.base.home import home
from elastrain.base.readers.yaml_file import Value, read_yaml
from elastrain.base.rpc.tls import is_loopback
from elastrain.base.rpc.wire import join_address, split_address
from elastrain.base.units import format_duration, parse_duration
from elastrain.v1.lease_service_pb2 import Lease

_COMMANDS = ("launch", "list", "release")
_MAX_OUTPUT_BYTES = 4 * 1024 * 1024
# AWS gives each account its own names for zones, so catalogues list ids, which launchers do not take.
_ZONE_ID = re.compile(r"[a-z]+\d+(-[a-z]+\d+)*-az\d+")
_DECIDES_BITS = re.compile(
    r"tensorflow|keras|numpy|ml[-_]dtypes|torch|pandas|scipy|scikit[-_]learn|nvidia[-_].*"
)


@dataclass(frozen=True)
class Provider:
    kind: str
    launch: str
    list: str
    release: str
    folder: Path
    """Where the commands run."""
    address: str
    """The job manager's, as a VM reaches it."""
    launch_timeout: int = 1200
    list_interval: float = 15
    insecure: bool = False

    def require_encryption(self, *, has_tls: bool) -> None:
        """A VM gets its token, and its jobs' code and secrets, over a network that is not the lab's."""
        if not (has_tls or self.insecure or is_loopback(split_address(self.address)[0])):
            raise InvalidInputError(
                f"--provider: VMs would reach {self.address} without TLS. Turn it on with --tls-dir. If the "
                "way there is encrypted already, as in a VPN, put `insecure: true` into the provider's file."
            )


def read_provider(source: str, job_manager: str) -> Provider:
    if source == "local":
        script = [sys.executable, "-P", str(Path(__file__).with_name("local_vm.py")), str(home() / "leases")]
        launch, listing, release = (shlex.join([*script, command]) for command in _COMMANDS)
        return Provider("local", launch, listing, release, Path("/"), job_manager, 120, 2, insecure=True)
    path = Path(source)
    values = read_yaml(path).mapping((*_COMMANDS, "address", "launch_timeout", "list_interval", "insecure"))
    for key in _COMMANDS:
        if key not in values or not values[key].text().strip():
            raise InvalidInputError(f"{path} has no `{key}` command. It needs launch, list and release.")
    launch, listing, release = (values[key].text() for key in _COMMANDS)
    address = values.get("address", Value(job_manager, "--job-manager")).parse(split_address)
    return Provider(
        "commands",
        launch,
        listing,
        release,
        path.absolute().parent,
        join_address(*address),
        round(_seconds(values.get("launch_timeout"), Provider.launch_timeout, least=1)),
        _seconds(values.get("list_interval"), Provider.list_interval, least=0.1),
        "insecure" in values and values["insecure"].text().lower() in ("true", "yes"),
    )


def _seconds(value: Value | None, default: float, least: float) -> float:
    if value is None:
        return default
    if not least <= (seconds := value.parse(parse_duration)) <= 86400:
        raise value.error(f"it must be from {format_duration(least)} to 1d.")
    return seconds


def lease_variables(lease: Lease) -> dict[str, str]:
    """Values reach a command only as variables, so that a price list's text is never read by a shell."""
    vm = lease.vm_type
    values = {
        "LEASE": lease.id,
        "CLOUD": vm.cloud,
        "REGION": vm.region,
        "ZONE": "" if _ZONE_ID.fullmatch(vm.zone) else vm.zone,
        "ZONE_ID": vm.zone if _ZONE_ID.fullmatch(vm.zone) else "",
        "PYTHON": f"{sys.version_info.major}.{sys.version_info.minor}",
        "CONSTRAINTS": _constraints(),
        "INSTANCE_TYPE": vm.instance_type,
        "GPU_TYPE": vm.gpu_type,
        "GPUS": vm.gpus,
        "SPOT": "1" if vm.spot else "",
        "SHUTDOWN_AT": lease.shutdown_time.seconds,
    }
    return {f"ELASTRAIN_{name}": str(value).replace("\0", "") for name, value in values.items()}


@cache
def _constraints() -> str:
    """This install's versions of the libraries that an exact job's checkpoint depends on, for pip."""
    versions = {each.name.lower(): each.version for each in importlib.metadata.distributions() if each.name}
    pins = (
        f"{name}=={versions[name].partition('+')[0]}" for name in versions if _DECIDES_BITS.fullmatch(name)
    )
    return " ".join(sorted(pins))


class Command:
    """One run of a provider's command. It never blocks the loop, and it outlives the planner."""

    def __init__(self, line: str, folder: Path, variables: Mapping[str, str], timeout: float) -> None:
        self.started_at = time.monotonic()
        self.ended_at: float | None = None
        self.error = ""
        self.output = ""
        self._timeout = timeout
        self._secret = variables.get("ELASTRAIN_JOIN_TOKEN", "")
        env = {name: value for name, value in os.environ.items() if not name.startswith("ELASTRAIN_")}
        # Files, since a pipe stays open for as long as any server that the command leaves behind.
        self._files = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                ["/bin/sh", "-ec", line],
                cwd=folder,
                env=env | dict(variables),
                stdin=subprocess.DEVNULL,
                stdout=self._files[0],
                stderr=self._files[1],
                start_new_session=True,
            )
        except OSError as error:
            self._end(f"the command could not be started: {error}.")

    def has_ended(self) -> bool:
        if self.ended_at is None and self._process.poll() is not None:
            self.output, complaints = map(self._read, range(2))
            code = self._process.returncode
            last_line = (complaints.strip() or self.output.strip()).rpartition("\n")[2][:300]
            self._end(
                f"the command exited with code {code}: {last_line or 'it said nothing.'}" if code else ""
            )
        elif self.ended_at is None and time.monotonic() - self.started_at > self._timeout:
            self.kill()
        return self.ended_at is not None

    def kill(self) -> None:
        if self.ended_at is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._end(f"the command was stopped after {format_duration(time.monotonic() - self.started_at)}.")

    def _read(self, index: int) -> str:
        file = self._files[index]
        file.seek(max(0, file.seek(0, os.SEEK_END) - _MAX_OUTPUT_BYTES))
        text = file.read().decode(errors="replace")
        return text.replace(self._secret, "[join token]") if self._secret else text  # errors become events

    def _end(self, error: str) -> None:
        self.ended_at, self.error = time.monotonic(), error
        for file in self._files:
            file.close()
