"""Starts a user's code in a container of their image, which need not have Elastrain.

The container reads its variables from one named pipe, and writes its output to another. So the engine, which
would store both, sees no secret, and the job goes on while the engine restarts.
"""

import contextlib
import functools
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

import elastrain_runtime
from elastrain.base import tracing
from elastrain.base.errors import ElastrainError
from elastrain.v1.node_service_pb2 import Assignment
from elastrain_kit.job_folders import JobFolders
from elastrain_node_daemon.devices.capacity import memory_bytes
from elastrain_node_daemon.launch.engine import Engine
from elastrain_node_daemon.launch.environment import Install, environment_of
from elastrain_node_daemon.launch.images import ImageFetcher, LocalImage
from elastrain_node_daemon.launch.interactive import LENT, find_py_spy
from elastrain_node_daemon.launch.launcher import Launcher, Ready, Report, limits_of, owner_of
from elastrain_node_daemon.sandbox import cgroups, mounts, walls
from elastrain_node_daemon.sandbox.container import Container, variables_for_engine
from elastrain_node_daemon.sandbox.process_tree import MARKER, OVER_MEMORY, ProcessTree
from elastrain_node_daemon.sandbox.processes import birth_of

# Not at the node's own paths, which may lie under a /root that the image closes.
_JOB, _INPUTS, _MEMORY = (Path("/elastrain", name) for name in ("job", "inputs", "run"))
_INSTALL = Install(programs=None, hook=LENT / "elastrain_runtime/hook", packages=LENT)
_VARIABLES = _MEMORY / "variables"
_PIPES = ("in", "out")
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# It stays as the first process, from which the kernel keeps signals. The cgroup goes with it, and engines
# miss kills for memory, so it reads their count last. It needs nothing but the shell.
_FIRST_PROCESS = f"""
IFS= read -r line </elastrain/in && printf "newline='\\n'; %s" "$line" >{_VARIABLES} || exit 125
exec </dev/null >/elastrain/out 2>/dev/null
(exec 2>&1; . {_VARIABLES}; exec "$@")
code=$?
for file in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; do
  while read -r name count; do
    case "$name $count" in "oom_kill "[1-9]*) true >{_JOB / OVER_MEMORY};; esac
  done <$file
done
exit $code
"""
_KEEPERS_END = "cat >in && exec cat out"
_NEEDS_A_SHELL = "An image needs a /bin/sh for this kind of processor."
_BESIDE = f'. {_VARIABLES}; exec "$@"'


