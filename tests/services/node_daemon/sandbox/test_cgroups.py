"""Version 2, on a copy of its files. The container tests have the machine's real cgroups."""

import pytest

from elastrain_node_daemon.sandbox.cgroups import Limits, find_cgroups, kill_counter, make


@pytest.fixture
def own(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/system.slice/node.service\n")
    own = tmp_path / "sys/fs/cgroup/system.slice/node.service"
    own.mkdir(parents=True)
    for folder, enabled in [(own, ""), (own.parent, "cpu memory pids")]:
        files = {"cgroup.procs": "", "cgroup.controllers": "cpu memory", "cgroup.subtree_control": enabled}
        for name, text in (files | {"cpu.max": "max 100000", "memory.max": "max"}).items():
            (folder / name).write_text(text)
    return own


def test_a_worker_gets_one_cgroup_beside_its_daemons(own, tmp_path):
    make(find_cgroups(tmp_path).plan("worker", Limits(2, 2**30)))

    written = {path.name: path.read_text() for path in (own.parent / "worker").iterdir()}
    assert written == {"cpu.max": "200000 100000", "memory.max": str(2**30)}
    assert kill_counter(own).name == "memory.events"


@pytest.mark.parametrize(
    ("file", "text"),
    [("memory.max", "1000000"), ("cpu.max", "5000 100000"), ("../cgroup.subtree_control", "pids")],
)
def test_none_is_made_that_would_escape_the_daemons_limits_or_have_none(own, tmp_path, file, text):
    (own / file).write_text(text)
    assert find_cgroups(tmp_path) is None
