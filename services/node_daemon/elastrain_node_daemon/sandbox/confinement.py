"""Puts a process behind the walls that `walls.py` has planned. It runs in the keeper's child, before exec.

With root, the job gets an account of its own. Without, a user namespace gives the right to mount, and exec
takes that right away again. Like the keeper, this imports next to nothing.
"""

import ctypes
import os
import signal

_NEW_MOUNTS, _NEW_IPC, _NEW_USERS, _NEW_PIDS = 0x20000, 0x8000000, 0x10000000, 0x20000000
_REMOUNT, _BIND, _RECURSIVE, _FOLLOW_THE_HOST = 0x20, 0x1000, 0x4000, 0x80000
_INERT = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # mount and statvfs number these flags alike
_PRIVATE, _DETACH = 0x40000, 2
_MOUNT_SETATTR, _AT_CWD, _AT_ALL_BELOW = 442, -100, 0x8000  # the call has this number on x86 and Arm alike
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
# CHOWN, DAC_OVERRIDE, FOWNER and FSETID: a job that stays root can use every file that it sees, and no more.
_FILE_CAPABILITIES = (0, 1, 3, 4)

_libc = ctypes.CDLL(None, use_errno=True)


def unshare(*, own_processes: bool) -> None:
    user, group = os.geteuid(), os.getegid()
    kinds = _NEW_MOUNTS | (_NEW_USERS if user else 0)
    if own_processes:
        kinds |= _NEW_PIDS | (_NEW_IPC if user else 0)
    _check(_libc.unshare(kinds), "make namespaces")
    if user:
        _write("/proc/self/setgroups", "deny")
        _write("/proc/self/uid_map", f"{user} {user} 1")
        _write("/proc/self/gid_map", f"{group} {group} 1")
    _mount("", "/", _RECURSIVE | _FOLLOW_THE_HOST)  # so that a disk that is mounted later appears


def mount_all(mounts: list[list[str]]) -> None:
    """Each is a kind, a path and a source. A folder comes before what lies in it."""
    # Opened first, since most sources are about to be hidden.
    sources = {
        source: open_without_links(source)
        for kind, _, source in mounts
        if kind in ("read", "write") and os.path.exists(source)
    }
    covers = []
    umask = os.umask(0o022)
    for kind, path, source in mounts:
        if kind == "hide":
            covers += _hide(path)
        elif kind == "link" and not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.symlink(source, path)
        elif source in sources and kind != "link":
            _show(f"/proc/self/fd/{sources[source]}", path, is_writable=kind == "write")
    os.umask(umask)
    for cover in covers:  # or what a job writes there would vanish without an error
        _mount("", f"/proc/self/fd/{cover}", _REMOUNT | _BIND | os.ST_RDONLY | _INERT)


def _hide(path: str) -> list[int]:
    """Returns the empty folder that now covers it, if it is a folder."""
    try:
        if os.path.isdir(path):
            _mount("tmpfs", path, _INERT, "mode=755,size=1m")
            return [os.open(path, os.O_PATH)]
        if os.path.exists(path):
            _mount("/dev/null", path, _BIND)
            _mount("", path, _REMOUNT | _BIND | _INERT | os.statvfs(path).f_flag & os.ST_RDONLY)
    except FileNotFoundError:  # it has been deleted meanwhile
        pass
    return []


def _show(source: str, path: str, *, is_writable: bool) -> None:
    if not os.path.exists(path):
        os.makedirs(path if os.path.isdir(source) else os.path.dirname(path), exist_ok=True)
        if not os.path.isdir(source):
            os.mknod(path)
    bind(source, path, is_writable=is_writable)


def open_without_links(path: str) -> int:
    """The path had no link when it was planned. A running job may have swapped one in since."""
    descriptor = os.open(path, os.O_PATH)
    if os.readlink(f"/proc/self/fd/{descriptor}") not in (path, f"{path} (deleted)"):
        os.close(descriptor)
        raise PermissionError(1, f"{path} has been moved")
    return descriptor