@dataclass(frozen=True)
class ContainerLauncher(Launcher):
    engine: Engine

    def prepare(
        self, tree: ProcessTree, assignment: Assignment, should_stop: Callable[[], bool], report: Report
    ) -> Ready:
        self.isolation.require_open_to(owner_of(assignment))
        for name in assignment.spec.inputs:
            if (link := JobFolders(tree.job_root).work / name).is_symlink():
                link.unlink()
                link.symlink_to(_INPUTS / name)
        self._hand_over(tree, assignment)
        self._mounts_of(assignment)  # so that nobody waits for a pull only to be refused
        image = ImageFetcher(self.engine, assignment, should_stop, report).fetch()
        if image.remark:
            tree.log.touch(0o600)
            tree.log.write_text(f"elastrain: {image.remark}\n")
        return Ready(None, functools.partial(self._start, tree, image))

    def _start(
        self, tree: ProcessTree, image: LocalImage, assignment: Assignment, command: Sequence[str]
    ) -> None:
        container = Container(self.engine.program, tree.name)
        tree.note_container(container)
        try:
            with contextlib.ExitStack() as stack:
                flags = [*self._flags(tree, assignment), *self._volumes(tree, assignment, stack)]
                entry = ["--entrypoint=/bin/sh", image.image.id, "-c", _FIRST_PROCESS, "elastrain", *command]
                # Podman's monitor writes into its working directory.
                self.engine.ask("run", *flags, *entry, cwd=tree.job_root.parent)
            pid = int(self.engine.ask("container", "inspect", "--format={{.State.Pid}}", tree.name))
            if not (birth := birth_of(pid)):
                raise ElastrainError("Its /bin/sh ended at once, or the engine is on another machine.")
        except ElastrainError as error:
            container.remove()
            raise ElastrainError(f"{error} {_NEEDS_A_SHELL * ('/bin/sh' in str(error))}".strip()) from None
        tree.note_container(container._replace(pid=pid, birth=birth))
        tree.start(
            ["/bin/sh", "-c", _KEEPERS_END],
            variables_for_engine(),
            tree.job_root.parent,
            self.grace_seconds,
            input_line=self._line_of_variables(assignment, image),
            kill_counter=cgroups.kill_counter_of(pid) if assignment.spec.memory_bytes else None,
        )

    def _flags(self, tree: ProcessTree, assignment: Assignment) -> list[str]:
        account, (cpus, memory) = self._account_of(assignment), limits_of(assignment)
        user = f"{os.geteuid()}:{os.getegid()}" if account is None else f"{account}:{account}"
        cards = [device.uuid for device in assignment.devices if device.uuid]
        return [
            *("--detach", f"--name={tree.name}", "--pull=never", "--no-healthcheck"),
            "--log-driver=none",  # the keeper has the log, whose secrets are masked
            *(f"--user={user}", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
            "--security-opt=label=disable",  # SELinux would keep it from its folders and its cards
            "--network=host",  # workers reach each other at their nodes' addresses
            *(f"--workdir={JobFolders(_JOB).work}", f"--tmpfs={_MEMORY}:mode=1777,size=4m"),
            # The engines' defaults are too small for a DataLoader's processes.
            *("--pids-limit=-1", f"--shm-size={memory or memory_bytes() // 2}"),
            "--oom-score-adj=500",
            *[f"--cpus={cpus}"] * bool(cpus),
            *[f"--memory={memory}", f"--memory-swap={memory}"] * bool(memory),
            *self.engine.own_flags(cards, is_root=os.geteuid() == 0),
        ]

    def _volumes(
        self, tree: ProcessTree, assignment: Assignment, stack: contextlib.ExitStack
    ) -> Iterator[str]:
        yield f"--volume={tree.job_root}:{_JOB}:rw"
        for name in _PIPES:
            os.mkfifo(pipe := tree.job_root.parent / name, 0o600)
            if (account := self._account_of(assignment)) is not None:
                os.chown(pipe, account, account)
            yield f"--volume={pipe}:/elastrain/{name}:rw"
        if tree.inputs.exists():
            yield f"--volume={tree.inputs}:{_INPUTS}:ro"
        for package in (elastrain_runtime, cloudpickle):
            yield f"--volume={package.__path__[0]}:{LENT / package.__name__}:ro"
        if py_spy := find_py_spy():
            yield f"--volume={py_spy}:{LENT}/py-spy:ro"
        for granted in self._mounts_of(assignment):
            if os.geteuid() == 0:
                source = stack.enter_context(mounts.held_in_place(granted))
            else:
                source = self._unless_movable(granted, assignment)
            yield f"--volume={source}:{granted.path}:{'rw' if granted.is_writable else 'ro'}"

    def _unless_movable(self, granted: mounts.Granted, assignment: Assignment) -> Path:
        """Without root, all jobs have the daemon's account, and the engine can only be given a name."""
        movable = walls.movable_folders([granted.source / "any"])
        if movable and not self.isolation.is_trusted(owner_of(assignment)):
            raise ElastrainError(
                f"A job could swap {min(movable)} for a link, so only a node that runs as root can mount "
                f"{granted.path} in a container."
            )
        if ":" in str(granted.source):
            raise ElastrainError(f"Its mount {granted.path} leads to a path with a colon.")
        return granted.source

    def _line_of_variables(self, assignment: Assignment, image: LocalImage) -> str:
        inherited = _of_no_path(self.inheritance.for_jobs()) | {"PATH": _DEFAULT_PATH} | image.variables
        inherited |= {"HOME": str(_JOB / "home"), "USER": assignment.user, "LOGNAME": assignment.user}
        inherited.pop("NVIDIA_VISIBLE_DEVICES", None)
        traceparent = tracing.current_traceparent()
        env = environment_of(assignment, inherited, JobFolders(_JOB), traceparent, install=_INSTALL)
        words = [
            shlex.quote(f"{name}={value}").replace("\n", "'\"$newline\"'")
            for name, value in (env | {MARKER: str(_JOB)}).items()
            if name.isascii() and name.isidentifier()
        ]
        return f"{'umask 077; ' * (self._account_of(assignment) is not None)}export {' '.join(words)}\n"


def command_inside(container: Container, command: Sequence[str]) -> list[str]:
    """It gets the worker's isolation, limits and variables. The command line holds no secret."""
    return [container.engine, "exec", container.name, "/bin/sh", "-c", _BESIDE, "elastrain", *command]


def _of_no_path(variables: Mapping[str, str]) -> dict[str, str]:
    """The node's search paths and certificates are not in the image."""
    return {name: value for name, value in variables.items() if not ("PATH" in name or value.startswith("/"))}
