"""The ways in which the daemon gets a socket into a running worker."""

import contextlib
import json
import os
import secrets
import socket
import stat
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from elastrain.base.errors import ConflictError, NotFoundError, UnavailableError
from elastrain.base.tcp_table import TcpSocket, tcp_sockets
from elastrain_node_daemon.launch.containers import command_inside
from elastrain_node_daemon.launch.interactive import our_program
from elastrain_node_daemon.sandbox.container import Container, variables_for_engine
from elastrain_node_daemon.sandbox.guests import DOOR
from elastrain_node_daemon.worker import Inside
from elastrain_runtime.interactive import frames

ENDED = "The job's process has ended."

_PATIENCE_SECONDS = 8.0


def start_beside(worker: Inside, program: str, arguments: Sequence[str] = ()) -> socket.socket:
    """Starts one of our programs behind the worker's own walls. The socket is its input and its output."""
    command = [*our_program(worker.assignment.spec, program), *arguments]
    if container := worker.tree.container:
        connection, other_end = socket.socketpair()
        with other_end:
            _start_inside(container, command, other_end.fileno())
        return connection
    try:
        connection = _connect(worker.tree.folder, DOOR, None)
    except OSError:
        if worker.tree.is_alive():
            raise ConflictError(
                "The job was started by an older node daemon, which left no way in."
            ) from None
        raise NotFoundError(ENDED) from None
    connection.sendall(json.dumps(command).encode() + b"\n")
    return connection


def start_terminal(worker: Inside) -> socket.socket:
    """An engine passes on only pipes, so in a container it awaits its caller at a socket of its own."""
    if not (container := worker.tree.container):
        return start_beside(worker, "terminal")
    name = f"caller-{secrets.token_hex(8)}"
    command = [*our_program(worker.assignment.spec, "terminal"), f"{frames.AWAIT_FLAG}{name}"]
    process = _start_inside(container, command, subprocess.DEVNULL)
    while process.returncode is None:
        with contextlib.suppress(OSError):
            return _connect(worker.tree.job_root, name, worker.account)
        time.sleep(0.02)
    if not container.is_alive():
        raise NotFoundError(ENDED)
    raise ConflictError(f"This needs Python in the job's image, and {command[0]} did not run there.")


def _start_inside(container: Container, command: list[str], output: int) -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        command_inside(container, command),
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env=variables_for_engine(),
        start_new_session=True,
    )
    threading.Thread(target=process.wait, name="exec", daemon=True).start()
    return process


def connect_to_socket(worker: Inside, name: str) -> socket.socket:
    """To one that the job's own process serves. That may only just have started."""
    began = time.monotonic()
    while worker.tree.is_alive():
        with contextlib.suppress(OSError):
            return _connect(worker.tree.job_root, name, worker.account)
        if (waited := time.monotonic() - began) > _PATIENCE_SECONDS:
            raise UnavailableError("The job is still starting.")
        time.sleep(min(0.002 + waited / 20, 0.1))
    raise NotFoundError(ENDED)


def connect_to_port(worker: Inside, port: int) -> socket.socket:
    """Jobs share the node's network, so the port could as well be another user's, or a service's."""
    listeners = [each for each in tcp_sockets() if each.is_listening and each.local[1] == port]
    for listener in _of_its_own(worker, listeners):
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listener.local[0], listener.local[0])
        with contextlib.suppress(OSError):
            connection = socket.create_connection((host, port), _PATIENCE_SECONDS)
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection
    raise ConflictError(f"No process of job {worker.assignment.job_id} listens on port {port}.")


def _of_its_own(worker: Inside, sockets: list[TcpSocket]) -> list[TcpSocket]:
    held = set()
    for pid in worker.tree.process_ids() if sockets else []:
        try:
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    held.add(os.readlink(descriptor))
        except PermissionError:  # root in a container cannot see into other accounts' processes
            held |= {f"socket:[{each.inode}]" for each in sockets if each.account == worker.account}
        except OSError:
            continue
    return [each for each in sockets if f"socket:[{each.inode}]" in held]


def _connect(folder: Path, name: str, account: int | None) -> socket.socket:
    """The daemon can reach sockets that the job cannot, so it follows no link, soft or hard."""
    pinned = os.open(folder / name, os.O_PATH | os.O_NOFOLLOW)
    connection = socket.socket(socket.AF_UNIX)
    try:
        status = os.fstat(pinned)
        if not stat.S_ISSOCK(status.st_mode) or status.st_nlink != 1 or account not in (None, status.st_uid):
            raise PermissionError(f"{name} is no socket of the job's own")
        connection.settimeout(_PATIENCE_SECONDS)
        connection.connect(f"/proc/self/fd/{pinned}")
        connection.settimeout(None)
    except OSError:
        connection.close()
        raise
    finally:
        os.close(pinned)
    return connection