def bind(source: str, path: str, *, is_writable: bool) -> None:
    """With the disks that are mounted below it. Before Linux 5.12, those stay writable."""
    _mount(source, path, _BIND | _RECURSIVE)
    if is_writable:
        return
    change = (ctypes.c_uint64 * 4)(os.ST_RDONLY)
    size = ctypes.c_size_t(ctypes.sizeof(change))
    if _libc.syscall(_MOUNT_SETATTR, _AT_CWD, os.fsencode(path), _AT_ALL_BELOW, change, size):
        # A user namespace may add flags, and not drop any.
        _mount("", path, _REMOUNT | _BIND | os.ST_RDONLY | os.statvfs(path).f_flag & _INERT)


def unbind(path: str) -> None:
    """If it is bound. It is cut off from its source first, or the disks below that would be unmounted too."""
    if _libc.mount(None, os.fsencode(path), None, ctypes.c_ulong(_RECURSIVE | _PRIVATE), None) == 0:
        _check(_libc.umount2(os.fsencode(path), _DETACH), f"unmount {path}")


def join_cgroup(folder: str) -> None:
    _write(f"{folder}/cgroup.procs", "0")


def fork_into_own_processes() -> int:
    """Like fork. The child sees only the job's processes and terminals. The caller must exit at once."""
    numbered, has_numbered = os.pipe()
    forked, has_forked = os.pipe()
    if os.fork() == 0:
        try:
            _be_init(forked)
        finally:
            os._exit(0)
    os.close(has_numbered)
    os.read(numbered, 1)
    if pid := os.fork():
        return pid
    os.close(has_forked)
    _mount("proc", "/proc", _INERT)
    _mount("devpts", "/dev/pts", os.ST_NOSUID | os.ST_NOEXEC, "newinstance,ptmxmode=0666")
    return 0


def _be_init(forked: int) -> None:
    """A pid namespace lasts as long as its first process. The command cannot be that one, since the kernel
    keeps signals from it. This one only clears away orphans, and ends once it is alone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:  # noqa: SIM105 - contextlib is slow to import
        # Else every job's command would have the pid 2, and names such as /tmp/part.$$ would collide.
        _write("/proc/sys/kernel/ns_last_pid", os.readlink("/proc/self"))
    except OSError:
        pass
    os.dup2(forked, 0)
    os.closerange(1, os.sysconf("SC_OPEN_MAX"))  # which tells the parent to go on
    os.read(0, 1)
    patience = 1.0
    while True:
        if signal.sigtimedwait([signal.SIGTERM], patience):
            patience = 0.005
        try:
            os.kill(-1, 0)  # every other process of this namespace
        except ProcessLookupError:
            return


def enter_namespace(descriptor: int) -> None:
    _check(_libc.setns(descriptor, 0), "enter the job's namespaces")


def offer_to_the_oom_killer() -> None:
    """Out of memory, the kernel then picks a job before the daemon."""
    try:  # noqa: SIM105
        _write("/proc/self/oom_score_adj", "500")
    except OSError:  # it is higher already, and only root may lower it
        pass


def drop_rights(account: int | None) -> None:
    if account is not None:
        os.setgroups([])
        os.setgid(account)
        os.setuid(account)
    elif os.geteuid() == 0:
        with open("/proc/sys/kernel/cap_last_cap") as last:
            for capability in range(int(last.read()) + 1):
                if capability not in _FILE_CAPABILITIES:
                    _check(_libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0), "drop root's capabilities")
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "forbid new privileges")


def _mount(source: str, path: str, flags: int, options: str = "") -> None:
    name = os.fsencode(source)  # a new file system's source is its type
    _check(
        _libc.mount(name, os.fsencode(path), name, ctypes.c_ulong(flags), options.encode()), f"mount {path}"
    )


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def _check(result: int, action: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"cannot {action}: {os.strerror(ctypes.get_errno())}")
