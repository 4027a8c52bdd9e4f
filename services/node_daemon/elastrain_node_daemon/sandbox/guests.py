"""How a keeper starts one more process behind its job's walls, when the daemon asks.

A guest joins the job's very namespaces, and has its account and its variables. As the keeper's descendant it
counts against the job's grant, is frozen with the job, and ends with it.
"""

import _thread
import json
import os
import socket
import time

from elastrain_node_daemon.sandbox import confinement

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

DOOR = "door"
"""A socket in the keeper's folder, which no job can reach. A caller sends a command as a line of JSON, and
its connection then is that command's input and output."""

# The first gives the right to enter the others. A kernel can be built without some.
_NAMESPACES = [name for name in ("user", "mnt", "ipc", "pid") if os.path.exists(f"/proc/self/ns/{name}")]


class Door:
    def __init__(self, folder: str) -> None:
        self._from_the_job, self._to_the_keeper = socket.socketpair()
        self._server = socket.socket(socket.AF_UNIX)
        place = os.open(folder, os.O_PATH)
        try:
            self._server.bind(f"/proc/self/fd/{place}/{DOOR}")  # the real path may be too long for one
            os.chmod(DOOR, 0o600, dir_fd=place)
            self._server.listen()
        except OSError:  # the disk is full, say, and the job runs all the same
            self._server.close()
        os.close(place)

    def pin_namespaces(self) -> None:
        """In the job's process, before its command. Later it could move to others, of its own making."""
        descriptors = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in _NAMESPACES]
        socket.send_fds(self._to_the_keeper, [b"."], descriptors)

    def open(self, launch: "dict[str, Any]", become: "Callable[..., None]") -> None:
        self._to_the_keeper.close()
        if launch["container"]:  # the keeper's own command is then outside the job's walls
            self._server.close()
        if self._server.fileno() >= 0:
            _thread.start_new_thread(self._admit, (launch, become))

    def _admit(self, launch: "dict[str, Any]", become: "Callable[..., None]") -> None:
        namespaces = socket.recv_fds(self._from_the_job, 1, len(_NAMESPACES))[1]
        while True:
            try:
                with self._server.accept()[0] as caller:
                    if os.fork() == 0:
                        _enter(caller.fileno(), namespaces, launch, become)
            except OSError:  # out of processes or descriptors, for now
                time.sleep(0.1)


def _enter(
    caller: int, namespaces: list[int], launch: "dict[str, Any]", become: "Callable[..., None]"
) -> None:
    """Never returns. If any step fails, the command does not run."""
    try:
        for standard in range(3):  # the last was the keeper's lock
            os.dup2(caller, standard)
        with open(0, "rb", buffering=0, closefd=False) as unbuffered:
            argv, walls = json.loads(unbuffered.readline()), launch["walls"]
        confinement.offer_to_the_oom_killer()
        for cgroup in launch["cgroups"]:
            confinement.join_cgroup(cgroup)
        others = [
            descriptor
            for name, descriptor in zip(_NAMESPACES, namespaces, strict=True)
            if not os.path.samestat(os.fstat(descriptor), os.stat(f"/proc/self/ns/{name}"))
        ]
        for descriptor in others:
            confinement.enter_namespace(descriptor)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        if walls["mounts"] or walls["account"] is not None:
            confinement.drop_rights(walls["account"])
        if walls["umask"] is not None:
            os.umask(walls["umask"])
        if walls["own_processes"] and os.fork():  # only a child is among them, and the keeper inherits it
            os._exit(0)
        become(argv, launch["env"], launch["cwd"], 0)
    except BaseException as error:
        os.write(2, f"The node cannot enter the job: {error}\n".encode(errors="replace"))
    finally:
        os._exit(1)
