"""What can go wrong with a rig. Each fault is a context manager, which undoes it on the way out."""

import contextlib
import shutil
import tarfile
import time
from typing import NamedTuple

from tests.support.rig import NODES, SERVICES

_JUMPS = (7200, -7200, 366 * 86400, -366 * 86400)


class Fault(NamedTuple):
    kind: str
    node: str = ""

    def __str__(self):
        return self.kind.replace("a node", f"node {self.node}")

    @property
    def part(self):
        """Two faults at once strike different parts."""
        return "kill job-manager" if self.kind == "kill a restore" else str(self)

    def strike(self, rig, rng):
        return _KINDS[self.kind](rig, self.node, rng)


def draw_pair(rng, on_postgres):
    kinds = [kind for kind in KINDS if on_postgres or kind != "kill postgres"]
    while True:
        first, second = (Fault(rng.choice(kinds), rng.choice(NODES)) for _ in range(2))
        if first.part != second.part:
            return first, second


def _kill(name=None):
    @contextlib.contextmanager
    def killed(rig, node, rng):
        rig.kill(name or node)
        yield
        rig.start(name or node)

    return killed


@contextlib.contextmanager
def _kill_postgres(rig, node, rng):
    rig.postgres.kill()
    yield
    rig.postgres.start()


@contextlib.contextmanager
def _jump_the_clock(rig, node, rng):
    """On the head, or on one node. It jumps back at the end."""
    machine = rng.choice(["head", "head", node])
    rig.set_clock(machine, rng.choice(_JUMPS))
    yield
    rig.set_clock(machine, 0)


@contextlib.contextmanager
def _kill_a_backup(rig, node, rng):
    folder = rig.folder / "backups"
    folder.mkdir(exist_ok=True)
    (target := folder / "killed.tar").unlink(missing_ok=True)
    earlier = set(folder.iterdir())
    _kill_soon_after(rig, rng, lambda: set(folder.iterdir()) - earlier, "backup", target)
    if target.exists():
        with tarfile.open(target) as archive:
            assert all(archive.extractfile(each).read() is not None for each in archive if each.isfile())
    assert len([each for each in folder.iterdir() if each != target]) <= 1, "the drafts pile up"
    yield


@contextlib.contextmanager
def _kill_a_restore(rig, node, rng):
    """Of a backup that has everything, so that the old state and the new one are both right."""
    rig.kill("job-manager")
    backup, state = rig.folder / "latest.tar", rig.disks["head"].view / "cluster"
    restore = ("restore", backup, "--replace")
    if rig.on_head("backup", backup, "--replace").wait() == 0:  # the other fault can prevent it
        stage = rng.choice(["restoring*", "restore-unfinished"])
        _kill_soon_after(rig, rng, lambda: any(state.glob(stage)), *restore)
    yield
    if (state / "restore-unfinished").exists():
        rig.start("job-manager")
        assert rig.processes["job-manager"].wait(rig.patience) != 0, "it ran on half a restore"
        assert rig.on_head(*restore).wait() == 0, rig.log("command")[-3000:]
    for set_aside in state.glob("before_restore_*"):
        shutil.rmtree(set_aside)
    rig.start("job-manager")


def _kill_soon_after(rig, rng, has_begun, *arguments):
    command = rig.on_head(*arguments)
    deadline = time.monotonic() + rig.patience
    while command.poll() is None and not has_begun():
        assert time.monotonic() < deadline, rig.log("command")[-3000:]
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 1) ** 3 * 0.1)
    command.kill()
    command.wait()


# In the order in which two of them are undone: what a process needs comes back before the process.
_KINDS = {
    "kill postgres": _kill_postgres,
    "fill the head's disk": lambda rig, node, rng: rig.disks["head"].full(),
    "fill a node's disk": lambda rig, node, rng: rig.disks[node].full(),
    "kill a backup": _kill_a_backup,
    "kill a restore": _kill_a_restore,
    **{f"kill {name}": _kill(name) for name in (*SERVICES, "nats")},
    "kill a node's daemon": _kill(),
    "cut a node off": lambda rig, node, rng: rig.links[node].cut(),
    "jump a clock": _jump_the_clock,
}
KINDS = tuple(_KINDS)
