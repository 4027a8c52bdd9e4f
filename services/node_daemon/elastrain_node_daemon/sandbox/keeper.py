"""Runs one worker's command, and outlives the daemon: `python -I -S keeper.py FOLDER`.

The command's processes all stay its descendants, even those that leave the session or lose their parent. So
it can end the whole tree, and record the exit code for a daemon that was restarted in between. It reads
what to run from its input, so that no secret touches the disk, and prints "started" once SIGTERM is safe to
send. Every worker pays for its start, so it imports next to nothing.

For a container, the command only passes its output on, and the container's processes stand for the tree.
"""

import _thread
import ctypes
import json
import os
import select
import signal
import sys
import time
import warnings  # noqa: F401 - execvpe imports it, by when the account may be unable to read Python's files

sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
from elastrain_node_daemon.sandbox import confinement, guests, processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from elastrain_node_daemon.sandbox.container import Container

_PR_SET_CHILD_SUBREAPER = 36
_LEFTOVER_GRACE_SECONDS = 2.0
_UNWRITTEN_BYTES = 64 * 1024**2
_DROPPED = b"\nelastrain: Some of this log was dropped here, since the node's disk was full.\n"
_AWAITED = {signal.SIGCHLD, signal.SIGTERM, signal.SIGUSR1}  # the last: stop with no grace


def main(folder: str) -> None:
    launch = json.load(sys.stdin)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    for name in ("started.json", "exit.json"):  # so that a disk that fills up later still has room for them
        with open(f"{folder}/.{name}", "w") as file:
            file.write(" " * 256)

    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    # Through a pipe, since `echo > /dev/stderr` would empty a file.
    output, writing_end = os.pipe()
    door = guests.Door(folder)
    pid = _start(launch, writing_end, door)
    os.close(writing_end)
    door.open(launch, _become)
    copying = _thread.allocate_lock()
    copying.acquire()
    _thread.start_new_thread(_copy, (output, log, copying))
    container = _container_of(launch)
    _record(folder, "started.json", {"pid": container.pid if container else pid, "keeper": os.getpid()})
    os.write(1, b"started\n")
    outcome = _supervise(folder, pid, launch["grace_seconds"], launch["kill_counter"], container)
    if container:
        outcome = _as_the_engine_tells(outcome, container, launch["env"])
    copying.acquire(
        timeout=_LEFTOVER_GRACE_SECONDS
    )  # a process outside the tree may have been handed the pipe
    _record(folder, "exit.json", outcome)


def _container_of(launch: "dict[str, Any]") -> "Container | None":
    if not launch["container"]:
        return None
    from elastrain_node_daemon.sandbox.container import Container

    return Container(*launch["container"])


def _as_the_engine_tells(
    outcome: dict[str, object], container: "Container", env: dict[str, str]
) -> dict[str, object]:
    """Should the keeper's own command have ended first, nobody would read the container's output any more."""
    container.kill()
    state = container.last_state(env)
    return outcome | {
        "code": state.get("ExitCode", 128 + signal.SIGKILL),
        "over_memory": bool(outcome["over_memory"] or state.get("OOMKilled")),
    }


def _copy(output: int, log: int, copying: _thread.LockType) -> None:
    """A full disk neither stops nor fails the job. Its output waits in memory meanwhile, up to a limit."""
    unwritten = bytearray()
    while True:
        if not unwritten or select.select([output], [], [], 0.2)[0]:
            if not (data := os.read(output, 1024**2)):
                break
            if len(unwritten) < _UNWRITTEN_BYTES:
                unwritten += data
            elif not unwritten.endswith(_DROPPED):
                unwritten += _DROPPED
        _write(log, unwritten)
    _write(log, unwritten)
    copying.release()


def _write(log: int, unwritten: bytearray) -> None:
    """Takes from it as much as the disk has room for."""
    try:
        while unwritten:
            del unwritten[: os.write(log, unwritten)]
    except OSError:
        return


def _start(launch: "dict[str, Any]", output: int, door: guests.Door) -> int:
    """Returns the command's pid. If its walls cannot be built, the command never runs."""
    if launch["input_line"]:
        _give_as_input(os.fsencode(launch["input_line"]))
    news, telling = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            for cgroup in launch["cgroups"]:
                confinement.join_cgroup(cgroup)
            _confine(launch["walls"], output, telling)
            door.pin_namespaces()
        except BaseException as error:
            os.write(telling, f"\n{error}\n".encode(errors="replace"))
            os._exit(1)
        os.close(telling)
        _become(launch["argv"], launch["env"], launch["cwd"], output)
    os.close(telling)
    with open(news) as told:
        for line in filter(None, told.read().splitlines()):
            if not line.isdecimal():
                _signal_tree(signal.SIGKILL)
                sys.exit(line)
            pid = int(line)
    return pid


