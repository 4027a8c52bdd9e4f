"""Mounts, and a command beside a worker, under an ordinary account."""

import os
import subprocess
import sys

import pytest

from tests.support import accounts
from tests.support.cluster import Cluster, log_of, running
from tests.support.tools import lacking
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def test_a_job_and_a_command_beside_it_see_only_its_mount_and_cannot_write_there(shared_disk):
    if os.geteuid() != 0:
        lacking("root, in order to become another account")
    data, account = shared_disk / "data", accounts.ORDINARY_ID
    for name in ("own", "other"):
        (data / name).mkdir(parents=True)
    with Cluster(shared_disk) as lab:
        lab.program = shared_disk / "elastrain"
        lab.program.write_text(f'#!/bin/sh\nexec {sys.executable} {accounts.__file__} ordinary "$@"')
        lab.program.chmod(0o755)
        lab.env["HOME"] = str(lab.workdir)
        subprocess.run(["chown", "-R", f"{account}:{account}", shared_disk], check=True)
        lab.up("--slots=1", "--no-nats", f"--allow-mount={data}")
        look = f"ls {data}; touch {data}/own/new 2>&1 | grep -o Read-only; readlink /proc/self/ns/pid"
        job = lab.submit(f"{look}; sleep 600", lab.new_user()[0], mounts=[data / "own"])
        running(job)
        wait_for(lambda: "pid:" in log_of(job))

        said = lab.cli("exec", job.id, "--", look, stdin=subprocess.DEVNULL).stdout

        assert said == log_of(job) and said.startswith("own\nRead-only\npid:")
