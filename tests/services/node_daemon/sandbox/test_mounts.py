import os
import subprocess
import sys

import pytest

from elastrain import InvalidInputError
from elastrain.base.mounts import parse_mount
from elastrain_node_daemon.sandbox import confinement
from elastrain_node_daemon.sandbox.mounts import allowed_folders, grant
from tests.support.tools import lacking, require

HELD = """
import os, pathlib, subprocess, sys
from elastrain.base.mounts import parse_mount
from elastrain_node_daemon.sandbox.mounts import allowed_folders, grant, held_in_place
data = pathlib.Path(sys.argv[1], "data")
mounts = f"mount -t tmpfs x /run && mount --make-rshared / && mount -t tmpfs x {data}/disk"
subprocess.run(mounts, shell=True, check=True)
with held_in_place(grant(str(data), allowed_folders([parse_mount(sys.argv[1])], [], []), None)) as place:
    data.rename(data.with_name("moved"))
    data.symlink_to("/")
    print(os.listdir(place), os.access(place / "disk", os.W_OK))
print(os.path.ismount(data.with_name("moved") / "disk"), list(pathlib.Path("/run").glob("elastrain*")))
"""


def test_a_link_that_is_swapped_in_after_the_check_is_not_followed(tmp_path):
    (tmp_path / "data").mkdir()
    granted = grant(f"{tmp_path}/data", allowed_folders([parse_mount(str(tmp_path))], [], []), None)
    (tmp_path / "data").rmdir()
    (tmp_path / "data").symlink_to(tmp_path.parent)

    with pytest.raises(PermissionError, match="has been moved"):
        confinement.open_without_links(str(granted.source))


def test_an_engine_finds_the_checked_folder_and_the_disks_below_it_stay_mounted(tmp_path):
    if os.geteuid() != 0:
        lacking("root")
    (tmp_path / "data/disk").mkdir(parents=True)
    said = subprocess.check_output(
        [require("unshare"), "--mount", sys.executable, "-c", HELD, tmp_path], text=True
    )
    assert said == "['disk'] False\nTrue []\n"


@pytest.mark.parametrize(
    ("name", "problem"),
    [("", "holds"), ("state/blobs", "lies among"), ("me", "holds"), ("none", "not a folder")],
)
def test_an_admin_cannot_allow_the_clusters_files_or_the_daemons_home(tmp_path, name, problem):
    for folder in ("state/blobs", "me/data"):
        (tmp_path / folder).mkdir(parents=True)
    private = [tmp_path / "state"], [tmp_path / "me"]
    assert allowed_folders([parse_mount(f"{tmp_path}/me/data")], *private)
    with pytest.raises(InvalidInputError, match=problem):
        allowed_folders([parse_mount(str(tmp_path / name))], *private)