def _give_as_input(line: bytes) -> None:
    """Through a pipe that is made to hold all of it."""
    import fcntl

    reading_end, writing_end = os.pipe()
    if len(line) > fcntl.fcntl(writing_end, fcntl.F_GETPIPE_SZ):
        fcntl.fcntl(writing_end, fcntl.F_SETPIPE_SZ, len(line))
    os.write(writing_end, line)
    os.close(writing_end)
    os.dup2(reading_end, 0)


def _confine(walls: "dict[str, Any]", output: int, telling: int) -> None:
    confinement.offer_to_the_oom_killer()
    if walls["mounts"]:
        confinement.unshare(own_processes=walls["own_processes"])
        confinement.mount_all(walls["mounts"])
    if walls["own_processes"] and (pid := confinement.fork_into_own_processes()):
        os.write(telling, f"{pid}\n".encode())
        os._exit(0)  # the keeper inherits the command
    if (account := walls["account"]) is not None:
        os.fchown(output, account, account)  # or it could not open /dev/stdout
    if walls["mounts"] or account is not None:
        confinement.drop_rights(account)
    if walls["umask"] is not None:
        os.umask(walls["umask"])


def _become(argv: list[str], env: dict[str, str], cwd: str, output: int) -> None:
    try:
        os.setsid()  # so that the job's own `kill 0` does not reach the keeper
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(cwd)
        for ignored_by_a_parent in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGHUP):
            signal.signal(ignored_by_a_parent, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        os.write(2, f"elastrain: cannot run {argv[0]}: {error.strerror}\n".encode(errors="replace"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _supervise(
    folder: str, root: int, grace_seconds: float, kill_counter: str, container: "Container | None"
) -> dict[str, object]:
    code, stopped, kill_at = None, False, None
    asked_to_stop = frozen = over_memory = False
    while True:
        lease_seconds = 0.0
        try:
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == root:
                    code = os.waitstatus_to_exitcode(reaped[1])
        except ChildProcessError:
            return {"code": code, "stopped": stopped, "over_memory": over_memory or _has_killed(kill_counter)}
        if not over_memory and _has_killed(kill_counter):  # the rest might wait for ever, or pass it over
            over_memory, kill_at = True, 0.0
        if kill_at is None and container and not container.is_alive():  # maybe before it opened its pipes
            kill_at = time.monotonic() + _LEFTOVER_GRACE_SECONDS
        if kill_at is None and (asked_to_stop or code is not None):
            stopped = code is None
            kill_at = time.monotonic() + (grace_seconds if stopped else _LEFTOVER_GRACE_SECONDS)
            _signal_tree(signal.SIGTERM, container)
        elif kill_at is not None and time.monotonic() > kill_at:
            _signal_tree(signal.SIGKILL, container)
        elif kill_at is None:
            fence, lease_seconds = _lease(folder)
            fence = "" if lease_seconds > 0 else fence
            if fence == "kill":
                stopped, kill_at = True, 0.0
            elif frozen or fence == "freeze":
                frozen = fence == "freeze"
                if frozen or not os.path.exists(f"{folder}/frozen.json"):  # that one is the daemon's to thaw
                    _signal_tree(signal.SIGSTOP if frozen else signal.SIGCONT, container)
        # It wakes as the lease ends, since another copy of the job may start right after that.
        seconds = lease_seconds if 0 < lease_seconds < 1 else 1
        received = signal.sigtimedwait(_AWAITED, seconds if kill_at is None else 0.05)
        asked_to_stop |= received is not None and received.si_signo == signal.SIGTERM
        if received is not None and received.si_signo == signal.SIGUSR1:
            stopped, kill_at = stopped or code is None, 0.0


def _lease(folder: str) -> tuple[str, float]:
    """What to do, "kill" or "freeze", unless the daemon renews the lease, and in how many seconds. The file's
    date is its deadline on the monotonic clock."""
    try:
        with open(f"{folder}/lease") as file:
            return file.read(), os.fstat(file.fileno()).st_mtime - time.monotonic()
    except OSError:
        return "", 0.0


def _has_killed(kill_counter: str) -> bool:
    """For the job's own limit. Version 2 can tell that from a machine that has run out."""
    try:
        with open(kill_counter) as file:
            counts = dict(line.split() for line in file)
    except OSError:
        return False
    return counts.get("oom_kill", "0") != "0" and counts.get("oom") != "0"


def _signal_tree(number: int, container: "Container | None" = None) -> None:
    pids = container.process_ids() if container else []
    if number == signal.SIGTERM and len(pids) == 1:  # its command has not begun, and would miss the warning
        number = signal.SIGKILL
    if not container or (number == signal.SIGKILL and not pids):
        pids = processes.descendants_of(os.getpid())
    for pid in pids:
        try:
            os.kill(pid, number)
            if number != signal.SIGSTOP:
                os.kill(pid, signal.SIGCONT)
        except OSError:
            continue


def _record(folder: str, name: str, content: dict[str, object]) -> None:
    with open(f"{folder}/.{name}", "r+") as file:
        json.dump(content, file)
    os.replace(f"{folder}/.{name}", f"{folder}/{name}")


if __name__ == "__main__":
    main(sys.argv[1])
